/* DeepSeek-V3 and Moonlight: attention over a latent, and experts after the first few layers. */
#include "model/families/families.h"

#include <stdio.h>

static bool has_experts(const isb_config *config, int32_t layer)
{
    return layer >= isb_config_index(config, "first_k_dense_replace", 3, INT32_MAX);
}

/* transformers reads a null here as false, and not as the default. */
static bool is_on_by_default(const isb_config *config, const char *key)
{
    return isb_config_flag(config, key, !json_is_null(json_object_get(config->json, key)));
}

static isb_experts_spec read_experts(const isb_config *config)
{
    isb_config_only(config, "scoring_func", "\"sigmoid\"");
    isb_config_only(config, "topk_method", "\"noaux_tc\"");
    isb_config_only(config, "moe_layer_freq", "1");
    isb_experts_spec spec = {0};
    isb_router *router = &spec.router;
    router->n_experts = isb_config_count(config, "n_routed_experts", ISB_REQUIRED, ISB_MAX_EXPERTS);
    router->n_shared = isb_config_index(config, "n_shared_experts", 1, ISB_MAX_SHARED_EXPERTS);
    router->n_groups = isb_config_count(config, "n_group", 8, ISB_MAX_EXPERT_GROUPS);
    router->n_open_groups = isb_config_count(config, "topk_group", 4, router->n_groups);
    router->sigmoid = true;
    router->normalizes = is_on_by_default(config, "norm_topk_prob");
    router->scale = (float)isb_config_positive(config, "routed_scaling_factor", 2.5);
    isb_finish_experts_spec(&spec, config);
    return spec;
}

static isb_latent_spec read_latent(const isb_config *config)
{
    isb_config_only(config, "attention_bias", "false");
    isb_latent_spec spec = {.epsilon = 1e-6F}; /* as in transformers, whatever rms_norm_eps says */
    spec.n_heads = isb_config_count(config, "num_attention_heads", ISB_REQUIRED, ISB_MAX_STACKED);
    spec.latent_width = isb_config_count(config, "kv_lora_rank", 512, 2 * ISB_MAX_HEAD_WIDTH);
    spec.rotated_width = isb_config_count(config, "qk_rope_head_dim", 64, ISB_MAX_HEAD_WIDTH);
    if (spec.rotated_width % 2 != 0)
        isb_config_fail(config, ISB_DAMAGED,
                        "qk_rope_head_dim %d is odd, so it cannot be rotated in pairs",
                        spec.rotated_width);
    spec.query_rank = isb_config_index(config, "q_lora_rank", 0, ISB_MAX_SIZE);
    spec.plain_width = isb_config_count(config, "qk_nope_head_dim", 128, ISB_MAX_HEAD_WIDTH);
    spec.value_width = isb_config_count(config, "v_head_dim", 128, ISB_MAX_HEAD_WIDTH);
    spec.adjacent_pairs = is_on_by_default(config, "rope_interleave");
    return spec;
}

static void describe(isb_builder *build)
{
    isb_network *network = build->network;
    isb_latent_spec latent = read_latent(build->config);
    isb_decoder_traits traits = {
        .latent = &latent,
        .has_experts = has_experts,
        .experts = read_experts(build->config),
        .default_context = 4096,
    };
    isb_decoder_describe(build, &traits);
    /* The layer after the last is for predicting several tokens at once. */
    if (isb_config_index(build->config, "num_nextn_predict_layers", 0, ISB_MAX_BLOCKS) > 0)
        (void)snprintf(network->weights.skipped, sizeof network->weights.skipped,
                       "model.layers.%d.", network->n_layers / 2);
}

const isb_family isb_deepseek_v3 = {"deepseek_v3", "DeepseekV3ForCausalLM", describe};
