/* How a matrix is packed: [panel][tile of 64 inputs][32 slots][64], so that a thread block streams
 * its panel from consecutive addresses.
 *
 * Each half of a panel holds 16 outputs, in slots ordered so that the four sums which the tensor
 * cores leave in one thread are consecutive outputs. A gated panel is 16 gates, then their values.
 */
#ifndef ISB_BACKEND_CUDA_PRODUCT_LAYOUT_CUH
#define ISB_BACKEND_CUDA_PRODUCT_LAYOUT_CUH

#include "backend/cuda/kernels.h"

constexpr int HALF_PANEL = ISB_PANEL_ROWS / 2;
constexpr int TILE_VALUES = ISB_PANEL_ROWS * ISB_TILE_INPUTS;
constexpr int TILE_ROW_BYTES = ISB_TILE_INPUTS * 2;
/* So many input rows go through all the weights before the next do, to stay in the L2 cache.
 * Other orders of the tiles, and other L2 policies, are no faster. */
constexpr int SWEEP_ROWS = 2048;

/* A row's place among those of all the panels. */
__device__ inline int place_row(const isb_matrix_shape &shape, int row)
{
    if (!shape.gated)
        return row;
    int output = row % (shape.n_rows / 2);
    int half = row / (shape.n_rows / 2);
    return output / HALF_PANEL * ISB_PANEL_ROWS + half * HALF_PANEL + output % HALF_PANEL;
}

__device__ inline int64_t packed_index(const isb_matrix_shape &shape, int row, int input)
{
    row = place_row(shape, row);
    /* Output 4q + 2j + e of a half takes slot 8j + 2q + e. */
    int slot = (row & 16) + (row & 2) * 4 + (row & 12) / 2 + (row & 1);
    int64_t tile = int64_t(row / ISB_PANEL_ROWS) * (shape.n_inputs / ISB_TILE_INPUTS) +
                   input / ISB_TILE_INPUTS;
    return tile * TILE_VALUES + slot * ISB_TILE_INPUTS + input % ISB_TILE_INPUTS;
}

#endif
