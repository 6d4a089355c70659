/* The dense Qwen3 models. */
#include "model/families/families.h"

static void describe(isb_builder *build)
{
    bool attention_bias = isb_config_flag(build->config, "attention_bias", false);
    isb_decoder_traits traits = {
        .attention = {.qkv_bias = attention_bias, .output_bias = attention_bias, .qk_norm = true},
        .default_head_width = 128,
        .default_context = 32768,
    };
    isb_decoder_describe(build, &traits);
}

const isb_family isb_qwen3 = {"qwen3", "Qwen3ForCausalLM", .describe = describe};
