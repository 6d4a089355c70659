/* What Llama and its descendants share: config keys and weight names. */
#include "model/families/families.h"

#include <stdio.h>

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

bool isb_block_slides(const isb_config *config, int32_t block, int32_t full_period)
{
    int32_t listed = isb_config_choice(config, "layer_types", block,
                                       ISB_NAMES("\"full_attention\"", "\"sliding_attention\""));
    return listed < 0 ? (block + 1) % full_period != 0 : listed == 1;
}

bool isb_every_block(const isb_config *config, int32_t block)
{
    (void)config, (void)block;
    return true;
}

/* 0 if the block has none. One that holds the whole context is as good as none. */
static int32_t read_window(const isb_builder *build, bool slides)
{
    if (!slides || !isb_config_has(build->config, "sliding_window"))
        return 0;
    int32_t window = isb_config_count(build->config, "sliding_window", ISB_REQUIRED, INT32_MAX);
    return window < build->network->context_tokens ? window : 0;
}

static void finish_layer(isb_builder *build, const isb_decoder_traits *traits, int32_t block,
                         const char *output_norm)
{
    isb_build_under(build, "model.layers.%d.", block);
    isb_build_output_norm(build, output_norm);
    if (build->network->last_layer)
        build->network->last_layer->output_scale = traits->output_scale;
}

static void describe_block(isb_builder *build, const isb_decoder_traits *traits, int32_t index)
{
    static const isb_block_norms llamas = {.attention = "input_layernorm",
                                           .mlp = "post_attention_layernorm"};
    const isb_block_norms *norms = traits->norms ? traits->norms : &llamas;
    const isb_config *config = build->config;
    int32_t hidden = build->network->hidden_size;
    isb_build_under(build, "model.layers.%d.", index);
    isb_norm_weights first_norm = isb_build_norm(build, norms->attention, hidden);
    isb_norm_weights second_norm = isb_build_norm(build, norms->mlp, hidden);

    if (!traits->build_mixer || !traits->build_mixer(build, index, first_norm)) {
        isb_build_under(build, "model.layers.%d.self_attn.", index);
        if (traits->latent)
            isb_build_latent(build, traits->latent, first_norm);
        else
            isb_build_attention(build, &traits->attention, first_norm);
    }
    finish_layer(build, traits, index, norms->attention_output);

    isb_build_under(build, "model.layers.%d.%s", index, isb_name_or(traits->mlp_prefix, "mlp."));
    if (traits->has_experts && traits->has_experts(config, index)) {
        isb_build_experts(build, &traits->experts, second_norm);
    } else {
        isb_mlp_spec mlp = traits->mlp;
        mlp.gated = true;
        if (mlp.width == 0)
            mlp.width = isb_config_count(config, "intermediate_size", ISB_REQUIRED, ISB_MAX_SIZE);
        isb_build_mlp(build, &mlp, second_norm);
    }
    finish_layer(build, traits, index, norms->mlp_output);
}

static void refuse_others(const isb_config *config, const isb_decoder_traits *traits)
{
    if (traits->mlp.activation == ISB_GELU_TANH)
        isb_config_only(config, "hidden_activation", "\"gelu_pytorch_tanh\"");
    else if (traits->experts.form != ISB_CLAMPED_EXPERTS)
        isb_config_only(config, "hidden_act", "\"silu\"");
    if (traits->window == ISB_ALL_LAYERS_SLIDE)
        isb_config_refuse(config, "layer_types");
    else if (traits->window != ISB_SOME_LAYERS_SLIDE && !traits->build_mixer)
        isb_config_only(config, "layer_types", "\"full_attention\"");
    isb_config_refuse(config, "dual_chunk_attention_config");
    isb_config_refuse(config, "attention_chunk_size");
    isb_config_refuse(config, "per_layer_config");
}

void isb_decoder_read_sizes(isb_builder *build, int32_t default_context)
{
    isb_network *network = build->network;
    const isb_config *config = build->config;
    network->vocab_size = isb_config_count(config, "vocab_size", ISB_REQUIRED, ISB_MAX_VOCAB);
    network->hidden_size = isb_config_count(config, "hidden_size", ISB_REQUIRED, ISB_MAX_SIZE);
    build->epsilon = (float)isb_config_number(config, "rms_norm_eps", 1e-6, 0, 1);
    network->context_tokens =
        isb_config_count(config, "max_position_embeddings", default_context, ISB_MAX_CONTEXT);
}

void isb_decoder_describe(isb_builder *build, const isb_decoder_traits *traits)
{
    isb_network *network = build->network;
    const isb_config *config = build->config;
    refuse_others(config, traits);
    isb_decoder_read_sizes(build, traits->default_context);
    if (traits->epsilon_key)
        build->epsilon = (float)isb_config_number(config, traits->epsilon_key, 1e-6, 0, 1);
    isb_decoder_traits whole = *traits;
    isb_latent_spec latent = traits->latent ? *traits->latent : (isb_latent_spec){0};
    if (traits->latent)
        whole.latent = &latent;
    else
        whole.attention.heads = isb_read_heads(build, traits->default_head_width);
    int32_t width = traits->latent ? latent.rotated_width : whole.attention.heads.width;
    whole.attention.rotary = latent.rotary =
        traits->has_no_rotary ? ISB_NO_ROTARY : isb_build_rotary(build, traits->rotary, width);
    int32_t window_rotary = traits->window_rotary.layer_type
                                ? isb_build_rotary(build, traits->window_rotary, width)
                                : whole.attention.rotary;

    const char *tying_key = "tie_word_embeddings";
    if (traits->tying_alias)
        tying_key = isb_config_either(config, tying_key, traits->tying_alias);
    isb_build_vocabulary(build, "model.embed_tokens", isb_config_flag(config, tying_key, false));
    network->final_norm = isb_build_norm(build, "model.norm", network->hidden_size);
    int32_t n_blocks = isb_config_count(config, "num_hidden_layers", ISB_REQUIRED, ISB_MAX_BLOCKS);
    if (traits->window < ISB_ALL_LAYERS_SLIDE)
        refuse_sliding(network, config, traits->window, n_blocks);
    for (int32_t i = 0; i < n_blocks; i++) {
        isb_decoder_traits own = whole;
        bool slides = traits->window == ISB_SOME_LAYERS_SLIDE
                          ? isb_block_slides(config, i, traits->full_period)
                          : traits->window == ISB_ALL_LAYERS_SLIDE;
        own.attention.window = read_window(build, slides);
        own.attention.rotary = slides ? window_rotary : whole.attention.rotary;
        if (traits->adjust)
            traits->adjust(config, i, &own);
        describe_block(build, &own, i);
    }
}

void isb_decoder_skip_next_layer(isb_builder *build)
{
    isb_weights *weights = &build->network->weights;
    (void)snprintf(weights->skipped, sizeof weights->skipped, "model.layers.%d.",
                   build->network->n_layers / 2);
}
