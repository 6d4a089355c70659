"""Small random models of each family, made by transformers and saved as it publishes them.

The weights are scaled so that every part matters: attention is peaked, gains differ from one and
biases from zero. A wrong rotary or a dropped bias then misses any tolerance.
"""

import copy
import json
from pathlib import Path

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

# Windows are shorter than the tests' texts, and caps are low enough to matter.
SLIDING = dict(sliding_window=21, layer_types=["sliding_attention", "full_attention"])
GEMMA = dict(SLIDING, final_logit_softcapping=4.0)
GEMMA3_ROPE = dict(
    full_attention=dict(rope_type="linear", rope_theta=1e6, factor=8.0),
    sliding_attention=dict(rope_type="default", rope_theta=1e3),
)
GRANITE = dict(
    attention_multiplier=0.1, embedding_multiplier=12.0, residual_multiplier=0.4, logits_scaling=0.6
)
HYBRID = dict(GRANITE, layer_types=["mamba", "attention"])
GLM = dict(n_routed_experts=12, num_experts_per_tok=3, routed_scaling_factor=1.8)
# A first token's output is q.k times v: where that nears 0, a small epsilon magnifies rounding.
DELTA = dict(layer_types=["linear_attention", "full_attention"], rms_norm_eps=1e-3)
DELTA_MOE = dict(DELTA, num_experts=9, num_experts_per_tok=3)
LFM2 = dict(layer_types=["conv", "full_attention"], norm_eps=1e-2)
MINISTRAL3_ROPE = YARN_ROPE | dict(
    factor=16.0,
    original_max_position_embeddings=64,
    mscale=1.0,
    mscale_all_dim=1.0,
    llama_4_scaling_beta=0.3,
)
LATER_VARIANTS = {
    name: (model_type, keys | dict(pad_token_id=None), torch.bfloat16)
    for name, (model_type, keys) in {
        "gemma2": ("gemma2", dict(GEMMA, attn_logit_softcapping=2.0, query_pre_attn_scalar=30)),
        "gemma3": (
            "gemma3_text",
            dict(GEMMA, head_dim=256, query_pre_attn_scalar=200, rope_parameters=GEMMA3_ROPE),
        ),
        "gemma4": (
            "gemma4_text",
            dict(
                GEMMA,
                attention_k_eq_v=True,
                global_head_dim=512,
                num_global_key_value_heads=1,
                hidden_size_per_layer_input=0,
            ),
        ),
        "gemma4-moe": (
            "gemma4_text",
            dict(
                GEMMA,
                global_head_dim=128,
                hidden_size_per_layer_input=0,
                enable_moe_block=True,
                num_experts=9,
                top_k_experts=3,
            ),
        ),
        "gemma4-shared": (
            "gemma4_text",
            dict(
                GEMMA,
                num_hidden_layers=5,
                layer_types=["sliding_attention", *2 * SLIDING["layer_types"]],
                global_head_dim=256,
                num_kv_shared_layers=2,
                use_double_wide_mlp=True,
                hidden_size_per_layer_input=64,
                vocab_size_per_layer_input=1001,
            ),
        ),
        "gemma4-unified": ("gemma4_unified_text", dict(GEMMA, global_head_dim=128)),
        "mistral": ("mistral", dict(sliding_window=21)),
        "ministral3": ("ministral3", dict(rope_parameters=MINISTRAL3_ROPE)),
        "mixtral": ("mixtral", dict(num_local_experts=5)),
        "olmo2": ("olmo2", {}),
        "olmo3": ("olmo3", dict(SLIDING, rope_scaling=YARN_ROPE)),
        "phi3": ("phi3", dict(head_dim=96, partial_rotary_factor=0.75, sliding_window=21)),
        "smollm3": ("smollm3", dict(no_rope_layers=[1, 0])),
        "granite": ("granite", GRANITE),
        "granite-hybrid": ("granitemoehybrid", dict(HYBRID, num_local_experts=5)),
        "granite-hybrid-dense": (
            "granitemoehybrid",
            dict(HYBRID, num_local_experts=0, position_embedding_type="rope"),
        ),
        "gpt-oss": (
            "gpt_oss",
            dict(
                SLIDING,
                num_local_experts=7,
                num_experts_per_tok=3,
                rope_parameters=YARN_ROPE | dict(truncate=False),
            ),
        ),
        "glm4-moe": (
            "glm4_moe",
            dict(GLM, head_dim=64, attention_bias=True, use_qk_norm=True),
        ),
        "glm4-moe-lite": ("glm4_moe_lite", GLM),
        "nemotron-3": (
            "nemotron_h",
            dict(GLM, n_groups=2, hybrid_override_pattern="ME*E", time_step_min=1e-12),
        ),
        "qwen3.5": ("qwen3_5_text", dict(DELTA, head_dim=256)),
        "qwen3.5-moe": ("qwen3_5_moe_text", dict(DELTA_MOE, head_dim=64)),
        "qwen3-next": ("qwen3_next", dict(DELTA_MOE, head_dim=64, mlp_only_layers=[1])),
        "lfm2": ("lfm2", dict(LFM2, conv_bias=True, block_multiple_of=64)),
        "lfm2-moe": ("lfm2_moe", dict(LFM2, num_dense_layers=1, num_experts=7)),
        "gpt2": ("gpt2", {}),
        "pythia": ("gpt_neox", dict(rotary_pct=0.5)),
        "gpt-neox-serial": ("gpt_neox", dict(use_parallel_residual=False, hidden_act="gelu_new")),
    }.items()
}
VARIANTS |= LATER_VARIANTS

