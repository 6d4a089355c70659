/* Gated DeltaNet: a GEMM, a convolution, the gated delta rule, a gated norm of each head, and a
 * GEMM. Its slot holds the convolution's state and then the rule's. */
#include "model/layers/layers.h"

#include "backend/measure.h"
#include "base/memory.h"

typedef struct delta_layer {
    isb_layer base;
    isb_delta_spec spec;
    int32_t n_keys, n_values; /* in all heads together */
    float epsilon;
    isb_linear in, out;
    const isb_weight *taps, *a, *dt_bias, *gains;
} delta_layer;

/* q, k and v. */
static int32_t count_channels(const delta_layer *layer)
{
    return 2 * layer->n_keys + layer->n_values;
}

/* Those, and then z, beta and g. */
static int32_t count_projected(const delta_layer *layer)
{
    return count_channels(layer) + layer->n_values + 2 * layer->spec.n_value_heads;
}

typedef struct buffers {
    void *grouped, *projected, *convolved, *recalled;
} buffers;

static buffers take_buffers(isb_arena *scratch, const delta_layer *layer)
{
    buffers taken = {0};
    size_t n_projected = (size_t)count_projected(layer);
    taken.grouped = isb_take_activations(scratch, layer->spec.grouped ? n_projected : 0);
    taken.projected = isb_take_activations(scratch, n_projected);
    taken.convolved = isb_take_activations(scratch, (size_t)count_channels(layer));
    taken.recalled = isb_take_activations(scratch, (size_t)layer->n_values);
    return taken;
}

typedef struct kernels {
    isb_conv conv;
    isb_delta delta;
    isb_gated_norm norm;
    size_t conv_bytes, delta_bytes;
} kernels;

static isb_status size_kernels(const delta_layer *layer, const isb_device *device, kernels *out,
                               isb_error *err)
{
    const isb_delta_spec *spec = &layer->spec;
    *out = (kernels){
        .conv = {.n_channels = count_channels(layer), .width = spec->conv_width, .silu = true},
        .delta = {.n_key_heads = spec->n_key_heads,
                  .n_value_heads = spec->n_value_heads,
                  .key_width = spec->key_width,
                  .value_width = spec->value_width,
                  .l2_norm = true,
                  .beta_sigmoid = true},
        .norm = {.width = layer->n_values,
                 .n_groups = spec->n_value_heads,
                 .epsilon = layer->epsilon,
                 .by_head = true},
    };
    ISB_TRY(isb_measure_delta(device, &out->delta, &out->delta_bytes, err));
    ISB_TRY(isb_measure_conv(device, &out->conv, &out->conv_bytes, err));
    return isb_measure_gated_norm(device, &out->norm, err);
}

static isb_status measure(const isb_layer *base, const isb_device *device, isb_needs *needs,
                          isb_error *err)
{
    const delta_layer *layer = (const delta_layer *)base;
    kernels sized;
    take_buffers(&needs->scratch, layer);
    ISB_TRY(size_kernels(layer, device, &sized, err));
    needs->slot_bytes = sized.conv_bytes + sized.delta_bytes;
    needs->limits->max_state_width = ISB_MAX(needs->limits->max_state_width, layer->spec.key_width);
    return isb_measure_width(device, "twice linear_num_value_heads", 2 * layer->spec.n_value_heads,
                             err);
}

/* From each key head's q, k, v and z, and then each one's beta and g, to those six in turn. */
static void ungroup(const isb_pass *pass, const delta_layer *layer, const buffers *own)
{
    const isb_delta_spec *spec = &layer->spec;
    int32_t n_sharing = spec->n_value_heads / spec->n_key_heads;
    int32_t n_keys = spec->key_width;
    int32_t n_values = n_sharing * spec->value_width;
    int32_t n_both = 2 * (n_keys + n_values);
    int32_t first_gate = n_both * spec->n_key_heads;
    const struct {
        int32_t first, width, step;
    } parts[] = {
        {0, n_keys, n_both},
        {n_keys, n_keys, n_both},
        {2 * n_keys, n_values, n_both},
        {2 * n_keys + n_values, n_values, n_both},
        {first_gate, n_sharing, 2 * n_sharing},
        {first_gate + n_sharing, n_sharing, 2 * n_sharing},
    };
    int64_t stride = count_projected(layer);
    void *to = own->projected;
    for (size_t i = 0; i < ISB_COUNT(parts); i++) {
        void *from = isb_skip_activations(&pass->scratch, own->grouped, parts[i].first);
        isb_mapping copy = {.x = {.places = {from, stride, parts[i].step}},
                            .output = {.places = {to, stride, parts[i].width}},
                            .n_groups = spec->n_key_heads,
                            .width = parts[i].width};
        pass->ops->map(pass->runner, &copy);
        to = isb_skip_activations(&pass->scratch, to, (int64_t)copy.n_groups * copy.width);
    }
}

