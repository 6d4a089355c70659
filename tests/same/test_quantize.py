"""--quantize, against the gguf package's and PyTorch's own rounding, on $ISOBATCH_TEST_DEVICE."""

import shutil

import gguf
import pytest
import torch
from safetensors.torch import load_file, save_file

from support import accuracy
from support.device import DEVICE
from support.tiny_models import LATER_VARIANTS, ODD, ROUND, VARIANTS, write_model

TEXTS = accuracy.random_texts(ROUND["vocab_size"], [40])


def round_matrix(weight, scheme):
    if scheme == "fp8":
        scales = weight.abs().amax(-1, keepdim=True) / 448
        return ((weight / scales).to(torch.float8_e4m3fn).float() * scales).bfloat16().float()
    kind = gguf.GGMLQuantizationType[scheme.upper()]
    return torch.from_numpy(gguf.dequantize(gguf.quantize(weight.numpy(), kind), kind))


def write_rounded(folder, copy, scheme):
    tensors = load_file(folder / "model.safetensors")
    for name, weight in tensors.items():
        tensors[name] = weight = weight.float()
        if weight.ndim > 1 and not name.endswith("mlp.gate.weight"):
            is_vocabulary = "embed_tokens" in name or "lm_head" in name
            own = "q8_0" if is_vocabulary and scheme != "fp8" else scheme
            tensors[name] = round_matrix(weight, own)
    save_file(tensors, shutil.copytree(folder, copy) / "model.safetensors")
    return copy


def scores(isobatch, folder, *flags):
    return accuracy.score(isobatch, folder, TEXTS, "--device", DEVICE, *flags)[0]


@pytest.mark.parametrize(
    ("variant", "scheme"),
    [("llama3", "q4_0"), ("llama3", "fp8"), ("qwen3-moe", "q8_0"), ("qwen3-moe", "mxfp4")],
)
def test_it_gives_the_bits_of_a_copy_that_others_rounded(isobatch, tmp_path, variant, scheme):
    folder = write_model(tmp_path / "plain", variant, ROUND)
    copy = write_rounded(folder, tmp_path / "rounded", scheme)
    dtype = ("--dtype", "f32" if DEVICE == "cpu" else "bf16")
    ours = scores(isobatch, folder, "--quantize", scheme, *dtype)
    assert ours["top_logprobs"] == scores(isobatch, copy, *dtype)["top_logprobs"]
    plain = scores(isobatch, folder, *dtype)
    assert ours["logprobs"] != plain["logprobs"]
    assert ours["fingerprint"] != plain["fingerprint"]


# Between them these have experts, shared ones, a latent, and transposed and cut matrices.
QUICK = ("deepseek-v3", "gpt2")
ALL = [
    pytest.param(one, marks=() if one in QUICK else pytest.mark.slow)
    for one in VARIANTS | LATER_VARIANTS
]


@pytest.mark.skipif(DEVICE != "cpu", reason="f32 is only on the CPU")
@pytest.mark.parametrize("variant", ALL)
def test_the_fast_path_of_q8_0_is_as_near_to_exact_as_bf16_is(isobatch, tmp_path, variant):
    folder = write_model(tmp_path, variant, ROUND)

    def error(*flags):
        fast, exact = (scores(isobatch, folder, *flags, "--dtype", d) for d in ("bf16", "f32"))
        return (
            (torch.tensor(fast["logprobs"][1:]) - torch.tensor(exact["logprobs"][1:]))
            .abs()
            .median()
        )

    assert 0 < error("--quantize", "q8_0") <= 1.5 * error()


@pytest.mark.heavy
@pytest.mark.parametrize("variant", ALL)
def test_verify_passes(isobatch, tmp_path, variant):
    folder = write_model(tmp_path, variant, ROUND)
    flags = ("--model", folder, "--device", DEVICE, "--quantize", "q4_0")
    assert "Passed" in isobatch.run("verify", *flags).stdout


def test_random_weights_are_the_plain_ones_rounded(isobatch, tmp_path):
    folder = write_model(tmp_path, "llama3", ROUND)
    schemes = [(), *(("--quantize", scheme) for scheme in ("q8_0", "fp8", "q4_0"))]
    results = [scores(isobatch, folder, "--random-weights", *flags) for flags in schemes]
    assert len({result["fingerprint"] for result in results}) == 4
    plain, *others = (torch.tensor(result["logprobs"][1:]) for result in results)
    q8_0, fp8, q4_0 = ((other - plain).abs().mean() for other in others)
    assert 0 < 2 * q8_0 < fp8 < q4_0 < 0.5


def test_a_model_with_no_whole_blocks_is_refused(isobatch, tmp_path):
    flags = ("--model", write_model(tmp_path, "llama3", ODD), "--quantize", "q8_0")
    assert "a multiple of 32 columns" in isobatch.run("verify", *flags, status=1).stderr
