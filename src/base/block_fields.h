/* Where each encoding keeps the fields of an isb_block. This is for CUDA code and hot loops; others
 * call isb_block_read. */
#ifndef ISB_BASE_BLOCK_FIELDS_H
#define ISB_BASE_BLOCK_FIELDS_H

#include "base/blocks.h"

ISB_INLINE uint16_t isb_read_half(const uint8_t *bytes)
{
    return (uint16_t)(bytes[0] | bytes[1] << 8);
}

/* GGUF spreads neighbours over bytes: the lowest fields of a run of `run_bytes` come first, then
 * the next higher ones. This puts each field into its code, from bit `first_bit` up. Inlined with
 * constant sizes, its loops become vector code. */
ISB_INLINE __attribute__((always_inline)) void isb_spread_fields(uint8_t *__restrict codes,
                                                                 size_t n_codes, int first_bit,
                                                                 const uint8_t *__restrict bytes,
                                                                 size_t run_bytes, int field_bits)
{
    for (size_t at = 0; at < n_codes; bytes += run_bytes) {
#ifndef __CUDACC__
#pragma GCC unroll 8
#endif
        for (int shift = 0; shift < 8; shift += field_bits, at += run_bytes) {
            for (size_t i = 0; i < run_bytes; i++) {
                uint8_t field = (uint8_t)(bytes[i] >> shift & ((1 << field_bits) - 1));
                codes[at + i] = (uint8_t)(first_bit ? codes[at + i] | field << first_bit : field);
            }
        }
    }
}

/* Bit i of the 32 is code i's. A product copies each of eight bits into a byte of its own. */
ISB_INLINE void isb_spread_fifth_bits(uint8_t *__restrict codes, const uint8_t *__restrict bits)
{
    for (size_t i = 0; i < 4; i++) {
        uint64_t own_bits = bits[i] * 0x0101010101010101U & 0x8040201008040201U;
        uint64_t eight;
        memcpy(&eight, codes + 8 * i, sizeof eight);
        eight |= (own_bits + 0x7F7F7F7F7F7F7F7FU) >> 3 & 0x1010101010101010U;
        memcpy(codes + 8 * i, &eight, sizeof eight);
    }
}

ISB_INLINE void isb_read_small(isb_encoding encoding, const uint8_t *__restrict bytes,
                               isb_block *__restrict block)
{
    bool has_fifth_bits = encoding == ISB_ENCODING_Q5_0 || encoding == ISB_ENCODING_Q5_1;
    bool has_exponent = encoding == ISB_ENCODING_MXFP4;
    block->scales[0] = block->mins[0] = 1;
    block->factor = has_exponent ? bytes[0] : isb_read_half(bytes);
    bytes += has_exponent ? 1 : 2;
    if (encoding == ISB_ENCODING_Q4_1 || encoding == ISB_ENCODING_Q5_1) {
        block->min_factor = isb_read_half(bytes) ^ 0x8000U; /* these types add it */
        bytes += 2;
    }
    if (encoding == ISB_ENCODING_Q8_0) {
        for (size_t i = 0; i < 32; i++)
            block->codes[i] = bytes[i] ^ 0x80U;
        return;
    }
    isb_spread_fields(block->codes, 32, 0, bytes + (has_fifth_bits ? 4 : 0), 16, 4);
    if (has_fifth_bits)
        isb_spread_fifth_bits(block->codes, bytes);
}

ISB_INLINE void isb_read_q2_k(const uint8_t *bytes, isb_block *block)
{
    for (size_t group = 0; group < 16; group++) {
        block->scales[group] = (int8_t)(bytes[group] & 15);
        block->mins[group] = (int8_t)(bytes[group] >> 4);
    }
    isb_spread_fields(block->codes, 256, 0, bytes + 16, 32, 2);
    block->factor = isb_read_half(bytes + 80);
    block->min_factor = isb_read_half(bytes + 82);
}

