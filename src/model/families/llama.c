/* Llama 3 and SmolLM2. */
#include "model/families/families.h"

static void describe(isb_builder *build)
{
    bool attention_bias = isb_config_flag(build->config, "attention_bias", false);
    isb_decoder_traits traits = {
        .attention = {.qkv_bias = attention_bias, .output_bias = attention_bias},
        .window = ISB_ALL_LAYERS,
        .mlp.bias = isb_config_flag(build->config, "mlp_bias", false),
        .default_context = 2048,
    };
    isb_decoder_describe(build, &traits);
}

const isb_family isb_llama = {"llama", "LlamaForCausalLM", .describe = describe};
