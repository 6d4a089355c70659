/* RMSNorm from fp32 rows to bf16. Its order is in norm.cuh. */
#include "backend/cuda/rows/norm.cuh"

constexpr int NARROW_ROWS = 4; /* of a block of norm_narrow_rows */

/* One thread block a row. */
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

/* A block to each of many narrow rows would keep too few loads in flight. So one warp takes a row,
 * and plays in turn each of the ROLES warps that have values of it. */
template <int ROLES>
static __global__ void __launch_bounds__(NARROW_ROWS *WARP)
    norm_narrow_rows(const float *input, int64_t input_stride, int n_rows, int width, isb_norm norm,
                     bf16 *output)
{
    constexpr int WARPS = NORM_THREADS / WARP;
    let_next_kernel_start();
    int lane = threadIdx.x % WARP;
    int64_t row = blockIdx.x * NARROW_ROWS + threadIdx.x / WARP;
    wait_for_earlier_kernels();
    if (row >= n_rows)
        return;
    auto values = reinterpret_cast<const float4 *>(input + row * input_stride);
    float4 x[ROLES];
#pragma unroll
    for (int role = 0; role < ROLES; role++)
        x[role] = role * WARP + lane < width / 4 ? values[role * WARP + lane] : float4{};
    float own = 0;
#pragma unroll
    for (int role = 0; role < ROLES; role++) {
        float squares = sum_lanes(add_products(0, x[role], x[role]));
        own = lane % WARPS == role ? squares : own;
    }
    float scale = inverse_rms(sum_lanes<WARPS>(own), width, norm);
#pragma unroll
    for (int role = 0; role < ROLES; role++) {
        int at = role * WARP + lane;
        if (at < width / 4)
            reinterpret_cast<uint2 *>(output + row * width)[at] = pack_bf16(
                normed(x[role], scale, __ldg(reinterpret_cast<const float4 *>(norm.weight) + at)));
    }
}

extern "C" cudaError_t isb_launch_norm(const isb_queue *queue, const float *input,
                                       int64_t input_stride, const int32_t *picked_rows,
                                       int32_t n_rows, int32_t width, isb_norm norm, void *output)
{
    /* Beyond one wave of blocks. */
    if (!picked_rows && width <= 4 * NORM_THREADS && n_rows > 4 * queue->n_multiprocessors)
        return launch(queue, width <= 2 * NORM_THREADS ? norm_narrow_rows<8> : norm_narrow_rows<16>,
                      {dim3(ISB_CEIL_DIV(n_rows, NARROW_ROWS)), NARROW_ROWS * WARP}, input,
                      input_stride, n_rows, width, norm, static_cast<bf16 *>(output));
    return launch(queue, norm_rows, {dim3(n_rows), NORM_THREADS}, input, input_stride, picked_rows,
                  width, norm, static_cast<bf16 *>(output));
}
