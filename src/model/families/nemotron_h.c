/* Nemotron-H: each layer is one of Mamba2, attention without positions, or a squared-ReLU MLP. */
#include "model/families/families.h"

#include "base/memory.h"

enum {
    MAX_WIDTH = 1024
};

/* As in transformers, the alias wins. */
static const char *either(const isb_config *config, const char *key, const char *alias)
{
    return isb_config_has(config, alias) ? alias : key;
}

static char letter_of(const json_t *name)
{
    static const struct {
        const char *name;
        char letter;
    } kinds[] = {{"mamba", 'M'},     {"linear_attention", 'M'},
                 {"attention", '*'}, {"full_attention", '*'},
                 {"mlp", '-'},       {"moe", 'E'}};
    for (size_t i = 0; i < ISB_COUNT(kinds); i++)
        if (isb_json_is(name, kinds[i].name))
            return kinds[i].letter;
    return '?';
}

/* One letter a layer. A smaller num_hidden_layers keeps the first ones. */
static void read_pattern(const isb_config *config, char pattern[ISB_MAX_BLOCKS + 1])
{
    const json_t *list = isb_config_get(config, "layers_block_type");
    const char *key = list ? "layers_block_type" : "hybrid_override_pattern";
    const char *letters = list ? "" : isb_config_string(config, key, NULL);
    size_t n_listed = list ? json_array_size(list) : strlen(letters);
    if (n_listed == 0 || n_listed > ISB_MAX_BLOCKS)
        isb_config_fail(config, ISB_DAMAGED, "%s must list 1 to %d layers", key, ISB_MAX_BLOCKS);
    int32_t n_layers =
        isb_config_count(config, "num_hidden_layers", (int32_t)n_listed, (int32_t)n_listed);
    for (int32_t i = 0; i < n_layers && !isb_config_failed(config); i++) {
        pattern[i] = (char)(list ? letter_of(json_array_get(list, (size_t)i)) : letters[i]);
        if (!strchr("M*-", pattern[i]))
            isb_config_fail(config, ISB_UNSUPPORTED, "%s: layer %d is %s, which is not supported",
                            key, i,
                            pattern[i] == 'E' ? "a mixture of experts" : "of an unknown kind");
    }
}

static void read_mamba2_shape(isb_network *network, const isb_config *config)
{
    isb_config_only(config, "mamba_hidden_act", "\"silu\"");
    if (!isb_config_flag(config, "use_bias", false))
        isb_config_only(config, "mamba_proj_bias", "false");
    isb_mamba2_shape *shape = &network->mamba2;
    shape->n_heads = isb_config_count(config, "mamba_num_heads", 128, ISB_MAX_MAMBA2_HEADS);
    shape->head_width = isb_config_count(config, "mamba_head_dim", 64, MAX_WIDTH);
    shape->n_groups = isb_config_count(config, either(config, "n_groups", "mamba_n_groups"), 8,
                                       ISB_MAX_MAMBA2_HEADS);
    shape->state_width = isb_config_count(config, "ssm_state_size", 128, MAX_WIDTH);
    shape->conv_width =
        isb_config_count(config, either(config, "conv_kernel", "mamba_d_conv"), 4, MAX_WIDTH);
    isb_finish_mamba2_shape(network, config, either(config, "time_step_limit", "mamba_dt_limit"));
}

static void describe_layer(isb_builder *build, char kind, const isb_weight *norm, isb_block *block)
{
    const isb_config *config = build->config;
    *(kind == '-' ? &block->feed_forward.norm : &block->mixer.norm) = norm;
    if (kind == '-')
        isb_build_mlp(build, ISB_RELU2_MLP, isb_config_flag(config, "mlp_bias", false), block);
    else if (kind == '*')
        isb_build_attention(build, (isb_attention_traits){0}, block);
    else
        isb_build_mamba2(
            build, isb_config_flag(config, "use_bias", false),
            isb_config_flag(config, either(config, "use_conv_bias", "mamba_conv_bias"), true),
            block);
}

static void describe(isb_builder *build)
{
    isb_network *network = build->network;
    const isb_config *config = build->config;
    isb_config_only(config, "mlp_hidden_act", "\"relu2\"");
    isb_config_only(config, "attention_bias", "false");
    isb_config_refuse(config, "sliding_window");
    char pattern[ISB_MAX_BLOCKS + 1] = "";
    read_pattern(config, pattern);

    network->vocab_size = isb_config_count(config, "vocab_size", ISB_REQUIRED, ISB_MAX_VOCAB);
    network->hidden_size = isb_config_count(config, "hidden_size", ISB_REQUIRED, ISB_MAX_SIZE);
    network->norm_epsilon = (float)isb_config_number(config, "layer_norm_epsilon", 1e-5, 0, 1);
    network->context_tokens =
        isb_config_count(config, "max_position_embeddings", 4096, ISB_MAX_CONTEXT);
    if (strchr(pattern, '*'))
        network->heads =
            isb_read_heads(config, network->hidden_size,
                           isb_config_count(config, "attention_head_dim", 128, MAX_WIDTH));
    if (strchr(pattern, 'M'))
        read_mamba2_shape(network, config);
    if (isb_config_failed(config))
        return;

    /* transformers renames the stack. */
    bool renamed = isb_build_finds(build, "model.norm_f.weight");
    const char *stack = renamed ? "model" : "backbone";
    isb_build_vocabulary(build,
                         renamed ? "model.embeddings"
                         : isb_build_finds(build, "backbone.embedding.weight")
                             ? "backbone.embedding"
                             : "backbone.embeddings",
                         isb_config_flag(config, "tie_word_embeddings", false));
    isb_build_under(build, "%s.", stack);
    network->final_norm = isb_build_norm(build, "norm_f");
    isb_build_blocks(build, (int32_t)strlen(pattern));
    for (int32_t i = 0; i < network->n_blocks; i++) {
        isb_build_under(build, "%s.layers.%d.", stack, i);
        const isb_weight *norm = isb_build_norm(build, "norm");
        isb_build_under(build, "%s.layers.%d.mixer.", stack, i);
        describe_layer(build, pattern[i], norm, &network->blocks[i]);
    }
}

const isb_family isb_nemotron_h = {"nemotron_h", "NemotronHForCausalLM", describe};
