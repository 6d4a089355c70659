/* exp, the activation functions and the RMS norm, from operations that round alike everywhere. */
#ifndef ISB_BACKEND_CPU_KERNELS_FUNCTIONS_H
#define ISB_BACKEND_CPU_KERNELS_FUNCTIONS_H

#include "backend/cpu/kernels/vec.h"

#include <math.h>

#define EXP_INFINITE 89.0F

/* For x <= EXP_INFINITE, within 2 ulp. Exactly 1 at 0, exactly 0 below -87.4, infinite above 88.4,
 * and NaN for NaN. exp(x) = 2^n exp(r), where n is the integer nearest x / ln 2. */
UNCHECKED KERNEL_INLINE vec vec_exp(vec x)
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

/* (1 - e) / (1 + e) for e = exp(-2 |x|), but near zero, where that cancels, Taylor's series. */
KERNEL_INLINE vec vec_tanh(vec x)
{
    vec e = vec_exp(vec_or_bits(vec_add(x, x), 0x80000000U));
    vec far = vec_div(vec_sub(vec_set(1), e), vec_add(vec_set(1), e));
    vec square = vec_mul(x, x);
    vec series = vec_fma(vec_set(62.0F / 2835), square, vec_set(-17.0F / 315));
    series = vec_fma(series, square, vec_set(2.0F / 15));
    series = vec_fma(series, square, vec_set(-1.0F / 3));
    return vec_if_less(square, vec_set(0.0625F), vec_fma(vec_mul(series, square), x, x),
                       vec_if_less(x, vec_set(0), vec_sub(vec_set(0), far), far));
}

/* x times the normal distribution's mass below x. */
KERNEL_INLINE vec vec_gelu(vec x)
{
    static const float terms[] = ISB_NORMAL_TAIL_TERMS;
    vec size = vec_and_bits(x, 0x7FFFFFFFU);
    vec t = vec_div(vec_set(1), vec_fma(size, vec_set(ISB_NORMAL_TAIL_SLOPE), vec_set(1)));
    vec series = vec_set(0);
    for (size_t i = 0; i < ISB_COUNT(terms); i++)
        series = vec_mul(vec_add(series, vec_set(terms[i])), t);
    vec tail = vec_mul(series, vec_exp(vec_mul(vec_mul(x, x), vec_set(-0.5F))));
    return vec_mul(x, vec_if_less(x, vec_set(0), tail, vec_sub(vec_set(1), tail)));
}

KERNEL_INLINE vec activate(isb_activation activation, vec y)
{
    switch (activation) {
    case ISB_SILU:
        return vec_silu(y);
    case ISB_RELU2:
        y = vec_max(vec_set(0), y);
        return vec_mul(y, y);
    case ISB_GELU_TANH: {
        vec slope = vec_fma(vec_mul(y, y), vec_set(ISB_GELU_CUBIC), vec_set(ISB_GELU_LINEAR));
        return vec_mul(y, vec_sigmoid(vec_mul(y, slope)));
    }
    case ISB_GELU:
        return vec_gelu(y);
    case ISB_SIGMOID:
        return vec_sigmoid(y);
    default:
        return y;
    }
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
