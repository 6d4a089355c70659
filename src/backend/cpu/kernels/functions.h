/* exp, SiLU, the sigmoid, softplus and the RMS norm, from operations that round alike everywhere.
 */
#ifndef ISB_BACKEND_CPU_KERNELS_FUNCTIONS_H
#define ISB_BACKEND_CPU_KERNELS_FUNCTIONS_H

#include "backend/cpu/kernels/vec.h"

#include <math.h>

#define EXP_INFINITE 89.0F

/* For x <= EXP_INFINITE, within 2 ulp. Exactly 1 at 0, exactly 0 below -87.4, infinite above 88.4,
 * and NaN for NaN. exp(x) = 2^n exp(r), where n is the integer nearest x / ln 2. */
KERNEL_INLINE vec vec_exp(vec x)
{
    /* Adding this rounds to an integer, and leaves 2^n's exponent field in the lowest bits. */
    const vec rounder = vec_set(0x1.8p23F + 127);
    x = vec_max(vec_set(-88), x);
    vec biased = vec_fma(x, vec_set(0x1.715476p0F), rounder);
    vec n = vec_sub(biased, rounder);
    vec r = vec_fma(n, vec_set(-0x1.62e43p-1F), x);
    r = vec_fma(n, vec_set(0x1.05c61p-29F), r); /* what the float above is off from ln 2 */

    /* Fitted for the least relative error over |r| <= ln 2 / 2. */
    vec series = vec_fma(vec_set(0x1.6a2352p-10F), r, vec_set(0x1.123a6cp-7F));
    series = vec_fma(series, r, vec_set(0x1.5558f4p-5F));
    series = vec_fma(series, r, vec_set(0x1.55549p-3F));
    series = vec_fma(series, r, vec_set(0x1.fffffcp-2F));
    series = vec_fma(series, r, vec_set(1));
    series = vec_fma(series, r, vec_set(1));
    return vec_mul(series, vec_shift_bits(biased, 23));
}

/* x / (1 + exp(-x)), in a form whose exp cannot overflow. */
KERNEL_INLINE vec vec_silu(vec x)
{
    vec small = vec_exp(vec_or_bits(x, 0x80000000U));
    vec numerator = vec_if_less(x, vec_set(0), vec_mul(x, small), x);
    return vec_div(numerator, vec_add(vec_set(1), small));
}

/* 1 / (1 + exp(-x)), likewise. */
KERNEL_INLINE vec vec_sigmoid(vec x)
{
    vec small = vec_exp(vec_or_bits(x, 0x80000000U));
    return vec_div(vec_if_less(x, vec_set(0), small, vec_set(1)), vec_add(vec_set(1), small));
}

/* log(1 + exp(x)) = max(x, 0) + log(1 + e), where e = exp(-|x|). That log is 2 atanh(s) for
 * s = e / (2 + e), which is at most 1/3, so eight terms of its series are enough. */
KERNEL_INLINE vec vec_softplus(vec x)
{
    vec small = vec_exp(vec_or_bits(x, 0x80000000U));
    vec s = vec_div(small, vec_add(vec_set(2), small));
    vec series = vec_set(2.0F / 15);
#pragma GCC unroll WHOLLY
    for (int power = 13; power > 0; power -= 2)
        series = vec_fma(series, vec_mul(s, s), vec_set(2 / (float)power));
    return vec_fma(series, s, vec_max(vec_set(0), x));
}

KERNEL_INLINE float inverse_root_mean(vec squares, ptrdiff_t n, float epsilon)
{
    return 1 / sqrtf(vec_sum(squares) / (float)n + epsilon);
}

/* 1 / sqrt(mean(x^2) + epsilon).
 *
 * Order: lane i runs an FMA chain from zero over x[i], x[i + 16] and so on; then vec_sum.
 * Free:  nothing.
 * Test:  tests/same/product.c */
static float inverse_rms(const float *x, ptrdiff_t n, float epsilon)
{
    vec squares = vec_set(0);
    for (ptrdiff_t i = 0; i < n; i += ISB_LANES) {
        vec values = vec_load_first(x + i, n - i, 0);
        squares = vec_fma(values, values, squares);
    }
    return inverse_root_mean(squares, n, epsilon);
}

#endif
