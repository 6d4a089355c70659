"""Files that llama.cpp's own script and quantiser make, against transformers on their weights."""

import json

import pytest

from support import accuracy, llama_cpp, tiny_models

pytestmark = [pytest.mark.slow, pytest.mark.heavy]

# Rows of 256 and 512 take the K types, and those of 320 fall back to others.
SIZES = tiny_models.ROUND | dict(vocab_size=1008, hidden_size=256, num_attention_heads=4)
LONGROPE = dict(
    rope_type="longrope",
    short_factor=[1 + i / 20 for i in range(24)],
    long_factor=[1 + i / 2 for i in range(24)],
)
PHI3 = dict(head_dim=64, original_max_position_embeddings=256)
SLIDES, FULL = "sliding_attention", "full_attention"
GEMMA3 = dict(num_hidden_layers=7, layer_types=[*5 * [SLIDES], FULL, SLIDES], head_dim=64)
MIXED = dict(layer_types=["linear_attention", FULL], linear_num_value_heads=6)

# name: (variant, what the file can say of it, the recipe, flags of the script)
CASES = {
    "llama3": ("llama3", {}, "Q4_K_M"),
    "llama-biased": ("llama-biased", {}, "Q5_K_M"),
    "llama-fused": ("llama-biased", {}, "Q3_K_M", "--fuse-qkv"),
    "mistral": ("mistral", dict(sliding_window=None), "Q2_K"),
    "ministral3": ("ministral3", dict(max_position_embeddings=1024), "Q4_0"),
    "mixtral": ("mixtral", {}, "Q4_1"),
    "smollm3": ("smollm3", {}, "Q5_0"),
    "qwen2": ("qwen2-yarn", {}, "IQ4_XS"),
    "qwen3": ("qwen3", {}, "Q6_K"),
    "qwen3-moe": ("qwen3-moe", dict(moe_intermediate_size=256), "Q4_K_M"),
    "qwen3.5-moe-fused": ("qwen3.5-moe", {}, "IQ4_NL", "--no-mtp", "--fuse-gate-up-exps"),
    "qwen3.5": ("qwen3.5", MIXED, "Q4_K_M", "--no-mtp"),
    "qwen3.5-fused": ("qwen3.5", dict(linear_num_value_heads=2), "Q8_0", "--no-mtp", "--fuse-qkv"),
    "qwen3.5-moe": ("qwen3.5-moe", MIXED, "Q4_K_M", "--no-mtp"),
    "gemma2": ("gemma2", dict(query_pre_attn_scalar=64), "Q5_1"),
    "gemma3": ("gemma3", GEMMA3 | dict(query_pre_attn_scalar=64), "Q4_K_M"),
    "gemma4": ("gemma4", {}, "Q4_K_M"),
    "gemma4-moe": ("gemma4-moe", {}, "Q4_K_M"),
    "gemma4-shared": ("gemma4-shared", dict(vocab_size_per_layer_input=1008), "Q4_K_M"),
    "gpt-oss": ("gpt-oss", {}, "MXFP4_MOE"),
    "phi3": ("phi3", PHI3, "Q4_K_M"),
    "phi3-longrope": ("phi3", PHI3 | dict(rope_parameters=LONGROPE), "Q8_0"),
    "mamba2": ("mamba2", {}, "Q4_K_M"),
}


@pytest.mark.parametrize("case", CASES)
def test_each_architecture(isobatch, tmp_path, case):
    llama_cpp.source()
    variant, keys, recipe, *flags = CASES[case]
    folder = tiny_models.write_model(tmp_path / "model", variant, SIZES, **keys)
    if variant.startswith("gemma"):  # the script counts the tokens
        vocabulary = {"model": {"vocab": list(range(SIZES["vocab_size"]))}, "added_tokens": []}
        (folder / "tokenizer.json").write_text(json.dumps(vocabulary))
    tracer = llama_cpp.Tracer(folder)
    exact = tmp_path / "model.gguf"
    llama_cpp.convert(folder, exact, "--outtype", "f32", *flags, tokenizer=False)
    # transformers takes LongRoPE's long factors only past the original context.
    texts = accuracy.random_texts(SIZES["vocab_size"], (300,) if "longrope" in case else (2, 300))

    def assert_matches(path):
        error = accuracy.worst_error(
            accuracy.score(isobatch, path, texts, "--dtype", "f32"), folder
        )
        print(f"{path.name}: largest error {error:.2g}")
        assert error < 1e-3

    assert_matches(exact)
    quantised = llama_cpp.quantize(exact, recipe)
    types = tracer.dequantise(exact, quantised)
    print(*sorted(types))
    assert types - {"F16", "BF16"}
    assert_matches(quantised)
    parts = llama_cpp.split(quantised, 3)
    assert accuracy.score(isobatch, parts, texts) == accuracy.score(isobatch, quantised, texts)


@pytest.mark.parametrize("recipe", ["Q8_0", "Q4_K_M"])
def test_a_real_model_chats_from_the_file_alone(isobatch, real_model, tmp_path, recipe):
    converted = llama_cpp.convert(real_model, tmp_path / "model.gguf", "--outtype", "bf16")
    path = llama_cpp.quantize(converted, recipe)
    question = {"messages": [{"role": "user", "content": "What is the capital of France?"}]}
    requests = [question, {"prompt": "It's 12345 fishes,  e\u0301 🦀 漢字\r\n<|im_end|>"}]
    assert isobatch.answer("tokenize", path, requests) == isobatch.answer(
        "tokenize", real_model, requests
    )
    ours, folders = (
        isobatch.answer("generate", model, [question], "--temperature", 0)[0]
        for model in (path, real_model)
    )
    assert "Paris" in ours["text"]
    assert (ours["token_ids"], ours["finish_reason"]) == (folders["token_ids"], "stop")
