#include "backend/cpu/panels.h"

#include "base/block_fields.h"

/* A word is one row's share of a line: the codes of 4 inputs. */
typedef uint32_t word __attribute__((aligned(1), may_alias));

ISB_FOLDED void put_fields(char *lines, const uint8_t *codes, int32_t first_bit, int32_t n_bits)
{
    uint32_t words[8] = {0};
    uint32_t mask = ((1U << n_bits) - 1) * 0x01010101U;
#pragma GCC unroll 8
    for (int32_t step = 0; step < ISB_BLOCK_STEPS; step++) {
        isb_field field = isb_locate_field(0, n_bits, step);
        words[field.offset / ISB_LINE_BYTES] |= (((const word *)codes)[step] >> first_bit & mask)
                                                << field.shift;
    }
    for (ptrdiff_t line = 0; line < n_bits; line++)
        *(word *)(lines + (first_bit + line) * ISB_LINE_BYTES) = words[line];
}

ISB_FOLDED void put_codes(char *lines, const uint8_t *codes, const isb_panel_layout *at)
{
    if (at->low_bits == 8)
        put_fields(lines, codes, 0, 8);
    else if (at->low_bits == 4)
        put_fields(lines, codes, 0, 4);
    else
        put_fields(lines, codes, 0, 2);
    if (at->high_bits == 2)
        put_fields(lines, codes, at->low_bits, 2);
    else if (at->high_bits == 1)
        put_fields(lines, codes, at->low_bits, 1);
}

static uint32_t take_field(const char *lines, int32_t first_bit, int32_t n_bits, int32_t step)
{
    if (n_bits == 0)
        return 0;
    isb_field field = isb_locate_field(first_bit, n_bits, step);
    uint32_t mask = ((1U << n_bits) - 1) * 0x01010101U;
    return (*(const word *)(lines + field.offset) >> field.shift & mask) << first_bit;
}

ISB_FOLDED size_t count_groups(const isb_panel_layout *at)
{
    return (at->codes - at->mins) / ISB_LANES;
}

ISB_FOLDED void write_row(isb_encoding encoding, char *panel, size_t lane, const void *row,
                          int32_t n_inputs)
{
    const isb_panel_layout at = isb_lay_out_panel(encoding);
    const isb_encoding_info info = isb_describe_encoding(encoding);
    const bool has_mins = isb_describe_blocks(encoding).has_mins;
    isb_block block = {0};
    for (size_t i = 0; i < (size_t)n_inputs / info.block_values; i++, panel += at.end) {
        isb_read_fields(encoding, (const uint8_t *)row + i * info.block_bytes, &block);
        if (encoding == ISB_ENCODING_MXFP4)
            panel[lane] = (char)block.factor;
        else if (encoding == ISB_ENCODING_NVFP4_128)
            ((word *)panel)[lane] = block.factor;
        else
            ((uint16_t *)panel)[lane] = (uint16_t)block.factor;
        if (has_mins)
            ((uint16_t *)(panel + at.min_factors))[lane] = block.min_factor;
        for (size_t group = 0; group < count_groups(&at); group++) {
            char *own = panel + group * ISB_LANES + lane;
            own[at.mins] = (char)block.mins[group];
            own[at.scales] =
                (char)(encoding == ISB_ENCODING_Q2_K ? block.scales[group] | block.mins[group] << 4
                                                     : block.scales[group]);
        }
        for (size_t j = 0; j < at.n_blocks; j++)
            put_codes(panel + at.codes + j * at.block_bytes + lane * sizeof(word),
                      block.codes + j * ISB_BLOCK, &at);
    }
}

/* Loading spends most of its time here, so each encoding gets code of its own. */
__attribute__((flatten)) void isb_panel_write(isb_encoding encoding, char *panel, size_t lane,
                                              const void *row, int32_t n_inputs)
{
#define WRITE_CASE(encoding)                             \
    case encoding:                                       \
        write_row(encoding, panel, lane, row, n_inputs); \
        break
    ISB_SWITCH_ENCODING(encoding, WRITE_CASE)
}

void isb_panel_read(isb_encoding encoding, const char *panel, size_t lane, float *values,
                    int32_t n_inputs)
{
    const isb_panel_layout at = isb_lay_out_panel(encoding);
    isb_block block = {.scales = {1}, .mins = {1}};
    for (size_t first = 0; first < (size_t)n_inputs;
         first += at.n_blocks * ISB_BLOCK, panel += at.end) {
        block.factor = encoding == ISB_ENCODING_MXFP4       ? (uint8_t)panel[lane]
                       : encoding == ISB_ENCODING_NVFP4_128 ? ((const word *)panel)[lane]
                                                            : ((const uint16_t *)panel)[lane];
        block.min_factor = ((const uint16_t *)(panel + at.min_factors))[lane];
        for (size_t group = 0; group < count_groups(&at); group++) {
            const uint8_t *own = (const uint8_t *)panel + group * ISB_LANES + lane;
            bool shares = encoding == ISB_ENCODING_Q2_K;
            block.scales[group] = (int8_t)(shares ? own[at.scales] & 15 : own[at.scales]);
            block.mins[group] = (int8_t)(shares ? own[at.mins] >> 4 : own[at.mins]);
        }
        for (size_t j = 0; j < at.n_blocks; j++) {
            const char *lines = panel + at.codes + j * at.block_bytes + lane * sizeof(word);
            for (int32_t step = 0; step < ISB_BLOCK_STEPS; step++)
                ((word *)(block.codes + j * ISB_BLOCK))[step] =
                    take_field(lines, 0, at.low_bits, step) |
                    take_field(lines, at.low_bits, at.high_bits, step);
        }
        isb_block_decode(encoding, &block, values + first);
    }
}
