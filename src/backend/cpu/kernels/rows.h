/* Reading and writing a caller's rows, whatever their element type. */
#ifndef ISB_BACKEND_CPU_KERNELS_ROWS_H
#define ISB_BACKEND_CPU_KERNELS_ROWS_H

#include "backend/cpu/kernels.h"
#include "backend/cpu/kernels/vec.h"

/* These two take up to 16 values. They are not inlined, as the engine's rows seldom need them. */
static __attribute__((noinline)) void widen_lanes(float lanes[ISB_LANES], isb_element element,
                                                  const void *from, ptrdiff_t n)
{
    if (n >= ISB_LANES && element != ISB_F32) {
        vec_store(lanes, element == ISB_F16 ? vec_load_f16(from) : vec_load_bf16(from));
        return;
    }
    for (ptrdiff_t i = 0; i < ISB_LANES; i++)
        lanes[i] = i < n ? isb_element_read(element, from, (size_t)i) : 0;
}

static __attribute__((noinline)) void narrow_lanes(isb_element element, void *to, ptrdiff_t n,
                                                   const float lanes[ISB_LANES])
{
    if (n >= ISB_LANES && element == ISB_BF16) {
        vec_store_bf16(to, vec_load(lanes));
        return;
    }
    for (ptrdiff_t i = 0; i < ISB_MIN(n, ISB_LANES); i++)
        isb_element_write(element, to, (size_t)i, lanes[i]);
}

/* Lanes from `n` on are zero, and their memory is not touched. */
KERNEL_INLINE vec load_values(isb_rows rows, ptrdiff_t row, ptrdiff_t column, ptrdiff_t n)
{
    const void *from = isb_locate_value(rows, row, column);
    if (__builtin_expect(rows.element == ISB_F32 && n >= ISB_LANES, 1))
        return vec_load(from);
    float lanes[ISB_LANES];
    widen_lanes(lanes, rows.element, from, n);
    return vec_load(lanes);
}

KERNEL_INLINE void store_values(isb_rows rows, ptrdiff_t row, ptrdiff_t column, ptrdiff_t n, vec a)
{
    void *to = isb_locate_value(rows, row, column);
    if (__builtin_expect(rows.element == ISB_F32 && n >= ISB_LANES, 1)) {
        vec_store(to, a);
        return;
    }
    float lanes[ISB_LANES];
    vec_store(lanes, a);
    narrow_lanes(rows.element, to, n, lanes);
}

static void convert_row(const void *context, int32_t row)
{
    const isb_conversion job = *(const isb_conversion *)context;
    for (ptrdiff_t at = 0; at < job.width; at += ISB_LANES)
        store_values(job.to, row, at, job.width - at,
                     load_values(job.from, row, at, job.width - at));
}

#endif
