/* GLM-4.5 has DeepSeek's experts and plain attention. GLM-4.7-Flash has its attention too. */
#include "model/families/families.h"

static void describe(isb_builder *build)
{
    const isb_config *config = build->config;
    isb_decoder_traits traits = {
        .rotary.share = "partial_rotary_factor",
        .attention = {.qkv_bias = isb_config_flag(config, "attention_bias", false),
                      .qk_norm = isb_config_flag(config, "use_qk_norm", false)},
        .has_experts = isb_follows_dense_blocks,
        .experts = isb_read_deepseek_experts(config),
        .default_context = 131072,
    };
    isb_decoder_describe(build, &traits);
    isb_decoder_skip_next_layer(build);
}

/* As in transformers, first_k_dense_replace is passed over. */
static bool is_sparse(const isb_config *config, int32_t block)
{
    int32_t listed =
        isb_config_choice(config, "mlp_layer_types", block, ISB_NAMES("\"dense\"", "\"sparse\""));
    return listed < 0 ? block > 0 : listed == 1;
}

static void describe_lite(isb_builder *build)
{
    isb_latent_spec latent = isb_read_deepseek_latent(build->config);
    isb_decoder_traits traits = {
        .latent = &latent,
        .has_experts = is_sparse,
        .experts = isb_read_deepseek_experts(build->config),
        .default_context = 202752,
    };
    isb_decoder_describe(build, &traits);
    isb_decoder_skip_next_layer(build);
}

#define DEFAULTS "{\"rms_norm_eps\": 1e-5, \"n_group\": 1, \"topk_group\": 1, "

const isb_family isb_glm4_moe = {"glm4_moe", "Glm4MoeForCausalLM", describe,
                                 .defaults = DEFAULTS
                                 "\"routed_scaling_factor\": 1, \"first_k_dense_replace\": 1, "
                                 "\"partial_rotary_factor\": 0.5, \"num_key_value_heads\": 8}"};
const isb_family isb_glm4_moe_lite = {"glm4_moe_lite", "Glm4MoeLiteForCausalLM", describe_lite,
                                      .defaults = DEFAULTS
                                      "\"routed_scaling_factor\": 1.8, \"q_lora_rank\": 768, "
                                      "\"qk_nope_head_dim\": 192, \"v_head_dim\": 256}"};
