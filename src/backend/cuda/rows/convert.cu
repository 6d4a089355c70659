/* Copies rows between element types and strides, with zeros for padding. */
#include "backend/cuda/shared/batch.cuh"

static __global__ void convert_rows(isb_cuda_batch batch, isb_rows to, isb_rows from, int width)
{
    let_next_kernel_start();
    wait_for_earlier_kernels();
    int64_t row = blockIdx.x;
    bool real = owner_of(batch, blockIdx.x) >= 0;
    for (int at = threadIdx.x; at < width; at += blockDim.x)
        isb_element_write(to.element, to.data, row * to.stride + at,
                          real ? isb_element_read(from.element, from.data, row * from.stride + at)
                               : 0);
}

extern "C" cudaError_t isb_launch_convert(const isb_queue *queue, const isb_cuda_batch *batch,
                                          isb_rows to, isb_rows from, int32_t width)
{
    return launch(queue, convert_rows, {dim3(batch->n_rows), 512}, *batch, to, from, width);
}
