/* The gated RMSNorm, one thread block for each group of each row.
 *
 * Order:   thread t of 256 chains the squares of values 8t to 8t + 7, then of those 2,048 further
 *          on, and so on; then a butterfly in each warp; then one over the 8 warps.
 * Rounds:  the output.
 * Test:    tests/same/ */
#include "backend/cuda/batch.cuh"
#include "backend/cuda/eight.cuh"

constexpr int THREADS = 256;

__device__ static eight load_gated(const isb_gated_norm &norm, int64_t row, int at)
{
    eight x = unpack_eight(*reinterpret_cast<const uint4 *>(row_of(norm.x, row) + at));
    if (norm.z.data) {
        eight z = unpack_eight(*reinterpret_cast<const uint4 *>(row_of(norm.z, row) + at));
#pragma unroll
        for (int i = 0; i < 8; i++)
            x.values[i] *= silu(z.values[i]);
    }
    return x;
}

static __global__ void __launch_bounds__(THREADS)
    norm_groups(isb_cuda_batch batch, isb_gated_norm norm)
{
    let_next_kernel_start();
    wait_for_earlier_kernels();
    int row = blockIdx.x;
    int group_width = norm.width / norm.n_groups;
    int first = blockIdx.y * group_width + 8 * threadIdx.x;
    int end = (blockIdx.y + 1) * group_width;
    bool real = owner_of(batch, row) >= 0;

    float sum = 0;
#pragma unroll 3
    for (int at = first; at < end; at += 8 * THREADS) {
        eight x = load_gated(norm, row, at);
#pragma unroll
        for (int i = 0; i < 8; i++)
            sum = fmaf(x.values[i], x.values[i], sum);
    }
    float scale = 1.0F / sqrtf(sum_block<THREADS>(sum) / float(group_width) + norm.epsilon);

#pragma unroll 3
    for (int at = first; at < end; at += 8 * THREADS) {
        eight x = load_gated(norm, row, at);
        eight gains = load_eight(norm.weight + at);
#pragma unroll
        for (int i = 0; i < 8; i++)
            x.values[i] = real ? x.values[i] * scale * gains.values[i] : 0;
        *reinterpret_cast<uint4 *>(row_of(norm.y, row) + at) = pack_eight(x);
    }
}

extern "C" cudaError_t isb_launch_gated_norm(const isb_queue *queue, const isb_cuda_batch *batch,
                                             const isb_gated_norm *norm)
{
    return launch(queue, norm_groups, {dim3(batch->n_rows, norm->n_groups), THREADS}, *batch,
                  *norm);
}
