"""Fingerprints and logits that a release gave, which no later one may change.

The folders are made from fixed bytes, so no library's version enters them.
"""

import hashlib
import json
import math
import struct

import pytest

DENSE = dict(
    vocab_size=300,
    hidden_size=16,
    intermediate_size=24,
    num_hidden_layers=1,
    num_attention_heads=2,
    num_key_value_heads=1,
    head_dim=8,
    rms_norm_eps=1e-5,
    rope_theta=10000.0,
    eos_token_id=[1, 2],
    note="é\n/",
)
EXPERTS = dict(DENSE, moe_intermediate_size=8, num_experts_per_tok=2)
CONFIGS = {
    "llama": DENSE,
    "qwen2": DENSE,
    "qwen3": DENSE,
    "qwen3_moe": dict(EXPERTS, num_experts=4),
    "deepseek_v3": dict(
        EXPERTS,
        n_routed_experts=4,
        n_group=2,
        topk_group=1,
        first_k_dense_replace=0,
        q_lora_rank=None,
        kv_lora_rank=8,
        qk_nope_head_dim=4,
        qk_rope_head_dim=4,
        v_head_dim=6,
        num_key_value_heads=2,
    ),
    "ouro": dict(DENSE, total_ut_steps=3, early_exit_threshold=0.7),
    "mamba2": dict(DENSE, num_heads=4, n_groups=1, state_size=8, time_step_limit=[0.0, math.inf]),
    "nemotron_h": dict(
        DENSE,
        hybrid_override_pattern="M",
        mamba_num_heads=4,
        mamba_head_dim=8,
        n_groups=1,
        ssm_state_size=8,
    ),
}


def under(prefix, shapes):
    return {f"{prefix}.{name}": shape for name, shape in shapes.items()}


def weights(**shapes):
    return {f"{name}.weight": shape for name, shape in shapes.items()}


def mlp(width):
    return weights(gate_proj=(width, 16), up_proj=(width, 16), down_proj=(16, width))


def recurrent_shapes():
    mixer = weights(in_proj=(84, 16), conv1d=(48, 1, 4), norm=(32,), out_proj=(16, 32))
    mixer |= {"conv1d.bias": (48,), "A_log": (4,), "D": (4,), "dt_bias": (4,)}
    layer = weights(norm=(16,)) | under("mixer", mixer)
    return under("backbone", weights(embeddings=(300, 16), norm_f=(16,)) | under("layers.0", layer))


def dense_shapes(family):
    stack = weights(embed_tokens=(300, 16), norm=(16,))
    layer = weights(input_layernorm=(16,), post_attention_layernorm=(16,))
    attention = weights(q_proj=(16, 16), k_proj=(8, 16), v_proj=(8, 16), o_proj=(16, 16))
    forward = mlp(24)
    if family == "qwen2":
        attention |= {"q_proj.bias": (16,), "k_proj.bias": (8,), "v_proj.bias": (8,)}
    if family.startswith("qwen3"):
        attention |= weights(q_norm=(8,), k_norm=(8,))
    if "num_experts_per_tok" in CONFIGS[family]:
        forward = weights(gate=(4, 16))
        for expert in range(4):
            forward |= under(f"experts.{expert}", mlp(8))
    if family == "deepseek_v3":
        forward |= under("shared_experts", mlp(8)) | {"gate.e_score_correction_bias": (4,)}
        attention = weights(q_proj=(16, 16), kv_b_proj=(20, 8), o_proj=(16, 12))
        attention |= weights(kv_a_proj_with_mqa=(12, 16), kv_a_layernorm=(8,))
    if family == "ouro":
        layer |= weights(input_layernorm_2=(16,), post_attention_layernorm_2=(16,))
        stack |= under("early_exit_gate", {"weight": (1, 16), "bias": (1,)})
    layer |= under("self_attn", attention) | under("mlp", forward)
    return under("model", stack | under("layers.0", layer))


