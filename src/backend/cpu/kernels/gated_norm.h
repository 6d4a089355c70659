/* The gated group RMS norm: with g = x * silu(z), y = (g * inverse_rms(g)) * weight. By head,
 * it is inverse_rms(x).
 *
 * Order:   that of inverse_rms in functions.h, with lanes counted from the group's first value.
 * Free:    threading over rows and groups; keeping g or computing it again.
 * Padding: never read.
 * Test:    tests/same/test_recurrent.py */
#ifndef ISB_BACKEND_CPU_KERNELS_GATED_NORM_H
#define ISB_BACKEND_CPU_KERNELS_GATED_NORM_H

#include "backend/cpu/kernels/functions.h"
#include "backend/cpu/kernels/rows.h"

KERNEL_INLINE vec load_gated(const isb_gated_norm *norm, ptrdiff_t row, ptrdiff_t at, ptrdiff_t n)
{
    vec x = load_values(norm->x, row, at, n);
    return norm->z.data ? vec_mul(x, vec_silu(load_values(norm->z, row, at, n))) : x;
}

static void gated_norm_row(const void *context, int32_t row)
{
    const isb_gated_norm norm = *(const isb_gated_norm *)context;
    const ptrdiff_t group_width = norm.width / norm.n_groups;
    const bool y_holds_g = norm.y.element == ISB_F32;
    for (ptrdiff_t first = 0; first < norm.width; first += group_width) {
        ptrdiff_t end = first + group_width;
        vec squares = vec_set(0);
        for (ptrdiff_t at = first; at < end; at += ISB_LANES) {
            vec g = load_gated(&norm, row, at, end - at);
            vec normed = norm.by_head ? load_values(norm.x, row, at, end - at) : g;
            squares = vec_fma(normed, normed, squares);
            if (y_holds_g)
                store_values(norm.y, row, at, end - at, g);
        }
        vec scale = vec_set(inverse_root_mean(squares, group_width, norm.epsilon));
        for (ptrdiff_t at = first; at < end; at += ISB_LANES) {
            vec g = y_holds_g ? load_values(norm.y, row, at, end - at)
                              : load_gated(&norm, row, at, end - at);
            vec weight =
                vec_load_first(norm.weight + (norm.by_head ? at - first : at), end - at, 0);
            store_values(norm.y, row, at, end - at, vec_mul(vec_mul(g, scale), weight));
        }
    }
}

#endif
