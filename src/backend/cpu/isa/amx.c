/* tdpbf16ps multiplies 16 rows by a half of a block, in the very order of kernels/group.h.
 *
 * Tiles 0 to 3 hold the sums, 4 and 5 the inputs of rows 0-15 and 16-31, and 6 and 7 the block's
 * halves. Tiles always have 16 rows: those past the group's last hold leftovers from scratch
 * memory, which reach only sums that nobody reads. */
#include "backend/cpu/isa/amx.h"
#include "backend/cpu/isa/avx512.h"

#define GROUP_ROWS 32
#define INPUT_BYTES 2
/* For a 48 KiB L1 and a 2 MiB L2, which two threads may share. */
#define BAND_GROUPS 8
#define SLAB_STRIPS 12
#define SLICE_BLOCKS 16
#define HAS_TILES

#include "backend/cpu/kernels/group.h"

enum {
    TILE_BYTES = TILE_HEIGHT * ISB_LINE_BYTES
};

static const tile_config tile_shapes = {
    .palette = 1,
    .row_bytes = {64, 64, 64, 64, 64, 64, 64, 64},
    .n_rows = {16, 16, 16, 16, 16, 16, 16, 16},
};

/* The calling thread may use tiles for itself, so every task sets their shapes anew. */
KERNEL_INLINE void begin_products(void)
{
    _tile_loadconfig(&tile_shapes);
}

KERNEL_INLINE void end_products(void)
{
    _tile_release();
}

KERNEL_INLINE void multiply_tiles(const group_product *product, bool tall)
{
    const size_t sums_row_bytes = ISB_STRIP * sizeof(float);
    float *upper = product->sums;
    float *lower = upper + (ptrdiff_t)TILE_HEIGHT * ISB_STRIP;
    if (product->continues) {
        _tile_loadd(0, upper, sums_row_bytes);
        _tile_loadd(1, upper + ISB_LANES, sums_row_bytes);
        if (tall) {
            _tile_loadd(2, lower, sums_row_bytes);
            _tile_loadd(3, lower + ISB_LANES, sums_row_bytes);
        }
    } else {
        _tile_zero(0);
        _tile_zero(1);
        _tile_zero(2);
        _tile_zero(3);
    }

    const char *inputs = product->inputs;
    const char *weights = product->weights;
    const char *ahead = product->ahead;
    const size_t inputs_stride = (size_t)product->n_rows * ISB_LINE_BYTES;
    const size_t ahead_bytes = product->ahead_bytes;
    for (int32_t left = product->n_blocks; left > 0; left--) {
        /* Inputs are streamed, to leave L1 to the weights, which the next group needs again. */
        _tile_stream_loadd(4, inputs, ISB_LINE_BYTES);
        _tile_loadd(6, weights, ISB_LINE_BYTES);
        _tile_dpbf16ps(0, 4, 6);
        _tile_loadd(7, weights + TILE_BYTES, ISB_LINE_BYTES);
        _tile_dpbf16ps(1, 4, 7);
        if (tall) {
            _tile_stream_loadd(5, inputs + TILE_BYTES, ISB_LINE_BYTES);
            _tile_dpbf16ps(2, 5, 6);
            _tile_dpbf16ps(3, 5, 7);
        }
        for (size_t offset = 0; offset < ahead_bytes; offset += ISB_LINE_BYTES)
            prefetch(ahead + offset);
        ahead += ahead_bytes;
        inputs += inputs_stride;
        weights += isb_block_bytes(ISB_PACK_BF16_PAIRS);
    }

    _tile_stored(0, upper, sums_row_bytes);
    _tile_stored(1, upper + ISB_LANES, sums_row_bytes);
    if (tall) {
        _tile_stored(2, lower, sums_row_bytes);
        _tile_stored(3, lower + ISB_LANES, sums_row_bytes);
    }
}

static void multiply_group(const group_product *product)
{
    order_tile_accesses();
    if (product->n_rows > TILE_HEIGHT)
        multiply_tiles(product, true);
    else
        multiply_tiles(product, false);
    order_tile_accesses();
}

KERNEL_INLINE void store_inputs(char *to, vec low, vec high)
{
    store_bf16(to, low.parts[0], high.parts[0], (const uint16_t[]){0, 1, 2, 3});
}

#include "backend/cpu/kernels/table.h"

const isb_kernels isb_kernels_amx = KERNEL_TABLE;
