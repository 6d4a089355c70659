/* The arithmetic that the attention kernels share, for prefill and decode alike.
 * decoding.cuh repeats the weighing: change both together.
 *
 * Order:   an online softmax runs over the blocks of one segment; both are counted from key 0. Each
 *          segment starts afresh, and segments are folded together in order. Both products are
 *          chains of tensor-core steps of 16. A row's weights are summed by four lanes, then a
 *          butterfly.
 * Free:    which rows share a task, how a row's columns are shared out, whether its segments run in
 *          one job or in many, and whether blocks that it cannot see are run.
 * Rounds:  the weights before they meet the values, and the output.
 * Padding: scores are hidden by selection, and a key that no row sees is loaded as zeros.
 * Test:    tests/same/attention.c, tests/same/planned_attention.c, tests/same/views.c,
 *          tests/same/sharing.c */
#ifndef ISB_BACKEND_CUDA_ATTENTION_SOFTMAX_CUH
#define ISB_BACKEND_CUDA_ATTENTION_SOFTMAX_CUH

#include "backend/cuda/shared/ptx.cuh"

#include <math.h>

/* Weights are 2^(score - peak). */
struct softmax {
    float peak = -INFINITY;
    float total = 0;
};

/* What to subtract from scores: -inf less -inf would be NaN. */
__device__ inline float origin_of(float peak)
{
    return peak == -INFINITY ? 0 : peak;
}

/* Beyond this, the peak's rounding error would move the largest weight away from 1. Scores are then
 * multiplied by their factor, and rounded, before the peak is subtracted. */
constexpr float MAX_FUSED_PEAK = 1024;

/* How to fold a segment's values into those of the segments before it. */
struct fold {
    float keep, add;

    __device__ static fold into(softmax &whole, softmax segment)
    {
        float peak = fmaxf(whole.peak, segment.peak);
        fold f = {power_of_two(whole.peak - origin_of(peak)),
                  power_of_two(segment.peak - origin_of(peak))};
        whole = {peak, f(whole.total, segment.total)};
        return f;
    }
    __device__ float operator()(float earlier, float later) const
    {
        return fmaf(later, add, earlier * keep);
    }
};

/* The hardware's own has an error of 5e-4, which a cap of 50 would multiply. */
__device__ inline float hyperbolic_tangent(float x)
{
    float square = x * x;
    float series = fmaf(square, fmaf(square, -17.0F / 315, 2.0F / 15), -1.0F / 3);
    return square < 0.04F ? fmaf(x * square, series, x)
                          : fmaf(-2, reciprocal(1 + power_of_two(2 * LOG2_E * x)), 1);
}

/* Returns the factor that turns the scores into powers of two. */
template <int N> __device__ inline float cap_scores(float (&scores)[N], float scale, float cap)
{
    if (cap == 0)
        return scale * LOG2_E;
    float inward = scale * reciprocal(cap);
#pragma unroll
    for (int i = 0; i < N; i++)
        scores[i] = hyperbolic_tangent(scores[i] * inward);
    return cap * LOG2_E;
}

/* Where a thread's stash begins. A warp's are interleaved, and lie together. */
template <int COLUMNS> __device__ inline int stash_index(int thread)
{
    return thread / WARP * WARP * (COLUMNS / 8) + thread % WARP;
}

/* A lane's share of two rows' running sums. Values and scores lie as multiply_add leaves them. */
template <int COLUMNS> struct tally {
    float4 *stash; /* this thread's values of earlier segments */
    float values[COLUMNS / 2] = {};
    softmax segment[2], whole[2];
    bool has_stash = false;
    fold folds[2]; /* pending. Inside a segment, only `keep` counts */

    __device__ void close_segment()
    {
#pragma unroll
        for (int lower = 0; lower < 2; lower++) {
            segment[lower].total = sum_lanes<4>(segment[lower].total);
            folds[lower] = fold::into(whole[lower], segment[lower]);
            segment[lower] = {};
        }
    }

    /* Turns a block's scores into weights. It leaves the values alone, since the tensor cores may
     * still be adding the block before. `opens`: it begins a segment, and not the job's first. */
    template <int N> __device__ void weigh(float (&scores)[N], float factor, bool opens)
    {
        if (opens)
            close_segment();
        float origins[2], factors[2] = {factor, factor};
#pragma unroll
        for (int lower = 0; lower < 2; lower++) {
            float even = scores[2 * lower], odd = scores[2 * lower + 1];
#pragma unroll
            for (int i = 2 * lower + 4; i < N; i += 4) {
                even = fmaxf(even, scores[i]);
                odd = fmaxf(odd, scores[i + 1]);
            }
            float peak = fmaxf(segment[lower].peak, max_lanes<4>(fmaxf(even, odd)) * factor);
            origins[lower] = origin_of(peak);
            float keep = power_of_two(segment[lower].peak - origins[lower]);
            segment[lower] = {peak, segment[lower].total * keep};
            folds[lower].keep = opens ? folds[lower].keep : keep;
        }
        if (__builtin_expect(fmaxf(fabsf(origins[0]), fabsf(origins[1])) > MAX_FUSED_PEAK, 0)) {
#pragma unroll
            for (int i = 0; i < N; i++) {
                bool is_large = fabsf(origins[i / 2 % 2]) > MAX_FUSED_PEAK;
                scores[i] *= is_large ? factor : 1;
                factors[i / 2 % 2] = is_large ? 1 : factor;
            }
        }
#pragma unroll
        for (int i = 0; i < N; i++) {
            scores[i] = power_of_two(fmaf(scores[i], factors[i / 2 % 2], -origins[i / 2 % 2]));
            segment[i / 2 % 2].total += scores[i];
        }
    }

    __device__ void fold_stash_in()
    {
        if (!has_stash)
            return;
#pragma unroll
        for (int i = 0; i < COLUMNS / 2; i += 4) {
            float4 earlier = stash[i / 4 * WARP];
            values[i] = folds[0](earlier.x, values[i]);
            values[i + 1] = folds[0](earlier.y, values[i + 1]);
            values[i + 2] = folds[1](earlier.z, values[i + 2]);
            values[i + 3] = folds[1](earlier.w, values[i + 3]);
        }
    }

    /* Readies the values for the block last weighed. */
    __device__ void rescale(bool opens)
    {
        if (!opens) {
#pragma unroll
            for (int i = 0; i < COLUMNS / 2; i++)
                values[i] *= folds[i / 2 % 2].keep;
            return;
        }
        fold_stash_in();
        has_stash = true;
#pragma unroll
        for (int i = 0; i < COLUMNS / 2; i += 4) {
            stash[i / 4 * WARP] = {values[i], values[i + 1], values[i + 2], values[i + 3]};
            values[i] = values[i + 1] = values[i + 2] = values[i + 3] = 0;
        }
    }

    /* Leaves the job's sums in `values` and `whole`. */
    __device__ void close()
    {
        close_segment();
        fold_stash_in();
    }
};

/* Each four are the operand a for 16 keys. */
template <bool HALF, int N>
__device__ inline void round_weights(uint32_t *out, const float (&weights)[N])
{
#pragma unroll
    for (int i = 0; i < N / 2; i++)
        out[i] = pack_pair<HALF>(weights[2 * i], weights[2 * i + 1]);
}

#endif