static void tile_heads(const isb_pass *pass, const delta_layer *layer, void *from, void *to)
{
    const isb_delta_spec *spec = &layer->spec;
    int32_t n_sharing = spec->n_value_heads / spec->n_key_heads;
    int64_t width = spec->value_width;
    for (int32_t i = 0; i < n_sharing; i++) {
        isb_mapping copy = {.x = {.places = {from, layer->n_values, n_sharing * width}},
                            .output = {.places = {to, layer->n_values, width}},
                            .n_groups = spec->n_key_heads,
                            .width = spec->value_width};
        pass->ops->map(pass->runner, &copy);
        from = isb_skip_activations(&pass->scratch, from, width);
        to = isb_skip_activations(&pass->scratch, to, spec->n_key_heads * width);
    }
}

static void run(isb_pass *pass, const isb_layer *base)
{
    const delta_layer *layer = (const delta_layer *)base;
    const isb_device *device = pass->runner->device;
    buffers own = take_buffers(&pass->scratch, layer);
    isb_pass_read(pass, base, layer->in, ISB_TO_ACTIVATIONS,
                  layer->spec.grouped ? own.grouped : own.projected);
    if (layer->spec.grouped)
        ungroup(pass, layer, &own);

    int32_t n_projected = count_projected(layer);
    int32_t n_channels = count_channels(layer);
    kernels all;
    (void)size_kernels(layer, device, &all, NULL);
    all.conv.weight = isb_weight_vector(layer->taps);
    all.conv.x = isb_activation_rows(device, own.projected, n_projected, 0);
    all.conv.y = isb_activation_rows(device, own.convolved, n_channels, 0);
    all.conv.state = all.delta.state = pass->state;
    pass->ops->convolve(pass->runner, &all.conv);

    int32_t first_gate = n_channels + layer->n_values;
    all.delta.a = isb_weight_vector(layer->a);
    all.delta.dt_bias = isb_weight_vector(layer->dt_bias);
    all.delta.q = all.conv.y;
    all.delta.k = isb_activation_rows(device, own.convolved, n_channels, layer->n_keys);
    all.delta.v = isb_activation_rows(device, own.convolved, n_channels, 2 * layer->n_keys);
    all.delta.beta = isb_activation_rows(device, own.projected, n_projected, first_gate);
    all.delta.g = isb_activation_rows(device, own.projected, n_projected,
                                      first_gate + layer->spec.n_value_heads);
    all.delta.y = isb_activation_rows(device, own.recalled, layer->n_values, 0);
    all.delta.state.data = (char *)pass->state.data + all.conv_bytes;
    pass->ops->delta(pass->runner, &all.delta);

    all.norm.weight = isb_weight_vector(layer->gains);
    all.norm.x = all.delta.y;
    all.norm.z = isb_activation_rows(device, own.projected, n_projected, n_channels);
    all.norm.y = isb_activation_rows(device, own.convolved, layer->n_values, 0);
    pass->ops->gated_norm(pass->runner, &all.norm);
    bool tiles = layer->spec.tiles_output && layer->spec.n_value_heads > layer->spec.n_key_heads;
    if (tiles)
        tile_heads(pass, layer, own.convolved, own.recalled);
    isb_pass_add(pass, base, tiles ? own.recalled : own.convolved, layer->out);
}

void isb_build_delta(isb_builder *build, const isb_delta_spec *spec, isb_norm_weights norm)
{
    static const isb_layer_kind kind = {measure, run};
    delta_layer *layer = isb_build_layer(build, &kind, sizeof *layer, norm);
    if (!layer)
        return;
    int32_t hidden = build->network->hidden_size;
    int32_t n_heads = spec->n_value_heads;
    if (n_heads % spec->n_key_heads != 0)
        isb_config_fail(build->config, ISB_DAMAGED, "%d key heads do not divide %d value heads",
                        spec->n_key_heads, n_heads);
    isb_check_conv_width(build->config, spec->conv_width);
    layer->spec = *spec;
    layer->n_keys = spec->n_key_heads * spec->key_width;
    layer->n_values = n_heads * spec->value_width;
    layer->epsilon = build->epsilon;
    int32_t n_channels = count_channels(layer);
    const isb_part *parts =
        spec->grouped
            ? ISB_PARTS({"in_proj_qkvz", n_channels + layer->n_values}, {"in_proj_ba", 2 * n_heads})
            : ISB_PARTS({"in_proj_qkv", n_channels}, {"in_proj_z", layer->n_values},
                        {"in_proj_b", n_heads}, {"in_proj_a", n_heads});
    layer->in = isb_build_linear(build, ISB_MATRIX, parts, hidden, false);
    layer->taps =
        isb_build_weight(build, ISB_TAPS, ISB_PARTS({"conv1d", n_channels}), spec->conv_width);
    layer->a = isb_build_vector(build, ISB_DECAYS, "A_log", n_heads);
    layer->dt_bias = isb_build_vector(build, ISB_STEP_BIASES, "dt_bias", n_heads);
    layer->gains = isb_build_vector(build, ISB_GAINS, "norm", spec->value_width);
    /* Under another name, so that no update or adapter gives it columns in the usual order. */
    isb_part out = {spec->tiles_output ? "tiled_out_proj" : "out_proj", hidden};
    layer->out = isb_build_linear(build, ISB_MATRIX, ISB_PARTS(out), layer->n_values, false);
}