ISB_INLINE void isb_read_q3_k(const uint8_t *bytes, isb_block *block)
{
    uint8_t scales[16];
    isb_spread_fields(block->codes, 256, 0, bytes + 32, 32, 2);
    isb_spread_fields(block->codes, 256, 2, bytes, 32, 1);
    isb_spread_fields(scales, 16, 0, bytes + 96, 8, 4);
    isb_spread_fields(scales, 16, 4, bytes + 104, 4, 2);
    for (size_t group = 0; group < 16; group++)
        block->scales[group] = (int8_t)(scales[group] - 32);
    block->factor = isb_read_half(bytes + 108);
}

/* Q4_K and Q5_K. Their scales and minimums have 6 bits. */
ISB_INLINE void isb_read_q4_k(const uint8_t *bytes, bool has_fifth_bits, isb_block *block)
{
    block->factor = isb_read_half(bytes);
    block->min_factor = isb_read_half(bytes + 2);
    const uint8_t *packed = bytes + 4;
    for (size_t i = 0; i < 4; i++) {
        block->scales[i] = (int8_t)(packed[i] & 63);
        block->mins[i] = (int8_t)(packed[i + 4] & 63);
        block->scales[i + 4] = (int8_t)((packed[i + 8] & 15) | packed[i] >> 6 << 4);
        block->mins[i + 4] = (int8_t)(packed[i + 8] >> 4 | packed[i + 4] >> 6 << 4);
    }
    isb_spread_fields(block->codes, 256, 0, bytes + (has_fifth_bits ? 48 : 16), 32, 4);
    if (has_fifth_bits)
        isb_spread_fields(block->codes, 256, 4, bytes + 16, 32, 1);
}

ISB_INLINE void isb_read_q6_k(const uint8_t *bytes, isb_block *block)
{
    isb_spread_fields(block->codes, 256, 0, bytes, 64, 4);
    isb_spread_fields(block->codes, 256, 4, bytes + 128, 32, 2);
    memcpy(block->scales, bytes + 192, 16);
    block->factor = isb_read_half(bytes + 208);
}

ISB_INLINE void isb_read_iq4_xs(const uint8_t *bytes, isb_block *block)
{
    uint8_t scales[8];
    block->factor = isb_read_half(bytes);
    isb_spread_fields(scales, 8, 0, bytes + 4, 1, 4);
    isb_spread_fields(scales, 8, 4, bytes + 2, 1, 2);
    for (size_t group = 0; group < 8; group++)
        block->scales[group] = (int8_t)(scales[group] - 32);
    isb_spread_fields(block->codes, 256, 0, bytes + 8, 16, 4);
}

ISB_INLINE void isb_read_uint4(const uint8_t *bytes, isb_block *block)
{
    block->factor = isb_read_half(bytes);
    memset(block->scales, bytes[2] & 15, 4);
    isb_spread_fields(block->codes, 128, 0, bytes + 3, 16, 4);
}

ISB_INLINE void isb_read_nvfp4(const uint8_t *bytes, isb_block *block)
{
    memcpy(&block->factor, bytes, sizeof block->factor);
    memcpy(block->scales, bytes + 4, 8);
    isb_spread_fields(block->codes, 128, 0, bytes + 12, 16, 4);
}

ISB_INLINE void isb_read_fields(isb_encoding encoding, const uint8_t *bytes, isb_block *block)
{
    switch (encoding) {
    case ISB_ENCODING_Q2_K:
        isb_read_q2_k(bytes, block);
        break;
    case ISB_ENCODING_Q3_K:
        isb_read_q3_k(bytes, block);
        break;
    case ISB_ENCODING_Q4_K:
    case ISB_ENCODING_Q5_K:
        isb_read_q4_k(bytes, encoding == ISB_ENCODING_Q5_K, block);
        break;
    case ISB_ENCODING_Q6_K:
        isb_read_q6_k(bytes, block);
        break;
    case ISB_ENCODING_IQ4_XS:
        isb_read_iq4_xs(bytes, block);
        break;
    case ISB_ENCODING_UINT4_128:
        isb_read_uint4(bytes, block);
        break;
    case ISB_ENCODING_NVFP4_128:
        isb_read_nvfp4(bytes, block);
        break;
    default:
        isb_read_small(encoding, bytes, block);
    }
}

#endif
