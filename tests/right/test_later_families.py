"""What is particular to each later family: its traps, and the forms that its files take."""

import json
import math
import re
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from support import accuracy
from support.tiny_models import (
    GEMMA3_ROPE,
    MINISTRAL3_ROPE,
    ODD,
    WRAPPERS,
    YARN_ROPE,
    edit_json,
    family_sizes,
    load_reference,
    write_model,
)

TEXTS = accuracy.random_texts(ODD["vocab_size"], [100])
SHAPES = Path(__file__).resolve().parents[3] / "shared/shapes"
WHOLE_ROTARY = dict(rope_type="default", partial_rotary_factor=1.0)
KEY_WIDTH = family_sizes("qwen3_5_text", ODD)["linear_key_head_dim"]


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """Gives the folder of a variant, written once."""
    root = tmp_path_factory.mktemp("originals")
    return lambda variant: (
        root / variant if (root / variant).exists() else write_model(root / variant, variant)
    )


def score(isobatch, folder, *flags):
    return accuracy.score(isobatch, folder, TEXTS, "--dtype", "f32", *flags)


def rewrite(folder, change):
    """`change` gives the new tensors from the old."""
    old = {name: one.clone() for name, one in load_file(folder / "model.safetensors").items()}
    new = {
        name: one.clone(memory_format=torch.contiguous_format) for name, one in change(old).items()
    }
    (folder / "model.safetensors").unlink()
    save_file(new, folder / "model.safetensors")


def with_keys(**keys):
    return lambda folder: edit_json(folder / "config.json", **keys)


def with_tensors(pattern, change):
    def change_all(tensors):
        names = [name for name in tensors if re.search(pattern, name)]
        assert names
        return tensors | {name: change(tensors[name]) for name in names}

    return lambda folder: rewrite(folder, change_all)


def regroup(n_groups, dim=0):
    """[groups][rest] becomes [rest][groups]."""
    return lambda x: x.unflatten(dim, (n_groups, -1)).transpose(dim, dim + 1).flatten(dim, dim + 1)


def regroup_heads(n_parts, width):
    """[parts][heads][width] becomes [heads][parts][width]."""
    return lambda x: x.unflatten(0, (n_parts, -1, width)).transpose(0, 1).flatten(0, 2)


