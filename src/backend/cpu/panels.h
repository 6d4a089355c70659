/* How quantised matrices lie in memory. They hold what the file holds, in another order.
 *
 * A matrix is a run of panels of 16 rows, which run across a vector's lanes. Two panels make a
 * strip of layout.h. A panel is a run of superblocks, each what the file calls a block: 32, 128 or
 * 256 inputs. A superblock is
 *
 *     factors[16], min_factors[16]       as in base/blocks.h
 *     scales[group][16], mins[group][16] a byte each; not with 32 inputs. Q2_K's share a byte
 *     codes[block of 32 inputs]
 *
 * A block's codes are 8 steps. A step is a cache line of bytes: 4 inputs for each of the 16 rows,
 * as dot-product instructions read them. Codes of fewer than 8 bits are cut into a low and perhaps
 * a high field, and the fields of several steps share a line. */
#ifndef ISB_BACKEND_CPU_PANELS_H
#define ISB_BACKEND_CPU_PANELS_H

#include "backend/cpu/layout.h"
#include "base/blocks.h"

enum {
    ISB_STEP_INPUTS = 4,
    ISB_BLOCK_STEPS = ISB_BLOCK / ISB_STEP_INPUTS,
};

/* Turns the encoding into a constant. */
#define ISB_SWITCH_ENCODING(encoding, CASE) \
    switch (encoding) {                     \
        CASE(ISB_ENCODING_Q8_0);            \
        CASE(ISB_ENCODING_Q4_0);            \
        CASE(ISB_ENCODING_Q4_1);            \
        CASE(ISB_ENCODING_Q5_0);            \
        CASE(ISB_ENCODING_Q5_1);            \
        CASE(ISB_ENCODING_Q2_K);            \
        CASE(ISB_ENCODING_Q3_K);            \
        CASE(ISB_ENCODING_Q4_K);            \
        CASE(ISB_ENCODING_Q5_K);            \
        CASE(ISB_ENCODING_Q6_K);            \
        CASE(ISB_ENCODING_IQ4_NL);          \
        CASE(ISB_ENCODING_IQ4_XS);          \
        CASE(ISB_ENCODING_MXFP4);           \
        CASE(ISB_ENCODING_UINT4_128);       \
        CASE(ISB_ENCODING_NVFP4_128);       \
    default:                                \
        __builtin_unreachable();            \
    }

/* Offsets in a superblock. */
typedef struct isb_panel_layout {
    size_t min_factors, scales, mins, codes, end;
    size_t n_blocks;
    size_t block_bytes; /* of its codes */
    int32_t low_bits, high_bits;
} isb_panel_layout;

ISB_FOLDED size_t isb_factor_bytes(isb_encoding encoding)
{
    return encoding == ISB_ENCODING_MXFP4 ? 1 : encoding == ISB_ENCODING_NVFP4_128 ? 4 : 2;
}

ISB_FOLDED isb_panel_layout isb_lay_out_panel(isb_encoding encoding)
{
    isb_block_form form = isb_describe_blocks(encoding);
    size_t n_values = isb_describe_encoding(encoding).block_values;
    size_t n_groups = n_values / (form.group_values == 16 ? 16 : 32);
    size_t scales_bytes = n_values > ISB_BLOCK ? n_groups * ISB_LANES : 0;
    isb_panel_layout at = {.n_blocks = n_values / ISB_BLOCK};
    at.min_factors = ISB_LANES * isb_factor_bytes(encoding);
    at.scales = at.min_factors * (form.has_mins ? 2 : 1);
    at.mins = at.scales + (form.has_mins && encoding != ISB_ENCODING_Q2_K ? scales_bytes : 0);
    at.codes = at.mins + scales_bytes;
    at.block_bytes = (size_t)form.code_bits * ISB_LINE_BYTES;
    at.end = at.codes + at.n_blocks * at.block_bytes;
    at.low_bits = form.code_bits == 8 ? 8 : form.code_bits >= 4 ? 4 : 2;
    at.high_bits = form.code_bits == 6 ? 2 : form.code_bits & 1;
    return at;
}

/* Of one panel's first blocks, which are whole superblocks. */
static inline size_t isb_panel_bytes(isb_encoding encoding, int32_t n_blocks)
{
    isb_panel_layout at = isb_lay_out_panel(encoding);
    return (size_t)n_blocks / at.n_blocks * at.end;
}

/* A strip's two panels. They differ only if they are gates and values of different encodings. */
typedef struct isb_strip_layout {
    isb_encoding encodings[2];
    size_t second_panel, end;
} isb_strip_layout;

static inline isb_strip_layout isb_lay_out_strip(const isb_matrix_shape *shape)
{
    isb_strip_layout at = {.encodings = {shape->encoding, shape->encoding}};
    for (size_t half = 0; half < 2 && shape->runs[0].n_rows > 0; half++)
        at.encodings[half] = shape->runs[half].encoding;
    at.second_panel = isb_panel_bytes(at.encodings[0], shape->n_inputs / ISB_BLOCK);
    at.end = at.second_panel + isb_panel_bytes(at.encodings[1], shape->n_inputs / ISB_BLOCK);
    return at;
}

/* Where a step's field lies among a block's lines. */
typedef struct isb_field {
    size_t offset;
    int32_t shift;
} isb_field;

ISB_FOLDED isb_field isb_locate_field(int32_t first_line, int32_t n_bits, int32_t step)
{
    return (isb_field){(size_t)(first_line + step * n_bits / 8) * ISB_LINE_BYTES,
                       step * n_bits % 8};
}

/* `panel` begins at the panel, of which this is row `lane`. */
void isb_panel_write(isb_encoding encoding, char *panel, size_t lane, const void *row,
                     int32_t n_inputs);
void isb_panel_read(isb_encoding encoding, const char *panel, size_t lane, float *values,
                    int32_t n_inputs);

#endif
