/* The public Mamba2 mixer: its own device, weights and buffers around the models' code. */
#include "base/memory.h"
#include "ops/context.h"
#include "ops/mamba2.h"

#include <stdlib.h>

enum {
    MAX_ALLOCATIONS = 16,
    PIECE_ROWS = 128,
    MAX_TOKENS = 1 << 24
};

struct isb_mamba2 {
    isb_ops ops;
    isb_mamba2_shape shape;
    int32_t hidden_size;
    int32_t max_tokens;
    size_t slot_bytes;

    isb_matrix in, out;
    const float *in_bias, *out_bias;
    isb_mamba2_layer layer;
    void *hidden; /* activations: the input, and later the output */
    isb_rows x, y;

    int32_t n_allocations;
    struct {
        void *memory;
        size_t n_bytes;
    } allocations[MAX_ALLOCATIONS];
};

static isb_status allocate(isb_mamba2 *mixer, size_t n_bytes, void **out, isb_error *err)
{
    const isb_device *device = mixer->ops.device;
    ISB_TRY(device->ops->allocate(device, n_bytes, out, err));
    mixer->allocations[mixer->n_allocations].memory = *out;
    mixer->allocations[mixer->n_allocations++].n_bytes = n_bytes;
    return ISB_OK;
}

static isb_status check_values(const char *name, isb_values values, isb_error *err)
{
    if (!values.data)
        return isb_fail(err, ISB_INVALID, "%s is NULL", name);
    return isb_check_element(name, values.element, err);
}

static isb_status load_matrix(isb_mamba2 *mixer, const char *name, isb_values values,
                              int32_t n_rows, int32_t n_inputs, isb_matrix *out, isb_error *err)
{
    const isb_device *device = mixer->ops.device;
    ISB_TRY(check_values(name, values, err));
    if (n_inputs % device->size_multiple != 0)
        return isb_fail(err, ISB_UNSUPPORTED, "%s has %d columns, and %s needs a multiple of %d",
                        name, n_inputs, device->id, device->size_multiple);
    out->shape = (isb_matrix_shape){n_rows, n_inputs, values.element, false};
    ISB_TRY(allocate(mixer, device->ops->matrix_bytes(device, &out->shape), &out->data, err));
    /* In pieces, since a GPU stages what it is given. */
    size_t row_bytes = (size_t)n_inputs * isb_element_bytes(values.element);
    for (int32_t row = 0; row < n_rows; row += PIECE_ROWS)
        ISB_TRY(device->ops->matrix_write(
            device, out, row, ISB_MIN(PIECE_ROWS, n_rows - row), values.element,
            (const char *)values.data + (size_t)row * row_bytes, err));
    return ISB_OK;
}

typedef struct vector {
    const char *name;
    isb_values values;
    const float **out;
    int32_t n_values;
    bool optional;
} vector;

static isb_status load_vector(isb_mamba2 *mixer, const vector *from, isb_error *err)
{
    if (from->optional && !from->values.data)
        return ISB_OK;
    size_t n_values = (size_t)from->n_values;
    void *on_device = NULL;
    ISB_TRY(check_values(from->name, from->values, err));
    ISB_TRY(allocate(mixer, n_values * sizeof(float), &on_device, err));
    *from->out = on_device;

    float *floats = malloc(n_values * sizeof *floats);
    if (!floats)
        return isb_fail_memory(err);
    for (size_t i = 0; i < n_values; i++) {
        float value = isb_element_read(from->values.element, from->values.data, i);
        floats[i] = from->out == &mixer->layer.a ? isb_mamba2_decay(value) : value;
    }
    const isb_device *device = mixer->ops.device;
    isb_status status =
        device->ops->upload(device, on_device, floats, n_values * sizeof *floats, err);
    free(floats);
    return status;
}

static isb_status load_weights(isb_mamba2 *mixer, const isb_mamba2_options *from, isb_error *err)
{
    int32_t inner = isb_mamba2_inner(&mixer->shape);
    int32_t channels = isb_mamba2_channels(&mixer->shape);
    int32_t projected = isb_mamba2_projected(&mixer->shape);
    isb_mamba2_layer *layer = &mixer->layer;
    const vector vectors[] = {
        {"in_proj_bias", from->in_proj_bias, &mixer->in_bias, projected, true},
        {"conv1d_weight", from->conv1d_weight, &layer->conv_weight, channels * from->conv_width,
         false},
        {"conv1d_bias", from->conv1d_bias, &layer->conv_bias, channels, true},
        {"a_log", from->a_log, &layer->a, from->n_heads, false},
        {"d", from->d, &layer->d, from->n_heads, false},
        {"dt_bias", from->dt_bias, &layer->dt_bias, from->n_heads, false},
        {"norm_weight", from->norm_weight, &layer->norm_weight, inner, false},
        {"out_proj_bias", from->out_proj_bias, &mixer->out_bias, from->hidden_size, true},
    };
    for (size_t i = 0; i < ISB_COUNT(vectors); i++)
        ISB_TRY(load_vector(mixer, &vectors[i], err));
    ISB_TRY(load_matrix(mixer, "in_proj_weight", from->in_proj_weight, projected, from->hidden_size,
                        &mixer->in, err));
    return load_matrix(mixer, "out_proj_weight", from->out_proj_weight, from->hidden_size, inner,
                       &mixer->out, err);
}

