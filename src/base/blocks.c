#include "base/blocks.h"

#include "base/block_fields.h"

void isb_block_read(isb_encoding encoding, const void *bytes, isb_block *block)
{
    isb_read_fields(encoding, bytes, block);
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
