/* Gemma 2 and 3: GELU, a norm after each half of a block too, and mostly sliding windows. */
#include "model/families/families.h"

#include <math.h>

static void describe(isb_builder *build, isb_decoder_traits *traits)
{
    static const isb_block_norms norms = {"input_layernorm", "post_attention_layernorm",
                                          "pre_feedforward_layernorm",
                                          "post_feedforward_layernorm"};
    isb_network *network = build->network;
    const isb_config *config = build->config;
    isb_config_only(config, "use_bidirectional_attention", "false");
    build->norm_style = ISB_OFFSET_NORMS;
    traits->norms = &norms;
    traits->window = ISB_SOME_LAYERS_SLIDE;
    traits->mlp.activation = ISB_GELU_TANH;
    traits->default_head_width = 256;
    isb_attention_spec *attention = &traits->attention;
    attention->qkv_bias = attention->output_bias = isb_config_flag(config, "attention_bias", false);
    attention->scale = 1 / sqrtf((float)isb_config_positive(config, "query_pre_attn_scalar", 256));
    isb_decoder_describe(build, traits);
    network->rounded_embedding_scale = sqrtf((float)network->hidden_size);
    network->logit_cap = (float)isb_config_number(config, "final_logit_softcapping", 0, 0, 1e6);
}

static void describe_2(isb_builder *build)
{
    double cap = isb_config_number(build->config, "attn_logit_softcapping", 0, 0, 1e6);
    describe(build, &(isb_decoder_traits){.full_period = 2,
                                          .attention.soft_cap = (float)cap,
                                          .default_context = 8192});
}

/* As in transformers, attn_logit_softcapping is passed over. */
static void describe_3(isb_builder *build)
{
    isb_decoder_traits traits = {
        .full_period = isb_config_count(build->config, "sliding_window_pattern", 6, INT32_MAX),
        .rotary = {.layer_type = "full_attention"},
        .window_rotary = {.layer_type = "sliding_attention",
                          .is_unscaled = true,
                          .theta = "rope_local_base_freq"},
        .attention.qk_norm = true,
        .default_context = 131072,
    };
    describe(build, &traits);
}

#define DEFAULTS                                                                         \
    "{\"hidden_size\": 2304, \"intermediate_size\": 9216, \"num_hidden_layers\": 26, "   \
    "\"num_attention_heads\": 8, \"num_key_value_heads\": 4, \"sliding_window\": 4096, " \
    "\"tie_word_embeddings\": true, "

const isb_family isb_gemma2 = {"gemma2", "Gemma2ForCausalLM", describe_2,
                               .defaults = DEFAULTS
                               "\"vocab_size\": 256000, \"final_logit_softcapping\": 30, "
                               "\"attn_logit_softcapping\": 50}"};
const isb_family isb_gemma3 = {"gemma3_text", "Gemma3ForCausalLM", describe_3,
                               .defaults = DEFAULTS "\"vocab_size\": 262208, \"rope_theta\": 1e6}"};
