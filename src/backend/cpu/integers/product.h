/* The product of rounded inputs and a quantised panel.
 *
 * Rounding: each block of 32 inputs of one row has scale = largest |x| / limit, and its values
 *           are x * (limit / largest |x|), rounded to whole numbers with ties to even. The limit
 *           is 127, or WIDE_LIMIT for wide encodings. In a block whose largest is below 2^-100 or
 *           not finite all values are 0; the latter's scale makes its sums NaN.
 * Order:    the weights' groups ascend. Each has dot = the sum of level * value, which is exact:
 *               sum = fma(float(dot), (factor * weights' scale) * scale, sum)
 *               sum = fma(min_factor * min, -(scale * float(the sum of the values)), sum)
 *           The second step is only for encodings that have minimums.
 * Free:     how each dot is found; tiling and threading; pausing between blocks.
 * Padding:  no row or output reaches another's sum.
 * Test:     tests/same/quantised_product.c
 *
 * The including file defines what unpack.h asks for, with TILE_ROWS a power of two; store_narrow
 * and store_wide, which write a block's values; and sum_narrow and sum_wide, which find the dots.
 */
#ifndef ISB_BACKEND_CPU_INTEGERS_PRODUCT_H
#define ISB_BACKEND_CPU_INTEGERS_PRODUCT_H

#include "backend/cpu/integers/unpack.h"

#include <float.h>

enum {
    NARROW_LIMIT = 127,
    WIDE_LIMIT = 127 * 256, /* it splits into two signed bytes, and adding a code fits 16 bits */
    STREAM_AHEAD_BYTES = 1024,
};

/* Returns the scale. */
KERNEL_INLINE float round_block(const isb_input_row *row, ptrdiff_t block, float limit,
                                int32_t values[ISB_BLOCK])
{
    enum {
        COUNT = ISB_BLOCK / PART_LANES
    };
    part x[COUNT];
    part_bits sizes = {0};
    EACH (i, COUNT) {
        x[i] = ((const loose_part *)row->x)[block * COUNT + i];
        if (row->gains)
            x[i] = x[i] * row->inverse_rms * ((const loose_part *)row->gains)[block * COUNT + i];
        /* Compared as integers, so that a NaN wins. */
        part_bits size = (part_bits)x[i] & 0x7FFFFFFFU;
        sizes = part_select((part_bits)((part_ints)size > (part_ints)sizes), size, sizes);
    }
    float largest = isb_bits_float(largest_lane(sizes));
    bool is_usable = largest >= 0x1p-100F && largest <= FLT_MAX;
    const part inverse = part_set(limit / largest);
    const part shifter = part_set(0x1.8p23F); /* its last place is 1 */
    EACH (i, COUNT)
        ((loose_bits *)values)[i] = ((part_bits)(x[i] * inverse + shifter) - (part_bits)shifter) &
                                    set_bits(-(int32_t)is_usable);
    return largest / limit;
}

KERNEL_INLINE void round_narrow(isb_input_row row, ptrdiff_t n_groups, int32_t zero,
                                isb_narrow_inputs *to)
{
    for (ptrdiff_t block = 0; block < row.n_blocks; block++, to++) {
        int32_t values[ISB_BLOCK];
        int32_t sums[2];
        float scale = to->scale = round_block(&row, block, NARROW_LIMIT, values);
        store_narrow(to, values, n_groups, zero, sums);
        EACH (group, n_groups)
            to->totals[group] = -(scale * (float)sums[group]);
    }
}

static void round_row(isb_encoding encoding, const isb_input_row *row, char *rounded)
{
    if (isb_is_wide(encoding)) {
        isb_wide_inputs *to = (isb_wide_inputs *)rounded;
        for (ptrdiff_t block = 0; block < row->n_blocks; block++, to++) {
            int32_t values[ISB_BLOCK];
            to->scale = round_block(row, block, WIDE_LIMIT, values);
            store_wide(to, values);
        }
    } else if (count_groups(encoding) == 2) {
        round_narrow(*row, 2, zero_of(encoding), (isb_narrow_inputs *)rounded);
    } else {
        round_narrow(*row, 1, zero_of(encoding), (isb_narrow_inputs *)rounded);
    }
}

/* `sums` has a row each ISB_STRIP floats. */
KERNEL_INLINE void add_block(weight_block block, input_rows rows, loose_part *sums)
{
    const bool is_wide = isb_is_wide(block.encoding);
    EACH (group, count_groups(block.encoding)) {
        part_bits dots[TILE_ROWS][N_PARTS];
        if (is_wide)
            sum_wide(block, rows, dots);
        else
            sum_narrow(block, rows, group, dots);
        EACH (row, rows.count) {
            part scale =
                part_set(is_wide ? wide_row(rows, row)->scale : narrow_row(rows, row)->scale);
            part total = part_set(is_wide ? 0 : narrow_row(rows, row)->totals[group]);
            EACH (i, N_PARTS) {
                loose_part *place = sums + row * (ISB_STRIP / PART_LANES) + i;
                part sum = part_fma(__builtin_convertvector((part_ints)dots[row][i], part),
                                    load_scales(block, false, group, i) * scale, *place);
                if (isb_describe_blocks(block.encoding).has_mins)
                    sum = part_fma(load_scales(block, true, group, i), total, sum);
                *place = sum;
            }
        }
    }
}

