"""The configs and folders of Qwen3-MoE, DeepSeek-V3 and Ouro."""

import json
import time

import pytest
import torch
from safetensors.torch import load_file, save_file

from support.tiny_models import edit_json, write_model

REQUEST = '{"prompt_token_ids": [1, 2, 3]}'
SMALL = dict(
    vocab_size=300,
    hidden_size=16,
    intermediate_size=16,
    num_hidden_layers=2,
    num_attention_heads=2,
    moe_intermediate_size=8,
    num_experts_per_tok=2,
)
LLAMA = dict(SMALL, model_type="llama")
OURO = dict(SMALL, model_type="ouro")
QWEN = dict(SMALL, model_type="qwen3_moe", num_experts=4)
DEEPSEEK = dict(SMALL, model_type="deepseek_v3", n_routed_experts=16, first_k_dense_replace=1)
FP8 = dict(quant_method="fp8", weight_block_size=[128, 128])


@pytest.fixture
def score(isobatch, tmp_path):
    def run(config, *flags, status=0):
        if config:
            (tmp_path / "config.json").write_text(json.dumps(config))
        arguments = ("score", "--model", tmp_path, "--device", "cpu", "--input", "-", *flags)
        return isobatch.run(*arguments, stdin=REQUEST, status=status)

    return run


@pytest.mark.parametrize(
    ("config", "words"),
    [
        (
            dict(QWEN, num_experts_per_tok=5),
            "num_experts_per_tok is 5, but must be an integer from 1 to 4",
        ),
        (dict(QWEN, num_experts=513), "num_experts is 513"),
        (dict(QWEN, mlp_only_layers=["0"]), "mlp_only_layers must be a list"),
        (dict(QWEN, num_experts=512, num_hidden_layers=4096), "more than 262144 weights"),
        (dict(DEEPSEEK, n_group=5), "16 experts do not make 5 equal groups"),
        (dict(DEEPSEEK, topk_group=9), "topk_group is 9"),
        (dict(DEEPSEEK, num_experts_per_tok=9), "from 1 to 8"),
        (dict(DEEPSEEK, scoring_func="softmax"), 'scoring_func "softmax" is not supported'),
        (dict(DEEPSEEK, qk_rope_head_dim=7), "qk_rope_head_dim 7 is odd"),
        (dict(DEEPSEEK, q_lora_rank="8"), 'q_lora_rank is "8"'),
        (dict(DEEPSEEK, quantization_config=dict(FP8, quant_method="hqq")), "only with fp8"),
        (dict(DEEPSEEK, quantization_config=dict(FP8, fmt="e5m2")), 'fmt "e5m2" is not supported'),
        (dict(DEEPSEEK, quantization_config=dict(FP8, weight_block_size=[0, 1])), "two sizes"),
        (dict(OURO, total_ut_steps=0), "total_ut_steps is 0"),
        (dict(OURO, early_exit_step=4), "early_exit_step is 4, but must be an integer from 0 to 3"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_config_is_refused_by_name(score, config, words):
    assert words in score(config, "--random-weights", status=1).stderr


@pytest.mark.parametrize("key", ["norm_topk_prob", "rope_interleave"])
def test_a_null_switch_is_off_as_in_transformers(score, key):
    null, off, absent = (
        json.loads(score(DEEPSEEK | more, "--random-weights").stdout)
        for more in ({key: None}, {key: False}, {})
    )
    assert null["logprobs"] == off["logprobs"] != absent["logprobs"]
    assert null["fingerprint"] != absent["fingerprint"]


@pytest.mark.parametrize("flags", [[], ["--random-weights"]])
def test_the_full_deepseek_v3_is_refused_with_the_memory_it_needs(score, flags):
    config = dict(
        model_type="deepseek_v3",
        vocab_size=129280,
        hidden_size=7168,
        intermediate_size=18432,
        num_hidden_layers=61,
        num_attention_heads=128,
        q_lora_rank=1536,
        moe_intermediate_size=2048,
        n_routed_experts=256,
        num_experts_per_tok=8,
        quantization_config=FP8,
    )
    start = time.monotonic()
    assert "the weights need 1342.05 GB of memory" in score(config, *flags, status=1).stderr
    assert time.monotonic() - start < 10


def test_passes_and_the_threshold_are_in_the_fingerprint(score):
    def fingerprint(*flags):
        return json.loads(score(OURO, "--random-weights", *flags).stdout)["fingerprint"]

    assert fingerprint("--passes", 2) == fingerprint("--config", "total_ut_steps=2")
    others = [(), ("--passes", 2), ("--passes", 3), ("--config", "early_exit_threshold=0.5")]
    assert len({fingerprint(*flags) for flags in others}) == len(others)


def test_passes_need_a_model_that_loops(score):
    flags = ("--random-weights", "--passes")
    assert "a llama model does not loop" in score(LLAMA, *flags, 2, status=1).stderr
    assert "passes is 65, but must be from 1 to 64" in score(OURO, *flags, 65, status=1).stderr


def test_a_step_reads_the_chosen_experts_and_every_pass(isobatch, tmp_path):
    def measure(config):
        (tmp_path / "config.json").write_text(json.dumps(config))
        flags = ("--random-weights", "--device", "cpu", "--prompt-tokens", 1, "--new-tokens", 1)
        return json.loads(isobatch.run("bench", "--model", tmp_path, "--json", *flags).stdout)

    sizes = dict(hidden_size=32, moe_intermediate_size=32)
    two, three = (measure(QWEN | sizes | dict(num_experts_per_tok=n)) for n in (2, 3))
    assert three["step_weight_bytes"] - two["step_weight_bytes"] == 2 * (3 * 32 * 32 * 2)
    one, two = (measure(dict(OURO, total_ut_steps=n)) for n in (1, 2))
    head_bytes = one["weight_bytes"] - one["step_weight_bytes"]
    assert two["step_weight_bytes"] == 2 * one["step_weight_bytes"] - head_bytes


def test_a_prediction_layer_and_weights_of_another_type_change_nothing(score, tmp_path):
    write_model(tmp_path, "deepseek-v3", n_shared_experts=2)
    edit_json(tmp_path / "config.json", num_nextn_predict_layers=1)
    expected = json.loads(score(None, "--dtype", "f32").stdout)["logprobs"]
    tensors = {name: t.clone() for name, t in load_file(tmp_path / "model.safetensors").items()}
    tensors["model.layers.2.eh_proj.weight"] = torch.ones(2, 2)
    for matrix in (
        "mlp.experts.5.down_proj",
        "mlp.shared_experts.down_proj",
        "self_attn.kv_b_proj",
    ):
        name = f"model.layers.1.{matrix}.weight"
        tensors[name] = tensors[name].float()
    save_file(tensors, tmp_path / "model.safetensors")
    done = score(None, "--dtype", "f32")
    assert "unused" not in done.stderr
    assert json.loads(done.stdout)["logprobs"] == expected
