/* RMSNorm from fp32 rows to bf16, one thread block a row.
 *
 * Order:   thread t of 512 chains the squares of values 4t to 4t + 3, then of those 2,048 further
 *          on, and so on; then a butterfly in each warp; then one over the 16 warps.
 * Rounds:  the output.
 * Test:    tests/same/ */
#include "backend/cuda/launch.cuh"
#include "backend/cuda/ptx.cuh"

constexpr int THREADS = 512;

static __global__ void __launch_bounds__(THREADS)
    norm_rows(const float *input, const int32_t *picked_rows, int width, isb_norm norm,
              bf16 *output)
{
    let_next_kernel_start();
    int64_t row = picked_rows ? picked_rows[blockIdx.x] : blockIdx.x;
    const float4 *values = reinterpret_cast<const float4 *>(input + row * width);
    const float4 *gains = reinterpret_cast<const float4 *>(norm.weight);
    int n_quads = width / 4;
    for (int at = 8 * threadIdx.x; at < n_quads; at += 8 * THREADS)
        prefetch_line(gains + at);
    wait_for_earlier_kernels();

    float sum = 0;
#pragma unroll 2
    for (int at = threadIdx.x; at < n_quads; at += THREADS) {
        float4 x = values[at];
        sum = fmaf(x.w, x.w, fmaf(x.z, x.z, fmaf(x.y, x.y, fmaf(x.x, x.x, sum))));
    }
    float scale = 1.0F / sqrtf(sum_block<THREADS>(sum) / float(width) + norm.epsilon);

    uint2 *out = reinterpret_cast<uint2 *>(output + int64_t(blockIdx.x) * width);
#pragma unroll 2
    for (int at = threadIdx.x; at < n_quads; at += THREADS) {
        float4 x = values[at];
        float4 gain = gains[at];
        out[at] = pack_bf16({x.x * scale * gain.x, x.y * scale * gain.y, x.z * scale * gain.z,
                             x.w * scale * gain.w});
    }
}

extern "C" cudaError_t isb_launch_norm(const isb_queue *queue, const float *input,
                                       const int32_t *picked_rows, int32_t n_rows, int32_t width,
                                       isb_norm norm, void *output)
{
    return launch(queue, norm_rows, {dim3(n_rows), THREADS}, input, picked_rows, width, norm,
                  static_cast<bf16 *>(output));
}
