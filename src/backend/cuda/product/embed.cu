/* Looks up each token's row, or its position's, in a packed matrix. */
#include "backend/cuda/product/layout.cuh"
#include "backend/cuda/shared/launch.cuh"
#include "backend/cuda/shared/ptx.cuh"

static __global__ void embed_rows(const isb_cuda_step *step, isb_matrix table, float *output)
{
    let_next_kernel_start();
    wait_for_earlier_kernels();
    int token = rows_of(step)[blockIdx.x].token;
    if (token < 0)
        return;
    int width = table.shape.n_inputs;
    for (int at = 4 * threadIdx.x; at < width; at += 4 * blockDim.x) {
        uint2 packed = *reinterpret_cast<const uint2 *>(static_cast<const bf16 *>(table.data) +
                                                        packed_index(table.shape, token, at));
        float2 low = unpack_bf16(packed.x);
        float2 high = unpack_bf16(packed.y);
        *reinterpret_cast<float4 *>(output + int64_t(blockIdx.x) * width + at) = {low.x, low.y,
                                                                                  high.x, high.y};
    }
}

static __global__ void add_positions(const isb_cuda_step *step, isb_matrix table, float *output)
{
    let_next_kernel_start();
    wait_for_earlier_kernels();
    isb_cuda_row row = rows_of(step)[blockIdx.x];
    int width = table.shape.n_inputs;
    const bf16 *values = static_cast<const bf16 *>(table.data);
    for (int at = threadIdx.x; row.token >= 0 && at < width; at += blockDim.x)
        output[int64_t(blockIdx.x) * width + at] +=
            unpack_bf16(values[packed_index(table.shape, row.position, at)]).x;
}

extern "C" cudaError_t isb_launch_add_positions(const isb_queue *queue, const isb_cuda_step *step,
                                                int32_t n_rows, const isb_matrix *table,
                                                float *output)
{
    return launch(queue, add_positions, {dim3(n_rows), 512}, step, *table, output);
}

extern "C" cudaError_t isb_launch_embed(const isb_queue *queue, const isb_cuda_step *step,
                                        int32_t n_rows, const isb_matrix *table, float *output)
{
    return launch(queue, embed_rows, {dim3(n_rows), 512}, step, *table, output);
}
