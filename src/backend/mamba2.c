#include "backend/mamba2.h"

#include "backend/measure.h"
#include "base/elementary.h"

#include <math.h>

static isb_conv conv_of(const isb_mamba2_shape *shape)
{
    return (isb_conv){
        .n_channels = isb_mamba2_channels(shape), .width = shape->conv_width, .silu = true};
}

static isb_scan scan_of(const isb_mamba2_shape *shape)
{
    return (isb_scan){
        .n_heads = shape->n_heads,
        .head_width = shape->head_width,
        .n_groups = shape->n_groups,
        .state_width = shape->state_width,
        .dt_softplus = true,
        .dt_limit = {shape->dt_limit[0], shape->dt_limit[1]},
    };
}

static isb_gated_norm norm_of(const isb_mamba2_shape *shape)
{
    return (isb_gated_norm){
        .width = isb_mamba2_inner(shape), .n_groups = shape->n_groups, .epsilon = shape->epsilon};
}

isb_status isb_mamba2_measure(const isb_device *device, const isb_mamba2_shape *shape,
                              size_t *slot_bytes, isb_error *err)
{
    /* The scan's bounds come first: they keep the derived sizes from overflowing. */
    isb_scan scan = scan_of(shape);
    size_t scan_bytes = 0;
    ISB_TRY(isb_measure_scan(device, &scan, &scan_bytes, err));
    isb_conv conv = conv_of(shape);
    isb_gated_norm norm = norm_of(shape);
    ISB_TRY(isb_measure_conv(device, &conv, slot_bytes, err));
    ISB_TRY(isb_measure_gated_norm(device, &norm, err));
    /* A projected row ends with a dt for each head. */
    ISB_TRY(isb_measure_width(device, "the number of Mamba2 heads", shape->n_heads, err));
    *slot_bytes += scan_bytes;
    return ISB_OK;
}

float isb_mamba2_decay(float a_log)
{
    /* Beyond these a float is 0 or infinite. A NaN stays one. */
    double bounded = a_log < -110 ? -110 : a_log > 100 ? 100 : a_log;
    return isnan(a_log) ? a_log : -(float)isb_exp(bounded);
}

isb_rows isb_activation_rows(const isb_device *device, void *rows, int32_t width,
                             int32_t first_value)
{
    return (isb_rows){(char *)rows + (ptrdiff_t)first_value * device->activation_bytes,
                      device->activation_bytes == sizeof(float) ? ISB_F32 : ISB_BF16, width};
}

void isb_mamba2_mix(isb_runner *runner, const isb_mamba2_shape *shape,
                    const isb_mamba2_buffers *layer)
{
    const isb_device *device = runner->device;
    int32_t inner = isb_mamba2_inner(shape);
    int32_t channels = isb_mamba2_channels(shape);
    int32_t projected = isb_mamba2_projected(shape);

    isb_conv conv = conv_of(shape);
    conv.weight = layer->conv_weight;
    conv.bias = layer->conv_bias;
    conv.x = isb_activation_rows(device, layer->projected, projected, inner);
    conv.y = isb_activation_rows(device, layer->output, channels, 0);
    conv.state = layer->state;
    device->ops->convolve(runner, &conv);

    isb_scan scan = scan_of(shape);
    scan.a = layer->a;
    scan.d = layer->d;
    scan.dt_bias = layer->dt_bias;
    scan.x = conv.y;
    scan.b = isb_activation_rows(device, layer->output, channels, inner);
    scan.c = isb_activation_rows(device, layer->output, channels, (inner + channels) / 2);
    scan.dt = isb_activation_rows(device, layer->projected, projected, inner + channels);
    scan.y = isb_activation_rows(device, layer->scanned, inner, 0);
    scan.state = layer->state;
    size_t conv_bytes = 0;
    if (scan.state.data && device->ops->measure_conv(device, &conv, &conv_bytes, NULL) == ISB_OK)
        scan.state.data = (char *)scan.state.data + conv_bytes;
    device->ops->scan(runner, &scan);

    isb_gated_norm norm = norm_of(shape);
    norm.weight = layer->norm_weight;
    norm.x = scan.y;
    norm.z = isb_activation_rows(device, layer->projected, projected, 0);
    norm.y = isb_activation_rows(device, layer->output, inner, 0);
    device->ops->gated_norm(runner, &norm);
}
