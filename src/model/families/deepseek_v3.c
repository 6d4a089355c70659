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

static void read_router(isb_network *network, const isb_config *config)
{
    isb_config_only(config, "scoring_func", "\"sigmoid\"");
    isb_config_only(config, "topk_method", "\"noaux_tc\"");
    isb_config_only(config, "moe_layer_freq", "1");
    isb_router *router = &network->router;
    router->n_experts = isb_config_count(config, "n_routed_experts", ISB_REQUIRED, ISB_MAX_EXPERTS);
    router->n_shared = isb_config_index(config, "n_shared_experts", 1, ISB_MAX_SHARED_EXPERTS);
    router->n_groups = isb_config_count(config, "n_group", 8, ISB_MAX_EXPERT_GROUPS);
    router->n_open_groups = isb_config_count(config, "topk_group", 4, router->n_groups);
    router->sigmoid = true;
    router->normalizes = is_on_by_default(config, "norm_topk_prob");
    router->scale = (float)isb_config_positive(config, "routed_scaling_factor", 2.5);
    isb_finish_router(network, config);
}

static void read_heads(isb_network *network, const isb_config *config)
{
    isb_config_only(config, "attention_bias", "false");
    int32_t n_heads =
        isb_config_count(config, "num_attention_heads", ISB_REQUIRED, ISB_MAX_STACKED);
    int32_t rank = isb_config_count(config, "kv_lora_rank", 512, 2 * ISB_MAX_HEAD_WIDTH);
    int32_t rotated = isb_config_count(config, "qk_rope_head_dim", 64, ISB_MAX_HEAD_WIDTH);
    if (rotated % 2 != 0)
        isb_config_fail(config, ISB_DAMAGED,
                        "qk_rope_head_dim %d is odd, so it cannot be rotated in pairs", rotated);
    network->heads = (isb_heads){n_heads, 1, rank + rotated, rank};

    isb_latent_shape *shape = &network->latent;
    shape->query_rank = isb_config_index(config, "q_lora_rank", 0, ISB_MAX_SIZE);
    shape->plain_width = isb_config_count(config, "qk_nope_head_dim", 128, ISB_MAX_HEAD_WIDTH);
    shape->value_width = isb_config_count(config, "v_head_dim", 128, ISB_MAX_HEAD_WIDTH);
    shape->adjacent_pairs = is_on_by_default(config, "rope_interleave");
    shape->epsilon = 1e-6F; /* as in transformers, whatever rms_norm_eps says */
}

static void describe(isb_builder *build)
{
    isb_network *network = build->network;
    read_heads(network, build->config);
    read_router(network, build->config);
    isb_decoder_describe(
        build, &(isb_decoder_traits){.has_experts = has_experts, .default_context = 4096});
    /* The layer after the last is for predicting several tokens at once. */
    if (isb_config_index(build->config, "num_nextn_predict_layers", 0, ISB_MAX_BLOCKS) > 0)
        (void)snprintf(network->weights.skipped, sizeof network->weights.skipped,
                       "model.layers.%d.", network->n_blocks);
}

const isb_family isb_deepseek_v3 = {"deepseek_v3", "DeepseekV3ForCausalLM", describe};
