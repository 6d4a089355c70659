/* The dense Qwen3 models. */
#include "model/families/families.h"

static void describe(isb_network *network, const isb_config *config,
                     const isb_checkpoint *checkpoint)
{
    bool attention_bias = isb_config_flag(config, "attention_bias", false);
    isb_dense_traits traits = {
        .qkv_bias = attention_bias,
        .output_bias = attention_bias,
        .qk_norm = true,
        .default_head_width = 128,
        .default_context = 32768,
    };
    isb_dense_describe(network, config, checkpoint, &traits);
}

const isb_family isb_qwen3 = {"qwen3", "\"Qwen3ForCausalLM\"", describe};
