/* The integer product of integers/product.h for 16 rows or more, with the dots found by AMX. Fewer
 * rows, and the rounding, are left to VNNI.
 *
 * Every group has its own scales, so its dots must leave the tiles to be scaled in vectors. A turn
 * finds two tiles of dots for 16 rows: those of two blocks, of a block's two groups, or of the high
 * and the low bytes of a wide block. Tiles 0 and 1 hold the dots, 2 and 3 the inputs, and 4 and 5
 * the weights' levels. */
#include "backend/cpu/isa/amx.h"
#include "backend/cpu/isa/integers_avx512.h"

#define TILE_ROWS TILE_HEIGHT
#define WIDE_ZERO 128
#define CODE_PLANES 2

#include "backend/cpu/integers/weights.h"

enum {
    GROUP_STEPS = ISB_BLOCK_STEPS / 2, /* where a block has two groups */
    /* Vectors run so many turns behind the tiles, since a load would stall on a recent tile store.
     */
    LAG_TURNS = 2,
};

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

/* Writes signed levels. Two groups get lines of zeros between them, so that a tile can hold either
 * one, with zeros against the other's inputs. */
KERNEL_INLINE void unpack_codes(weight_block block, unpacked_block *to)
{
    typedef uint8_t part_bytes __attribute__((vector_size(sizeof(part))));
    const ptrdiff_t n_between = count_groups(block.encoding) == 2 ? GROUP_STEPS : 0;
    EACH (step, ISB_BLOCK_STEPS)
        to->codes[step < GROUP_STEPS ? step : step + n_between][0] =
            (part_bits)((part_bytes)load_codes(block, step, 0) - (uint8_t)zero_of(block.encoding));
    EACH (line, n_between)
        to->codes[GROUP_STEPS + line][0] = set_bits(0);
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
    return isb_is_wide(encoding) || count_groups(encoding) == 2 ? 1 : 2;
}

/* A last tile that would be short moves back, over rows that are done already. */
KERNEL_INLINE ptrdiff_t fit_tile(const isb_panel_product *product, ptrdiff_t row)
{
    return ISB_MIN(row, product->n_rows - TILE_ROWS);
}

KERNEL_INLINE input_rows locate_inputs(const isb_panel_product *product, turn at)
{
    return (input_rows){TILE_ROWS,
                        product->inputs + fit_tile(product, at.row) * product->row_bytes +
                            at.block * isb_rounded_block_bytes(product->encoding),
                        product->row_bytes};
}

/* Starts a turn in the tiles, and moves on to the next. Returns false if none was left. */
KERNEL_INLINE bool find_dots(const isb_panel_product *product, const unpacked_block *unpacked,
                             turn *next)
{
    if (next->row >= product->n_rows)
        return false;
    const bool is_wide = isb_is_wide(product->encoding);
    const input_rows rows = locate_inputs(product, *next);
    const int32_t *values = is_wide ? wide_row(rows, 0)->values : narrow_row(rows, 0)->values;
    const unpacked_block *weights = unpacked + next->block;
    _tile_loadd(2, values, rows.row_bytes);
    _tile_loadd(4, weights->codes, ISB_LINE_BYTES);
    _tile_zero(0);
    _tile_dpbssd(0, 2, 4);
    _tile_zero(1);
    if (is_wide) {
        _tile_loadd(3, values + ISB_BLOCK_STEPS, rows.row_bytes);
        _tile_dpbssd(1, 3, 4);
    } else if (count_groups(product->encoding) == 2) {
        _tile_loadd(5, weights->codes + GROUP_STEPS, ISB_LINE_BYTES);
        _tile_dpbssd(1, 2, 5);
    } else if (next->block + 1 < product->n_blocks) {
        _tile_loadd(3, narrow_row(rows, 0)[1].values, rows.row_bytes);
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
KERNEL_INLINE void add_block(isb_encoding encoding, const unpacked_block *weights, input_rows rows,
                             const part_bits (*dots)[TILE_ROWS], part sums[TILE_ROWS])
{
    const bool is_wide = isb_is_wide(encoding);
    EACH (row, TILE_ROWS) {
        const part scale =
            part_set(is_wide ? wide_row(rows, 0)->scale : narrow_row(rows, 0)->scale);
        EACH (group, count_groups(encoding)) {
            part_bits dot = is_wide ? (dots[0][row] << 8) + dots[1][row] : dots[group][row];
            sums[row] = part_fma(__builtin_convertvector((part_ints)dot, part),
                                 weights->scales[group][0] * scale, sums[row]);
            if (isb_describe_blocks(encoding).has_mins)
                sums[row] = part_fma(weights->offsets[group][0],
                                     part_set(narrow_row(rows, 0)->totals[group]), sums[row]);
        }
        rows.first += rows.row_bytes;
        /* Or GCC would keep an address for each row, and spill them. */
        __asm__("" : "+r"(rows.first));
    }
}

KERNEL_INLINE void multiply_tiles(isb_panel_product product, isb_encoding encoding,
                                  const unpacked_block *unpacked, prefetcher ahead)
{
    product.encoding = encoding;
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
            for (ptrdiff_t i = 0; i < count_turn_blocks(encoding) && now.block < product.n_blocks;
                 i++, now.block++) {
                prefetch_share(&ahead);
                add_block(encoding, unpacked + now.block, locate_inputs(&product, now),
                          ((const turn_dots *)dots)->tiles + i, sums);
            }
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
    if (product->n_rows < TILE_ROWS) {
        isb_integers_vnni.multiply(product);
        return;
    }
    unpacked_block unpacked[ISB_INTEGER_SLICE_BLOCKS];
    prefetcher ahead = unpack_slice(product, unpacked);
    order_tile_accesses();

    /* Once they are unpacked, many encodings look alike. */
    isb_block_form form = isb_describe_blocks(product->encoding);
    if (isb_is_wide(product->encoding))
        multiply_tiles(*product, ISB_ENCODING_Q8_0, unpacked, ahead);
    else if (form.group_values == 16 && form.has_mins)
        multiply_tiles(*product, ISB_ENCODING_Q2_K, unpacked, ahead);
    else if (form.group_values == 16)
        multiply_tiles(*product, ISB_ENCODING_Q6_K, unpacked, ahead);
    else if (form.has_mins)
        multiply_tiles(*product, ISB_ENCODING_Q4_1, unpacked, ahead);
    else
        multiply_tiles(*product, ISB_ENCODING_Q4_0, unpacked, ahead);
}

static void round_row(isb_encoding encoding, const isb_input_row *row, char *rounded)
{
    isb_integers_vnni.round_row(encoding, row, rounded);
}

static void stream(const isb_panel_product *product)
{
    isb_integers_vnni.stream(product);
}

const isb_integer_kernels isb_integers_amx = {round_row, multiply, stream, begin, end};