static isb_status fill_mixer(isb_mamba2 *mixer, const isb_ops *like,
                             const isb_mamba2_options *options, isb_error *err)
{
    mixer->shape = (isb_mamba2_shape){options->n_heads,
                                      options->head_width,
                                      options->n_groups,
                                      options->state_width,
                                      options->conv_width,
                                      isb_epsilon_or_default(options->epsilon),
                                      {options->dt_limit[0], options->dt_limit[1]}};
    mixer->hidden_size = options->hidden_size;
    mixer->max_tokens = options->max_tokens;
    ISB_TRY(isb_check_count("hidden_size", options->hidden_size, 1, ISB_MAX_OPS_WIDTH, err));
    ISB_TRY(isb_check_count("max_tokens", options->max_tokens, 1, MAX_TOKENS, err));
    if (options->dtype != ISB_BF16 && options->dtype != ISB_F32)
        return isb_fail(err, ISB_INVALID, "a mixer's dtype is ISB_BF16 or ISB_F32");
    ISB_TRY(isb_mamba2_measure(like->device, &mixer->shape, &mixer->slot_bytes, err));

    size_t inner = (size_t)isb_mamba2_inner(&mixer->shape);
    isb_runner_limits limits = {.threads = like->runner->threads,
                                .max_rows = options->max_tokens,
                                .max_inputs = ISB_MAX(options->hidden_size, (int32_t)inner)};
    ISB_TRY(isb_ops_init(&mixer->ops, like->device->id, like->device->name, options->dtype, limits,
                         err));
    ISB_TRY(load_weights(mixer, options, err));

    size_t column_bytes = (size_t)options->max_tokens * (size_t)mixer->ops.device->activation_bytes;
    isb_mamba2_layer *layer = &mixer->layer;
    ISB_TRY(allocate(mixer, column_bytes * (size_t)options->hidden_size, &mixer->hidden, err));
    ISB_TRY(allocate(mixer, column_bytes * (size_t)mixer->in.shape.n_rows, &layer->projected, err));
    ISB_TRY(allocate(mixer, column_bytes * inner, &layer->scanned, err));
    return allocate(mixer, column_bytes * (size_t)isb_mamba2_channels(&mixer->shape),
                    &layer->output, err);
}

isb_status isb_mamba2_create(const isb_ops *ops, const isb_mamba2_options *options,
                             isb_mamba2 **out, isb_error *err)
{
    *out = NULL;
    isb_mamba2_options chosen;
    ISB_TRY(isb_read_arguments(&chosen, sizeof chosen, options, "isb_mamba2_options", err));
    isb_mamba2 *mixer = calloc(1, sizeof *mixer);
    if (!mixer)
        return isb_fail_memory(err);
    isb_status status = fill_mixer(mixer, ops, &chosen, err);
    if (status == ISB_OK)
        *out = mixer;
    else
        isb_mamba2_destroy(mixer);
    return status;
}

void isb_mamba2_destroy(isb_mamba2 *mixer)
{
    if (!mixer)
        return;
    const isb_device *device = mixer->ops.device;
    for (int32_t i = 0; i < mixer->n_allocations; i++)
        device->ops->release(device, mixer->allocations[i].memory, mixer->allocations[i].n_bytes);
    isb_ops_release(&mixer->ops);
    free(mixer);
}

size_t isb_mamba2_slot_bytes(const isb_mamba2 *mixer)
{
    return mixer->slot_bytes;
}

static void run_mixer(void *context)
{
    isb_mamba2 *mixer = context;
    isb_runner *runner = mixer->ops.runner;
    const isb_backend *ops = runner->device->ops;
    isb_rows hidden = isb_activation_rows(runner->device, mixer->hidden, mixer->hidden_size, 0);
    isb_projection in = {.input = mixer->hidden,
                         .matrix = &mixer->in,
                         .bias = mixer->in_bias,
                         .output = mixer->layer.projected};
    isb_projection out = {.input = mixer->layer.output,
                          .matrix = &mixer->out,
                          .bias = mixer->out_bias,
                          .output = mixer->hidden};
    ops->convert(runner, hidden, mixer->x, mixer->hidden_size);
    ops->project(runner, &in);
    isb_mamba2_mix(runner, &mixer->shape, &mixer->layer);
    ops->project(runner, &out);
    ops->convert(runner, mixer->y, hidden, mixer->hidden_size);
}

isb_status isb_mamba2_run(isb_mamba2 *mixer, const isb_batch *batch, isb_rows x, isb_rows y,
                          isb_state state, isb_error *err)
{
    isb_batch tokens;
    ISB_TRY(isb_check_state(&state, mixer->slot_bytes, err));
    ISB_TRY(isb_read_batch(&mixer->ops, batch, true, &state, &tokens, err));
    if (tokens.n_tokens > mixer->max_tokens)
        return isb_fail(err, ISB_INVALID,
                        "the batch has %d tokens, and the mixer's max_tokens is %d",
                        tokens.n_tokens, mixer->max_tokens);
    int flags = ISB_ANY_LAYOUT | isb_rows_flags(&tokens);
    ISB_TRY(isb_check_rows(&mixer->ops, "x", &x, mixer->hidden_size, flags, err));
    ISB_TRY(isb_check_rows(&mixer->ops, "y", &y, mixer->hidden_size, flags, err));
    mixer->x = x;
    mixer->y = y;
    mixer->layer.state = state;
    return isb_ops_run(&mixer->ops, &tokens, true, run_mixer, mixer, err);
}
