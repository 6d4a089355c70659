#include "support/recurrent_case.h"

#include <stdlib.h>

enum {
    N_TOKENS = 48,
    N_SEQS = 4
};

typedef struct recurrent_call {
    test_rig *rig;
    uint64_t seed;
    isb_runner *runner;
    isb_conv conv;
    isb_scan scan;
    isb_gated_norm norm;
    isb_rows outputs; /* of the three kernels, side by side */
    isb_rows widened;
    isb_dense_state conv_state;
    isb_dense_state scan_state;
} recurrent_call;

static void *make_values(recurrent_call *call, isb_element element, size_t n, float center,
                         float bound)
{
    void *values = rig_allocate(call->rig, n * isb_element_bytes(element));
    for (size_t i = 0; i < n; i++)
        isb_element_write(element, values, i, center + random_float(&call->seed, bound));
    return values;
}

static float *make_vector(recurrent_call *call, int32_t n, float center, float bound)
{
    return make_values(call, ISB_F32, (size_t)n, center, bound);
}

static isb_rows make_rows(recurrent_call *call, isb_element element, int32_t width, float bound)
{
    return (isb_rows){make_values(call, element, (size_t)N_TOKENS * width, 0, bound), element,
                      width};
}

static isb_rows from_column(isb_rows rows, int32_t column)
{
    rows.data = (char *)rows.data + (size_t)column * isb_element_bytes(rows.element);
    return rows;
}

static isb_state make_state(recurrent_call *call, size_t slot_bytes)
{
    isb_state state = {rig_allocate(call->rig, N_SEQS * slot_bytes), N_SEQS, slot_bytes};
    call->rig->ops->poison(call->runner, state.data, N_SEQS * slot_bytes);
    return state;
}

static void make_kernels(recurrent_call *call, recurrent_spec spec)
{
    const isb_device *device = call->rig->device;
    int32_t inner = spec.n_heads * spec.head_width;
    int32_t grouped = spec.n_groups * spec.state_width;
    int32_t channels = inner + 2 * grouped;
    call->outputs = make_rows(call, spec.element, channels + 2 * inner, 1);

    isb_conv *conv = &call->conv;
    *conv = (isb_conv){.n_channels = channels, .width = spec.conv_width, .y = call->outputs};
    conv->weight = make_vector(call, channels * spec.conv_width, 0, 1);
    conv->x = make_rows(call, spec.element, channels, 2);
    size_t slot_bytes = 0;
    RIG_OK(device->ops->measure_conv(device, conv, &slot_bytes, &err));
    conv->state = make_state(call, slot_bytes);

    isb_scan *scan = &call->scan;
    *scan = (isb_scan){.n_heads = spec.n_heads,
                       .head_width = spec.head_width,
                       .n_groups = spec.n_groups,
                       .state_width = spec.state_width,
                       .dt_softplus = true,
                       .x = conv->y,
                       .b = from_column(conv->y, inner),
                       .c = from_column(conv->y, inner + grouped),
                       .y = from_column(call->outputs, channels)};
    scan->a = make_vector(call, spec.n_heads, -1, 0.99F);
    scan->dt = make_rows(call, spec.element, spec.n_heads, 6);
    RIG_OK(device->ops->measure_scan(device, scan, &slot_bytes, &err));
    scan->state = make_state(call, slot_bytes);

    call->norm = (isb_gated_norm){.width = inner,
                                  .n_groups = spec.n_groups,
                                  .epsilon = 1e-5F,
                                  .weight = make_vector(call, inner, 1, 0.5F),
                                  .x = scan->y,
                                  .y = from_column(scan->y, inner)};
    if (!spec.has_options)
        return;
    conv->silu = true;
    conv->bias = make_vector(call, channels, 0, 1);
    scan->d = make_vector(call, spec.n_heads, 1, 1);
    scan->dt_bias = make_vector(call, spec.n_heads, -1, 1);
    scan->dt_limit[0] = 0.01F;
    scan->dt_limit[1] = 3;
    scan->z = call->norm.z = make_rows(call, spec.element, inner, 4);
}

static void run_kernels(void *context)
{
    recurrent_call *call = context;
    const isb_backend *ops = call->rig->ops;
    ops->convolve(call->runner, &call->conv);
    ops->scan(call->runner, &call->scan);
    ops->gated_norm(call->runner, &call->norm);
    ops->convert(call->runner, call->widened, call->outputs, (int32_t)call->outputs.stride);
    ops->transfer_conv(call->runner, &call->conv, &call->conv_state, ISB_EXPORT);
    ops->transfer_scan(call->runner, &call->scan, &call->scan_state, ISB_EXPORT);
}

float *recurrent_run(test_rig *rig, recurrent_spec spec, size_t *n_values)
{
    size_t n_blocks = rig->n_blocks;
    isb_runner_limits limits = {.max_seqs = N_SEQS, .max_state_width = spec.state_width};
    recurrent_call call = {.rig = rig, .seed = 1, .runner = rig_runner(rig, limits)};
    make_kernels(&call, spec);

    size_t n_outputs = N_TOKENS * (size_t)call.outputs.stride;
    size_t n_conv = (size_t)N_SEQS * call.conv.n_channels * spec.conv_width;
    *n_values = n_outputs + n_conv + (size_t)N_SEQS * call.norm.width * spec.state_width;
    float *values = host_array(*n_values, sizeof *values);
    call.widened = (isb_rows){values, ISB_F32, call.outputs.stride};
    call.conv_state = (isb_dense_state){
        .data = values + n_outputs, .element = ISB_F32, .n_columns = spec.conv_width};
    call.scan_state = (isb_dense_state){.data = values + n_outputs + n_conv, .element = ISB_F32};

    isb_batch batch = {.n_tokens = N_TOKENS,
                       .n_seqs = N_SEQS,
                       .cu_seqlens = (const int32_t[]){1, 2, 41, 43, 45},
                       .slots = (const int32_t[]){3, 0, -1, 1},
                       .resumes = (const int32_t[N_SEQS]){0}};
    RIG_OK(rig->ops->run_batch(call.runner, &batch, run_kernels, &call, &err));
    batch.resumes = NULL;
    RIG_OK(rig->ops->run_batch(call.runner, &batch, run_kernels, &call, &err));
    rig->ops->runner_destroy(call.runner);
    rig_rewind(rig, n_blocks);
    return values;
}
