#include "base/blocks.h"

/* Inlined with constant sizes, the loops below become vector code. */
#define FIELD_INLINE static inline __attribute__((always_inline))

static uint16_t read_half(const uint8_t *bytes)
{
    return (uint16_t)(bytes[0] | bytes[1] << 8);
}

/* GGUF spreads neighbours over bytes: the lowest fields of a run of `run_bytes` come first, then
 * the next higher ones. This puts each field into its code, from bit `first_bit` up. */
FIELD_INLINE void spread_fields(uint8_t *restrict codes, size_t n_codes, int first_bit,
                                const uint8_t *restrict bytes, size_t run_bytes, int field_bits)
{
    for (size_t at = 0; at < n_codes; bytes += run_bytes) {
#pragma GCC unroll 8
        for (int shift = 0; shift < 8; shift += field_bits, at += run_bytes) {
            for (size_t i = 0; i < run_bytes; i++) {
                uint8_t field = (uint8_t)(bytes[i] >> shift & ((1 << field_bits) - 1));
                codes[at + i] = (uint8_t)(first_bit ? codes[at + i] | field << first_bit : field);
            }
        }
    }
}

static void read_small(isb_encoding encoding, const uint8_t *restrict bytes,
                       isb_block *restrict block)
{
    isb_block_form form = isb_describe_blocks(encoding);
    bool has_exponent = encoding == ISB_ENCODING_MXFP4;
    block->scales[0] = block->mins[0] = 1;
    block->factor = has_exponent ? bytes[0] : read_half(bytes);
    bytes += has_exponent ? 1 : 2;
    if (form.has_mins) {
        block->min_factor = read_half(bytes) ^ 0x8000U; /* these types add it */
        bytes += 2;
    }
    if (form.code_bits == 8) {
        for (size_t i = 0; i < 32; i++)
            block->codes[i] = bytes[i] ^ 0x80U;
        return;
    }
    spread_fields(block->codes, 32, 0, bytes + (form.code_bits == 5 ? 4 : 0), 16, 4);
    if (form.code_bits == 5)
        spread_fields(block->codes, 32, 4, bytes, 1, 1);
}

static void read_q2_k(const uint8_t *bytes, isb_block *block)
{
    for (size_t group = 0; group < 16; group++) {
        block->scales[group] = (int8_t)(bytes[group] & 15);
        block->mins[group] = (int8_t)(bytes[group] >> 4);
    }
    spread_fields(block->codes, 256, 0, bytes + 16, 32, 2);
    block->factor = read_half(bytes + 80);
    block->min_factor = read_half(bytes + 82);
}

static void read_q3_k(const uint8_t *bytes, isb_block *block)
{
    uint8_t scales[16];
    spread_fields(block->codes, 256, 0, bytes + 32, 32, 2);
    spread_fields(block->codes, 256, 2, bytes, 32, 1);
    spread_fields(scales, 16, 0, bytes + 96, 8, 4);
    spread_fields(scales, 16, 4, bytes + 104, 4, 2);
    for (size_t group = 0; group < 16; group++)
        block->scales[group] = (int8_t)(scales[group] - 32);
    block->factor = read_half(bytes + 108);
}

/* Q4_K and Q5_K. Their scales and minimums have 6 bits. */
static void read_q4_k(const uint8_t *bytes, bool has_fifth_bits, isb_block *block)
{
    block->factor = read_half(bytes);
    block->min_factor = read_half(bytes + 2);
    const uint8_t *packed = bytes + 4;
    for (size_t i = 0; i < 4; i++) {
        block->scales[i] = (int8_t)(packed[i] & 63);
        block->mins[i] = (int8_t)(packed[i + 4] & 63);
        block->scales[i + 4] = (int8_t)((packed[i + 8] & 15) | packed[i] >> 6 << 4);
        block->mins[i + 4] = (int8_t)(packed[i + 8] >> 4 | packed[i + 4] >> 6 << 4);
    }
    spread_fields(block->codes, 256, 0, bytes + (has_fifth_bits ? 48 : 16), 32, 4);
    if (has_fifth_bits)
        spread_fields(block->codes, 256, 4, bytes + 16, 32, 1);
}

static void read_q6_k(const uint8_t *bytes, isb_block *block)
{
    spread_fields(block->codes, 256, 0, bytes, 64, 4);
    spread_fields(block->codes, 256, 4, bytes + 128, 32, 2);
    memcpy(block->scales, bytes + 192, 16);
    block->factor = read_half(bytes + 208);
}

