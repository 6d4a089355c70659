/* The integer product of integers/product.h for many rows, with the dots found by AMX.
 *
 * Every block has its own scales, so its dots must leave the tiles to be scaled in vectors. A turn
 * finds two tiles of dots for 16 rows: those of two blocks, or of the high and the low bytes of a
 * wide block. Tiles 0 and 1 hold the dots, 2 and 3 the inputs, and 4 and 5 the weights' levels. */
#include "backend/cpu/isa/amx.h"
#include "backend/cpu/isa/integers_avx512.h"

#define TILE_ROWS TILE_HEIGHT
#define WIDE_ZERO 128
#define CODE_PLANES 1

#include "backend/cpu/integers/weights.h"

#include <assert.h>

enum {
    MIN_ROWS = 2 * TILE_ROWS, /* on a Xeon, VNNI is as fast for fewer */
    /* Vectors run so many turns behind the tiles: a load would stall on a recent tile store. */
    LAG_TURNS = 2,
};

/* Groups of 16 would leave the tiles twice as often, which is slower than VNNI. */
static bool suits_tiles(isb_encoding encoding)
{
    return count_groups(encoding) == 1;
}

/* ---- Inputs ------------------------------------------------------------------------------------
 * A row's slice has all its blocks' values, and then their factors. In VNNI's form values often
 * cross a cache line, and a tile then loads four times as slowly. */

typedef struct input_factors {
    float scale, total;
} input_factors;

KERNEL_INLINE size_t value_bytes(isb_encoding encoding)
{
    return isb_is_wide(encoding) ? 2 * ISB_BLOCK : ISB_BLOCK;
}

static void round_row(isb_encoding encoding, const isb_input_row *row, char *rounded)
{
    if (!suits_tiles(encoding)) {
        isb_integers_vnni.round_row(encoding, row, rounded);
        return;
    }
    assert(row->n_blocks <= ISB_INTEGER_SLICE_BLOCKS);
    input_factors *factors = (input_factors *)(rounded + row->n_blocks * value_bytes(encoding));
    if (isb_is_wide(encoding)) {
        isb_wide_inputs blocks[ISB_INTEGER_SLICE_BLOCKS];
        isb_integers_vnni.round_row(encoding, row, (char *)blocks);
        for (ptrdiff_t i = 0; i < row->n_blocks; i++) {
            memcpy(rounded + i * sizeof blocks->values, blocks[i].values, sizeof blocks->values);
            factors[i] = (input_factors){blocks[i].scale, 0};
        }
    } else {
        isb_narrow_inputs blocks[ISB_INTEGER_SLICE_BLOCKS];
        isb_integers_vnni.round_row(encoding, row, (char *)blocks);
        for (ptrdiff_t i = 0; i < row->n_blocks; i++) {
            memcpy(rounded + i * sizeof blocks->values, blocks[i].values, sizeof blocks->values);
            factors[i] = (input_factors){blocks[i].scale, blocks[i].totals[0]};
        }
    }
}

/* ---- Products -------------------------------------------------------------------------------- */

static const tile_config tile_shapes = {
    .palette = 1,
    .row_bytes = {64, 64, ISB_BLOCK, ISB_BLOCK, 64, 64},
    .n_rows = {16, 16, 16, 16, ISB_BLOCK_STEPS, ISB_BLOCK_STEPS},
};

static void begin(void)
{
    _tile_loadconfig(&tile_shapes);
}

static void end(void)
{
    _tile_release();
}

/* Writes signed levels. */
KERNEL_INLINE void unpack_codes(weight_block block, unpacked_block *to)
{
    typedef uint8_t part_bytes __attribute__((vector_size(sizeof(part))));
    EACH (step, ISB_BLOCK_STEPS)
        to->codes[step][0] =
            (part_bits)((part_bytes)load_codes(block, step, 0) - (uint8_t)zero_of(block.encoding));
}

#include "backend/cpu/integers/unpack.h"

typedef struct turn_dots {
    part_bits tiles[2][TILE_ROWS];
} turn_dots;

/* The first row and block of a turn. */
typedef struct turn {
    ptrdiff_t row, block;
} turn;

KERNEL_INLINE ptrdiff_t count_turn_blocks(isb_encoding encoding)
{
    return isb_is_wide(encoding) ? 1 : 2;
}

/* A last tile that would be short moves back, over rows that are done already. */
KERNEL_INLINE ptrdiff_t fit_tile(const isb_panel_product *product, ptrdiff_t row)
{
    return ISB_MIN(row, product->n_rows - TILE_ROWS);
}

KERNEL_INLINE const char *locate_tile(const isb_panel_product *product, ptrdiff_t row)
{
    return product->inputs + fit_tile(product, row) * product->row_bytes;
}

/* Starts a turn in the tiles, and moves on to the next. Returns false if none was left. */
KERNEL_INLINE bool find_dots(const isb_panel_product *product, const unpacked_block *unpacked,
                             turn *next)
{
    if (next->row >= product->n_rows)
        return false;
    const char *values =
        locate_tile(product, next->row) + next->block * value_bytes(product->encoding);
    const unpacked_block *weights = unpacked + next->block;
    _tile_loadd(2, values, product->row_bytes);
    _tile_loadd(4, weights->codes, ISB_LINE_BYTES);
    _tile_zero(0);
    _tile_dpbssd(0, 2, 4);
    _tile_zero(1);
    if (isb_is_wide(product->encoding)) {
        _tile_loadd(3, values + ISB_BLOCK, product->row_bytes);
        _tile_dpbssd(1, 3, 4);
    } else if (next->block + 1 < product->n_blocks) {
        _tile_loadd(3, values + ISB_BLOCK, product->row_bytes);
        _tile_loadd(5, weights[1].codes, ISB_LINE_BYTES);
        _tile_dpbssd(1, 3, 5);
    }
    next->block += count_turn_blocks(product->encoding);
    if (next->block >= product->n_blocks)
        *next = (turn){next->row + TILE_ROWS, 0};
    return true;
}

