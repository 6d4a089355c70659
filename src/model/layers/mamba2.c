/* A Mamba2 mixer: a GEMM, then the convolution, scan and gated norm of isb_mamba2_mix, then a GEMM.
 * Its state is one slot for each sequence. */
#include "model/layers/layers.h"

#include "base/memory.h"

#include <math.h>

typedef struct mamba2_layer {
    isb_layer base;
    isb_mamba2_shape shape;
    isb_linear in, conv, out;
    const isb_weight *a, *d, *dt_bias, *gated_norm;
} mamba2_layer;

static isb_mamba2_buffers take_buffers(isb_arena *scratch, const isb_mamba2_shape *shape)
{
    isb_mamba2_buffers taken = {0};
    taken.projected = isb_take_activations(scratch, (size_t)isb_mamba2_projected(shape));
    taken.scanned = isb_take_activations(scratch, (size_t)isb_mamba2_inner(shape));
    taken.output = isb_take_activations(scratch, (size_t)isb_mamba2_channels(shape));
    return taken;
}

static isb_status measure(const isb_layer *base, const isb_device *device, isb_needs *needs,
                          isb_error *err)
{
    const isb_mamba2_shape *shape = &((const mamba2_layer *)base)->shape;
    take_buffers(&needs->scratch, shape);
    needs->limits->max_state_width = ISB_MAX(needs->limits->max_state_width, shape->state_width);
    return isb_mamba2_measure(device, shape, &needs->slot_bytes, err);
}

static void run(isb_pass *pass, const isb_layer *base)
{
    const mamba2_layer *layer = (const mamba2_layer *)base;
    isb_mamba2_buffers own = take_buffers(&pass->scratch, &layer->shape);
    own.conv_weight = isb_weight_vector(layer->conv.matrix);
    own.conv_bias = isb_weight_vector(layer->conv.bias);
    own.a = isb_weight_vector(layer->a);
    own.d = isb_weight_vector(layer->d);
    own.dt_bias = isb_weight_vector(layer->dt_bias);
    own.norm_weight = isb_weight_vector(layer->gated_norm);
    own.state = pass->state;
    isb_pass_read(pass, base, layer->in, ISB_TO_ACTIVATIONS, own.projected);
    isb_mamba2_mix(pass->runner, &layer->shape, &own);
    isb_pass_add(pass, base, own.output, layer->out);
}

static double read_limit(const json_t *value)
{
    if (isb_json_is(json_object_get(value, "__float__"), "Infinity"))
        return INFINITY;
    return json_is_number(value) ? json_number_value(value) : NAN;
}

void isb_check_conv_width(const isb_config *config, int32_t n_taps)
{
    if (n_taps < 2 || n_taps > 4)
        isb_config_fail(config, ISB_UNSUPPORTED,
                        "a convolution of width %d is not supported, only 2 to 4", n_taps);
}

void isb_finish_mamba2_shape(isb_mamba2_shape *shape, const isb_config *config,
                             const char *limit_key)
{
    isb_check_conv_width(config, shape->conv_width);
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

void isb_build_mamba2(isb_builder *build, const isb_mamba2_spec *spec, isb_norm_weights norm)
{
    static const isb_layer_kind kind = {measure, run};
    mamba2_layer *layer = isb_build_layer(build, &kind, sizeof *layer, norm);
    if (!layer)
        return;
    const isb_mamba2_shape *shape = &spec->shape;
    int32_t hidden = build->network->hidden_size;
    int32_t inner = isb_mamba2_inner(shape);
    layer->shape = *shape;
    layer->shape.epsilon = build->epsilon;
    layer->in = isb_build_linear(
        build, ISB_MATRIX, ISB_PARTS({"in_proj", isb_mamba2_projected(shape)}), hidden, spec->bias);
    layer->conv =
        isb_build_linear(build, ISB_TAPS, ISB_PARTS({"conv1d", isb_mamba2_channels(shape)}),
                         shape->conv_width, spec->conv_bias);
    layer->a = isb_build_vector(build, ISB_DECAYS, "A_log", shape->n_heads);
    layer->d = isb_build_vector(build, ISB_SKIPS, "D", shape->n_heads);
    layer->dt_bias = isb_build_vector(build, ISB_STEP_BIASES, "dt_bias", shape->n_heads);
    layer->gated_norm = isb_build_vector(build, ISB_GAINS, "norm", inner);
    layer->out =
        isb_build_linear(build, ISB_MATRIX, ISB_PARTS({"out_proj", hidden}), inner, spec->bias);
}
