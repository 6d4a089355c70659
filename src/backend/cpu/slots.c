/* The sizes of slots, and moving their state to and from mamba_ssm's dense layout. */
#include "backend/cpu/slots.h"

#include "backend/cpu/runner.h"

isb_status isb_cpu_measure_conv(const isb_device *device, const isb_conv *conv, size_t *slot_bytes,
                                isb_error *err)
{
    (void)device, (void)err;
    size_t n_values = (size_t)isb_conv_index(conv, conv->width - 1, 0);
    *slot_bytes = ISB_ROUND_UP(n_values * sizeof(float), ISB_LINE_BYTES);
    return ISB_OK;
}

static size_t head_values(const isb_scan *scan)
{
    return (size_t)(isb_head_ribbons(scan) * isb_ribbon_values(scan->state_width));
}

isb_status isb_cpu_measure_scan(const isb_device *device, const isb_scan *scan, size_t *slot_bytes,
                                isb_error *err)
{
    (void)device, (void)err;
    *slot_bytes = (size_t)scan->n_heads * head_values(scan) * sizeof(float);
    return ISB_OK;
}

isb_status isb_cpu_measure_delta(const isb_device *device, const isb_delta *delta,
                                 size_t *slot_bytes, isb_error *err)
{
    (void)device, (void)err;
    *slot_bytes = (size_t)delta->n_value_heads * (size_t)isb_delta_ribbons(delta) *
                  (size_t)isb_ribbon_values(isb_delta_keys(delta->key_width)) * sizeof(float);
    return ISB_OK;
}

typedef struct transfer_job {
    const isb_conv *conv;
    const isb_scan *scan;
    const isb_dense_state *dense;
    isb_direction direction;
    const int32_t *slots;
} transfer_job;

/* NULL if the sequence has none. */
static float *find_slot(const transfer_job *job, const isb_state *state, int32_t seq)
{
    int32_t slot = job->slots ? job->slots[seq] : seq;
    return slot < 0 ? NULL : isb_locate_slot(state, slot);
}

/* `ours` is NULL for a value that no slot holds. */
static void transfer_value(const transfer_job *job, float *ours, size_t dense_index)
{
    const isb_dense_state *dense = job->dense;
    if (job->direction == ISB_EXPORT)
        isb_element_write(dense->element, dense->data, dense_index, ours ? *ours : 0);
    else if (ours)
        *ours = isb_element_read(dense->element, dense->data, dense_index);
}

static void transfer_inputs(const void *context, int32_t seq, int32_t thread)
{
    (void)thread;
    const transfer_job *job = context;
    const isb_conv *conv = job->conv;
    float *slot = find_slot(job, &conv->state, seq);
    ptrdiff_t n_columns = job->dense->n_columns;
    ptrdiff_t first = seq * n_columns * conv->n_channels;
    for (ptrdiff_t column = 0; column < n_columns; column++) {
        ptrdiff_t input = column - (n_columns - (conv->width - 1));
        for (ptrdiff_t channel = 0; channel < conv->n_channels; channel++) {
            ptrdiff_t index = job->dense->channels_fastest ? column * conv->n_channels + channel
                                                           : channel * n_columns + column;
            float *ours = slot && input >= 0 ? slot + isb_conv_index(conv, input, channel) : NULL;
            transfer_value(job, ours, (size_t)(first + index));
        }
    }
}

void isb_cpu_transfer_conv(isb_runner *base, const isb_conv *conv, const isb_dense_state *dense,
                           isb_direction direction)
{
    isb_cpu_runner *runner = (isb_cpu_runner *)base;
    transfer_job job = {conv, NULL, dense, direction, runner->step.slots};
    isb_pool_run(runner->pool, transfer_inputs, &job, runner->step.n_seqs);
}

static void transfer_head(const void *context, int32_t task, int32_t thread)
{
    (void)thread;
    const transfer_job *job = context;
    const isb_scan *scan = job->scan;
    float *slot = find_slot(job, &scan->state, task / scan->n_heads);
    float *head = slot ? slot + (size_t)(task % scan->n_heads) * head_values(scan) : NULL;
    /* This leaves nothing of the slot's past in the lanes beyond the head's width. */
    if (head && job->direction == ISB_IMPORT)
        memset(head, 0, head_values(scan) * sizeof(float));

    size_t dense_index = (size_t)task * (size_t)scan->head_width * (size_t)scan->state_width;
    for (ptrdiff_t row = 0; row < scan->head_width; row++) {
        ptrdiff_t first = row / ISB_LANES * isb_ribbon_values(scan->state_width) + row % ISB_LANES;
        for (ptrdiff_t n = 0; n < scan->state_width; n++)
            transfer_value(job, head ? head + first + n * ISB_LANES : NULL, dense_index++);
    }
}

void isb_cpu_transfer_scan(isb_runner *base, const isb_scan *scan, const isb_dense_state *dense,
                           isb_direction direction)
{
    isb_cpu_runner *runner = (isb_cpu_runner *)base;
    transfer_job job = {NULL, scan, dense, direction, runner->step.slots};
    isb_pool_run(runner->pool, transfer_head, &job, runner->step.n_seqs * scan->n_heads);
}
