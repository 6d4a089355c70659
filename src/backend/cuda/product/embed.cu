/* Looks up each token's row in a packed matrix. */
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

extern "C" cudaError_t isb_launch_embed(const isb_queue *queue, const isb_cuda_step *step,
                                        int32_t n_rows, const isb_matrix *table, float *output)
{
    return launch(queue, embed_rows, {dim3(n_rows), 512}, step, *table, output);
}
