/* Qwen2 and Qwen2.5. */
#include "model/families/families.h"

static void describe(isb_builder *build)
{
    isb_config_only(build->config, "use_mrope", "false");
    /* No key announces the biases. */
    isb_decoder_traits traits = {.attention.qkv_bias = true, .default_context = 32768};
    isb_decoder_describe(build, &traits);
}

const isb_family isb_qwen2 = {"qwen2", "Qwen2ForCausalLM", .describe = describe};
