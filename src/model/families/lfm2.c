/* LFM2: gated short convolutions in most blocks, and attention in the rest. */
#include "model/families/families.h"

#include "base/memory.h"

static bool attends(const isb_config *config, int32_t block)
{
    int32_t listed = isb_config_choice(config, "layer_types", block,
                                       ISB_NAMES("\"conv\"", "\"full_attention\""));
    if (listed >= 0)
        return listed == 1;
    return !isb_config_has(config, "full_attn_idxs") ||
           isb_config_lists(config, "full_attn_idxs", block);
}

static bool build_mixer(isb_builder *build, int32_t block, isb_norm_weights norm)
{
    if (attends(build->config, block))
        return false;
    isb_build_under(build, "model.layers.%d.conv.", block);
    isb_build_short_conv(build, isb_config_count(build->config, "conv_L_cache", 3, ISB_MAX_SIZE),
                         isb_config_flag(build->config, "conv_bias", false), norm);
    return true;
}

static isb_decoder_traits common_traits(void)
{
    static const isb_block_norms norms = {.attention = "operator_norm", .mlp = "ffn_norm"};
    return (isb_decoder_traits){
        .norms = &norms,
        .tying_alias = "tie_embedding",
        .epsilon_key = "norm_eps",
        .attention = {.qk_norm = true,
                      .names = {.output = "out_proj",
                                .query_norm = "q_layernorm",
                                .key_norm = "k_layernorm"}},
        .mlp_prefix = "feed_forward.",
        .build_mixer = build_mixer,
        .default_context = 128000,
    };
}

static int32_t read_mlp_width(const isb_config *config)
{
    const char *key = isb_config_either(config, "intermediate_size", "block_ff_dim");
    int32_t width = isb_config_count(config, key, 12288, ISB_MAX_SIZE / 8);
    if (!isb_config_is_on_by_default(config, "block_auto_adjust_ff_dim"))
        return width;
    width = 2 * width / 3;
    if (isb_config_has(config, "block_ffn_dim_multiplier")) {
        width = (int32_t)(isb_config_number(config, "block_ffn_dim_multiplier", 1, 0, 8) * width);
        width = ISB_ROUND_UP(width, isb_config_count(config, "block_multiple_of", 256, 1 << 16));
    }
    if (width == 0)
        isb_config_fail(config, ISB_DAMAGED, "%s leaves the MLP no width", key);
    return width;
}

static void describe_dense(isb_builder *build)
{
    isb_decoder_traits traits = common_traits();
    traits.mlp.width = read_mlp_width(build->config);
    isb_decoder_describe(build, &traits);
}

static bool has_experts(const isb_config *config, int32_t block)
{
    return block >= isb_config_index(config, "num_dense_layers", 2, INT32_MAX);
}

static void describe_moe(isb_builder *build)
{
    const isb_config *config = build->config;
    isb_config_only(config, "use_expert_bias", "true");
    isb_decoder_traits traits = common_traits();
    traits.has_experts = has_experts;
    isb_router *router = &traits.experts.router;
    *router = isb_read_softmax_router(config, "num_experts",
                                      isb_config_is_on_by_default(config, "norm_topk_prob"));
    router->sigmoid = true;
    router->scale = (float)isb_config_positive(config, "routed_scaling_factor", 1);
    traits.experts.names.score_bias = "expert_bias";
    isb_finish_experts_spec(&traits.experts, config);
    isb_decoder_describe(build, &traits);
}

#define DEFAULTS                                                             \
    "{\"norm_eps\": 1e-5, \"rope_theta\": 1e6, \"num_key_value_heads\": 8, " \
    "\"tie_word_embeddings\": true, \"block_ffn_dim_multiplier\": 1}"
#define RENAMES                                                                                 \
    ISB_NAMES(".embedding_norm.", ".norm.", ".w1.", ".gate_proj.", ".w3.", ".up_proj.", ".w2.", \
              ".down_proj.")

const isb_family isb_lfm2 = {
    "lfm2", "Lfm2ForCausalLM", describe_dense, DEFAULTS, {.renames = RENAMES}};
const isb_family isb_lfm2_moe = {
    "lfm2_moe", "Lfm2MoeForCausalLM", describe_moe, DEFAULTS, {.renames = RENAMES}};
