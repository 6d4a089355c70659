#include "model/families/blocks.h"

#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

void isb_build_under(isb_builder *build, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(build->prefix, sizeof build->prefix, format, arguments);
    va_end(arguments);
}

bool isb_build_finds(const isb_builder *build, const char *tensor)
{
    return build->checkpoint && isb_checkpoint_find(build->checkpoint, tensor);
}

void isb_build_blocks(isb_builder *build, int32_t n_blocks)
{
    isb_network *network = build->network;
    network->blocks = calloc((size_t)n_blocks, sizeof *network->blocks);
    if (!network->blocks)
        isb_config_fail(build->config, ISB_NO_MEMORY, "out of memory");
    network->n_blocks = network->blocks ? n_blocks : 0;
}

isb_weight *isb_build_weight(isb_builder *build, isb_weight_kind kind, const isb_part *parts,
                             int32_t n_inputs)
{
    return isb_weights_declare(&build->network->weights, build->config, kind, build->prefix, parts,
                               n_inputs);
}

static const isb_weight *vector(isb_builder *build, isb_weight_kind kind, const char *name,
                                int32_t n_values)
{
    return isb_build_weight(build, kind, ISB_PARTS({name, n_values}), 1);
}

static isb_linear linear(isb_builder *build, isb_weight_kind kind, const isb_part *parts,
                         int32_t n_inputs, bool bias)
{
    isb_linear out = {isb_build_weight(build, kind, parts, n_inputs), NULL};
    if (bias)
        out.bias = isb_build_weight(build, ISB_BIASES, parts, 1);
    return out;
}

const isb_weight *isb_build_norm(isb_builder *build, const char *name)
{
    return vector(build, ISB_GAINS, name, build->network->hidden_size);
}

/* A tied checkpoint may hold either name, or both. If the two differ, transformers unties them. */
void isb_build_vocabulary(isb_builder *build, const char *embeddings, bool tied)
{
    isb_network *network = build->network;
    const isb_checkpoint *checkpoint = build->checkpoint;
    char tensor[64];
    (void)snprintf(tensor, sizeof tensor, "%s.weight", embeddings);
    const isb_tensor *in = checkpoint ? isb_checkpoint_find(checkpoint, tensor) : NULL;
    const isb_tensor *out = checkpoint ? isb_checkpoint_find(checkpoint, "lm_head.weight") : NULL;
    if (tied && in && out && !isb_config_failed(build->config))
        (void)isb_tensor_equal(in, out, &tied, build->config->fault);

    const isb_part *head = ISB_PARTS({"lm_head", network->vocab_size});
    const isb_part *table =
        tied && out && !in ? head : ISB_PARTS({embeddings, network->vocab_size});
    build->prefix[0] = '\0';
    network->embeddings = isb_build_weight(build, ISB_MATRIX, table, network->hidden_size);
    network->head = tied ? network->embeddings
                         : isb_build_weight(build, ISB_MATRIX, head, network->hidden_size);
}

isb_heads isb_read_heads(const isb_config *config, int32_t hidden_size, int32_t default_width)
{
    isb_heads heads = {0};
    heads.n_query = isb_config_count(config, "num_attention_heads", ISB_REQUIRED,
                                     ISB_MAX_SIZE / ISB_MAX_HEAD_WIDTH);
    heads.n_kv = isb_config_count(config, "num_key_value_heads", heads.n_query, heads.n_query);
    heads.width = isb_config_count(config, "head_dim",
                                   default_width ? default_width : hidden_size / heads.n_query,
                                   ISB_MAX_HEAD_WIDTH);
    if (heads.n_query % heads.n_kv != 0)
        isb_config_fail(config, ISB_DAMAGED,
                        "num_key_value_heads %d does not divide num_attention_heads %d", heads.n_kv,
                        heads.n_query);
    if (heads.width % 2 != 0)
        isb_config_fail(config, ISB_DAMAGED, "head_dim %d is odd, so it cannot be rotated in pairs",
                        heads.width);
    return heads;
}

