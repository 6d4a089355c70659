/* Qwen3 with experts in some or all of its layers. */
#include "model/families/families.h"

bool isb_is_sparse_qwen_block(const isb_config *config, int32_t block)
{
    bool listed = isb_config_lists(config, "mlp_only_layers", block);
    return (block + 1) % isb_config_count(config, "decoder_sparse_step", 1, INT32_MAX) == 0 &&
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
        .has_experts = isb_is_sparse_qwen_block,
        .experts = experts,
        .default_context = 32768,
    };
    isb_decoder_describe(build, &traits);
}

const isb_family isb_qwen3_moe = {"qwen3_moe", "Qwen3MoeForCausalLM", .describe = describe};
