/* SmolLM3: Llama, but some layers have no rotary. */
#include "model/families/families.h"

/* In no_rope_layers, 1 means that a layer has a rotary. */
static void adjust(const isb_config *config, int32_t block, isb_decoder_traits *traits)
{
    int32_t listed = isb_config_choice(config, "no_rope_layers", block, ISB_NAMES("0", "1"));
    int32_t interval = isb_config_count(config, "no_rope_layer_interval", 4, INT32_MAX);
    if (listed < 0 ? (block + 1) % interval == 0 : listed == 0)
        traits->attention.rotary = ISB_NO_ROTARY;
}

static void describe(isb_builder *build)
{
    bool bias = isb_config_flag(build->config, "attention_bias", false);
    isb_decoder_traits traits = {
        .window = ISB_ALL_LAYERS_IF_SWITCHED_ON,
        .attention = {.qkv_bias = bias, .output_bias = bias},
        .mlp.bias = isb_config_flag(build->config, "mlp_bias", false),
        .adjust = adjust,
        .default_context = 32768,
    };
    isb_decoder_describe(build, &traits);
}

const isb_family isb_smollm3 = {
    "smollm3", "SmolLM3ForCausalLM", describe,
    .defaults = "{\"tie_word_embeddings\": true, \"num_key_value_heads\": 4, \"rope_theta\": 2e6}"};
