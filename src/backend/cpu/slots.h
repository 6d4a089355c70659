/* How a sequence's recurrent state lies in its slot. All of it is fp32.
 *
 * A convolution's is its last width - 1 inputs, the oldest first: [input][channel].
 *
 * A scan's is a run of ribbons, head after head. A ribbon is 16 of a head's rows, which run across
 * a vector's lanes so that no sum crosses lanes: [state_width][16]. A delta rule's is the same,
 * with 16 of a head's values to a ribbon: [key_width, rounded up to 16][16]. */
#ifndef ISB_BACKEND_CPU_SLOTS_H
#define ISB_BACKEND_CPU_SLOTS_H

#include "backend/cpu/layout.h"

/* NULL if there is no state. */
static inline float *isb_locate_slot(const isb_state *state, int32_t slot)
{
    return state->data ? (float *)((char *)state->data + (size_t)slot * state->slot_stride) : NULL;
}

static inline ptrdiff_t isb_conv_index(const isb_conv *conv, ptrdiff_t input, ptrdiff_t channel)
{
    return input * conv->n_channels + channel;
}

static inline int32_t isb_head_ribbons(const isb_scan *scan)
{
    return ISB_CEIL_DIV(scan->head_width, ISB_LANES);
}

static inline ptrdiff_t isb_ribbon_values(int32_t state_width)
{
    return (ptrdiff_t)state_width * ISB_LANES;
}

static inline int32_t isb_delta_ribbons(const isb_delta *delta)
{
    return ISB_CEIL_DIV(delta->value_width, ISB_LANES);
}

static inline int32_t isb_delta_keys(int32_t key_width)
{
    return ISB_ROUND_UP(key_width, ISB_LANES);
}

isb_status isb_cpu_measure_conv(const isb_device *device, const isb_conv *conv, size_t *slot_bytes,
                                isb_error *err);
isb_status isb_cpu_measure_scan(const isb_device *device, const isb_scan *scan, size_t *slot_bytes,
                                isb_error *err);
isb_status isb_cpu_measure_delta(const isb_device *device, const isb_delta *delta,
                                 size_t *slot_bytes, isb_error *err);
void isb_cpu_transfer_conv(isb_runner *base, const isb_conv *conv, const isb_dense_state *dense,
                           isb_direction direction);
void isb_cpu_transfer_scan(isb_runner *base, const isb_scan *scan, const isb_dense_state *dense,
                           isb_direction direction);

#endif
