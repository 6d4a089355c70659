/* GPT-NeoX and Pythia: LayerNorms, and attention beside the MLP. */
#include "model/families/families.h"

static void describe(isb_builder *build)
{
    isb_network *network = build->network;
    const isb_config *config = build->config;
    isb_decoder_read_sizes(build, 2048);
    build->norm_style = ISB_LAYER_NORMS;
    build->epsilon = (float)isb_config_number(config, "layer_norm_eps", 1e-5, 0, 1);
    int32_t hidden = network->hidden_size;
    bool bias = isb_config_flag(config, "attention_bias", true);
    isb_attention_spec attention = {
        .heads = isb_read_equal_heads(build, "num_attention_heads"),
        .qkv_bias = bias,
        .output_bias = bias,
        .layout = ISB_QKV_BY_HEAD,
        .names = {.qkv = "attention.query_key_value", .output = "attention.dense"},
    };
    isb_rotary_keys keys = {.theta = "rotary_emb_base", .share = "rotary_pct"};
    attention.rotary = isb_build_rotary(build, keys, attention.heads.width);
    isb_mlp_spec mlp = {
        .width = isb_config_count(config, "intermediate_size", ISB_REQUIRED, ISB_MAX_SIZE),
        .bias = true,
        .activation = isb_read_gelu(config, "hidden_act", "gelu"),
        .names = {.up = "mlp.dense_h_to_4h", .down = "mlp.dense_4h_to_h"},
    };

    isb_build_vocabulary(build, "gpt_neox.embed_in",
                         isb_config_flag(config, "tie_word_embeddings", false));
    network->final_norm = isb_build_norm(build, "gpt_neox.final_layer_norm", hidden);
    int32_t n_blocks = isb_config_count(config, "num_hidden_layers", ISB_REQUIRED, ISB_MAX_BLOCKS);
    for (int32_t i = 0; i < n_blocks; i++) {
        isb_build_under(build, "gpt_neox.layers.%d.", i);
        isb_build_attention(build, &attention, isb_build_norm(build, "input_layernorm", hidden));
        isb_build_mlp(build, &mlp, isb_build_norm(build, "post_attention_layernorm", hidden));
        if (isb_config_flag(config, "use_parallel_residual", true))
            isb_build_in_parallel(build, NULL);
    }
}

const isb_family isb_gpt_neox = {"gpt_neox", "GPTNeoXForCausalLM", describe,
                                 .defaults = "{\"rotary_pct\": 0.25}",
                                 .spelling.renames = ISB_NAMES("^embed_out.", "lm_head.")};