# A multimodal model for a variant: its model_type, and the config of its vision part.
VISION = dict(hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2)
WRAPPERS = {
    "gemma3": ("gemma3", dict(VISION, image_size=28, patch_size=14)),
    "gemma4-moe": ("gemma4", dict(VISION, num_key_value_heads=2, position_embedding_size=16)),
    "qwen3.5": ("qwen3_5", dict(VISION, depth=1, num_heads=2, num_position_embeddings=16)),
    "qwen3.5-moe": ("qwen3_5_moe", dict(VISION, depth=1, num_heads=2, num_position_embeddings=16)),
    "gemma4-unified": (
        "gemma4_unified",
        dict(mm_embed_dim=16, output_proj_dims=16, mm_posemb_size=4, patch_size=2),
    ),
    "ministral3": ("mistral3", dict(VISION, head_dim=8, image_size=28, patch_size=14)),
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
        experts = dict(
            moe_intermediate_size=35 if odd else 64,
            moe_shared_expert_intermediate_size=70 if odd else 128,
        )
        return dict(sizes, **dict(zip(names, mixer, strict=True)), **experts, chunk_size=16)
    if model_type == "granitemoehybrid":
        sizes = dict(
            sizes,
            num_attention_heads=3,
            num_key_value_heads=1,
            shared_intermediate_size=2 * sizes["intermediate_size"],
            mamba_n_heads=6 if odd else 8,
            mamba_d_state=19 if odd else 128,
            mamba_chunk_size=16,
        )
        del sizes["head_dim"]
    if model_type in ("qwen3_5_text", "qwen3_5_moe_text", "qwen3_next"):
        sizes = dict(
            sizes,
            linear_num_key_heads=2,
            linear_num_value_heads=6 if odd else 4,
            linear_key_head_dim=19 if odd else 128,
            linear_value_head_dim=21 if odd else 128,
        )
    if model_type in ("qwen3_5_moe_text", "qwen3_next", "lfm2_moe"):
        width = 35 if odd else 64
        sizes = dict(sizes, moe_intermediate_size=width, shared_expert_intermediate_size=2 * width)
    if model_type in ("gpt2", "gpt_neox"):
        sizes = {key: sizes[key] for key in ("vocab_size", "intermediate_size")}
        sizes.update(hidden_size=72 if odd else 192, num_attention_heads=3)
    if model_type in ("deepseek_v3", "glm4_moe_lite"):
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
    if model_type in ("deepseek_v3", "qwen3_moe", "glm4_moe", "glm4_moe_lite", "gemma4_text"):
        sizes = dict(sizes, moe_intermediate_size=35 if odd else 128)
    return dict(sizes, num_hidden_layers=2)


def random_weight(name, shape, generator):
    noise = torch.randn(shape, generator=generator)
    if len(shape) > 1:
        gain = 1.5 if "q_proj" in name or "k_proj" in name else 1.0
        if name.endswith("experts.gate_up_proj_bias"):  # enough to reach gpt-oss's clamps
            return 4 * noise
        return noise * gain / shape[-1] ** 0.5
    if name.endswith("A_log"):
        return torch.linspace(-3, 1, len(noise))
    if name.endswith("dt_bias"):
        return 0.5 * noise - 1.5
    return 0.3 * noise + (0 if name.endswith("bias") else 1)


def wrap(variant, text_config):
    model_type, vision = WRAPPERS[variant]
    config = transformers.AutoConfig.for_model(
        model_type,
        text_config=text_config.to_dict(),
        vision_config=dict(vision),
        tie_word_embeddings=text_config.tie_word_embeddings,
    )
    return transformers.AutoModelForImageTextToText.from_config(config)


def write_model(folder, variant, sizes=ODD, max_shard_size="1GB", wrapped=False, **overrides):
    model_type, keys, dtype = VARIANTS[variant]
    common = dict(max_position_embeddings=1024, bos_token_id=None, eos_token_id=None)
    settings = copy.deepcopy({**common, **family_sizes(model_type, sizes), **keys, **overrides})
    config = transformers.AutoConfig.for_model(model_type, **settings)
    model = (
        wrap(variant, config) if wrapped else transformers.AutoModelForCausalLM.from_config(config)
    )
    generator = torch.Generator().manual_seed(1)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            is_offset = name.endswith("norm.weight") and not weight.any()  # its gains are 1 + w
            weight.copy_(random_weight(name, weight.shape, generator) - int(is_offset))
        for name, bias in model.named_buffers():
            if name.endswith(("e_score_correction_bias", "expert_bias")):
                bias.copy_(0.3 * torch.rand(bias.shape, generator=generator))
            if name.endswith("layer_scalar"):
                bias.copy_(0.5 + torch.rand(bias.shape, generator=generator))
    model.to(dtype).save_pretrained(folder, max_shard_size=max_shard_size)
    return folder


def edit_json(path, remove=(), **changes):
    content = json.loads(path.read_text()) if path.exists() else {}
    for key in remove:
        del content[key]
    path.write_text(json.dumps({**content, **changes}))


def load_reference(folder, dtype=torch.float32):
    model_type = json.loads(Path(folder, "config.json").read_text()).get("model_type")
    is_wrapper = any(model_type == wrapper for wrapper, _ in WRAPPERS.values())
    kind = "AutoModelForImageTextToText" if is_wrapper else "AutoModelForCausalLM"
    # Only the eager attention applies Gemma 2's cap.
    options = dict(attn_implementation="eager") if model_type == "gemma2" else {}
    return (
        getattr(transformers, kind)
        .from_pretrained(folder, dtype=dtype, experts_implementation="eager", **options)
        .eval()
    )


def reference_logprobs(model, token_ids):
    """[len(token_ids), vocabulary]: row i predicts token i + 1."""
    with torch.no_grad():
        logits = model(torch.tensor([token_ids], device=model.device), use_cache=False).logits[0]
    return logits.double().log_softmax(-1).cpu()
