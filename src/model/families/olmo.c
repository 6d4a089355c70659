/* OLMo 2 and 3: the norms follow attention and the MLP, and none comes before them. */
#include "model/families/families.h"

static isb_decoder_traits read_traits(const isb_config *config)
{
    static const isb_block_norms norms = {.attention_output = "post_attention_layernorm",
                                          .mlp_output = "post_feedforward_layernorm"};
    bool bias = isb_config_flag(config, "attention_bias", false);
    return (isb_decoder_traits){
        .norms = &norms,
        .attention = {.qkv_bias = bias,
                      .output_bias = bias,
                      .qk_norm = true,
                      .norms_all_heads = true},
        .default_context = 2048,
    };
}

static void describe_2(isb_builder *build)
{
    isb_decoder_traits traits = read_traits(build->config);
    isb_decoder_describe(build, &traits);
}

/* As in transformers, a flat rope_theta is only for the full layers. */
static void describe_3(isb_builder *build)
{
    isb_decoder_traits traits = read_traits(build->config);
    traits.window = ISB_SOME_LAYERS_SLIDE;
    traits.full_period = 4;
    traits.rotary.layer_type = "full_attention";
    traits.window_rotary = (isb_rotary_keys){
        .layer_type = "sliding_attention", .is_unscaled = true, .theta = "sliding_rope_theta"};
    isb_decoder_describe(build, &traits);
}

const isb_family isb_olmo2 = {"olmo2", "Olmo2ForCausalLM", describe_2,
                              .defaults = "{\"rms_norm_eps\": 1e-5}"};
const isb_family isb_olmo3 = {"olmo3", "Olmo3ForCausalLM", describe_3,
                              .defaults = "{\"rms_norm_eps\": 1e-5, \"sliding_window\": 4096, "
                                          "\"rope_theta\": 5e5, \"sliding_rope_theta\": 5e5}"};
