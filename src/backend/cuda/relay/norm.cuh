/* The norm of a lone row, by a block of the product that takes it, which saves a kernel. Each of
 * four warps stands for four of rows/norm.cuh's, so the bits are the same. */
#ifndef ISB_BACKEND_CUDA_RELAY_NORM_CUH
#define ISB_BACKEND_CUDA_RELAY_NORM_CUH

#include "backend/cuda/rows/norm.cuh"

constexpr int NORMING_WARPS = 4;
constexpr int MOST_NORMED = 8 * NORM_THREADS;

struct lone_norm {
    static constexpr int ROLES = NORM_THREADS / WARP / NORMING_WARPS;
    int thread = threadIdx.x % (NORMING_WARPS * WARP);
    float4 x[ROLES][2], gains[ROLES][2];

    __device__ int quad_of(int role, int half) const
    {
        return half * NORM_THREADS + role * NORMING_WARPS * WARP + thread;
    }

    __device__ void load(float4 (&to)[ROLES][2], const void *row, int width) const
    {
#pragma unroll
        for (int i = 0; i < 2 * ROLES; i++) {
            int at = quad_of(i / 2, i % 2);
            to[i / 2][i % 2] = 4 * at < width ? static_cast<const float4 *>(row)[at] : float4{};
        }
    }

    /* A team calls this. It fills `output` up with zeros. */
    __device__ __forceinline__ void run(uint2 *output, const void *row, int width, isb_norm norm,
                                        int barrier)
    {
        __shared__ float warp_sums[NORM_THREADS / WARP];
        load(gains, norm.weight, width);
        wait_for_earlier_kernels();
        load(x, row, width);
        float sums[ROLES];
#pragma unroll
        for (int i = 0; i < ROLES; i++)
            sums[i] = sum_lanes(add_products(add_products(0, x[i][0], x[i][0]), x[i][1], x[i][1]));
#pragma unroll
        for (int i = 0; i < ROLES; i++)
            warp_sums[i * NORMING_WARPS + thread / WARP] = sums[i];
        meet_at<NORMING_WARPS * WARP>(barrier);
        float scale = inverse_rms(
            sum_lanes<NORM_THREADS / WARP>(warp_sums[thread % (NORM_THREADS / WARP)]), width, norm);
#pragma unroll
        for (int i = 0; i < 2 * ROLES; i++)
            output[quad_of(i / 2, i % 2)] =
                pack_bf16(normed(x[i / 2][i % 2], scale, gains[i / 2][i % 2]));
    }
};

#endif
