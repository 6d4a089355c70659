/* What some models do to heads before attention or after it. A warp takes a head of a row.
 *
 * Order:   lane l chains the squares of a head's values l, l + 32 and so on; then a butterfly.
 * Rounds:  each head, once.
 * Padding: no row reaches another.
 * Test:    tests/right/test_families.py, tests/same/test_later_families.py */
#include "backend/cuda/attention/attention.h"
#include "backend/cuda/shared/activations.cuh"
#include "backend/cuda/shared/launch.cuh"

constexpr int WARPS = 4;

/* Each lane holds HELD values. */
template <int HELD>
static __global__ void __launch_bounds__(WARPS *WARP)
    arrange_heads(const isb_cuda_step *step, const __grid_constant__ isb_arrangement job)
{
    let_next_kernel_start();
    int64_t row = blockIdx.x;
    int n_query = job.heads.n_query, n_kv = job.heads.n_kv;
    int index = blockIdx.y * WARPS + threadIdx.x / WARP, lane = threadIdx.x % WARP;
    isb_cuda_row own = rows_of(step)[row];
    if (own.token < 0 || index >= n_query + (job.keys.data ? 2 * n_kv : 0))
        return wait_for_earlier_kernels();

    bool is_query = index < n_query, is_value = index >= n_query + n_kv;
    isb_places source = is_query ? job.queries : is_value ? job.values : job.keys;
    int head = is_query ? index : (index - n_query) % n_kv;
    const bf16 *from = static_cast<const bf16 *>(source.data) + row * source.row_stride +
                       head * source.place_stride;
    bf16 *to =
        static_cast<bf16 *>(job.qkv) + (row * (n_query + 2 * n_kv) + index) * job.heads.width;

    isb_norm norm = is_query ? job.query_norm : job.key_norm;
    const float *gains = is_value ? nullptr : norm.weight;
    int n_pairs = is_value || !job.rotary_table ? 0 : job.n_pairs;
    float factor = is_query ? isb_query_factor(&job, own.position) : 1;
    float own_gains[HELD], other_gains[HELD];
    auto partner = [&](int at) { return at < n_pairs ? at + n_pairs : at - n_pairs; };
#pragma unroll
    for (int i = 0, at = lane; i < HELD; i++, at += WARP) {
        own_gains[i] = gains && at < job.width ? gains[at] : 1;
        other_gains[i] = gains && at < 2 * n_pairs ? gains[partner(at)] : 1;
    }
    wait_for_earlier_kernels();

    /* All the loads are in flight before the first is needed. */
    float x[HELD], others[HELD], cosines[HELD], sines[HELD], squares = 0;
#pragma unroll
    for (int i = 0, at = lane; i < HELD; i++, at += WARP) {
        bool turns = at < 2 * n_pairs;
        const float *cosine = job.rotary_table + row * 2 * n_pairs + min(at, partner(at));
        x[i] = from_bf16(at < job.width ? from[at] : bf16(0));
        others[i] = from_bf16(turns ? from[partner(at)] : bf16(0));
        cosines[i] = turns ? cosine[0] : 0;
        sines[i] = turns ? cosine[n_pairs] : 0;
    }
#pragma unroll
    for (int i = 0; i < HELD; i++)
        squares = fmaf(x[i], x[i], squares);
    squares = sum_lanes(squares);
    float scale = gains ? 1.0F / sqrtf(squares / float(job.width) + norm.epsilon) : 1;
#pragma unroll
    for (int i = 0, at = lane; i < HELD; i++, at += WARP) {
        float y = x[i] * scale * own_gains[i], other = others[i] * scale * other_gains[i];
        if (at < 2 * n_pairs)
            y = fmaf(y, cosines[i], (at < n_pairs ? -other : other) * sines[i]);
        if (at < job.heads.width)
            to[at] = to_bf16(y * factor);
    }
}

/* With the sink, the keys keep total / (total + exp(sink)) of the weight. */
static __global__ void __launch_bounds__(WARPS *WARP)
    drain_heads(const isb_cuda_step *step, const __grid_constant__ isb_attention attention)
{
    let_next_kernel_start();
    wait_for_earlier_kernels();
    int head = blockIdx.y * WARPS + threadIdx.x / WARP, n_pairs = attention.heads.width / 2;
    if (rows_of(step)[blockIdx.x].token < 0 || head >= attention.heads.n_query)
        return;
    int64_t index = int64_t(blockIdx.x) * attention.heads.n_query + head;
    float share = reciprocal(
        1.0F + power_of_two(attention.sinks[head] * LOG2_E - attention.log_totals[index]));
    uint32_t *pairs = static_cast<uint32_t *>(attention.output) + index * n_pairs;
    for (int at = threadIdx.x % WARP; at < n_pairs; at += WARP) {
        float2 pair = unpack_bf16(pairs[at]);
        pairs[at] = pack_bf16(pair.x * share, pair.y * share);
    }
}

extern "C" cudaError_t isb_launch_arrange(const isb_queue *queue, const isb_cuda_step *step,
                                          int32_t n_rows, const isb_arrangement *job)
{
    int n_heads = job->heads.n_query + (job->keys.data ? 2 * job->heads.n_kv : 0);
    int width = job->heads.width;
    auto kernel = width <= 4 * WARP   ? arrange_heads<4>
                  : width <= 8 * WARP ? arrange_heads<8>
                                      : arrange_heads<ISB_WIDEST_HEAD / WARP>;
    return launch(queue, kernel, {dim3(n_rows, ISB_CEIL_DIV(n_heads, WARPS)), WARPS * WARP}, step,
                  *job);
}

extern "C" cudaError_t isb_launch_sinks(const isb_queue *queue, const isb_cuda_step *step,
                                        int32_t n_rows, const isb_attention *attention)
{
    dim3 grid(n_rows, ISB_CEIL_DIV(attention->heads.n_query, WARPS));
    return launch(queue, drain_heads, {grid, WARPS * WARP}, step, *attention);
}
