/* Mamba2, as transformers publishes it and as its authors did. */
#include "model/families/families.h"

#include "base/memory.h"

/* A recurrence has no limit of its own. */
enum {
    DEFAULT_CONTEXT = 1 << 20,
    MAX_WIDTH = 1024,
    MAX_EXPAND = 16
};

typedef struct layout {
    int32_t n_blocks;
    isb_mamba2_spec mixer;
    bool tied;
} layout;

static layout read_transformers_config(isb_builder *build)
{
    isb_network *network = build->network;
    const isb_config *config = build->config;
    isb_config_only(config, "hidden_act", "\"silu\"");
    network->vocab_size = isb_config_count(config, "vocab_size", ISB_REQUIRED, ISB_MAX_VOCAB);
    network->padded_to_tokenizer = true;
    network->hidden_size = isb_config_count(config, "hidden_size", ISB_REQUIRED, ISB_MAX_SIZE);
    build->epsilon = (float)isb_config_number(config, "layer_norm_epsilon", 1e-5, 0, 1);
    isb_mamba2_shape *shape = &(isb_mamba2_shape){0};
    shape->n_heads = isb_config_count(config, "num_heads", 128, ISB_MAX_MAMBA2_HEADS);
    shape->head_width = isb_config_count(config, "head_dim", 64, MAX_WIDTH);
    shape->n_groups = isb_config_count(config, "n_groups", 8, ISB_MAX_MAMBA2_HEADS);
    shape->state_width = isb_config_count(config, "state_size", 128, MAX_WIDTH);
    shape->conv_width = isb_config_count(config, "conv_kernel", 4, MAX_WIDTH);
    if (isb_config_count(config, "expand", 2, MAX_EXPAND) * network->hidden_size !=
        isb_mamba2_inner(shape))
        isb_config_fail(config, ISB_DAMAGED, "expand x hidden_size is not num_heads x head_dim");
    isb_finish_mamba2_shape(shape, config, "time_step_limit");
    return (layout){
        .n_blocks = isb_config_count(config, "num_hidden_layers", ISB_REQUIRED, ISB_MAX_BLOCKS),
        .mixer.shape = *shape,
        .mixer.bias = isb_config_flag(config, "use_bias", false),
        .mixer.conv_bias = isb_config_flag(config, "use_conv_bias", true),
        .tied = isb_config_flag(config, "tie_word_embeddings", false),
    };
}

static void refuse_original_features(const isb_config *config, const isb_config *mixer)
{
    if (strcmp(isb_config_string(mixer, "layer", "Mamba1"), "Mamba2") != 0)
        isb_config_fail(config, ISB_UNSUPPORTED,
                        "ssm_cfg.layer \"%s\" is not supported, only \"Mamba2\"",
                        isb_config_string(mixer, "layer", "Mamba1"));
    if (json_array_size(isb_config_get(config, "attn_layer_idx")) > 0)
        isb_config_refuse(config, "attn_layer_idx");
    isb_config_only(config, "d_intermediate", "0");
    isb_config_only(config, "rms_norm", "true");
    isb_config_only(mixer, "D_has_hdim", "false");
    isb_config_only(mixer, "rmsnorm", "true");
    isb_config_only(mixer, "norm_before_gate", "false");
    isb_config_refuse_others(
        mixer, (const char *const[]){"layer",
                                     "d_state",
                                     "d_conv",
                                     "expand",
                                     "headdim",
                                     "d_ssm",
                                     "ngroups",
                                     "dt_limit",
                                     "bias",
                                     "conv_bias",
                                     "D_has_hdim",
                                     "rmsnorm",
                                     "norm_before_gate", /* the rest only train or tune */
                                     "conv_init",
                                     "A_init_range",
                                     "dt_min",
                                     "dt_max",
                                     "dt_init_floor",
                                     "chunk_size",
                                     "use_mem_eff_path",
                                     NULL});
}

static layout read_original_config(isb_builder *build)
{
    isb_network *network = build->network;
    const isb_config *config = build->config;
    isb_config mixer = isb_config_section(config, "ssm_cfg");
    refuse_original_features(config, &mixer);
    int32_t n_tokens = isb_config_count(config, "vocab_size", ISB_REQUIRED, ISB_MAX_VOCAB / 2);
    int32_t multiple = isb_config_count(config, "pad_vocab_size_multiple", 8, ISB_MAX_VOCAB / 2);
    network->vocab_size = ISB_ROUND_UP(n_tokens, multiple);
    network->first_padding_id = n_tokens;
    network->hidden_size = isb_config_count(config, "d_model", ISB_REQUIRED, ISB_MAX_SIZE);
    build->epsilon = 1e-5F;
    network->default_end_token = 0; /* GPT-NeoX's */

    isb_mamba2_shape *shape = &(isb_mamba2_shape){0};
    int32_t inner = isb_config_count(&mixer, "expand", 2, MAX_EXPAND) * network->hidden_size;
    if (isb_config_count(&mixer, "d_ssm", inner, INT32_MAX) != inner)
        isb_config_refuse(&mixer, "d_ssm");
    shape->head_width = isb_config_count(&mixer, "headdim", 64, MAX_WIDTH);
    shape->n_heads = ISB_MIN(inner / shape->head_width, ISB_MAX_MAMBA2_HEADS);
    shape->n_groups = isb_config_count(&mixer, "ngroups", 1, ISB_MAX_MAMBA2_HEADS);
    shape->state_width = isb_config_count(&mixer, "d_state", 128, MAX_WIDTH);
    shape->conv_width = isb_config_count(&mixer, "d_conv", 4, MAX_WIDTH);
    if (isb_mamba2_inner(shape) != inner)
        isb_config_fail(config, ISB_DAMAGED,
                        "expand x d_model, %d, is not up to %d heads of headdim %d", inner,
                        ISB_MAX_MAMBA2_HEADS, shape->head_width);
    isb_finish_mamba2_shape(shape, &mixer, "dt_limit");
    return (layout){
        .n_blocks = isb_config_count(config, "n_layer", ISB_REQUIRED, ISB_MAX_BLOCKS),
        .mixer.shape = *shape,
        .mixer.bias = isb_config_flag(&mixer, "bias", false),
        .mixer.conv_bias = isb_config_flag(&mixer, "conv_bias", true),
        .tied = isb_config_flag(config, "tie_embeddings", true),
    };
}

static void describe(isb_builder *build)
{
    isb_network *network = build->network;
    const isb_config *config = build->config;
    layout stack = isb_config_has(config, "model_type") && isb_config_has(config, "hidden_size")
                       ? read_transformers_config(build)
                       : read_original_config(build);
    network->context_tokens =
        isb_config_count(config, "max_position_embeddings", DEFAULT_CONTEXT, ISB_MAX_CONTEXT);

    bool singular = isb_build_finds(build, "backbone.embedding.weight");
    isb_build_vocabulary(build, singular ? "backbone.embedding" : "backbone.embeddings",
                         stack.tied);
    network->final_norm = isb_build_norm(build, "backbone.norm_f", network->hidden_size);
    for (int32_t i = 0; i < stack.n_blocks; i++) {
        isb_build_under(build, "backbone.layers.%d.", i);
        isb_norm_weights norm = isb_build_norm(build, "norm", network->hidden_size);
        isb_build_under(build, "backbone.layers.%d.mixer.", i);
        isb_build_mamba2(build, &stack.mixer, norm);
    }
}

const isb_family isb_mamba2_family = {"mamba2", "Mamba2ForCausalLM", .describe = describe};