/* Reads the panels as they lie. */
KERNEL_INLINE void stream_panels(isb_panel_product product, isb_encoding encoding)
{
    const isb_panel_layout at = isb_lay_out_panel(encoding);
    const size_t ahead_bytes = ISB_CEIL_DIV(at.end, at.n_blocks);
    for (size_t index = 0; index < (size_t)product.n_blocks; index++) {
        weight_block block = {.encoding = encoding,
                              .superblock = product.weights + index / at.n_blocks * at.end,
                              .index = (ptrdiff_t)(index % at.n_blocks)};
        const char *inputs = product.inputs + index * isb_rounded_block_bytes(encoding);
        for (ptrdiff_t row = 0; row < product.n_rows; row++, inputs += product.row_bytes) {
            weight_block own = block;
            float *sums = product.sums + row * ISB_STRIP;
            for (int32_t left = product.n_panels; left > 0; left--) {
                EACH (line, (ptrdiff_t)ISB_CEIL_DIV(ahead_bytes, ISB_LINE_BYTES))
                    prefetch(own.superblock + STREAM_AHEAD_BYTES + own.index * ahead_bytes +
                             line * ISB_LINE_BYTES);
                add_block(own, (input_rows){1, inputs, 0}, (loose_part *)sums);
                own.superblock += product.panel_bytes;
                sums += product.panel_sums;
            }
        }
    }
}

KERNEL_INLINE void multiply_tiles(const isb_panel_product *product, isb_encoding encoding,
                                  const unpacked_block *unpacked, prefetcher ahead)
{
    const unpacked_block *end = unpacked + product->n_blocks;
    ptrdiff_t row = 0;
    EACH (halvings, __builtin_ctz(TILE_ROWS) + 1) {
        const ptrdiff_t n_rows = TILE_ROWS >> halvings;
        for (; product->n_rows - row >= n_rows; row += n_rows) {
            input_rows rows = {n_rows, product->inputs + row * product->row_bytes,
                               product->row_bytes};
            loose_part *sums = (loose_part *)(product->sums + row * ISB_STRIP);
            for (const unpacked_block *block = unpacked; block < end; block++) {
                prefetch_share(&ahead);
                add_block(
                    (weight_block){.encoding = encoding, .is_unpacked = true, .unpacked = block},
                    rows, sums);
                rows.first += isb_rounded_block_bytes(encoding);
            }
        }
    }
}

/* Once they are unpacked, many encodings look alike. */
static __attribute__((noinline)) void multiply_unpacked(const isb_panel_product *product,
                                                        const unpacked_block *unpacked,
                                                        prefetcher ahead)
{
    isb_block_form form = isb_describe_blocks(product->encoding);
    if (isb_is_wide(product->encoding))
        multiply_tiles(product, ISB_ENCODING_Q8_0, unpacked, ahead);
    else if (form.group_values == 16 && form.has_mins)
        multiply_tiles(product, ISB_ENCODING_Q2_K, unpacked, ahead);
    else if (form.group_values == 16)
        multiply_tiles(product, ISB_ENCODING_Q6_K, unpacked, ahead);
    else if (!form.has_mins)
        multiply_tiles(product, ISB_ENCODING_Q5_0, unpacked, ahead);
    else if (form.code_bits == 4)
        multiply_tiles(product, ISB_ENCODING_Q4_1, unpacked, ahead);
    else
        multiply_tiles(product, ISB_ENCODING_Q5_1, unpacked, ahead);
}

static void begin_sums(const isb_panel_product *product)
{
    for (ptrdiff_t panel = 0; panel < product->n_panels && !product->continues; panel++)
        for (ptrdiff_t row = 0; row < product->n_rows; row++)
            vec_store(product->sums + panel * product->panel_sums + row * ISB_STRIP, vec_set(0));
}

static void multiply(const isb_panel_product *product)
{
    unpacked_block unpacked[ISB_INTEGER_SLICE_BLOCKS];
    begin_sums(product);
    prefetcher ahead = unpack_slice(product, unpacked);
    multiply_unpacked(product, unpacked, ahead);
}

static void stream(const isb_panel_product *product)
{
    begin_sums(product);
#define STREAM_CASE(encoding)              \
    case encoding:                         \
        stream_panels(*product, encoding); \
        break
    ISB_SWITCH_ENCODING(product->encoding, STREAM_CASE)
}

#define INTEGER_TABLE                                                  \
    {                                                                  \
        .round_row = round_row, .multiply = multiply, .stream = stream \
    }

#endif
