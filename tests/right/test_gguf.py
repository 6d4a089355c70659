"""GGUF files with every type mixed, against transformers on their dequantised weights."""

import pytest

from support import accuracy, made_gguf, tiny_models

SIZES = tiny_models.ROUND | dict(
    vocab_size=300, hidden_size=256, intermediate_size=256, num_attention_heads=4
)
TYPES = [*made_gguf.BLOCK_TYPES, "F16", "BF16", "F32"]
CASES = {
    "llama3": {},
    "qwen3-moe": dict(num_experts=4, moe_intermediate_size=256),
    "qwen3.5": dict(head_dim=64, linear_num_value_heads=6),
    "gemma3": dict(head_dim=64, query_pre_attn_scalar=64),
    "gpt-oss": dict(num_local_experts=4),
    "mamba2": {},
}


@pytest.mark.heavy
@pytest.mark.parametrize("variant", CASES)
def test_f32_matches_transformers(isobatch, tmp_path, variant):
    folder = tiny_models.write_model(tmp_path / "model", variant, SIZES, **CASES[variant])
    turn = 3 * list(CASES).index(variant)
    metadata, tensors = made_gguf.describe_model(folder, TYPES[turn:] + TYPES[:turn])
    if variant == "llama3":
        assert {each[0] for each in tensors.values() if isinstance(each, tuple)} == {*TYPES[:-1]}
    first, *_ = made_gguf.write_parts(tmp_path / "model", metadata, tensors, 3)
    results = accuracy.score(isobatch, first, accuracy.random_texts(300, (2, 80)), "--dtype", "f32")
    assert accuracy.worst_error(results, folder) < 1e-3
