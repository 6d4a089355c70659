/* DeepSeek-V3, Moonlight and Kimi-K2: attention over a latent, and experts after the first layers.
 */
#include "model/families/families.h"

bool isb_follows_dense_blocks(const isb_config *config, int32_t block)
{
    return block >= isb_config_index(config, "first_k_dense_replace", 3, INT32_MAX);
}

isb_experts_spec isb_read_deepseek_experts(const isb_config *config)
{
    isb_config_only(config, "moe_layer_freq", "1");
    isb_experts_spec spec = {.router = isb_read_sigmoid_router(config)};
    spec.router.n_shared = isb_config_index(config, "n_shared_experts", 1, ISB_MAX_SHARED_EXPERTS);
    isb_finish_experts_spec(&spec, config);
    return spec;
}

isb_latent_spec isb_read_deepseek_latent(const isb_config *config)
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
    spec.adjacent_pairs = isb_config_is_on_by_default(config, "rope_interleave");
    return spec;
}

static void describe(isb_builder *build)
{
    isb_latent_spec latent = isb_read_deepseek_latent(build->config);
    isb_decoder_traits traits = {
        .latent = &latent,
        .has_experts = isb_follows_dense_blocks,
        .experts = isb_read_deepseek_experts(build->config),
        .default_context = 4096,
    };
    isb_decoder_describe(build, &traits);
    if (isb_config_index(build->config, "num_nextn_predict_layers", 0, ISB_MAX_BLOCKS) > 0)
        isb_decoder_skip_next_layer(build);
}

const isb_family isb_deepseek_v3 = {"deepseek_v3", "DeepseekV3ForCausalLM", .describe = describe};
const isb_family isb_kimi_k2 = {"kimi_k2", "DeepseekV3ForCausalLM", .describe = describe};
