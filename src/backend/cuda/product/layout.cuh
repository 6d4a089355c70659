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

__device__ inline int64_t packed_index(const isb_matrix_shape &shape, int row, int input)
{
    if (shape.gated) {
        int output = row % (shape.n_rows / 2);
        int half = row / (shape.n_rows / 2);
        row = output / HALF_PANEL * ISB_PANEL_ROWS + half * HALF_PANEL + output % HALF_PANEL;
    }
    /* Output 4q + 2j + e of a half takes slot 8j + 2q + e. */
    int slot = (row & 16) + (row & 2) * 4 + (row & 12) / 2 + (row & 1);
    int64_t tile = int64_t(row / ISB_PANEL_ROWS) * (shape.n_inputs / ISB_TILE_INPUTS) +
                   input / ISB_TILE_INPUTS;
    return tile * TILE_VALUES + slot * ISB_TILE_INPUTS + input % ISB_TILE_INPUTS;
}

#endif
