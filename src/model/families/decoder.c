/* What Llama and its descendants share: config keys and weight names. */
#include "model/families/families.h"

/* A window that no layer uses, or that holds the whole context, changes nothing. */
static void refuse_sliding(const isb_network *network, const isb_config *config,
                           isb_window_rule rule)
{
    bool is_on = rule == ISB_ALL_LAYERS ? isb_config_has(config, "sliding_window")
                                        : isb_config_flag(config, "use_sliding_window", false);
    if (!is_on || json_is_null(json_object_get(config->json, "sliding_window")))
        return;
    if (rule == ISB_LATER_LAYERS_IF_SWITCHED_ON &&
        (isb_config_has(config, "layer_types") ||
         isb_config_index(config, "max_window_layers", 28, INT32_MAX) >= network->n_blocks))
        return;
    int32_t window = isb_config_count(config, "sliding_window", 4096, INT32_MAX);
    if (window < network->context_tokens)
        isb_config_fail(config, ISB_UNSUPPORTED,
                        "sliding_window is not supported: %d is less than the context of %d",
                        window, network->context_tokens);
}

void isb_decoder_describe(isb_builder *build, const isb_decoder_traits *traits)
{
    isb_network *network = build->network;
    const isb_config *config = build->config;
    isb_config_only(config, "hidden_act", "\"silu\"");
    isb_config_only(config, "is_causal", "true");
    isb_config_only(config, "layer_types", "\"full_attention\"");
    isb_config_refuse(config, "dual_chunk_attention_config");
    isb_config_refuse(config, "attention_chunk_size");
    isb_config_refuse(config, "per_layer_config");

    network->vocab_size = isb_config_count(config, "vocab_size", ISB_REQUIRED, ISB_MAX_VOCAB);
    network->hidden_size = isb_config_count(config, "hidden_size", ISB_REQUIRED, ISB_MAX_SIZE);
    network->norm_epsilon = (float)isb_config_number(config, "rms_norm_eps", 1e-6, 0, 1);
    bool latent = network->heads.latent_width > 0;
    if (!latent)
        network->heads = isb_read_heads(config, network->hidden_size, traits->default_head_width);
    network->context_tokens = isb_config_count(config, "max_position_embeddings",
                                               traits->default_context, ISB_MAX_CONTEXT);
    isb_frequencies_read(config, network->heads.width - network->heads.latent_width,
                         &network->context_tokens, &network->frequencies);

    isb_build_vocabulary(build, "model.embed_tokens",
                         isb_config_flag(config, "tie_word_embeddings", false));
    network->final_norm = isb_build_norm(build, "model.norm");
    isb_build_blocks(build,
                     isb_config_count(config, "num_hidden_layers", ISB_REQUIRED, ISB_MAX_BLOCKS));
    refuse_sliding(network, config, traits->window);
    for (int32_t i = 0; i < network->n_blocks; i++) {
        isb_block *block = &network->blocks[i];
        isb_build_under(build, "model.layers.%d.", i);
        block->mixer.norm = isb_build_norm(build, "input_layernorm");
        block->feed_forward.norm = isb_build_norm(build, "post_attention_layernorm");
        isb_build_under(build, "model.layers.%d.self_attn.", i);
        if (latent)
            isb_build_latent_attention(build, block);
        else
            isb_build_attention(build, traits->attention, block);
        isb_build_under(build, "model.layers.%d.mlp.", i);
        if (traits->has_experts && traits->has_experts(config, i))
            isb_build_experts(build, block);
        else
            isb_build_mlp(build, ISB_GATED_MLP, traits->mlp_bias, block);
    }
}
