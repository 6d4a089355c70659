/* GPT-2: LayerNorms, biases everywhere, and learned positions. */
#include "model/families/families.h"

static void describe(isb_builder *build)
{
    isb_network *network = build->network;
    const isb_config *config = build->config;
    isb_config_only(config, "scale_attn_weights", "true");
    isb_config_only(config, "scale_attn_by_inverse_layer_idx", "false");
    isb_config_only(config, "add_cross_attention", "false");
    build->norm_style = ISB_LAYER_NORMS;
    build->epsilon = (float)isb_config_number(config, "layer_norm_epsilon", 1e-5, 0, 1);
    network->vocab_size = isb_config_count(config, "vocab_size", 50257, ISB_MAX_VOCAB);
    network->context_tokens = isb_config_count(
        config, isb_config_either(config, "n_positions", "max_position_embeddings"), 1024,
        ISB_MAX_SIZE);
    int32_t hidden = network->hidden_size = isb_config_count(
        config, isb_config_either(config, "n_embd", "hidden_size"), 768, ISB_MAX_SIZE / 4);
    isb_attention_spec attention = {
        .heads =
            isb_read_equal_heads(build, isb_config_either(config, "n_head", "num_attention_heads")),
        .rotary = ISB_NO_ROTARY,
        .qkv_bias = true,
        .output_bias = true,
        .names = {.qkv = "attn.c_attn", .output = "attn.c_proj"},
    };
    isb_mlp_spec mlp = {
        .width = isb_config_count(config, "n_inner", 4 * hidden, ISB_MAX_SIZE),
        .bias = true,
        .activation = isb_read_gelu(config, "activation_function", "gelu_new"),
        .names = {.up = "mlp.c_fc", .down = "mlp.c_proj"},
    };

    isb_build_vocabulary(build, "wte", isb_config_flag(config, "tie_word_embeddings", true));
    network->positions =
        isb_build_weight(build, ISB_MATRIX, ISB_PARTS({"wpe", network->context_tokens}), hidden);
    network->final_norm = isb_build_norm(build, "ln_f", hidden);
    const char *count_key = isb_config_either(config, "n_layer", "num_hidden_layers");
    int32_t n_blocks = isb_config_count(config, count_key, 12, ISB_MAX_BLOCKS);
    for (int32_t i = 0; i < n_blocks; i++) {
        isb_build_under(build, "h.%d.", i);
        isb_build_attention(build, &attention, isb_build_norm(build, "ln_1", hidden));
        isb_build_mlp(build, &mlp, isb_build_norm(build, "ln_2", hidden));
    }
}

const isb_family isb_gpt2 = {
    "gpt2", "GPT2LMHeadModel", describe, .defaults = "{\"n_head\": 12}",
    .spelling = {.renames = ISB_NAMES("^transformer.", ""),
                 .transposed = ISB_NAMES(".c_attn.weight", ".c_proj.weight", ".c_fc.weight")}};
