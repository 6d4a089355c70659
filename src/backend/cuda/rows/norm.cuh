/* RMSNorm of one row by one thread block.
 *
 * Order:   thread t of 512 chains the squares of values 4t to 4t + 3, then of those 2,048 further
 *          on, and so on; then a butterfly in each warp; then one over the 16 warps.
 * Test:    tests/same/product.c, tests/same/row_kernels.c */
#ifndef ISB_BACKEND_CUDA_ROWS_NORM_CUH
#define ISB_BACKEND_CUDA_ROWS_NORM_CUH

#include "backend/cuda/shared/launch.cuh"
#include "backend/cuda/shared/ptx.cuh"

constexpr int NORM_THREADS = 512;

/* A row, four values at a time. A thread keeps its first two quads in registers: with few rows, a
 * kernel's time is the number of loads that it waits for in turn. */
template <typename Quad> struct held_row {
    const Quad *values;
    Quad first = {}, second = {};

    __device__ held_row(const void *row, int width) : values(static_cast<const Quad *>(row))
    {
        if (row && 4 * threadIdx.x < width)
            first = values[threadIdx.x];
        if (row && 4 * (NORM_THREADS + threadIdx.x) < width)
            second = values[NORM_THREADS + threadIdx.x];
    }
    __device__ float4 operator[](int at) const
    {
        return widen(at < NORM_THREADS       ? Quad(first)
                     : at < 2 * NORM_THREADS ? Quad(second)
                                             : Quad(values[at]));
    }
    __device__ static float4 widen(float4 quad)
    {
        return quad;
    }
    __device__ static float4 widen(uint2 packed)
    {
        float2 low = unpack_bf16(packed.x), high = unpack_bf16(packed.y);
        return {low.x, low.y, high.x, high.y};
    }
};

using quads = held_row<float4>;
using narrow_quads = held_row<uint2>; /* of bf16 */

__device__ inline quads fetch_gains(isb_norm norm, int width)
{
    for (int at = 8 * NORM_THREADS + 32 * threadIdx.x; norm.weight && at < width;
         at += 32 * NORM_THREADS)
        prefetch_line(norm.weight + at);
    return {norm.weight, width};
}

__device__ inline float add_products(float sum, float4 x, float4 y)
{
    return fmaf(x.w, y.w, fmaf(x.z, y.z, fmaf(x.y, y.y, fmaf(x.x, y.x, sum))));
}

__device__ inline float inverse_rms(float squares, int width, isb_norm norm)
{
    return 1.0F / sqrtf(squares / float(width) + norm.epsilon);
}

/* The block must meet between two calls. */
template <typename Row> __device__ float inverse_rms(const Row &row, int width, isb_norm norm)
{
    float sum = 0;
#pragma unroll 2
    for (int at = threadIdx.x; at < width / 4; at += NORM_THREADS) {
        float4 x = row[at];
        sum = add_products(sum, x, x);
    }
    return inverse_rms(sum_block<NORM_THREADS>(sum), width, norm);
}

__device__ inline float4 normed(float4 x, float scale, float4 gain)
{
    return {x.x * scale * gain.x, x.y * scale * gain.y, x.z * scale * gain.z, x.w * scale * gain.w};
}

__device__ inline void store_normed(bf16 *output, const quads &row, int width, isb_norm norm,
                                    const quads &gains)
{
    float scale = inverse_rms(row, width, norm);
#pragma unroll 2
    for (int at = threadIdx.x; at < width / 4; at += NORM_THREADS)
        reinterpret_cast<uint2 *>(output)[at] = pack_bf16(normed(row[at], scale, gains[at]));
}

#endif
