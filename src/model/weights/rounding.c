#include "model/weights/rounding.h"

#include "base/memory.h"

#include <math.h>

enum {
    BLOCK_VALUES = 32
};

#define E4M3_LARGEST 448.0F

/* The largest size, or NaN if any value is not finite. */
static float find_largest(const float *values, size_t n_values)
{
    int32_t largest = 0;
    for (size_t i = 0; i < n_values; i++)
        largest = ISB_MAX(largest, (int32_t)(isb_float_bits(values[i]) & 0x7FFFFFFFU));
    return largest < 0x7F800000 ? isb_bits_float((uint32_t)largest) : NAN;
}

/* Writes the block's factor, and divides the values by it. */
static void take_factor(float factor, float values[BLOCK_VALUES], uint8_t *block)
{
    uint16_t half = isb_f16_round(factor);
    memcpy(block, &half, sizeof half);
    if (!(fabsf(factor) > 0x1p-100F)) {
        memset(values, 0, BLOCK_VALUES * sizeof *values);
        return;
    }
    float inverse = 1 / factor;
    for (size_t i = 0; i < BLOCK_VALUES; i++)
        values[i] *= inverse;
}

static void round_q8_0(float values[BLOCK_VALUES], uint8_t *restrict block)
{
    take_factor(find_largest(values, BLOCK_VALUES) / 127, values, block);
    /* Adding the float below 0.5 rounds ties away from zero, and nothing else wrongly. */
    for (size_t i = 0; i < BLOCK_VALUES; i++)
        block[2 + i] = (uint8_t)(int32_t)(values[i] + copysignf(0x1.fffffep-2F, values[i]));
}

/* The value of the largest size gets the level -8. */
static void round_q4_0(float values[BLOCK_VALUES], uint8_t *restrict block)
{
    float largest = find_largest(values, BLOCK_VALUES);
    size_t at = 0;
    while (fabsf(values[at]) < largest)
        at++;
    take_factor(copysignf(largest, values[at]) / -8, values, block);
    for (size_t i = 0; i < BLOCK_VALUES / 2; i++) {
        int32_t low = (int32_t)(values[i] + 8.5F);
        int32_t high = (int32_t)(values[i + BLOCK_VALUES / 2] + 8.5F);
        block[2 + i] = (uint8_t)(ISB_MIN(low, 15) | ISB_MIN(high, 15) << 4);
    }
}

/* To nearest, ties to even. The last place of `shifter` is that of the value in e4m3. */
static float round_e4m3(float value)
{
    float power = isb_bits_float(isb_float_bits(value) & 0x7F800000U);
    float shifter = ISB_MAX(power, 0x1p-6F) * 0x1p20F;
    return copysignf(fabsf(value) + shifter - shifter, value);
}

static void round_fp8(const float *row, size_t n_inputs, char *to)
{
    float largest = find_largest(row, n_inputs);
    float scale = largest < 0x1p-100F ? 1 : largest / E4M3_LARGEST;
    for (size_t i = 0; i < n_inputs; i++) {
        uint16_t value = isb_bf16_round(round_e4m3(row[i] / scale) * scale);
        memcpy(to + i * sizeof value, &value, sizeof value);
    }
}

/* No write overtakes the reads. */
void isb_round_rows(isb_rounding rounding, void *rows, size_t n_rows, size_t n_inputs)
{
    const float *from = rows;
    isb_encoding encoding = isb_rounded_encoding(rounding);
    size_t step = rounding == ISB_ROUND_FP8 ? n_inputs : BLOCK_VALUES;
    size_t step_bytes = isb_encoded_bytes(encoding, step);
    char *to = rows;
    for (size_t at = 0; at < n_rows * n_inputs; at += step, to += step_bytes) {
        float values[BLOCK_VALUES];
        if (rounding == ISB_ROUND_FP8)
            round_fp8(from + at, n_inputs, to);
        else if (rounding == ISB_ROUND_Q8_0)
            round_q8_0(memcpy(values, from + at, sizeof values), (uint8_t *)to);
        else
            round_q4_0(memcpy(values, from + at, sizeof values), (uint8_t *)to);
    }
}
