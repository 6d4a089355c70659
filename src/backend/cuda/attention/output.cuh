/* Ends a job: writes its rows, or its partials, which the last job of those rows folds. */
#ifndef ISB_BACKEND_CUDA_ATTENTION_OUTPUT_CUH
#define ISB_BACKEND_CUDA_ATTENTION_OUTPUT_CUH

#include "backend/cuda/attention/job.cuh"
#include "backend/cuda/attention/softmax.cuh"

__device__ inline float normalizer(softmax whole)
{
    return whole.total == 0 ? 0 : reciprocal(whole.total);
}

/* Adding +0 hides whether zeros were added along the way. */
template <bool HALF> __device__ inline uint32_t normalize(float low, float high, float scale)
{
    return pack_pair<HALF>(fmaf(low, scale, 0.0F), fmaf(high, scale, 0.0F));
}

/* A team's rows and columns of a job. */
template <bool HALF, int COLUMNS, bool JOINT> struct job_output {
    const problem &p;
    const job &work;
    int first_row, first_column, n_columns;
    int barrier; /* the team's own */

    __device__ void store_lse(int row, softmax whole) const
    {
        int64_t query = work.query<JOINT>(p, row);
        if (p.lse && first_column == 0)
            p.lse[query * p.shape.n_kv * p.shape.group + work.head(p, row)] =
                whole.peak + binary_log(whole.total);
    }

    __device__ void store_row(const tally<COLUMNS> &sums, int lower) const
    {
        int row = first_row + own_row(lower);
        uint16_t *to = work.row_at<JOINT>(p, p.out, row);
        float scale = normalizer(sums.whole[lower]);
        bool odd = threadIdx.x % 2;
        if (to && threadIdx.x % 4 == 0)
            store_lse(row, sums.whole[lower]);
            /* Neighbours trade pairs, so that four lanes fill a sector. */
#pragma unroll
        for (int column = 0; column < COLUMNS; column += 16) {
            const float *own = sums.values + column / 2 + 2 * lower;
            uint32_t left = normalize<HALF>(own[0], own[1], scale);
            uint32_t right = normalize<HALF>(own[4], own[5], scale);
            uint32_t traded = __shfl_xor_sync(ALL_LANES, odd ? left : right, 1);
            if (to && column < n_columns)
                *reinterpret_cast<uint2 *>(to + first_column + odd * 8 + (threadIdx.x & 2) * 2 +
                                           column) =
                    odd ? uint2{traded, right} : uint2{left, traded};
        }
    }

    __device__ float *partial(int segment, int row) const
    {
        int index = work.task.first_partial + segment * work.task.n_rows + row;
        return p.scratch.partials +
               (index * p.shape.n_kv + work.kv_head) * (p.shape.value_width + ISB_PARTIAL_EXTRA);
    }

    __device__ void store_partial(const tally<COLUMNS> &sums, int lower) const
    {
        if (own_row(lower) >= work.task.n_rows)
            return;
        float *to = partial(work.task.segment, own_row(lower));
#pragma unroll
        for (int i = 0; i < COLUMNS / 8; i++)
            if (8 * i < n_columns)
                reinterpret_cast<float2 *>(to + first_column)[4 * i + threadIdx.x % 4] = {
                    sums.values[4 * i + 2 * lower], sums.values[4 * i + 2 * lower + 1]};
        if (threadIdx.x % 4 == 0)
            *reinterpret_cast<float2 *>(to + p.shape.value_width) = {sums.whole[lower].peak,
                                                                     sums.whole[lower].total};
    }

    template <int THREADS> __device__ bool arrives_last() const
    {
        uint32_t *arrivals =
            p.scratch.counters + 1 + first_column / ISB_PART_COLUMNS +
            (work.task.first_partial * p.shape.n_kv + work.kv_head) * ISB_MAX_VALUE_PARTS;
        uint32_t last = work.task.n_segments - 1;
        meet_at<THREADS>(barrier);
        return any_at<THREADS>(barrier,
                               threadIdx.x % THREADS == 0 && count_arrival(arrivals, last) == last);
    }

    /* A thread folds QUADS runs of four columns, `hop` apart, and has the loads of several segments
     * in flight together. More at a time are no faster on Hopper. */
    static constexpr int QUADS = COLUMNS < 256 ? 2 : 8;
    static constexpr int BATCH = COLUMNS < 256 ? 8 : 3;

    __device__ void fold_partials(int row, int column, int hop) const
    {
        int n_segments = work.task.n_segments;
        softmax whole;
        float4 sums[QUADS] = {};
#pragma unroll 1
        for (int first = 0; first < n_segments; first += BATCH) {
            float2 states[BATCH];
            float4 parts[BATCH][QUADS];
#pragma unroll
            for (int i = 0; i < BATCH; i++) {
                const float *from = partial(min(first + i, n_segments - 1), row);
                states[i] = __ldcg(reinterpret_cast<const float2 *>(from + p.shape.value_width));
#pragma unroll
                for (int j = 0; j < QUADS; j++)
                    parts[i][j] = __ldcg(reinterpret_cast<const float4 *>(from + column + j * hop));
            }
#pragma unroll
            for (int i = 0; i < BATCH; i++) {
                if (first + i >= n_segments)
                    continue;
                fold f = fold::into(whole, {states[i].x, states[i].y});
#pragma unroll
                for (int j = 0; j < QUADS; j++)
                    sums[j] = {f(sums[j].x, parts[i][j].x), f(sums[j].y, parts[i][j].y),
                               f(sums[j].z, parts[i][j].z), f(sums[j].w, parts[i][j].w)};
            }
        }
        float scale = normalizer(whole);
        uint16_t *to = work.row_at<JOINT>(p, p.out, row) + column;
#pragma unroll
        for (int j = 0; j < QUADS; j++)
            *reinterpret_cast<uint2 *>(to +
                                       j * hop) = {normalize<HALF>(sums[j].x, sums[j].y, scale),
                                                   normalize<HALF>(sums[j].z, sums[j].w, scale)};
        if (column == 0)
            store_lse(row, whole);
    }

    template <int THREADS = TEAM> __device__ void fold_if_last() const
    {
        if (!uniform(arrives_last<THREADS>()))
            return;
        int hop = n_columns / QUADS;
#pragma unroll 1
        for (int at = threadIdx.x % THREADS * 4; at < work.task.n_rows * hop; at += 4 * THREADS)
            fold_partials(at / hop, first_column + at % hop, hop);
    }

    __device__ void store(tally<COLUMNS> &sums) const
    {
        sums.close();
        if (uniform(work.task.n_segments) == 0) {
            store_row(sums, 0);
            store_row(sums, 1);
            return;
        }
        store_partial(sums, 0);
        store_partial(sums, 1);
        fold_if_last();
    }
};

#endif
