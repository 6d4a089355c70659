/* Attention's result for the queries of no sequence. */
#include "backend/cuda/attention/job.cuh"
#include "backend/cuda/shared/launch.cuh"

static __global__ void blank(const __grid_constant__ problem p, int first)
{
    let_next_kernel_start();
    wait_for_earlier_kernels();
    int query = first + blockIdx.x, n_heads = p.shape.n_kv * p.shape.group;
    for (int head = threadIdx.x / WARP; head < n_heads; head += TEAM / WARP) {
        for (int column = threadIdx.x % WARP * 8; column < p.shape.value_width; column += 8 * WARP)
            *reinterpret_cast<uint4 *>(head_at(p.out, 0, query, head) + column) = {};
        if (p.lse && threadIdx.x % WARP == 0)
            p.lse[int64_t(query) * n_heads + head] = -INFINITY;
    }
}

extern "C" cudaError_t isb_launch_blank_attention(const isb_queue *queue, const problem *p,
                                                  int32_t first, int32_t end)
{
    return end > first ? launch(queue, blank, {dim3(end - first), TEAM}, *p, first) : cudaSuccess;
}
