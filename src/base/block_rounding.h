/* Rounding 32 values to a block of Q8_0, Q4_0 or MXFP4, as llama.cpp does. Shared with CUDA code.
 */
#ifndef ISB_BASE_BLOCK_ROUNDING_H
#define ISB_BASE_BLOCK_ROUNDING_H

#include "base/encoding.h"
#include "base/memory.h"

#include <math.h>

enum {
    ISB_ROUNDED_VALUES = 32,
    ISB_MAX_ROUNDED_BYTES = 34,
};

/* Below this a scale counts as zero, since its inverse might overflow. */
#define ISB_LEAST_SCALE 0x1p-100F

/* The largest size, or NaN if any value is not finite. */
ISB_INLINE float isb_find_largest(const float *values, size_t n_values)
{
    int32_t largest = 0;
    for (size_t i = 0; i < n_values; i++)
        largest = ISB_MAX(largest, (int32_t)(isb_float_bits(values[i]) & 0x7FFFFFFFU));
    return largest < 0x7F800000 ? isb_bits_float((uint32_t)largest) : NAN;
}

/* Writes the block's factor, and divides the values by it. */
ISB_INLINE void isb_take_factor(float factor, float *values, uint8_t *block)
{
    uint16_t half = isb_f16_round(factor);
    memcpy(block, &half, sizeof half);
    if (!(fabsf(factor) > ISB_LEAST_SCALE)) {
        memset(values, 0, ISB_ROUNDED_VALUES * sizeof *values);
        return;
    }
    float inverse = 1 / factor;
    for (size_t i = 0; i < ISB_ROUNDED_VALUES; i++)
        values[i] *= inverse;
}

ISB_INLINE void isb_round_q8_0(float *values, uint8_t *__restrict block)
{
    isb_take_factor(isb_find_largest(values, ISB_ROUNDED_VALUES) / 127, values, block);
    /* Adding the float below 0.5 rounds ties away from zero, and nothing else wrongly. */
    for (size_t i = 0; i < ISB_ROUNDED_VALUES; i++)
        block[2 + i] = (uint8_t)(int32_t)(values[i] + copysignf(0x1.fffffep-2F, values[i]));
}

/* The value of the largest size gets the level -8. */
ISB_INLINE void isb_round_q4_0(float *values, uint8_t *__restrict block)
{
    float largest = isb_find_largest(values, ISB_ROUNDED_VALUES);
    size_t at = 0;
    while (fabsf(values[at]) < largest)
        at++;
    isb_take_factor(copysignf(largest, values[at]) / -8, values, block);
    for (size_t i = 0; i < ISB_ROUNDED_VALUES / 2; i++) {
        int32_t low = (int32_t)(values[i] + 8.5F);
        int32_t high = (int32_t)(values[i + ISB_ROUNDED_VALUES / 2] + 8.5F);
        block[2 + i] = (uint8_t)(ISB_MIN(low, 15) | ISB_MIN(high, 15) << 4);
    }
}

/* To the nearest of 0, 0.5, 1, 1.5, 2, 3, 4 and 6. Ties go towards zero. */
ISB_INLINE int isb_round_e2m1(float value)
{
    float size = fabsf(value);
    int code = (size > 0.25F) + (size > 0.75F) + (size > 1.25F) + (size > 1.75F) + (size > 2.5F) +
               (size > 3.5F) + (size > 5);
    return code > 0 && value < 0 ? code + 8 : code;
}

/* The largest size comes to lie between 4 and 8. */
ISB_INLINE void isb_round_mxfp4(const float *values, uint8_t *__restrict block)
{
    float largest = isb_find_largest(values, ISB_ROUNDED_VALUES);
    if (!(largest > ISB_LEAST_SCALE)) {
        /* MXFP4 has no NaN, but its largest value is infinite in fp32. */
        memset(block, largest >= 0 ? 0 : 0xFF, 1 + ISB_ROUNDED_VALUES / 2);
        return;
    }
    block[0] = (uint8_t)((isb_float_bits(largest) >> 23) - 2);
    float inverse = 1 / isb_bits_float((uint32_t)block[0] << 23);
    for (size_t i = 0; i < ISB_ROUNDED_VALUES / 2; i++)
        block[1 + i] = (uint8_t)(isb_round_e2m1(values[i] * inverse) |
                                 isb_round_e2m1(values[i + ISB_ROUNDED_VALUES / 2] * inverse) << 4);
}

/* Overwrites the values. One that is not finite spoils the whole block. */
ISB_INLINE void isb_round_block(isb_encoding encoding, float values[ISB_ROUNDED_VALUES],
                                uint8_t *block)
{
    if (encoding == ISB_ENCODING_Q8_0)
        isb_round_q8_0(values, block);
    else if (encoding == ISB_ENCODING_Q4_0)
        isb_round_q4_0(values, block);
    else
        isb_round_mxfp4(values, block);
}

#endif
