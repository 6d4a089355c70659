/* What changes the residual other than by a product: joining terms to it, and ending a pass. One
 * thread block a row.
 *
 * Order:   weighted terms are one FMA chain from zero, which is then added to the residual. Norms
 *          and the gate's product are summed as in norm.cuh.
 * Rounds:  a join's output.
 * Test:    tests/same/experts.c */
#include "backend/cuda/rows/norm.cuh"

/* A factor of 1 changes no bit. */
struct join_scales {
    float term, stream;

    __device__ float operator()(float x, float y) const
    {
        return (x + y * term) * stream;
    }
};

template <typename Addend>
__device__ void add_to_row(quads &row, int width, join_scales add, Addend addend)
{
    for (int at = threadIdx.x; at < width / 4; at += NORM_THREADS) {
        float4 x = row[at], y = addend(at);
        x = {add(x.x, y.x), add(x.y, y.y), add(x.z, y.z), add(x.w, y.w)};
        const_cast<float4 *>(row.values)[at] = x;
        if (at < NORM_THREADS)
            row.first = x;
        else if (at < 2 * NORM_THREADS)
            row.second = x;
    }
}

/* Loads nine terms at a time, so that it waits once for eight experts and a shared one. */
__device__ static float4 sum_terms(const uint2 *terms, const float *weights, int n_terms,
                                   int stride)
{
    constexpr int ABREAST = 9;
    float4 sum = {};
    for (int first = 0; first < n_terms; first += ABREAST) {
        uint2 packed[ABREAST];
        float weight[ABREAST];
#pragma unroll
        for (int i = 0; i < ABREAST; i++) {
            packed[i] = first + i < n_terms ? terms[int64_t(first + i) * stride] : uint2{};
            weight[i] = first + i < n_terms ? weights[first + i] : 0;
        }
#pragma unroll
        for (int i = 0; i < ABREAST; i++) {
            float4 y = narrow_quads::widen(packed[i]);
            sum = {fmaf(y.x, weight[i], sum.x), fmaf(y.y, weight[i], sum.y),
                   fmaf(y.z, weight[i], sum.z), fmaf(y.w, weight[i], sum.w)};
        }
    }
    return sum;
}

/* One kernel for both kinds of term would run out of registers. */
template <bool WEIGHTED>
static __global__ void __launch_bounds__(NORM_THREADS, 2)
    join_rows(const isb_cuda_step *step, isb_join join)
{
    let_next_kernel_start();
    int64_t index = blockIdx.x;
    int width = join.width;
    bool real = rows_of(step)[index].token >= 0;
    quads gains = fetch_gains(join.norm, width);
    quads term_gains = fetch_gains(WEIGHTED ? isb_norm{} : join.term_norm, width);
    join_scales scales = {join.term_scale != 0 ? join.term_scale : 1,
                          join.stream_scale ? *join.stream_scale : 1};
    wait_for_earlier_kernels();
    if (!real)
        return;

    quads row(join.residual + index * width, width);
    const bf16 *terms = static_cast<const bf16 *>(join.terms) + index * join.n_terms * width;
    if (WEIGHTED) {
        add_to_row(row, width, scales, [&](int at) {
            return sum_terms(reinterpret_cast<const uint2 *>(terms) + at,
                             join.weights + index * join.n_terms, join.n_terms, width / 4);
        });
    } else if (join.n_terms > 0 && !join.term_norm.weight) {
        narrow_quads term(terms, width);
        add_to_row(row, width, scales, [&](int at) { return term[at]; });
    } else if (join.n_terms > 0) {
        narrow_quads term(terms, width);
        float scale = inverse_rms(term, width, join.term_norm);
        add_to_row(row, width, scales,
                   [&](int at) { return normed(term[at], scale, term_gains[at]); });
        __syncthreads();
    }
    if (join.norm.weight)
        store_normed(static_cast<bf16 *>(join.output) + index * width, row, width, join.norm,
                     gains);
}

static __global__ void __launch_bounds__(NORM_THREADS, 2) end_rows(isb_pass_end end)
{
    let_next_kernel_start();
    int64_t index = blockIdx.x;
    int width = end.width;
    quads gains = fetch_gains(end.norm, width), gate(end.gate, width);
    wait_for_earlier_kernels();

    quads row(end.residual + index * width, width);
    float chance = !end.gate ? -1 : end.is_first ? 1 : end.chances[index];
    float scale = inverse_rms(row, width, end.norm);
    bool leaves = false;
    if (!(chance < 0)) {
        float logit = 0;
        for (int at = threadIdx.x; at < width / 4; at += NORM_THREADS)
            logit = add_products(logit, normed(row[at], scale, gains[at]), gate[at]);
        __syncthreads();
        chance /= 1.0F + power_of_two(LOG2_E * (sum_block<NORM_THREADS>(logit) + *end.gate_bias));
        leaves = end.is_last || chance <= end.least_chance;
        if (threadIdx.x == 0)
            end.chances[index] = leaves ? -1 : chance;
    }
    for (int at = threadIdx.x; at < width / 4; at += NORM_THREADS) {
        float4 x = row[at];
        if (leaves)
            reinterpret_cast<float4 *>(end.exits + index * width)[at] = x;
        reinterpret_cast<float4 *>(end.residual + index * width)[at] = normed(x, scale, gains[at]);
    }
}

extern "C" cudaError_t isb_launch_join(const isb_queue *queue, const isb_cuda_step *step,
                                       int32_t n_rows, const isb_join *join)
{
    return launch(queue, join->weights ? join_rows<true> : join_rows<false>,
                  {dim3(n_rows), NORM_THREADS}, step, *join);
}

extern "C" cudaError_t isb_launch_end_pass(const isb_queue *queue, int32_t n_rows,
                                           const isb_pass_end *end)
{
    return launch(queue, end_rows, {dim3(n_rows), NORM_THREADS}, *end);
}
