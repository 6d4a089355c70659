/* LFM2's gated short convolution: a GEMM gives B, C and x, and another takes C * conv(B * x). Its
 * slot holds the convolution's last inputs. */
#include "model/layers/layers.h"

#include "backend/measure.h"

typedef struct short_conv_layer {
    isb_layer base;
    isb_conv sizes;
    isb_linear in, conv, out;
} short_conv_layer;

typedef struct buffers {
    void *projected, *gated, *convolved;
} buffers;

static buffers take_buffers(isb_arena *scratch, size_t width)
{
    buffers taken = {0};
    taken.projected = isb_take_activations(scratch, 3 * width);
    taken.gated = isb_take_activations(scratch, width);
    taken.convolved = isb_take_activations(scratch, width);
    return taken;
}

static isb_status measure(const isb_layer *base, const isb_device *device, isb_needs *needs,
                          isb_error *err)
{
    const isb_conv *sizes = &((const short_conv_layer *)base)->sizes;
    take_buffers(&needs->scratch, (size_t)sizes->n_channels);
    return isb_measure_conv(device, sizes, &needs->slot_bytes, err);
}

static void multiply(const isb_pass *pass, isb_places x, isb_places times, void *output,
                     int32_t width)
{
    isb_mapping product = isb_map_rows(NULL, false, output, false, width);
    product.x.places = x;
    product.times.places = times;
    pass->ops->map(pass->runner, &product);
}

static void run(isb_pass *pass, const isb_layer *base)
{
    const short_conv_layer *layer = (const short_conv_layer *)base;
    isb_conv conv = layer->sizes;
    int32_t width = conv.n_channels;
    buffers own = take_buffers(&pass->scratch, (size_t)width);
    isb_pass_read(pass, base, layer->in, ISB_TO_ACTIVATIONS, own.projected);
    isb_places b = isb_dense_places(own.projected, 3, width);
    isb_places c = b;
    isb_places x = b;
    c.data = isb_skip_activations(&pass->scratch, b.data, width);
    x.data = isb_skip_activations(&pass->scratch, c.data, width);
    multiply(pass, b, x, own.gated, width);

    conv.weight = isb_weight_vector(layer->conv.matrix);
    conv.bias = isb_weight_vector(layer->conv.bias);
    conv.x = isb_activation_rows(pass->runner->device, own.gated, width, 0);
    conv.y = isb_activation_rows(pass->runner->device, own.convolved, width, 0);
    conv.state = pass->state;
    pass->ops->convolve(pass->runner, &conv);

    multiply(pass, c, isb_dense_places(own.convolved, 1, width), own.gated, width);
    isb_pass_add(pass, base, own.gated, layer->out);
}

void isb_build_short_conv(isb_builder *build, int32_t n_taps, bool bias, isb_norm_weights norm)
{
    static const isb_layer_kind kind = {measure, run};
    short_conv_layer *layer = isb_build_layer(build, &kind, sizeof *layer, norm);
    if (!layer)
        return;
    int32_t hidden = build->network->hidden_size;
    isb_check_conv_width(build->config, n_taps);
    layer->sizes = (isb_conv){.n_channels = hidden, .width = n_taps};
    layer->in =
        isb_build_linear(build, ISB_MATRIX, ISB_PARTS({"in_proj", 3 * hidden}), hidden, bias);
    layer->conv = isb_build_linear(build, ISB_TAPS, ISB_PARTS({"conv", hidden}), n_taps, bias);
    layer->out = isb_build_linear(build, ISB_MATRIX, ISB_PARTS({"out_proj", hidden}), hidden, bias);
}
