/* Log-softmax of a caller's rows: y = (x - maximum) - log(the sum of exp(x - maximum)).
 *
 * Order:   that of log_sum_exp in sampler.h.
 * Free:    threading over rows.
 * Padding: never read.
 * Test:    tests/same/row_kernels.c */
#ifndef ISB_BACKEND_CPU_KERNELS_LOG_SOFTMAX_H
#define ISB_BACKEND_CPU_KERNELS_LOG_SOFTMAX_H

#include "backend/cpu/kernels/functions.h"
#include "backend/cpu/kernels/rows.h"
#include "base/elementary.h"

/* Lanes beyond the row are -inf. */
KERNEL_INLINE vec load_logits(const isb_log_softmax *softmax, ptrdiff_t row, ptrdiff_t at)
{
    vec x = load_values(softmax->x, row, at, softmax->width - at);
    if (softmax->width - at >= ISB_LANES)
        return x;
    float lanes[ISB_LANES];
    vec_store(lanes, x);
    return vec_load_first(lanes, softmax->width - at, -INFINITY);
}

static void log_softmax_row(const isb_log_softmax *given, int32_t row)
{
    enum {
        RUN_VALUES = 512
    };
    const isb_log_softmax softmax = *given;
    const ptrdiff_t width = softmax.width;
    vec largest = vec_set(-INFINITY);
    for (ptrdiff_t at = 0; at < width; at += ISB_LANES)
        largest = vec_max(load_logits(&softmax, row, at), largest);
    const vec maximum = vec_set(vec_largest(largest));

    double total = 0;
    for (ptrdiff_t first = 0; first < width; first += RUN_VALUES) {
        vec sum = vec_set(0);
        for (ptrdiff_t at = first; at < ISB_MIN(first + RUN_VALUES, width); at += ISB_LANES)
            sum = vec_add(sum, vec_exp(vec_sub(load_logits(&softmax, row, at), maximum)));
        total += vec_sum(sum);
    }

    const vec log_total = vec_set(isnan(total) ? NAN : (float)isb_log(total));
    for (ptrdiff_t at = 0; at < width; at += ISB_LANES) {
        vec x = load_values(softmax.x, row, at, width - at);
        store_values(softmax.y, row, at, width - at, vec_sub(vec_sub(x, maximum), log_total));
    }
}

#endif
