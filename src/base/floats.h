/* e4m3, bf16, f16 and fp32, and exact conversions between them. Shared with CUDA code. */
#ifndef ISB_BASE_FLOATS_H
#define ISB_BASE_FLOATS_H

#include <isobatch/ops.h>

#include <string.h>

#ifdef __CUDACC__
#define ISB_INLINE static inline __host__ __device__
#else
#define ISB_INLINE static inline
#endif

ISB_INLINE size_t isb_element_bytes(isb_element element)
{
    return element == ISB_F32 ? 4 : 2;
}

ISB_INLINE uint32_t isb_float_bits(float value)
{
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

ISB_INLINE float isb_bits_float(uint32_t bits)
{
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

ISB_INLINE float isb_bf16_widen(uint16_t value)
{
    return isb_bits_float((uint32_t)value << 16);
}

/* To nearest, ties to even. A NaN stays one. */
ISB_INLINE uint16_t isb_bf16_round(float value)
{
    uint32_t bits = isb_float_bits(value);
    if ((bits & 0x7FFFFFFFU) > 0x7F800000U)
        return (uint16_t)(bits >> 16 | 0x40U);
    return (uint16_t)((bits + 0x7FFFU + (bits >> 16 & 1U)) >> 16);
}

ISB_INLINE float isb_f16_widen(uint16_t value)
{
    uint32_t sign = (uint32_t)(value & 0x8000U) << 16;
    uint32_t magnitude = value & 0x7FFFU;
    if (magnitude < 0x400U)
        return isb_bits_float(sign | isb_float_bits((float)magnitude * 0x1p-24F));
    uint32_t exponent_shift = magnitude >= 0x7C00U ? 0x70000000U : 0x38000000U;
    return isb_bits_float(sign | ((magnitude << 13) + exponent_shift));
}

/* Shifted into a half's fields, the exponent is short by the difference of the biases: 15 - 7. */
ISB_INLINE float isb_e4m3_widen(unsigned byte)
{
    if ((byte & 0x7FU) == 0x7FU)
        return isb_bits_float(0x7FC00000U);
    return isb_f16_widen((uint16_t)((byte & 0x80U) << 8 | (byte & 0x7FU) << 7)) * 256;
}

/* To nearest, ties to even. */
ISB_INLINE uint16_t isb_f16_round(float value)
{
    uint32_t sign = isb_float_bits(value) >> 16 & 0x8000U;
    uint32_t magnitude = isb_float_bits(value) & 0x7FFFFFFFU;
    if (magnitude >= 0x47800000U)
        return (uint16_t)(sign | (magnitude > 0x7F800000U ? 0x7E00U : 0x7C00U));
    /* The last place of 0.5 is that of a subnormal half, so adding it does the rounding. */
    if (magnitude < 0x38800000U)
        return (uint16_t)(sign | (isb_float_bits(isb_bits_float(magnitude) + 0.5F) & 0xFFFFU));
    return (uint16_t)(sign | (magnitude - 0x38000000U + 0xFFFU + (magnitude >> 13 & 1U)) >> 13);
}

ISB_INLINE void isb_element_write(isb_element element, void *data, size_t index, float value)
{
    if (element == ISB_F32)
        ((float *)data)[index] = value;
    else
        ((uint16_t *)data)[index] =
            element == ISB_BF16 ? isb_bf16_round(value) : isb_f16_round(value);
}

ISB_INLINE float isb_element_read(isb_element element, const void *data, size_t index)
{
    if (element == ISB_F32)
        return ((const float *)data)[index];
    uint16_t value = ((const uint16_t *)data)[index];
    return element == ISB_BF16 ? isb_bf16_widen(value) : isb_f16_widen(value);
}

#endif
