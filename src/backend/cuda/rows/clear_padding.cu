/* Zeroes the rows of padding, one warp a row. */
#include "backend/cuda/public_kernels.h"
#include "backend/cuda/shared/batch.cuh"

constexpr int BLOCK_ROWS = 8;

static __global__ void clear_padding(isb_cuda_batch batch, isb_rows rows, int width)
{
    let_next_kernel_start();
    wait_for_earlier_kernels();
    int row = blockIdx.x * BLOCK_ROWS + threadIdx.x / WARP;
    if (row >= batch.n_rows || owner_of(batch, row) >= 0)
        return;
    for (int at = threadIdx.x % WARP; at < width; at += WARP)
        isb_element_write(rows.element, rows.data, row * rows.stride + at, 0);
}

extern "C" cudaError_t isb_launch_clear_padding(const isb_queue *queue, const isb_cuda_batch *batch,
                                                isb_rows rows, int32_t width)
{
    return launch(queue, clear_padding,
                  {dim3(ISB_CEIL_DIV(batch->n_rows, BLOCK_ROWS)), BLOCK_ROWS * WARP}, *batch, rows,
                  width);
}
