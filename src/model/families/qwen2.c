/* Qwen2 and Qwen2.5. */
#include "model/families/families.h"

static void describe(isb_network *network, const isb_config *config,
                     const isb_checkpoint *checkpoint)
{
    isb_config_only(config, "use_mrope", "false");
    /* No key announces the biases. */
    isb_dense_traits traits = {.qkv_bias = true, .default_context = 32768};
    isb_dense_describe(network, config, checkpoint, &traits);
}

const isb_family isb_qwen2 = {"qwen2", "\"Qwen2ForCausalLM\"", describe};
