/* Nemotron-H: each layer is Mamba2, attention without positions, a squared-ReLU MLP or experts. */
#include "model/families/families.h"

#include "base/memory.h"

enum {
    MAX_WIDTH = 1024
};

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
        if (!strchr("M*-E", pattern[i]))
            isb_config_fail(config, ISB_UNSUPPORTED,
                            "%s: layer %d is of an unknown kind, which is not supported", key, i);
    }
}

static isb_mamba2_spec read_mamba2(const isb_config *config)
{
    isb_config_only(config, "mamba_hidden_act", "\"silu\"");
    if (!isb_config_flag(config, "use_bias", false))
        isb_config_only(config, "mamba_proj_bias", "false");
    isb_mamba2_spec spec = {0};
    spec.bias = isb_config_flag(config, "use_bias", false);
    spec.conv_bias = isb_config_flag(
        config, isb_config_either(config, "use_conv_bias", "mamba_conv_bias"), true);
    isb_mamba2_shape *shape = &spec.shape;
    shape->n_heads = isb_config_count(config, "mamba_num_heads", 128, ISB_MAX_MAMBA2_HEADS);
    shape->head_width = isb_config_count(config, "mamba_head_dim", 64, MAX_WIDTH);
    shape->n_groups = isb_config_count(
        config, isb_config_either(config, "n_groups", "mamba_n_groups"), 8, ISB_MAX_MAMBA2_HEADS);
    shape->state_width = isb_config_count(config, "ssm_state_size", 128, MAX_WIDTH);
    shape->conv_width = isb_config_count(
        config, isb_config_either(config, "conv_kernel", "mamba_d_conv"), 4, MAX_WIDTH);
    isb_finish_mamba2_shape(shape, config,
                            isb_config_either(config, "time_step_limit", "mamba_dt_limit"));
    return spec;
}

static isb_attention_spec read_attention(const isb_builder *build)
{
    int32_t width = isb_config_count(build->config, "attention_head_dim", 128, MAX_WIDTH);
    return (isb_attention_spec){isb_read_heads(build, width), .rotary = ISB_NO_ROTARY};
}

static isb_mlp_spec read_mlp(const isb_config *config)
{
    return (isb_mlp_spec){isb_config_count(config, "intermediate_size", ISB_REQUIRED, ISB_MAX_SIZE),
                          .bias = isb_config_flag(config, "mlp_bias", false)};
}

static isb_experts_spec read_experts(const isb_config *config)
{
    isb_config_refuse(config, "moe_latent_size");
    isb_config_only(config, "mlp_bias", "false");
    isb_experts_spec spec = {.router = isb_read_sigmoid_router(config), .form = ISB_RELU2_EXPERTS};
    isb_finish_experts_spec(&spec, config);
    isb_read_shared_expert(&spec, config, "moe_shared_expert_intermediate_size");
    return spec;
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
    build->epsilon = (float)isb_config_number(config, "layer_norm_epsilon", 1e-5, 0, 1);
    network->context_tokens =
        isb_config_count(config, "max_position_embeddings", 4096, ISB_MAX_CONTEXT);
    isb_attention_spec attention =
        strchr(pattern, '*') ? read_attention(build) : (isb_attention_spec){0};
    isb_mamba2_spec mamba2 = strchr(pattern, 'M') ? read_mamba2(config) : (isb_mamba2_spec){0};
    isb_mlp_spec mlp = strchr(pattern, '-') ? read_mlp(config) : (isb_mlp_spec){0};
    isb_experts_spec experts = strchr(pattern, 'E') ? read_experts(config) : (isb_experts_spec){0};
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
    network->final_norm = isb_build_norm(build, "norm_f", network->hidden_size);
    for (int32_t i = 0; pattern[i]; i++) {
        isb_build_under(build, "%s.layers.%d.", stack, i);
        isb_norm_weights norm = isb_build_norm(build, "norm", network->hidden_size);
        isb_build_under(build, "%s.layers.%d.mixer.", stack, i);
        if (pattern[i] == '-')
            isb_build_mlp(build, &mlp, norm);
        else if (pattern[i] == 'E')
            isb_build_experts(build, &experts, norm);
        else if (pattern[i] == '*')
            isb_build_attention(build, &attention, norm);
        else
            isb_build_mamba2(build, &mamba2, norm);
    }
}

const isb_family isb_nemotron_h = {
    "nemotron_h", "NemotronHForCausalLM", describe,
    .defaults = "{\"n_group\": 1, \"topk_group\": 1, \"routed_scaling_factor\": 1}"};
