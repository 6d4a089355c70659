"""Small random models of each family, made by transformers and saved as it publishes them.

The weights are scaled so that every part matters: attention is peaked, gains differ from one and
biases from zero. A wrong rotary or a dropped bias then misses any tolerance.
"""

import json

import torch
import transformers

# Sizes that are multiples of nothing, and sizes that the GPU's kernels take.
ODD = dict(
    vocab_size=331,
    hidden_size=78,
    intermediate_size=133,
    num_attention_heads=6,
    num_key_value_heads=2,
    head_dim=22,
)
ROUND = dict(
    vocab_size=1001,
    hidden_size=192,
    intermediate_size=320,
    num_attention_heads=6,
    num_key_value_heads=2,
    head_dim=64,
)

LLAMA3_ROPE = dict(
    rope_type="llama3",
    rope_theta=500000.0,
    factor=8.0,
    low_freq_factor=1.0,
    high_freq_factor=4.0,
    original_max_position_embeddings=64,
)
YARN_ROPE = dict(
    rope_type="yarn", rope_theta=10000.0, factor=4.0, original_max_position_embeddings=256
)

# name: (model_type, config keys, dtype on disk)
VARIANTS = {
    "llama": ("llama", dict(tie_word_embeddings=True), torch.bfloat16),
    "llama3": ("llama", dict(rope_parameters=LLAMA3_ROPE), torch.bfloat16),
    "llama-biased": (
        "llama",
        dict(
            attention_bias=True,
            mlp_bias=True,
            rope_parameters=dict(rope_type="linear", rope_theta=10000.0, factor=2.0),
        ),
        torch.float32,
    ),
    "qwen2": ("qwen2", dict(), torch.float16),
    "qwen2-yarn": ("qwen2", dict(rope_parameters=YARN_ROPE), torch.bfloat16),
    "qwen3": ("qwen3", dict(head_dim=128, tie_word_embeddings=True), torch.bfloat16),
}


def write_model(folder, variant, sizes=ODD, max_shard_size="1GB", **overrides):
    model_type, keys, dtype = VARIANTS[variant]
    common = dict(
        num_hidden_layers=2, max_position_embeddings=1024, bos_token_id=None, eos_token_id=None
    )
    settings = json.loads(json.dumps({**common, **sizes, **keys, **overrides}))
    config = transformers.AutoConfig.for_model(model_type, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config)
    generator = torch.Generator().manual_seed(1)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            noise = torch.randn(weight.shape, generator=generator)
            if weight.dim() == 2:
                gain = 1.5 if "q_proj" in name or "k_proj" in name else 1.0
                weight.copy_(noise * gain / weight.shape[1] ** 0.5)
            else:
                weight.copy_(0.3 * noise + (0 if name.endswith("bias") else 1))
    model.to(dtype).save_pretrained(folder, max_shard_size=max_shard_size)
    return folder


def edit_json(path, remove=(), **changes):
    content = json.loads(path.read_text()) if path.exists() else {}
    for key in remove:
        del content[key]
    path.write_text(json.dumps({**content, **changes}))


def load_reference(folder, dtype=torch.float32):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).eval()


def reference_logprobs(model, token_ids):
    """[len(token_ids), vocabulary]: row i predicts token i + 1."""
    with torch.no_grad():
        logits = model(torch.tensor([token_ids], device=model.device)).logits[0]
    return logits.double().log_softmax(-1).cpu()
