/* What Llama and its descendants share: config keys and weight names. */
#include "model/families/families.h"

/* A window that no layer uses, or that holds the whole context, changes nothing. */
static void refuse_sliding(const isb_network *network, const isb_config *config,
                           isb_window_rule rule, int32_t n_blocks)
{
    bool is_on = rule == ISB_ALL_LAYERS ? isb_config_has(config, "sliding_window")
                                        : isb_config_flag(config, "use_sliding_window", false);
    if (!is_on || json_is_null(json_object_get(config->json, "sliding_window")))
        return;
    if (rule == ISB_LATER_LAYERS_IF_SWITCHED_ON &&
        (isb_config_has(config, "layer_types") ||
         isb_config_index(config, "max_window_layers", 28, INT32_MAX) >= n_blocks))
        return;
    int32_t window = isb_config_count(config, "sliding_window", 4096, INT32_MAX);
    if (window < network->context_tokens)
        isb_config_fail(config, ISB_UNSUPPORTED,
                        "sliding_window is not supported: %d is less than the context of %d",
                        window, network->context_tokens);
}

static void describe_block(isb_builder *build, const isb_decoder_traits *traits, int32_t index)
{
    const isb_config *config = build->config;
    int32_t hidden = build->network->hidden_size;
    isb_build_under(build, "model.layers.%d.", index);
    isb_norm_weights first_norm = isb_build_norm(build, "input_layernorm", hidden);
    isb_norm_weights second_norm = isb_build_norm(build, "post_attention_layernorm", hidden);

    isb_build_under(build, "model.layers.%d.self_attn.", index);
    if (traits->latent)
        isb_build_latent(build, traits->latent, first_norm);
    else
        isb_build_attention(build, &traits->attention, first_norm);

    isb_build_under(build, "model.layers.%d.mlp.", index);
    if (traits->has_experts && traits->has_experts(config, index)) {
        isb_build_experts(build, &traits->experts, second_norm);
        return;
    }
    int32_t width = isb_config_count(config, "intermediate_size", ISB_REQUIRED, ISB_MAX_SIZE);
    isb_build_mlp(build, &(isb_mlp_spec){width, .gated = true, .bias = traits->mlp_bias},
                  second_norm);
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
    build->epsilon = (float)isb_config_number(config, "rms_norm_eps", 1e-6, 0, 1);
    isb_decoder_traits whole = *traits;
    isb_latent_spec latent = traits->latent ? *traits->latent : (isb_latent_spec){0};
    if (traits->latent)
        whole.latent = &latent;
    else
        whole.attention.heads = isb_read_heads(build, traits->default_head_width);
    network->context_tokens = isb_config_count(config, "max_position_embeddings",
                                               traits->default_context, ISB_MAX_CONTEXT);
    whole.attention.rotary = latent.rotary = isb_build_rotary(
        build, config, traits->latent ? latent.rotated_width : whole.attention.heads.width);

    isb_build_vocabulary(build, "model.embed_tokens",
                         isb_config_flag(config, "tie_word_embeddings", false));
    network->final_norm = isb_build_norm(build, "model.norm", network->hidden_size);
    int32_t n_blocks = isb_config_count(config, "num_hidden_layers", ISB_REQUIRED, ISB_MAX_BLOCKS);
    refuse_sliding(network, config, traits->window, n_blocks);
    for (int32_t i = 0; i < n_blocks; i++)
        describe_block(build, &whole, i);
}
