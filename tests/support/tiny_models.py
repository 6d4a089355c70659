"""Small random models of each family, made by transformers and saved as it publishes them.

The weights are scaled so that every part matters: attention is peaked, gains differ from one and
biases from zero. A wrong rotary or a dropped bias then misses any tolerance.
"""

import copy
import json

import torch
import transformers

from support import ouro  # noqa: F401 (it registers the family)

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
    "qwen2": ("qwen2", {}, torch.float16),
    "qwen2-yarn": ("qwen2", dict(rope_parameters=YARN_ROPE), torch.bfloat16),
    "qwen3": ("qwen3", dict(head_dim=128, tie_word_embeddings=True), torch.bfloat16),
    # transformers' Mamba2 norms all groups together, so Nemotron-H has the groups.
    "mamba2": ("mamba2", dict(n_groups=1, tie_word_embeddings=True), torch.bfloat16),
    "mamba2-biased": (
        "mamba2",
        dict(
            n_groups=1,
            use_bias=True,
            use_conv_bias=False,
            conv_kernel=3,
            time_step_limit=[0.1, 0.4],
        ),
        torch.float16,
    ),
    # transformers floors the step at time_step_min, which should only initialise it.
    "nemotron-h": (
        "nemotron_h",
        dict(n_groups=2, hybrid_override_pattern="M-M*-", time_step_min=1e-12),
        torch.bfloat16,
    ),
    "qwen3-moe": (
        "qwen3_moe",
        dict(num_experts=9, num_experts_per_tok=3, norm_topk_prob=True),
        torch.bfloat16,
    ),
    "qwen3-moe-mixed": (
        "qwen3_moe",
        dict(
            num_experts=5,
            num_experts_per_tok=2,
            num_hidden_layers=4,
            decoder_sparse_step=2,
            mlp_only_layers=[3],
        ),
        torch.float16,
    ),
    "deepseek-v3": (
        "deepseek_v3",
        dict(
            n_group=4,
            topk_group=2,
            first_k_dense_replace=1,
            rope_parameters=YARN_ROPE | dict(mscale=1.0, mscale_all_dim=1.0),
        ),
        torch.bfloat16,
    ),
    "moonlight": (
        "deepseek_v3",
        dict(
            q_lora_rank=None,
            n_group=1,
            topk_group=1,
            n_shared_experts=2,
            first_k_dense_replace=0,
            rms_norm_eps=1e-2,
            rope_interleave=False,
        ),
        torch.bfloat16,
    ),
    "ouro": ("ouro", dict(total_ut_steps=3, early_exit_threshold=1.0), torch.bfloat16),
    "ouro-gated": ("ouro", dict(total_ut_steps=3, early_exit_threshold=0.7), torch.bfloat16),
}


def family_sizes(model_type, sizes):
    """ODD or ROUND, as the family spells them."""
    odd = sizes["hidden_size"] % 64 != 0
    if model_type == "mamba2":
        n_heads = 6 if odd else 8
        return dict(
            vocab_size=sizes["vocab_size"],
            hidden_size=sizes["hidden_size"],
            num_hidden_layers=2,
            num_heads=n_heads,
            head_dim=2 * sizes["hidden_size"] // n_heads,
            state_size=19 if odd else 128,
            chunk_size=16,
        )
    if model_type == "nemotron_h":
        mixer = (6, 13, 19) if odd else (8, 80, 64)
        names = ("mamba_num_heads", "mamba_head_dim", "ssm_state_size")
        return dict(sizes, **dict(zip(names, mixer, strict=True)), chunk_size=16)
    if model_type == "deepseek_v3":
        names = (
            "q_lora_rank",
            "kv_lora_rank",
            "qk_nope_head_dim",
            "qk_rope_head_dim",
            "v_head_dim",
        )
        widths = (29, 37, 13, 10, 21) if odd else (128, 512, 128, 64, 64)
        sizes = dict(sizes, **dict(zip(names, widths, strict=True)))
        sizes.update(
            num_key_value_heads=sizes["num_attention_heads"],
            n_routed_experts=12,
            num_experts_per_tok=3,
        )
        del sizes["head_dim"]
    if model_type in ("deepseek_v3", "qwen3_moe"):
        sizes = dict(sizes, moe_intermediate_size=35 if odd else 128)
    return dict(sizes, num_hidden_layers=2)


def random_weight(name, shape, generator):
    noise = torch.randn(shape, generator=generator)
    if len(shape) > 1:
        gain = 1.5 if "q_proj" in name or "k_proj" in name else 1.0
        return noise * gain / shape[-1] ** 0.5
    if name.endswith("A_log"):
        return torch.linspace(-3, 1, len(noise))
    if name.endswith("dt_bias"):
        return 0.5 * noise - 1.5
    return 0.3 * noise + (0 if name.endswith("bias") else 1)


def write_model(folder, variant, sizes=ODD, max_shard_size="1GB", **overrides):
    model_type, keys, dtype = VARIANTS[variant]
    common = dict(max_position_embeddings=1024, bos_token_id=None, eos_token_id=None)
    settings = copy.deepcopy({**common, **family_sizes(model_type, sizes), **keys, **overrides})
    config = transformers.AutoConfig.for_model(model_type, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config)
    generator = torch.Generator().manual_seed(1)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            weight.copy_(random_weight(name, weight.shape, generator))
        for name, bias in model.named_buffers():
            if name.endswith("e_score_correction_bias"):
                bias.copy_(0.3 * torch.rand(bias.shape, generator=generator))
    model.to(dtype).save_pretrained(folder, max_shard_size=max_shard_size)
    return folder


def edit_json(path, remove=(), **changes):
    content = json.loads(path.read_text()) if path.exists() else {}
    for key in remove:
        del content[key]
    path.write_text(json.dumps({**content, **changes}))


def load_reference(folder, dtype=torch.float32):
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=dtype, experts_implementation="eager"
    ).eval()


def reference_logprobs(model, token_ids):
    """[len(token_ids), vocabulary]: row i predicts token i + 1."""
    with torch.no_grad():
        logits = model(torch.tensor([token_ids], device=model.device), use_cache=False).logits[0]
    return logits.double().log_softmax(-1).cpu()