static void read_iq4_xs(const uint8_t *bytes, isb_block *block)
{
    uint8_t scales[8];
    block->factor = read_half(bytes);
    spread_fields(scales, 8, 0, bytes + 4, 1, 4);
    spread_fields(scales, 8, 4, bytes + 2, 1, 2);
    for (size_t group = 0; group < 8; group++)
        block->scales[group] = (int8_t)(scales[group] - 32);
    spread_fields(block->codes, 256, 0, bytes + 8, 16, 4);
}

static void read_uint4(const uint8_t *bytes, isb_block *block)
{
    block->factor = read_half(bytes);
    memset(block->scales, bytes[2] & 15, 4);
    spread_fields(block->codes, 128, 0, bytes + 3, 16, 4);
}

static void read_nvfp4(const uint8_t *bytes, isb_block *block)
{
    memcpy(&block->factor, bytes, sizeof block->factor);
    memcpy(block->scales, bytes + 4, 8);
    spread_fields(block->codes, 128, 0, bytes + 12, 16, 4);
}

void isb_block_read(isb_encoding encoding, const void *bytes, isb_block *block)
{
    switch (encoding) {
    case ISB_ENCODING_Q2_K:
        read_q2_k(bytes, block);
        break;
    case ISB_ENCODING_Q3_K:
        read_q3_k(bytes, block);
        break;
    case ISB_ENCODING_Q4_K:
    case ISB_ENCODING_Q5_K:
        read_q4_k(bytes, encoding == ISB_ENCODING_Q5_K, block);
        break;
    case ISB_ENCODING_Q6_K:
        read_q6_k(bytes, block);
        break;
    case ISB_ENCODING_IQ4_XS:
        read_iq4_xs(bytes, block);
        break;
    case ISB_ENCODING_UINT4_128:
        read_uint4(bytes, block);
        break;
    case ISB_ENCODING_NVFP4_128:
        read_nvfp4(bytes, block);
        break;
    default:
        read_small(encoding, bytes, block);
    }
}

/* Half of 2^(exponent - 127), since the levels are doubled. */
static float widen_exponent(uint32_t exponent)
{
    return isb_bits_float(exponent < 2 ? 0x200000U << exponent : (exponent - 1) << 23);
}

/* 512 times an e4m3 number. */
static float widen_whole_e4m3(uint8_t byte)
{
    int32_t exponent = byte >> 3 & 15;
    int32_t size = exponent ? (8 + (byte & 7)) << (exponent - 1) : byte & 7;
    return (float)(byte & 0x80 ? -size : size);
}

void isb_block_decode(isb_encoding encoding, const isb_block *restrict block,
                      float *restrict values)
{
    isb_block_form form = isb_describe_blocks(encoding);
    size_t n_values = isb_describe_encoding(encoding).block_values;
    bool is_nvfp4 = encoding == ISB_ENCODING_NVFP4_128;
    float factor = encoding == ISB_ENCODING_MXFP4 ? widen_exponent(block->factor)
                   : is_nvfp4                     ? isb_bits_float(block->factor)
                                                  : isb_f16_widen((uint16_t)block->factor);
    float min_factor = form.has_mins ? isb_f16_widen(block->min_factor) : 0;
    for (size_t at = 0; at < n_values; at += 16) {
        size_t group = at / (form.group_values == 16 ? 16 : 32);
        int8_t whole = block->scales[group];
        if (encoding == ISB_ENCODING_UINT4_128) {
            form.zero = (uint8_t)whole;
            whole = 1;
        }
        float scale = factor * (is_nvfp4 ? widen_whole_e4m3((uint8_t)whole) : (float)whole);
        float offset = form.has_mins ? min_factor * (float)block->mins[group] : 0;
        if (form.levels) {
            for (size_t i = 0; i < 16; i++)
                values[at + i] = scale * (float)form.levels[block->codes[at + i]];
        } else {
            for (size_t i = 0; i < 16; i++)
                values[at + i] = scale * (float)(block->codes[at + i] - form.zero) - offset;
        }
    }
}

void isb_decode_values(isb_encoding encoding, const void *data, size_t n_values, float *values)
{
    if (!isb_is_quantised(encoding)) {
        for (size_t i = 0; i < n_values; i++)
            values[i] = isb_decode_value(encoding, data, i);
        return;
    }
    isb_encoding_info info = isb_describe_encoding(encoding);
    isb_block block = {0};
    for (size_t i = 0; i < n_values / info.block_values; i++) {
        isb_block_read(encoding, (const char *)data + i * info.block_bytes, &block);
        isb_block_decode(encoding, &block, values + i * info.block_values);
    }
}
