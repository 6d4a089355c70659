/* The integer product of integers/product.h for many rows, with the dots found by AMX.
 *
 * Every block has its own scales, so its dots must leave the tiles to be scaled in vectors. A turn
 * finds one block's dots for 16 rows. Tiles 2 and 3 hold the inputs' high and low bytes, 0 and 1
 * their dots, and 4 the weights' levels.
 *
 * That repays only wide encodings, for which VNNI has twice the work. It keeps the others. */
#include "backend/cpu/isa/amx.h"
#include "backend/cpu/isa/integers_avx512.h"

#define TILE_ROWS TILE_HEIGHT
#define WIDE_ZERO 0 /* tiles multiply signed levels */
#define CODE_PLANES 1

#include "backend/cpu/integers/weights.h"

#include <assert.h>

enum {
    MIN_ROWS = 2 * TILE_ROWS, /* on a Xeon, VNNI is as fast for fewer */
    /* Vectors run so many turns behind the tiles: a load would stall on a recent tile store. */
    LAG_TURNS = 2,
};

/* ---- Inputs ------------------------------------------------------------------------------------
 * A row's slice has all its blocks' values, and then their scales. In VNNI's form values often
 * cross a cache line, and a tile then loads four times as slowly. */

enum {
    VALUE_BYTES = 2 * ISB_BLOCK
};

static void round_row(isb_encoding encoding, const isb_input_row *row, char *rounded)
{
    if (!isb_is_wide(encoding)) {
        isb_integers_vnni.round_row(encoding, row, rounded);
        return;
    }
    assert(row->n_blocks <= ISB_INTEGER_SLICE_BLOCKS);
    isb_wide_inputs blocks[ISB_INTEGER_SLICE_BLOCKS];
    isb_integers_vnni.round_row(encoding, row, (char *)blocks);
    float *scales = (float *)(rounded + (ptrdiff_t)row->n_blocks * VALUE_BYTES);
    for (ptrdiff_t i = 0; i < row->n_blocks; i++) {
        memcpy(rounded + i * VALUE_BYTES, blocks[i].values, VALUE_BYTES);
        scales[i] = blocks[i].scale;
    }
}

/* ---- Products -------------------------------------------------------------------------------- */

static const tile_config tile_shapes = {
    .palette = 1,
    .row_bytes = {64, 64, ISB_BLOCK, ISB_BLOCK, 64},
    .n_rows = {16, 16, 16, 16, ISB_BLOCK_STEPS},
};

static void begin(void)
{
    _tile_loadconfig(&tile_shapes);
}

static void end(void)
{
    _tile_release();
}

KERNEL_INLINE void unpack_codes(weight_block block, unpacked_block *to)
{
    EACH (step, ISB_BLOCK_STEPS)
        to->codes[step][0] = load_codes(block, step, 0);
}

#include "backend/cpu/integers/unpack.h"

typedef struct turn_dots {
    part_bits high[TILE_ROWS], low[TILE_ROWS];
} turn_dots;

/* The first row and block of a turn. */
typedef struct turn {
    ptrdiff_t row, block;
} turn;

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
    const char *values = locate_tile(product, next->row) + next->block * VALUE_BYTES;
    _tile_loadd(2, values, product->row_bytes);
    _tile_loadd(4, unpacked[next->block].codes, ISB_LINE_BYTES);
    _tile_zero(0);
    _tile_dpbssd(0, 2, 4);
    _tile_zero(1);
    _tile_loadd(3, values + ISB_BLOCK, product->row_bytes);
    _tile_dpbssd(1, 3, 4);
    if (++next->block == product->n_blocks)
        *next = (turn){next->row + TILE_ROWS, 0};
    return true;
}

KERNEL_INLINE void store_dots(turn_dots *to)
{
    order_tile_accesses();
    _tile_stored(0, to->high, ISB_LINE_BYTES);
    _tile_stored(1, to->low, ISB_LINE_BYTES);
    order_tile_accesses();
}

KERNEL_INLINE void add_block(const isb_panel_product *product, const unpacked_block *unpacked,
                             turn at, const turn_dots *dots, part sums[TILE_ROWS])
{
    const char *scales = locate_tile(product, at.row) + (ptrdiff_t)product->n_blocks * VALUE_BYTES +
                         at.block * sizeof(float);
    /* Or GCC would keep an address for each row, and spill them. */
    __asm__("" : "+r"(scales));
    EACH (row, TILE_ROWS) {
        part_ints dot = (part_ints)((dots->high[row] << 8) + dots->low[row]);
        float scale = *(const float *)(scales + row * product->row_bytes);
        sums[row] = part_fma(__builtin_convertvector(dot, part),
                             unpacked[at.block].scales[0][0] * scale, sums[row]);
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
        for (now.block = 0; now.block < product.n_blocks; now.block++) {
            turn_dots *dots = &waiting[n_turns++ % LAG_TURNS];
            bool has_more = find_dots(&product, unpacked, &next);
            prefetch_share(&ahead);
            add_block(&product, unpacked, now, dots, sums);
            if (has_more)
                store_dots(dots);
        }
        EACH (row, TILE_ROWS)
            if (first_row + row >= now.row)
                *(loose_part *)(places + row * ISB_STRIP) = sums[row];
    }
}

static void multiply(const isb_panel_product *product)
{
    if (!isb_is_wide(product->encoding)) {
        isb_integers_vnni.multiply(product);
        return;
    }
    assert(product->n_rows >= TILE_ROWS);
    unpacked_block unpacked[ISB_INTEGER_SLICE_BLOCKS];
    prefetcher ahead = unpack_slice(product, unpacked);
    order_tile_accesses();

    /* With a whole slice's sizes as constants, its rows need no arithmetic on addresses. */
    if (product->n_blocks == ISB_INTEGER_SLICE_BLOCKS) {
        isb_panel_product whole = *product;
        whole.row_bytes = ISB_INTEGER_SLICE_BLOCKS * sizeof(isb_wide_inputs);
        multiply_tiles(whole, unpacked, ahead);
    } else {
        multiply_tiles(*product, unpacked, ahead);
    }
}

const isb_integer_kernels isb_integers_amx = {
    .round_row = round_row,
    .multiply = multiply,
    .begin = begin,
    .end = end,
    .min_rows = MIN_ROWS,
    .for_fewer_rows = &isb_integers_vnni,
};
