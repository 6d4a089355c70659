/* Qwen3 with experts in some or all of its layers. */
#include "model/families/families.h"

static bool has_experts(const isb_config *config, int32_t layer)
{
    const json_t *dense_layers = isb_config_get(config, "mlp_only_layers");
    bool valid = !dense_layers || json_is_array(dense_layers);
    bool listed = false;
    for (size_t i = 0; i < json_array_size(dense_layers); i++) {
        valid &= json_is_integer(json_array_get(dense_layers, i));
        listed |= json_integer_value(json_array_get(dense_layers, i)) == layer;
    }
    if (!valid)
        isb_config_fail(config, ISB_DAMAGED, "mlp_only_layers must be a list of layer numbers");
    return (layer + 1) % isb_config_count(config, "decoder_sparse_step", 1, INT32_MAX) == 0 &&
           !listed;
}

static void describe(isb_builder *build)
{
    const isb_config *config = build->config;
    /* transformers 5 renames the key. */
    bool renamed =
        !isb_config_has(config, "num_experts") && isb_config_has(config, "num_local_experts");
    isb_experts_spec experts = {
        .router = isb_read_softmax_router(config, renamed ? "num_local_experts" : "num_experts",
                                          isb_config_flag(config, "norm_topk_prob", false))};
    isb_finish_experts_spec(&experts, config);

    bool attention_bias = isb_config_flag(config, "attention_bias", false);
    isb_decoder_traits traits = {
        .attention = {.qkv_bias = attention_bias, .output_bias = attention_bias, .qk_norm = true},
        .window = ISB_ALL_LAYERS_IF_SWITCHED_ON,
        .has_experts = has_experts,
        .experts = experts,
        .default_context = 32768,
    };
    isb_decoder_describe(build, &traits);
}

const isb_family isb_qwen3_moe = {"qwen3_moe", "Qwen3MoeForCausalLM", .describe = describe};
