/* Qwen3.5, Qwen3.6 and Qwen3-Next: Gated DeltaNet in most blocks, and gated attention in the rest.
 */
#include "model/families/families.h"

enum {
    MAX_HEADS = 1024,
    MAX_WIDTH = 1024
};

static bool attends(const isb_config *config, int32_t block)
{
    int32_t listed = isb_config_choice(config, "layer_types", block,
                                       ISB_NAMES("\"linear_attention\"", "\"full_attention\""));
    if (listed >= 0)
        return listed == 1;
    return (block + 1) % isb_config_count(config, "full_attention_interval", 4, INT32_MAX) == 0;
}

static bool build_delta(isb_builder *build, int32_t block, isb_norm_weights norm, bool grouped)
{
    const isb_config *config = build->config;
    if (attends(config, block))
        return false;
    isb_delta_spec spec = {
        .n_key_heads = isb_config_count(config, "linear_num_key_heads", 16, MAX_HEADS),
        .n_value_heads = isb_config_count(config, "linear_num_value_heads", 32, MAX_HEADS),
        .key_width = isb_config_count(config, "linear_key_head_dim", 128, MAX_WIDTH),
        .value_width = isb_config_count(config, "linear_value_head_dim", 128, MAX_WIDTH),
        .conv_width = isb_config_count(config, "linear_conv_kernel_dim", 4, MAX_WIDTH),
        .grouped = grouped,
        .tiles_output = isb_config_flag(config, "linear_tiled_output", false), /* as in GGUF */
    };
    isb_build_under(build, "model.layers.%d.linear_attn.", block);
    isb_build_delta(build, &spec, norm);
    return true;
}

static bool build_plain_delta(isb_builder *build, int32_t block, isb_norm_weights norm)
{
    return build_delta(build, block, norm, false);
}

static bool build_grouped_delta(isb_builder *build, int32_t block, isb_norm_weights norm)
{
    return build_delta(build, block, norm, true);
}

static isb_decoder_traits read_traits(isb_builder *build)
{
    isb_config_only(build->config, "attn_output_gate", "true");
    build->norm_style = ISB_OFFSET_NORMS;
    bool bias = isb_config_flag(build->config, "attention_bias", false);
    return (isb_decoder_traits){
        .rotary = {.share = "partial_rotary_factor", .ignores_mrope = true},
        .attention = {.qkv_bias = bias, .output_bias = bias, .qk_norm = true, .gated = true},
        .build_mixer = build_plain_delta,
        .default_head_width = 256,
        .default_context = 32768,
    };
}

static isb_experts_spec read_experts(const isb_config *config, bool normalizes)
{
    isb_experts_spec spec = {
        .router = isb_read_softmax_router(config, "num_experts", normalizes),
        .names = {.shared = "shared_expert", .shared_gate = "shared_expert_gate"},
    };
    spec.router.gates_shared = true;
    isb_finish_experts_spec(&spec, config);
    isb_read_shared_expert(&spec, config, "shared_expert_intermediate_size");
    return spec;
}

static void describe_dense(isb_builder *build)
{
    isb_decoder_traits traits = read_traits(build);
    isb_decoder_describe(build, &traits);
}

static void describe_moe(isb_builder *build)
{
    isb_decoder_traits traits = read_traits(build);
    traits.has_experts = isb_every_block;
    traits.experts = read_experts(build->config, true);
    isb_decoder_describe(build, &traits);
}

static void describe_next(isb_builder *build)
{
    isb_decoder_traits traits = read_traits(build);
    traits.build_mixer = build_grouped_delta;
    traits.has_experts = isb_is_sparse_qwen_block;
    traits.experts =
        read_experts(build->config, isb_config_is_on_by_default(build->config, "norm_topk_prob"));
    isb_decoder_describe(build, &traits);
}

#define DEFAULTS(n_kv) "{\"partial_rotary_factor\": 0.25, \"num_key_value_heads\": " #n_kv "}"

const isb_family isb_qwen3_5 = {"qwen3_5_text", "Qwen3_5ForCausalLM", describe_dense,
                                .defaults = DEFAULTS(4)};
const isb_family isb_qwen3_5_moe = {"qwen3_5_moe_text", "Qwen3_5MoeForCausalLM", describe_moe,
                                    .defaults = DEFAULTS(2)};
const isb_family isb_qwen3_next = {"qwen3_next", "Qwen3NextForCausalLM", describe_next,
                                   .defaults = DEFAULTS(2)};
