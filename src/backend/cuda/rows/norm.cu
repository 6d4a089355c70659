/* RMSNorm from fp32 rows to bf16, one thread block a row. Its order is in norm.cuh. */
#include "backend/cuda/rows/norm.cuh"

static __global__ void __launch_bounds__(NORM_THREADS)
    norm_rows(const float *input, int64_t input_stride, const int32_t *picked_rows, int width,
              isb_norm norm, bf16 *output)
{
    let_next_kernel_start();
    int64_t row = picked_rows ? picked_rows[blockIdx.x] : blockIdx.x;
    quads gains = fetch_gains(norm, width);
    wait_for_earlier_kernels();
    store_normed(output + int64_t(blockIdx.x) * width, {input + row * input_stride, width}, width,
                 norm, gains);
}

extern "C" cudaError_t isb_launch_norm(const isb_queue *queue, const float *input,
                                       int64_t input_stride, const int32_t *picked_rows,
                                       int32_t n_rows, int32_t width, isb_norm norm, void *output)
{
    return launch(queue, norm_rows, {dim3(n_rows), NORM_THREADS}, input, input_stride, picked_rows,
                  width, norm, static_cast<bf16 *>(output));
}
