/* Llama 3 and SmolLM2. */
#include "model/families/families.h"

static void describe(isb_network *network, const isb_config *config,
                     const isb_checkpoint *checkpoint)
{
    isb_config_refuse(config, "sliding_window");
    bool attention_bias = isb_config_flag(config, "attention_bias", false);
    isb_dense_traits traits = {
        .qkv_bias = attention_bias,
        .output_bias = attention_bias,
        .mlp_bias = isb_config_flag(config, "mlp_bias", false),
        .default_context = 2048,
    };
    isb_dense_describe(network, config, checkpoint, &traits);
}

const isb_family isb_llama = {"llama", "\"LlamaForCausalLM\"", describe};