def write_weights(folder, family):
    shapes = recurrent_shapes() if family in ("mamba2", "nemotron_h") else dense_shapes(family)
    header, data = {}, b""
    for name, shape in (shapes | weights(lm_head=(300, 16))).items():
        noise = hashlib.shake_128(name.encode()).digest(math.prod(shape))
        values = b"".join(struct.pack("<f", (byte - 128) / 256)[2:] for byte in noise)
        offsets = [len(data), len(data) + len(values)]
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": offsets}
        data += values
    text = json.dumps(header).encode()
    (folder / "model.safetensors").write_bytes(struct.pack("<Q", len(text)) + text + data)


def write_tokenizer(folder):
    """27 ids in tokenizer.json, and one more that only its config has."""
    end = {"content": "<|endoftext|>", "special": True}
    file = {
        "pre_tokenizer": {"type": "ByteLevel"},
        "added_tokens": [{"id": 26} | end],
        "model": {"merges": [], "vocab": {chr(ord("a") + i): i for i in range(26)}},
    }
    config = {"added_tokens_decoder": {26: end, 27: {"content": "<think>"}}}
    (folder / "tokenizer.json").write_text(json.dumps(file))
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def observe(isobatch, folder, family, *flags):
    (folder / "config.json").write_text(json.dumps(CONFIGS[family] | {"model_type": family}))
    write_tokenizer(folder)
    write_weights(folder, family)
    request = {"prompt_token_ids": [7 * i % 300 for i in range(70)]}
    (result,) = isobatch.answer("score", folder, [request], "--device", "cpu", "--digest", *flags)
    return result["fingerprint"], result["digest"]


FLAGS = {"file": ["--dtype", "f32"], "random": ["--random-weights"]}
# (family, weights): (fingerprint, digest of the logits)
RELEASED = {
    ("llama", "file"): ("1aebb611120a7bd0e9ab057cfceb2c0a", "ad3ba05ebc2c8c6e"),
    ("llama", "random"): ("64086e5f0dc4abf5678aa88f89d9ee5c", "fbeffa6504609fb6"),
    ("qwen2", "file"): ("141c6f1313418f7bc74707ba5ca1b274", "f1e4621be770b6f5"),
    ("qwen2", "random"): ("0e983bbc5869512265f7a284313ba762", "7071e4f0a0e92171"),
    ("qwen3", "file"): ("fddc1cbd11d24e59fe649727f8e95db1", "6a83fc96b6d4ca7a"),
    ("qwen3", "random"): ("ab8de842356d8cebb163008a9c2c9f89", "5a7e0acb9121442b"),
    ("qwen3_moe", "file"): ("8bba11bd45b5c1eac55e595e6c3c7941", "504efe400c47c4f6"),
    ("qwen3_moe", "random"): ("9031a419e5a849cc1c7f758f786e586f", "e0c63bd4ca5d09ce"),
    ("deepseek_v3", "file"): ("e6c8e4f39d148b1136ba2e898b92260d", "9f0043e7372cee5e"),
    ("deepseek_v3", "random"): ("6e14cc50090a926015a25464acb92af7", "ca28972310ee7a3f"),
    ("ouro", "file"): ("9a30152b0e336491161dd3a5bc2dd9db", "2c8f5067e56d0f2a"),
    ("ouro", "random"): ("6ba8cb06dd45ca48698b04017b195b2e", "f99c6e5c20330847"),
    ("mamba2", "file"): ("489eef11a7179700deb3284d1781057d", "946ab8387d7655fb"),
    ("mamba2", "random"): ("4b672af753fbb9f557ee78fcce222ac4", "1eeb0bed38cf23e1"),
    ("nemotron_h", "file"): ("0877172426f066abb6a151374aeb8dda", "946ab8387d7655fb"),
    ("nemotron_h", "random"): ("df6a639e5aeba2dde1a277204f85d9d5", "1eeb0bed38cf23e1"),
}


@pytest.mark.parametrize("source", FLAGS)
@pytest.mark.parametrize("family", CONFIGS)
def test_a_released_model_keeps_its_fingerprint_and_bits(isobatch, tmp_path, family, source):
    assert observe(isobatch, tmp_path, family, *FLAGS[source]) == RELEASED[family, source]