KERNEL_INLINE void store_dots(turn_dots *to)
{
    order_tile_accesses();
    _tile_stored(0, to->tiles[0], ISB_LINE_BYTES);
    _tile_stored(1, to->tiles[1], ISB_LINE_BYTES);
    order_tile_accesses();
}

/* Adds one block to the sums. `dots` are its one or two tiles. */
KERNEL_INLINE void add_block(const isb_panel_product *product, const unpacked_block *unpacked,
                             turn at, const part_bits (*dots)[TILE_ROWS], part sums[TILE_ROWS])
{
    const isb_encoding encoding = product->encoding;
    const unpacked_block *weights = unpacked + at.block;
    const char *first = locate_tile(product, at.row) + product->n_blocks * value_bytes(encoding) +
                        at.block * sizeof(input_factors);
    /* Or GCC would keep an address for each row, and spill them. */
    __asm__("" : "+r"(first));
    EACH (row, TILE_ROWS) {
        const input_factors *factors = (const input_factors *)(first + row * product->row_bytes);
        part_bits dot = isb_is_wide(encoding) ? (dots[0][row] << 8) + dots[1][row] : dots[0][row];
        sums[row] = part_fma(__builtin_convertvector((part_ints)dot, part),
                             weights->scales[0][0] * factors->scale, sums[row]);
        if (isb_describe_blocks(encoding).has_mins)
            sums[row] = part_fma(weights->offsets[0][0], part_set(factors->total), sums[row]);
    }
}

KERNEL_INLINE void multiply_tiles(isb_panel_product product, const unpacked_block *unpacked,
                                  prefetcher ahead)
{
    turn_dots waiting[LAG_TURNS];
    turn next = {0, 0};
    for (size_t i = 0; i < LAG_TURNS && find_dots(&product, unpacked, &next); i++)
        store_dots(&waiting[i]);

    size_t n_turns = 0;
    for (turn now = {0, 0}; now.row < product.n_rows; now.row += TILE_ROWS) {
        const ptrdiff_t first_row = fit_tile(&product, now.row);
        float *places = product.sums + first_row * ISB_STRIP;
        part sums[TILE_ROWS];
        EACH (row, TILE_ROWS)
            sums[row] =
                product.continues ? vec_load(places + row * ISB_STRIP).parts[0] : part_set(0);
        for (now.block = 0; now.block < product.n_blocks;) {
            turn_dots *dots = &waiting[n_turns++ % LAG_TURNS];
            bool has_more = find_dots(&product, unpacked, &next);
            for (ptrdiff_t i = 0;
                 i < count_turn_blocks(product.encoding) && now.block < product.n_blocks;
                 i++, now.block++) {
                prefetch_share(&ahead);
                add_block(&product, unpacked, now, ((const turn_dots *)dots)->tiles + i, sums);
            }
            if (has_more)
                store_dots(dots);
        }
        EACH (row, TILE_ROWS)
            if (first_row + row >= now.row)
                *(loose_part *)(places + row * ISB_STRIP) = sums[row];
    }
}

/* Turns the encoding into a constant, and a whole slice's sizes too: its rows then need no
 * arithmetic on addresses. */
KERNEL_INLINE void multiply_as(isb_encoding encoding, isb_panel_product product,
                               const unpacked_block *unpacked, prefetcher ahead)
{
    product.encoding = encoding;
    if (product.n_blocks == ISB_INTEGER_SLICE_BLOCKS) {
        product.row_bytes = ISB_INTEGER_SLICE_BLOCKS * isb_rounded_block_bytes(encoding);
        multiply_tiles(product, unpacked, ahead);
    } else {
        multiply_tiles(product, unpacked, ahead);
    }
}

static void multiply(const isb_panel_product *product)
{
    if (!suits_tiles(product->encoding)) {
        isb_integers_vnni.multiply(product);
        return;
    }
    assert(product->n_rows >= TILE_ROWS);
    unpacked_block unpacked[ISB_INTEGER_SLICE_BLOCKS];
    prefetcher ahead = unpack_slice(product, unpacked);
    order_tile_accesses();

    /* Once they are unpacked, many encodings look alike. */
    if (isb_is_wide(product->encoding))
        multiply_as(ISB_ENCODING_Q8_0, *product, unpacked, ahead);
    else if (isb_describe_blocks(product->encoding).has_mins)
        multiply_as(ISB_ENCODING_Q4_1, *product, unpacked, ahead);
    else
        multiply_as(ISB_ENCODING_Q4_0, *product, unpacked, ahead);
}

const isb_integer_kernels isb_integers_amx = {
    .round_row = round_row,
    .multiply = multiply,
    .begin = begin,
    .end = end,
    .min_rows = MIN_ROWS,
    .for_fewer_rows = &isb_integers_vnni,
};