void isb_build_attention(isb_builder *build, isb_attention_traits traits, isb_block *block)
{
    const isb_heads *heads = &build->network->heads;
    int32_t hidden = build->network->hidden_size;
    int32_t queries = heads->n_query * heads->width;
    int32_t keys = heads->n_kv * heads->width;
    block->mixer.kind = ISB_ATTENTION;
    block->mixer.in = linear(build, ISB_MATRIX,
                             ISB_PARTS({"q_proj", queries}, {"k_proj", keys}, {"v_proj", keys}),
                             hidden, traits.qkv_bias);
    if (traits.qk_norm) {
        block->mixer.query_norm = vector(build, ISB_GAINS, "q_norm", heads->width);
        block->mixer.key_norm = vector(build, ISB_GAINS, "k_norm", heads->width);
    }
    block->mixer.out =
        linear(build, ISB_MATRIX, ISB_PARTS({"o_proj", hidden}), queries, traits.output_bias);
}

void isb_build_mlp(isb_builder *build, isb_feed_forward_kind kind, bool bias, isb_block *block)
{
    int32_t hidden = build->network->hidden_size;
    int32_t width =
        isb_config_count(build->config, "intermediate_size", ISB_REQUIRED, ISB_MAX_SIZE);
    block->feed_forward.kind = kind;
    block->feed_forward.in =
        kind == ISB_GATED_MLP
            ? linear(build, ISB_GATED_MATRIX, ISB_PARTS({"gate_proj", width}, {"up_proj", width}),
                     hidden, bias)
            : linear(build, ISB_MATRIX, ISB_PARTS({"up_proj", width}), hidden, bias);
    block->feed_forward.out =
        linear(build, ISB_MATRIX, ISB_PARTS({"down_proj", hidden}), width, bias);
}

void isb_build_mamba2(isb_builder *build, bool bias, bool conv_bias, isb_block *block)
{
    const isb_mamba2_shape *shape = &build->network->mamba2;
    int32_t hidden = build->network->hidden_size;
    int32_t inner = isb_mamba2_inner(shape);
    int32_t channels = isb_mamba2_channels(shape);
    block->mixer.kind = ISB_MAMBA2;
    block->mixer.in = linear(build, ISB_MATRIX, ISB_PARTS({"in_proj", isb_mamba2_projected(shape)}),
                             hidden, bias);
    block->mixer.conv =
        linear(build, ISB_TAPS, ISB_PARTS({"conv1d", channels}), shape->conv_width, conv_bias);
    block->mixer.a = vector(build, ISB_DECAYS, "A_log", shape->n_heads);
    block->mixer.d = vector(build, ISB_SKIPS, "D", shape->n_heads);
    block->mixer.dt_bias = vector(build, ISB_STEP_BIASES, "dt_bias", shape->n_heads);
    block->mixer.gated_norm = vector(build, ISB_GAINS, "norm", inner);
    block->mixer.out = linear(build, ISB_MATRIX, ISB_PARTS({"out_proj", hidden}), inner, bias);
}

static double read_limit(const json_t *value)
{
    if (isb_json_is(json_object_get(value, "__float__"), "Infinity"))
        return INFINITY;
    return json_is_number(value) ? json_number_value(value) : NAN;
}

void isb_finish_mamba2_shape(isb_network *network, const isb_config *config, const char *limit_key)
{
    isb_mamba2_shape *shape = &network->mamba2;
    shape->epsilon = network->norm_epsilon;
    if (shape->conv_width < 2 || shape->conv_width > 4)
        isb_config_fail(config, ISB_UNSUPPORTED,
                        "a convolution of width %d is not supported, only 2 to 4",
                        shape->conv_width);
    if (shape->n_heads % shape->n_groups != 0)
        isb_config_fail(config, ISB_DAMAGED, "%d groups do not divide %d Mamba2 heads",
                        shape->n_groups, shape->n_heads);

    const json_t *limits = isb_config_get(config, limit_key);
    if (!limits)
        return;
    shape->dt_limit[0] = (float)read_limit(json_array_get(limits, 0));
    shape->dt_limit[1] = (float)read_limit(json_array_get(limits, 1));
    if (json_array_size(limits) != 2 ||
        !(shape->dt_limit[0] <= shape->dt_limit[1] && shape->dt_limit[1] > 0))
        isb_config_fail(config, ISB_DAMAGED, "%s must be a least and a most step, the most above 0",
                        limit_key);
}
