#include "model/weights/rounding.h"

#include "base/block_rounding.h"

#define E4M3_LARGEST 448.0F

/* To nearest, ties to even. The last place of `shifter` is that of the value in e4m3. */
static float round_e4m3(float value)
{
    float power = isb_bits_float(isb_float_bits(value) & 0x7F800000U);
    float shifter = ISB_MAX(power, 0x1p-6F) * 0x1p20F;
    return copysignf(fabsf(value) + shifter - shifter, value);
}

/* The inverse of isb_e4m3_widen, for a value that e4m3 holds. */
static uint8_t encode_e4m3(float value)
{
    uint16_t half = isb_f16_round(value / 256);
    return (uint8_t)((half >> 8 & 0x80U) | (half >> 7 & 0x7FU));
}

static void round_fp8(const float *row, size_t n_inputs, isb_encoding encoding, uint8_t *to)
{
    float largest = isb_find_largest(row, n_inputs);
    float scale = largest < ISB_LEAST_SCALE ? 1 : largest / E4M3_LARGEST;
    for (size_t i = 0; i < n_inputs && encoding == ISB_ENCODING_BF16; i++) {
        uint16_t value = isb_bf16_round(round_e4m3(row[i] / scale) * scale);
        memcpy(to + i * sizeof value, &value, sizeof value);
    }
    for (size_t at = 0; at < n_inputs && encoding == ISB_ENCODING_FP8_128; at += ISB_FP8_VALUES) {
        isb_fp8_block block = {.scale = scale};
        for (size_t i = 0; i < ISB_FP8_VALUES; i++)
            block.codes[i] = encode_e4m3(round_e4m3(row[at + i] / scale));
        memcpy(to + isb_encoded_bytes(encoding, at), &block, sizeof block);
    }
}

/* No write overtakes the reads. */
void isb_round_rows(isb_encoding encoding, void *rows, size_t n_rows, size_t n_inputs)
{
    const float *from = rows;
    bool is_fp8 = encoding == ISB_ENCODING_BF16 || encoding == ISB_ENCODING_FP8_128;
    size_t step = is_fp8 ? n_inputs : ISB_ROUNDED_VALUES;
    size_t step_bytes = isb_encoded_bytes(encoding, step);
    uint8_t *to = rows;
    for (size_t at = 0; at < n_rows * n_inputs; at += step, to += step_bytes) {
        float values[ISB_ROUNDED_VALUES];
        if (is_fp8)
            round_fp8(from + at, n_inputs, encoding, to);
        else
            isb_round_block(encoding, memcpy(values, from + at, sizeof values), to);
    }
}
