/* Log-softmax of a caller's rows, one thread block a row.
 *
 * Order:   that of sample.cu: thread t of 1,024 chains the exponentials of values t, t + 1,024 and
 *          so on; then a butterfly in each warp; then one over the warps.
 * Rounds:  an output that is not f32.
 * Test:    tests/same/row_kernels.c */
#include "backend/cuda/public_kernels.h"
#include "backend/cuda/shared/batch.cuh"
#include "base/elementary.h"

constexpr int THREADS = WARP * WARP;

/* At most once in a kernel. */
__device__ static float max_block(float value)
{
    __shared__ float warp_maxima[WARP];
    value = max_lanes(value);
    if (threadIdx.x % WARP == 0)
        warp_maxima[threadIdx.x / WARP] = value;
    __syncthreads();
    return max_lanes(warp_maxima[threadIdx.x % WARP]);
}

/* Reads several values ahead, to have their loads in flight together. */
template <isb_element ELEMENT, typename Visit>
__device__ static void for_each_value(const isb_log_softmax &softmax, Visit visit)
{
    constexpr int AHEAD = 8;
    int64_t row_start = blockIdx.x * softmax.x.stride;
    for (int first = threadIdx.x; first < softmax.width; first += AHEAD * THREADS) {
        float values[AHEAD];
#pragma unroll
        for (int i = 0; i < AHEAD; i++)
            values[i] = isb_element_read(ELEMENT, softmax.x.data,
                                         row_start + min(first + i * THREADS, softmax.width - 1));
#pragma unroll
        for (int i = 0; i < AHEAD; i++)
            if (first + i * THREADS < softmax.width)
                visit(values[i], first + i * THREADS);
    }
}

template <isb_element ELEMENT>
static __global__ void __launch_bounds__(THREADS)
    log_softmax_rows(isb_cuda_batch batch, isb_log_softmax softmax)
{
    let_next_kernel_start();
    wait_for_earlier_kernels();
    auto write = [&](int at, float value) {
        isb_element_write(softmax.y.element, softmax.y.data, blockIdx.x * softmax.y.stride + at,
                          value);
    };
    if (owner_of(batch, blockIdx.x) < 0) {
        for (int at = threadIdx.x; at < softmax.width; at += THREADS)
            write(at, 0);
        return;
    }

    float peak = -INFINITY;
    for_each_value<ELEMENT>(softmax, [&](float x, int) { peak = fmaxf(peak, x); });
    peak = max_block(peak);
    float total = 0;
    for_each_value<ELEMENT>(softmax,
                            [&](float x, int) { total += power_of_two((x - peak) * LOG2_E); });
    total = sum_block<THREADS>(total);
    float log_total = isnan(total) ? total : float(isb_log(total));
    for_each_value<ELEMENT>(softmax, [&](float x, int at) { write(at, (x - peak) - log_total); });
}

extern "C" cudaError_t isb_launch_log_softmax(const isb_queue *queue, const isb_cuda_batch *batch,
                                              const isb_log_softmax *softmax)
{
    auto kernel = softmax->x.element == ISB_F32   ? log_softmax_rows<ISB_F32>
                  : softmax->x.element == ISB_F16 ? log_softmax_rows<ISB_F16>
                                                  : log_softmax_rows<ISB_BF16>;
    return launch(queue, kernel, {dim3(batch->n_rows), THREADS}, *batch, *softmax);
}