def swap_halves(dim):
    return lambda x: x.roll(x.shape[dim] // 2, dim)


def swap_key_heads(x):
    """The queries and keys of Qwen3.5's two key heads."""
    n_rows = 4 * KEY_WIDTH
    return torch.cat([x[:n_rows].unflatten(0, (2, 2, -1)).flip(1).flatten(0, 2), x[n_rows:]])


def gemma4_rope(**full):
    return with_keys(
        rope_parameters=dict(
            sliding_attention=dict(rope_type="default", rope_theta=1e4),
            full_attention=dict(rope_theta=1e6, partial_rotary_factor=0.25) | full,
        )
    )


# Each makes isobatch compute what an engine that fell into the trap would.
TRAPS = {
    "qwen3.5: gains are 1 + w": ("qwen3.5", with_tensors("layernorm", lambda w: w - 1)),
    "qwen3.5: but not the gated norm's": ("qwen3.5", with_tensors("attn.norm", lambda w: w + 1)),
    "qwen3.5: gates by head": ("qwen3.5", with_tensors("q_proj", regroup_heads(2, 256))),
    "qwen3.5: partial rotary": ("qwen3.5", with_keys(rope_parameters=WHOLE_ROTARY)),
    "qwen3.5: a value head's key head": (
        "qwen3.5",
        with_tensors("in_proj_qkv|conv1d", swap_key_heads),
    ),
    "qwen3.5: A_log is a logarithm": ("qwen3.5", with_tensors("A_log", lambda w: w.abs().log())),
    "qwen3.5: the shared expert's gate": (
        "qwen3.5-moe",
        with_tensors("shared_expert_gate", torch.zeros_like),
    ),
    "qwen3-next: renormalising": ("qwen3-next", with_keys(norm_topk_prob=False)),
    "qwen3-next: grouped by key head": ("qwen3-next", with_tensors("in_proj_ba", regroup(2))),
    "lfm2: B, C, x": ("lfm2", with_tensors("conv.in_proj", lambda w: w.roll(len(w) // 3, 0))),
    "lfm2: the final norm": ("lfm2", with_tensors("embedding_norm", torch.ones_like)),
    "lfm2: expert_bias chooses": ("lfm2-moe", with_tensors("expert_bias", torch.zeros_like)),
    "gemma2: the scores' cap": ("gemma2", with_keys(attn_logit_softcapping=None)),
    "gemma2: the logits' cap": ("gemma2", with_keys(final_logit_softcapping=None)),
    "gemma2: query_pre_attn_scalar": ("gemma2", with_keys(query_pre_attn_scalar=22)),
    "gemma2: a window one too long": ("gemma2", with_keys(sliding_window=22)),
    "gemma3: gains are 1 + w": ("gemma3", with_tensors("norm", lambda w: w - 1)),
    "gemma3: scaled embeddings": ("gemma3", with_tensors("embed", lambda w: w / 78**0.5)),
    "gemma3: scaling only for full layers": (
        "gemma3",
        with_keys(
            rope_parameters=GEMMA3_ROPE
            | dict(sliding_attention=dict(rope_type="linear", rope_theta=1e3, factor=8.0))
        ),
    ),
    "gemma4: gains are plain": ("gemma4", with_tensors("norm", lambda w: w + 1)),
    "gemma4: the scale is 1": ("gemma4", with_tensors("q_norm", lambda w: w / len(w) ** 0.5)),
    "gemma4: layer_scalar": ("gemma4", with_tensors("layer_scalar", torch.ones_like)),
    "gemma4: proportional rotary": ("gemma4", gemma4_rope(rope_type="default")),
    "gemma4: per_expert_scale": ("gemma4-moe", with_tensors("per_expert", torch.ones_like)),
    "gemma4: the router's own norm": ("gemma4-moe", with_tensors("router.scale", torch.ones_like)),
    "gemma4: gates come first": ("gemma4-moe", with_tensors("gate_up_proj", swap_halves(1))),
    "gemma4: per-layer embeddings": (
        "gemma4-shared",
        with_tensors("embed_tokens_per_layer", torch.zeros_like),
    ),
    "gpt-oss: sinks": ("gpt-oss", with_tensors("sinks", lambda w: w - 50)),
    "gpt-oss: unscaled sinks": ("gpt-oss", with_tensors("sinks", lambda w: w / 22**0.5)),
    "gpt-oss: YaRN is not truncated": ("gpt-oss", with_keys(rope_parameters=YARN_ROPE)),
    "gpt-oss: gates alternate": ("gpt-oss", with_tensors("gate_up_proj$", regroup(2, dim=2))),
    "gpt-oss: the router's bias": ("gpt-oss", with_tensors("router.bias", torch.zeros_like)),
    "gpt-oss: the experts' biases": ("gpt-oss", with_tensors("down_proj_bias", torch.zeros_like)),
    "mistral: the window": ("mistral", with_keys(sliding_window=None)),
    "ministral3: queries grow": (
        "ministral3",
        with_keys(rope_parameters=MINISTRAL3_ROPE | dict(llama_4_scaling_beta=0)),
    ),
    "ministral3: no mscale squared": (
        "ministral3",
        with_tensors("q_proj", lambda w: w * (0.1 * math.log(16) + 1) ** 2),
    ),
    "phi3: partial rotary": (
        "phi3",
        with_keys(rope_parameters=WHOLE_ROTARY),
    ),
    "phi3: gates come first": ("phi3", with_tensors("gate_up_proj", swap_halves(0))),
    "olmo2: a gain for every head": (
        "olmo2",
        with_tensors("[qk]_norm", lambda w: w[:22].repeat(len(w) // 22)),
    ),
    "olmo3: YaRN only for full layers": (
        "olmo3",
        with_keys(rope_parameters=dict(full_attention=YARN_ROPE, sliding_attention=YARN_ROPE)),
    ),
    "smollm3: 1 means rotary": ("smollm3", with_keys(no_rope_layers=[0, 1])),
    "granite: the scale is replaced": ("granite", with_keys(attention_multiplier=0.1 / 22**0.5)),
    "granite: embedding_multiplier": ("granite", with_keys(embedding_multiplier=1)),
    "granite: residual_multiplier": ("granite-hybrid", with_keys(residual_multiplier=1)),
    "granite: logits_scaling divides": ("granite", with_keys(logits_scaling=1 / 0.6)),
    "granite: no rotary": ("granite-hybrid", with_keys(position_embedding_type="rope")),
    "glm4: half rotary": (
        "glm4-moe",
        with_keys(rope_parameters=WHOLE_ROTARY),
    ),
    "nemotron-3: the shared expert": (
        "nemotron-3",
        with_tensors("shared_experts.down", swap_halves(1)),
    ),
    "gpt2: matrices are transposed": ("gpt2", with_tensors("attn.c_proj.weight", torch.t)),
    "gpt2: learned positions": ("gpt2", with_tensors("wpe", lambda w: w.roll(1, 0))),
    "pythia: parallel branches": ("pythia", with_keys(use_parallel_residual=False)),
    "pythia: grouped by head": (
        "pythia",
        with_tensors(
            "query_key_value", lambda w: w.unflatten(0, (3, 3, -1)).transpose(0, 1).flatten(0, 2)
        ),
    ),
}


@pytest.mark.parametrize("trap", TRAPS)
def test_a_trap_misses_the_tolerance(isobatch, original, tmp_path, trap):
    variant, spoil = TRAPS[trap]
    wrong = shutil.copytree(original(variant), tmp_path / "wrong")
    spoil(wrong)
    assert accuracy.worst_error(score(isobatch, wrong), original(variant)) > 0.01


def renamed(pattern, replacement):
    return lambda tensors: {re.sub(pattern, replacement, k): one for k, one in tensors.items()}


def assert_same_results(isobatch, folder, expected_folder, *flags, same_fingerprint=True):
    request = json.dumps({"prompt_token_ids": TEXTS[0]})
    found, expected = (
        isobatch.run("score", "--model", one, "--input", "-", *flags, stdin=request)
        for one in (folder, expected_folder)
    )
    assert "unused" not in found.stderr
    keys = ["logprobs", "fingerprint"] if same_fingerprint else ["logprobs"]
    assert [json.loads(found.stdout)[key] for key in keys] == [
        json.loads(expected.stdout)[key] for key in keys
    ]


@pytest.mark.parametrize(
    "variant",
    [
        "qwen3-moe",
        "deepseek-v3",
        "mixtral",
        "granite-hybrid",
        "nemotron-3",
        "pythia",
        "qwen3.5-moe",
    ],
)
def test_tensors_as_transformers_holds_them_are_the_same_model(
    isobatch, original, tmp_path, variant
):
    folder = shutil.copytree(original(variant), tmp_path / "held")
    held = load_reference(folder, torch.bfloat16).state_dict()
    rewrite(folder, lambda _: {name: one.bfloat16() for name, one in held.items()})
    assert_same_results(isobatch, folder, original(variant))


def test_gpt2_loads_under_its_published_names(isobatch, original, tmp_path):
    folder = shutil.copytree(original("gpt2"), tmp_path / "published")
    rewrite(folder, renamed("^transformer.", ""))
    rewrite(folder, lambda tensors: tensors | {"h.0.attn.bias": torch.ones(1, 1, 4, 4)})
    assert_same_results(isobatch, folder, original("gpt2"))


@pytest.mark.parametrize(
    ("variant", "remove", "keys"),
    [
        ("deepseek-v3", [], dict(model_type="kimi_k2")),
        (
            "gemma3",
            ["layer_types", "rope_parameters"],
            dict(
                sliding_window_pattern=2,
                rope_local_base_freq=1e3,
                rope_scaling=dict(rope_type="linear", factor=8.0),
                attn_logit_softcapping=1.0,
            ),
        ),
        ("gemma4", ["per_layer_config"], dict(num_global_key_value_heads=1)),
        (
            "olmo3",
            ["rope_parameters"],
            dict(
                rope_theta=1e4,
                rope_scaling={k: v for k, v in YARN_ROPE.items() if k != "rope_theta"},
            ),
        ),
        ("gpt-oss", ["layer_types"], dict(swiglu_limit=1.0, hidden_act="relu")),
        ("pythia", ["rope_parameters"], dict(rotary_pct=0.5, rotary_emb_base=10000)),
        ("qwen3.5", ["layer_types"], dict(full_attention_interval=2)),
        ("lfm2", ["layer_types"], dict(full_attn_idxs=[1])),
        ("smollm3", ["no_rope_layers"], dict(no_rope_layer_interval=2)),
        ("granite-hybrid", [], dict(layer_types=["mamba", "attention"])),
    ],
)
def test_a_config_as_published_gives_the_same_results(
    isobatch, original, tmp_path, variant, remove, keys
):
    folder = shutil.copytree(original(variant), tmp_path / "published")
    edit_json(folder / "config.json", remove, **keys)
    assert_same_results(isobatch, folder, original(variant), same_fingerprint=False)


@pytest.mark.parametrize(
    ("variant", "remove", "keys"),
    [
        ("gemma4", [], dict(rope_parameters=None)),
        ("gemma4", ["rope_parameters"], dict(rope_theta=50.0)),
        ("gpt-oss", [], dict(rope_parameters=None)),
        ("ministral3", [], dict(original_max_position_embeddings=32)),
        ("olmo3", [], dict(original_max_position_embeddings=32)),
        ("lfm2", [], dict(tie_word_embeddings=False, tie_embedding=True)),
        ("granite-hybrid", [], dict(attention_multiplier=None)),
        ("granite-hybrid", [], dict(mamba_conv_bias=None)),
        ("gpt2", ["n_head"], dict(num_attention_heads=3)),
        ("gpt2", ["n_embd", "n_positions"], dict(hidden_size=72, max_position_embeddings=1024)),
    ],
)
def test_a_rare_spelling_means_what_it_does_to_transformers(
    isobatch, original, tmp_path, variant, remove, keys
):
    folder = shutil.copytree(original(variant), tmp_path / "rare")
    if "tie_embedding" in keys:
        rewrite(folder, lambda tensors: {k: v for k, v in tensors.items() if "lm_head" not in k})
    edit_json(folder / "config.json", remove, **keys)
    assert accuracy.worst_error(score(isobatch, folder), folder) < 1e-3


@pytest.mark.heavy
def test_mistral_has_a_window_unless_it_says_otherwise(isobatch, tmp_path):
    folder = write_model(tmp_path, "mistral", max_position_embeddings=8192)
    edit_json(folder / "config.json", ["sliding_window"])
    text = accuracy.random_texts(ODD["vocab_size"], [4200])

    def last_logprob(*flags):
        (result,) = isobatch.answer("score", folder, [{"prompt_token_ids": text[0]}], *flags)
        return result["logprobs"][-1]

    assert last_logprob() == last_logprob("--config", "sliding_window=4096")
    assert last_logprob() != last_logprob("--config", "sliding_window=null")


@pytest.mark.parametrize("variant", WRAPPERS)
def test_a_multimodal_model_runs_its_text_part(isobatch, tmp_path, variant):
    keys = dict(final_logit_softcapping=None) if variant == "gemma3" else dict(pad_token_id=0)
    saved = write_model(tmp_path / "saved", variant, wrapped=True, **keys)
    assert accuracy.worst_error(score(isobatch, saved), saved) < 1e-3
    for index, prefix in enumerate(["model.language_model.", "language_model.model."]):
        folder = shutil.copytree(saved, tmp_path / str(index))
        rewrite(folder, renamed(r"^(model\.)?language_model\.(model\.)?(?!lm_head)", prefix))
        assert_same_results(isobatch, folder, saved)


def test_a_shard_without_text_is_not_opened(isobatch, tmp_path):
    folder = write_model(tmp_path, "ministral3", max_shard_size="10KB", wrapped=True)
    expected = score(isobatch, folder)
    shards = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
    needed = {shard for name, shard in shards.items() if re.search("language_model|lm_head", name)}
    assert set(shards.values()) - needed
    for shard in set(shards.values()) - needed:
        (folder / shard).unlink()
    assert score(isobatch, folder) == expected


def test_mxfp4_in_f32_gives_the_bits_of_its_widened_copy(isobatch, tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    wide = write_model(tmp_path / "wide", "gpt-oss", hidden_size=96, intermediate_size=64)
    narrow = shutil.copytree(wide, tmp_path / "narrow")
    generator = torch.Generator().manual_seed(0)
    packed, widened = {}, {}
    for name, tensor in load_file(wide / "model.safetensors").items():
        if name.endswith("_proj"):
            n_experts, n_inputs, n_outputs = tensor.shape
            shape = n_experts, n_outputs, n_inputs // 32
            blocks = torch.randint(256, (*shape, 16), generator=generator, dtype=torch.uint8)
            scales = torch.randint(120, 124, shape, generator=generator, dtype=torch.uint8)
            packed |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
            widened[name] = convert_moe_packed_tensors(blocks, scales)
    rewrite(wide, lambda tensors: tensors | widened)
    rewrite(narrow, lambda tensors: {k: v for k, v in tensors.items() if k not in widened} | packed)
    edit_json(narrow / "config.json", quantization_config=dict(quant_method="mxfp4"))
    assert_same_results(isobatch, narrow, wide, "--dtype", "f32", same_fingerprint=False)

    assert "Passed" in isobatch.run("verify", "--model", narrow, "--threads", 1).stdout

    with_tensors("0.mlp.experts.down_proj_scales", lambda scales: scales | 255)(narrow)
    done = isobatch.run("score", "--model", narrow, "--input", "-", status=1)
    assert "down_proj.weight has the scale nan" in done.stderr

    with_tensors("0.mlp.experts.down_proj_scales", lambda scales: scales[1:])(narrow)
    done = isobatch.run("score", "--model", narrow, "--input", "-", status=1)
    assert "down_proj_blocks is MXFP4" in done.stderr


def test_fp8_with_a_scale_for_each_matrix_gives_the_bits_of_its_copy(isobatch, original, tmp_path):
    wide, narrow = (shutil.copytree(original("ministral3"), tmp_path / name) for name in "ab")
    packed, widened = {}, {}
    for name, tensor in load_file(wide / "model.safetensors").items():
        if "_proj" in name:
            scale = (tensor.abs().max() / 400).bfloat16()
            packed[name] = (tensor / scale).to(torch.float8_e4m3fn)
            packed[f"{name}_scale_inv"] = packed[name.replace("weight", "activation_scale")] = scale
            widened[name] = (packed[name].float() * scale.float()).bfloat16()
    rewrite(wide, lambda tensors: tensors | widened)
    rewrite(narrow, lambda tensors: tensors | packed)
    scheme = dict(quant_method="fp8", activation_scheme="static", weight_block_size=None)
    edit_json(narrow / "config.json", quantization_config=scheme)
    assert_same_results(isobatch, narrow, wide, same_fingerprint=False)


def test_longrope_takes_its_factors_from_the_context(isobatch, tmp_path):
    rope = dict(
        rope_type="longrope",
        short_factor=[1 + i / 50 for i in range(36)],
        long_factor=[1 + i / 2 for i in range(36)],
    )
    folder = write_model(
        tmp_path,
        "phi3",
        head_dim=96,
        hidden_size=576,
        rope_parameters=rope,
        original_max_position_embeddings=64,
    )
    (whole,) = score(isobatch, folder)
    assert accuracy.worst_error([whole], folder) < 1e-3
    start = [TEXTS[0][:50]]
    (alone,) = accuracy.score(isobatch, folder, start, "--dtype", "f32")
    assert alone["logprobs"] == whole["logprobs"][:50]
    short = accuracy.score(isobatch, folder, start, "--dtype", "f32", "--max-model-len", 64)
    assert accuracy.worst_error(short, folder) < 1e-3 < accuracy.worst_error([alone], folder)
    assert short[0]["fingerprint"] != alone["fingerprint"]


def test_gemmas_embedding_scale_is_rounded_to_the_dtype(isobatch, tmp_path):
    """The root of 78 is 8.8125 in bf16. Without branches, the final norm's epsilon shows it."""
    folder = write_model(tmp_path, "gemma2", rms_norm_eps=1.0, final_logit_softcapping=None)
    with_tensors("post_.*norm", lambda w: torch.full_like(w, -1))(folder)
    with_tensors("embed", lambda w: w / 8)(folder)
    with_tensors(r"model\.norm", lambda w: w * 0 + 63)(folder)
    results = accuracy.score(isobatch, folder, TEXTS, "--dtype", "bf16", "--device", "cpu")
    comparison, errors = accuracy.Comparison(results), {}
    for scale in (8.8125, 78**0.5):
        model = load_reference(folder)
        model.model.embed_tokens.embed_scale.fill_(scale)
        logprobs = model(torch.tensor(TEXTS)).logits[0, :-1].log_softmax(-1)
        errors[scale] = (
            logprobs.gather(1, comparison.tokens[0]).flatten() - comparison.ours
        ).mean()
    assert abs(errors[8.8125]) < abs(errors[78**0.5]) / 3


@pytest.mark.parametrize(
    ("variant", "keys", "words"),
    [
        ("gemma3", dict(use_bidirectional_attention=True), "use_bidirectional_attention"),
        ("gemma3", dict(layer_types=["chunked_attention"] * 2), 'layer_types "chunked_attention"'),
        ("gemma3", dict(layer_types=["full_attention"]), "an entry for layer 1"),
        ("gemma2", dict(hidden_activation="gelu"), "hidden_activation"),
        ("gemma4", dict(use_bidirectional_attention="all"), "use_bidirectional_attention"),
        ("gemma4", dict(num_kv_shared_layers=1), "no cache for layer 1"),
        ("gemma4", dict(per_layer_config={"1": {"sliding_window": 3}}), "sliding_window"),
        ("gemma4-shared", dict(vocab_size_per_layer_input=5), "vocab_size_per_layer_input"),
        ("mistral", dict(layer_types=["full_attention"] * 2), "layer_types"),
        ("granite-hybrid", dict(mamba_n_groups=2), "mamba_n_groups"),
        ("granite-hybrid", dict(shared_intermediate_size=100), "shared_intermediate_size 100"),
        ("phi3", dict(rope_parameters=dict(rope_type="longrope", long_factor=[1])), "_factor must"),
        ("phi3", dict(rope_parameters=dict(partial_rotary_factor=0.1)), "partial_rotary_factor"),
        ("gpt2", dict(scale_attn_by_inverse_layer_idx=True), "scale_attn_by_inverse_layer_idx"),
        ("gpt2", dict(activation_function="relu"), "activation_function"),
        *((one, dict(is_causal=False), "is_causal") for one in ("gemma4", "gpt2", "pythia")),
        ("nemotron-3", dict(is_causal=False), "is_causal"),
    ],
)
def test_what_we_lack_is_refused_from_the_config(
    isobatch, original, tmp_path, variant, keys, words
):
    shutil.copy(original(variant) / "config.json", tmp_path)
    edit_json(tmp_path / "config.json", **keys)
    assert words in isobatch.run("score", "--model", tmp_path, "--input", "-", status=1).stderr


def real_shapes():
    """Each with the keys that cut it to a few layers, which still has every kind."""
    cuts = {
        "gemma-4-E2B": dict(num_hidden_layers=7, num_kv_shared_layers=2),
        "Nemotron-3-Nano-30B-A3B": dict(num_hidden_layers=6, n_routed_experts=8),
        "granite-4.0-h-tiny": dict(num_hidden_layers=6),
        "Mixtral-8x7B": dict(num_hidden_layers=1, num_local_experts=2),
        "GLM-4.5-Air": dict(n_routed_experts=8),
        "gpt-oss-20b": dict(num_local_experts=4),
        "Qwen3.5-9B": dict(num_hidden_layers=4),
        "Qwen3.6-35B-A3B": dict(num_hidden_layers=4, num_experts=16),
        "Qwen3-Next-80B-A3B": dict(num_hidden_layers=4, num_experts=16),
        "LFM2-1.2B": dict(num_hidden_layers=3),
    }
    others = [
        *("GLM-4.7-Flash", "Mistral-7B-v0.3", "OLMo-2-7B", "Olmo-3.1-32B", "Phi-4-mini", "phi-4"),
        *("gemma-3-1b", "gemma-3-4b", "gemma-4-26B-A4B", "gemma-4-31B", "gpt2", "granite-4-8b"),
        *("SmolLM3-3B", "pythia-6.9b", "Devstral-Small-2-24B"),
    ]
    return [*cuts.items(), *((name, {}) for name in others)]


@pytest.mark.slow
@pytest.mark.skipif(not SHAPES.exists(), reason="the configs of real models are absent")
@pytest.mark.parametrize(("name", "cut"), real_shapes())
def test_a_real_shape_runs(isobatch, name, cut):
    small = {} if name == "gpt2" else dict(vocab_size=1024, vocab_size_per_layer_input=1024)
    keys = dict(num_hidden_layers=2) | small | cut
    flags = [
        word for key, value in keys.items() for word in ("--config", f"{key}={json.dumps(value)}")
    ]
    request = {"prompt_token_ids": [1, 2, 3]}
    (result,) = isobatch.answer("score", SHAPES / name, [request], "--random-weights", *flags)
    assert all(-math.inf < value < 0 for value in result["logprobs"][1:])
