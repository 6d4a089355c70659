/* Gemma's per-layer embeddings. A first layer makes, from the token alone, a short input for each
 * block. A small MLP in each block then has that input as its values. */
#include "model/layers/layers.h"

#include <math.h>

typedef struct source_layer {
    isb_layer base;
    isb_token_inputs_spec spec;
    const isb_weight *table;
    isb_linear projection;
    isb_norm_weights projection_norm;
} source_layer;

typedef struct block_layer {
    isb_layer base;
    isb_token_inputs_spec spec;
    int32_t block;
    isb_linear gate, out;
} block_layer;

static size_t count_inputs(const isb_token_inputs_spec *spec)
{
    return (size_t)spec->n_blocks * (size_t)spec->width;
}

static isb_status measure_source(const isb_layer *base, const isb_device *device, isb_needs *needs,
                                 isb_error *err)
{
    (void)err;
    const source_layer *layer = (const source_layer *)base;
    needs->n_token_inputs = count_inputs(&layer->spec);
    isb_take_floats(&needs->scratch, needs->n_token_inputs);
    needs->unread_weight_bytes = isb_weight_bytes(layer->table, device);
    return ISB_OK;
}

/* inputs = (the table's row * sqrt(width) + norm(projection(embedding) / sqrt(hidden))) / sqrt(2)
 */
static void run_source(isb_pass *pass, const isb_layer *base)
{
    const source_layer *layer = (const source_layer *)base;
    const isb_token_inputs_spec *spec = &layer->spec;
    float *projected = isb_take_floats(&pass->scratch, count_inputs(spec));
    isb_pass_read(pass, base, layer->projection, ISB_TO_F32, projected);
    pass->ops->embed(pass->runner, &layer->table->matrix, pass->token_inputs);

    isb_operand inputs = {isb_dense_places(pass->token_inputs, spec->n_blocks, spec->width), true};
    isb_mapping mapping = {
        .x = inputs,
        .output = inputs,
        .n_groups = spec->n_blocks,
        .width = spec->width,
        .scale = isb_round_to_dtype(pass->runner->device, sqrtf((float)spec->width)) * sqrtf(0.5F),
    };
    pass->ops->map(pass->runner, &mapping);
    mapping.x.places.data = projected;
    mapping.norm = ISB_RMS_NORM;
    /* A factor before a norm changes only what epsilon is worth. */
    mapping.epsilon = layer->projection_norm.epsilon * (float)pass->hidden_size;
    mapping.gains = isb_weight_vector(layer->projection_norm.gains);
    mapping.scale = sqrtf(0.5F);
    mapping.plus = inputs;
    pass->ops->map(pass->runner, &mapping);
}

static isb_status measure_block(const isb_layer *base, const isb_device *device, isb_needs *needs,
                                isb_error *err)
{
    (void)device;
    (void)err;
    isb_take_activations(&needs->scratch, (size_t)((const block_layer *)base)->spec.width);
    return ISB_OK;
}

static void run_block(isb_pass *pass, const isb_layer *base)
{
    const block_layer *layer = (const block_layer *)base;
    int32_t width = layer->spec.width;
    void *inner = isb_take_activations(&pass->scratch, (size_t)width);
    isb_pass_read(pass, base, layer->gate, ISB_TO_ACTIVATIONS, inner);
    isb_mapping mapping = isb_map_rows(inner, false, inner, false, width);
    mapping.activation = ISB_GELU_TANH;
    mapping.times =
        (isb_operand){isb_dense_places(pass->token_inputs + (ptrdiff_t)layer->block * width,
                                       layer->spec.n_blocks, width),
                      true};
    pass->ops->map(pass->runner, &mapping);
    isb_pass_add(pass, base, inner, layer->out);
}

void isb_build_token_inputs(isb_builder *build, const isb_token_inputs_spec *spec)
{
    static const isb_layer_kind kind = {measure_source, run_source};
    source_layer *layer = isb_build_layer(build, &kind, sizeof *layer, ISB_NO_NORM);
    if (!layer)
        return;
    int32_t n_inputs = (int32_t)count_inputs(spec);
    layer->spec = *spec;
    layer->table = isb_build_weight(
        build, ISB_MATRIX, ISB_PARTS({"embed_tokens_per_layer", spec->n_tokens}), n_inputs);
    layer->projection =
        isb_build_linear(build, ISB_MATRIX, ISB_PARTS({"per_layer_model_projection", n_inputs}),
                         build->network->hidden_size, false);
    layer->projection_norm = isb_build_norm(build, "per_layer_projection_norm", spec->width);
}

void isb_build_token_gate(isb_builder *build, const isb_token_inputs_spec *spec, int32_t block)
{
    static const isb_layer_kind kind = {measure_block, run_block};
    block_layer *layer = isb_build_layer(build, &kind, sizeof *layer, ISB_NO_NORM);
    if (!layer)
        return;
    int32_t hidden = build->network->hidden_size;
    layer->spec = *spec;
    layer->block = block;
    layer->gate = isb_build_linear(build, ISB_MATRIX,
                                   ISB_PARTS({"per_layer_input_gate", spec->width}), hidden, false);
    layer->out = isb_build_linear(build, ISB_MATRIX, ISB_PARTS({"per_layer_projection", hidden}),
                                  spec->width, false);
}
