"""Whole models with experts, a latent or passes, on the device $ISOBATCH_TEST_DEVICE."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from support import accuracy, made_tokenizers
from support.device import DEVICE
from support.tiny_models import ODD, ROUND, edit_json, write_model

SIZES = ODD if DEVICE == "cpu" else ROUND


@pytest.mark.heavy
@pytest.mark.parametrize("variant", ["qwen3-moe", "deepseek-v3", "moonlight", "ouro-gated"])
def test_verify_passes(isobatch, tmp_path, variant):
    folder = write_model(tmp_path, variant, SIZES)
    assert "Passed" in isobatch.run("verify", "--model", folder, "--device", DEVICE).stdout


def test_ouro_answers_a_short_and_a_long_prompt_as_it_does_alone(isobatch, tmp_path):
    folder = write_model(tmp_path, "ouro", SIZES, total_ut_steps=4)
    made_tokenizers.save(folder, vocab_size=SIZES["vocab_size"])
    requests = [
        {"prompt": prompt, "max_tokens": 64, "temperature": 0, "ignore_eos": True}
        for prompt in ("What is 2+2?", "Explain why the sky is blue in one sentence.")
    ]

    def generate(batch):
        results = isobatch.answer("generate", folder, batch, "--device", DEVICE, "--digest")
        return [(result["token_ids"], result["digest"]) for result in results]

    short, long = generate(requests)
    assert len(short[0]) == len(long[0]) == 64
    assert short != long
    assert [short, long] == generate(requests[:1]) + generate(requests[1:])


def quantize(weight, block):
    """FP8 values, their blocks' factors, and the bf16 that they stand for."""
    n_rows, n_columns = weight.shape
    factors = torch.empty(-(-n_rows // block), -(-n_columns // block)).uniform_(0.002, 0.02)
    spread = factors.repeat_interleave(block, 0).repeat_interleave(block, 1)[:n_rows, :n_columns]
    values = (weight.float() / spread).clamp(-448, 448).to(torch.float8_e4m3fn)
    return values, factors, (values.float() * spread).bfloat16()


@pytest.mark.parametrize("block", [128, 24])
def test_an_fp8_checkpoint_gives_the_bits_of_its_copy_in_bf16(isobatch, tmp_path, block):
    torch.manual_seed(block)
    wide = write_model(tmp_path / "bf16", "deepseek-v3", SIZES, n_shared_experts=2)
    narrow = shutil.copytree(wide, tmp_path / "fp8")
    tensors = load_file(narrow / "model.safetensors")
    quantized = {name: tensor.clone() for name, tensor in tensors.items()}
    for name in [name for name in tensors if "_proj" in name]:
        quantized[name], quantized[name + "_scale_inv"], tensors[name] = quantize(
            tensors[name], block
        )
    save_file(tensors, wide / "model.safetensors")
    save_file(quantized, tmp_path / "fp8.safetensors")
    (tmp_path / "fp8.safetensors").replace(narrow / "model.safetensors")
    scheme = dict(quant_method="fp8", fmt="e4m3", activation_scheme="dynamic", scale_fmt="ue8m0")
    edit_json(
        narrow / "config.json", quantization_config=dict(scheme, weight_block_size=[block] * 2)
    )

    texts = accuracy.random_texts(SIZES["vocab_size"], [40])
    expected, actual = (
        accuracy.score(isobatch, f, texts, "--device", DEVICE) for f in (wide, narrow)
    )
    assert actual[0]["top_logprobs"] == expected[0]["top_logprobs"]
