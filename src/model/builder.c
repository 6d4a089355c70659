#include "model/builder.h"

#include <assert.h>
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

void *isb_build_layer(isb_builder *build, const isb_layer_kind *kind, size_t n_bytes,
                      isb_norm_weights norm)
{
    isb_network *network = build->network;
    isb_layer *layer = calloc(1, n_bytes);
    if (!layer) {
        isb_config_fail(build->config, ISB_NO_MEMORY, "out of memory");
        return NULL;
    }
    *layer = (isb_layer){.kind = kind, .norm = norm};
    *(network->last_layer ? &network->last_layer->next : &network->first_layer) = layer;
    network->last_layer = layer;
    network->n_layers++;
    return layer;
}

int32_t isb_build_rotary(isb_builder *build, isb_rotary_keys keys, int32_t width)
{
    isb_network *network = build->network;
    assert(network->n_rotaries < ISB_MAX_ROTARIES);
    isb_frequencies_read(build->config, &keys, width, &network->context_tokens,
                         &network->rotaries[network->n_rotaries]);
    return network->n_rotaries++;
}

isb_weight *isb_build_weight(isb_builder *build, isb_weight_kind kind, const isb_part *parts,
                             int32_t n_inputs)
{
    return isb_weights_declare(&build->network->weights, build->config, kind, build->prefix, parts,
                               n_inputs);
}

const isb_weight *isb_build_vector(isb_builder *build, isb_weight_kind kind, const char *name,
                                   int32_t n_values)
{
    return isb_build_weight(build, kind, ISB_PARTS({name, n_values}), 1);
}

isb_linear isb_build_linear(isb_builder *build, isb_weight_kind kind, const isb_part *parts,
                            int32_t n_inputs, bool bias)
{
    isb_linear out = {isb_build_weight(build, kind, parts, n_inputs), NULL};
    if (bias)
        out.bias = isb_build_weight(build, ISB_BIASES, parts, 1);
    return out;
}

isb_norm_weights isb_build_norm(isb_builder *build, const char *name, int32_t width)
{
    if (!name)
        return ISB_NO_NORM;
    isb_weight_kind kind = build->norm_style == ISB_OFFSET_NORMS ? ISB_OFFSET_GAINS : ISB_GAINS;
    isb_norm_weights norm = {isb_build_vector(build, kind, name, width), build->epsilon, NULL};
    if (build->norm_style == ISB_LAYER_NORMS)
        norm.bias = isb_build_vector(build, ISB_BIASES, name, width);
    return norm;
}

void isb_build_output_norm(isb_builder *build, const char *name)
{
    isb_network *network = build->network;
    if (network->last_layer)
        network->last_layer->output_norm = isb_build_norm(build, name, network->hidden_size);
}

void isb_build_in_parallel(isb_builder *build, const char *sum_norm)
{
    isb_network *network = build->network;
    if (!network->last_layer)
        return;
    network->last_layer->is_parallel = true;
    network->last_layer->sum_norm = isb_build_norm(build, sum_norm, network->hidden_size);
}

void isb_build_stream_scale(isb_builder *build, const char *name)
{
    if (build->network->last_layer)
        build->network->last_layer->stream_scale = isb_build_vector(build, ISB_FACTORS, name, 1);
}

void isb_build_stack(const isb_weight **first, isb_weight *weight, isb_cut cut)
{
    if (!weight)
        return;
    weight->cut = cut;
    weight->joins_stack = *first != NULL;
    *first = *first ? *first : weight;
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
