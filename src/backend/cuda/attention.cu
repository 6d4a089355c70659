/* Causal attention over pages, for prefill and decode alike. A block's four warps take 16 rows
 * each, where a row is one query head of one token, against one key head.
 *
 * Order:   an online softmax runs over the pages of one segment, 256 keys counted from position 0.
 *          Each segment starts afresh, and segments are folded together in order. Both products are
 *          chains of tensor-core steps of 16. A row's weights are summed by four lanes, then a
 *          butterfly.
 * Free:    which tokens share a task, and whether a token's segments run in one block or in many.
 * Rounds:  the weights before they meet the values, and the output.
 * Padding: a page's slots after the task's last token are loaded as zeros. A task's tokens lie in
 *          one page, so no row meets a page that it cannot see.
 * Test:    tests/same/ */
#include "backend/cuda/attention.h"
#include "backend/cuda/launch.cuh"
#include "backend/cuda/ptx.cuh"

constexpr int THREADS = ISB_ATTENTION_ROWS / 16 * WARP;
constexpr int KEYS = ISB_PAGE_TOKENS;

struct arguments {
    const isb_cuda_step *step;
    isb_attention attention;
    float *partials;
    int32_t *arrivals;
};

/* Weights are 2^(score - peak). */
struct softmax {
    float peak = -INFINITY;
    float total = 0;
};

/* How to fold a segment's values into those of the segments before it. */
struct fold {
    float keep, add;

    __device__ fold(softmax &whole, softmax segment)
    {
        float peak = fmaxf(whole.peak, segment.peak);
        keep = power_of_two(whole.peak - peak);
        add = power_of_two(segment.peak - peak);
        whole = {peak, (*this)(whole.total, segment.total)};
    }
    __device__ float operator()(float earlier, float later) const
    {
        return fmaf(later, add, earlier * keep);
    }
};

/* Adding +0 hides whether zeros were added along the way. */
__device__ static uint32_t normalize(float low, float high, softmax whole)
{
    float scale = 1.0F / whole.total;
    return pack_bf16(low * scale + 0.0F, high * scale + 0.0F);
}

/* One task and one key head. Index 0 of a pair is the lane's upper row, 1 the row 8 below. */
template <int WIDTH> struct worker {
    static constexpr int ROW_BYTES = 2 * WIDTH;
    static constexpr int BLOCK_BYTES = 2 * KEYS * ROW_BYTES; /* a key head's share of a page */
    static constexpr int PARTIAL_FLOATS = WIDTH + ISB_PARTIAL_EXTRA;

    const arguments &args;
    isb_attention_task task;
    int kv_head;
    int group;
    uint32_t stages;

    __device__ int row(int lower) const
    {
        return threadIdx.x / WARP * 16 + threadIdx.x % WARP / 4 + 8 * lower;
    }
    __device__ bool is_real(int lower) const
    {
        return row(lower) < task.n_tokens * group;
    }
    __device__ int64_t head_index(int row, int heads_per_token) const
    {
        return int64_t(task.first_row + row / group) * heads_per_token + kv_head * group +
               row % group;
    }
    __device__ bf16 *output(int row) const
    {
        return static_cast<bf16 *>(args.attention.output) +
               head_index(row, args.attention.heads.n_query) * WIDTH;
    }
    __device__ float *partial(int segment, int row) const
    {
        int64_t first = int64_t(task.first_partial + segment) * args.attention.heads.n_query;
        return args.partials + (first + kv_head * group + row) * PARTIAL_FLOATS;
    }
    __device__ const char *block(int page) const
    {
        int64_t number = reinterpret_cast<const int32_t *>(args.step)[task.page_table + page];
        return static_cast<const char *>(args.attention.pages) +
               (number * args.attention.heads.n_kv + kv_head) * BLOCK_BYTES;
    }

    /* A hint only, so it may run before earlier kernels have ended. */
    __device__ void prefetch() const
    {
        for (int page = task.first_page;
             page < min(task.end_page, task.first_page + ISB_SEGMENT_PAGES); page++)
            for (int at = 128 * threadIdx.x; at < BLOCK_BYTES; at += 128 * THREADS)
                prefetch_line(block(page) + at);
    }

    __device__ void load_page(int page) const
    {
        constexpr int CHUNKS = ROW_BYTES / 16;
        const char *from = block(page) + 16 * threadIdx.x;
        int n_keys = task.first_position + task.n_tokens - page * KEYS;
#pragma unroll
        for (int first = 0; first < 2 * KEYS; first += THREADS / CHUNKS) {
            int line = first + threadIdx.x / CHUNKS;
            copy_async(stages + page % 2 * BLOCK_BYTES +
                           swizzled<ROW_BYTES>(line, threadIdx.x % CHUNKS),
                       from + first * ROW_BYTES, line % KEYS < n_keys);
        }
        commit_copies();
    }

    __device__ void load_queries(uint32_t (&queries)[WIDTH / 16][4]) const
    {
        const isb_heads &heads = args.attention.heads;
#pragma unroll
        for (int lower = 0; lower < 2; lower++) {
            const uint32_t *from =
                static_cast<const uint32_t *>(args.attention.qkv) +
                head_index(row(lower), heads.n_query + 2 * heads.n_kv) * (WIDTH / 2) +
                threadIdx.x % 4;
#pragma unroll
            for (int i = 0; i < WIDTH / 8; i++)
                queries[i / 2][i % 2 * 2 + lower] = is_real(lower) ? from[4 * i] : 0;
        }
    }

    __device__ void score(float (&scores)[KEYS / 2], const uint32_t (&queries)[WIDTH / 16][4],
                          int page) const
    {
#pragma unroll
        for (int step = 0; step < WIDTH / 16; step++) {
#pragma unroll
            for (int key = 0; key < KEYS; key += 16) {
                uint32_t b[4];
                load_operand_b<ROW_BYTES>(b, stages + page % 2 * BLOCK_BYTES, key, step);
                multiply_add(scores + key / 2, queries[step], b[0], b[1]);
                multiply_add(scores + key / 2 + 4, queries[step], b[2], b[3]);
            }
        }
#pragma unroll
        for (int i = 0; i < KEYS / 2; i++)
            scores[i] *= args.attention.scale * LOG2_E;
        if (page != task.first_position / KEYS)
            return;
#pragma unroll
        for (int lower = 0; lower < 2; lower++) {
            int last_seen = task.first_position % KEYS + row(lower) / group;
#pragma unroll
            for (int i = 0; i < KEYS / 4; i++)
                if (i / 2 * 8 + int(threadIdx.x % 4) * 2 + i % 2 > last_seen)
                    scores[i / 2 * 4 + 2 * lower + i % 2] = -INFINITY;
        }
    }

    /* Turns scores into weights, and rescales what the segment has gathered so far. */
    __device__ static void weigh(float (&scores)[KEYS / 2], softmax (&segment)[2],
                                 float (&values)[WIDTH / 2])
    {
#pragma unroll
        for (int lower = 0; lower < 2; lower++) {
            float peak = segment[lower].peak;
#pragma unroll
            for (int i = 2 * lower; i < KEYS / 2; i += 4)
                peak = fmaxf(peak, fmaxf(scores[i], scores[i + 1]));
            peak = max_lanes<4>(peak);
            float keep = power_of_two(segment[lower].peak - peak);
            float total = segment[lower].total * keep;
#pragma unroll
            for (int i = 2 * lower; i < KEYS / 2; i += 4) {
                scores[i] = power_of_two(scores[i] - peak);
                scores[i + 1] = power_of_two(scores[i + 1] - peak);
                total += scores[i] + scores[i + 1];
            }
#pragma unroll
            for (int i = 2 * lower; i < WIDTH / 2; i += 4) {
                values[i] *= keep;
                values[i + 1] *= keep;
            }
            segment[lower] = {peak, total};
        }
    }

    __device__ void gather(float (&values)[WIDTH / 2], const float (&weights)[KEYS / 2],
                           int page) const
    {
        int lane = threadIdx.x % WARP;
        uint32_t tile = stages + page % 2 * BLOCK_BYTES + KEYS * ROW_BYTES;
#pragma unroll
        for (int key = 0; key < KEYS; key += 16) {
            const float *w = weights + key / 2;
            const uint32_t a[] = {pack_bf16(w[0], w[1]), pack_bf16(w[2], w[3]),
                                  pack_bf16(w[4], w[5]), pack_bf16(w[6], w[7])};
#pragma unroll
            for (int column = 0; column < WIDTH; column += 16) {
                uint32_t b[4];
                load_matrices_transposed(
                    b, tile + swizzled<ROW_BYTES>(key + lane % 16, column / 8 + lane / 16));
                multiply_add(values + column / 2, a, b[0], b[1]);
                multiply_add(values + column / 2 + 4, a, b[2], b[3]);
            }
        }
    }

    __device__ void store_partial(const float (&values)[WIDTH / 2], softmax segment,
                                  int lower) const
    {
        float *to = partial(task.first_page / ISB_SEGMENT_PAGES, row(lower));
#pragma unroll
        for (int i = 0; i < WIDTH / 8; i++)
            reinterpret_cast<float2 *>(to)[4 * i + threadIdx.x % 4] = {
                values[4 * i + 2 * lower], values[4 * i + 2 * lower + 1]};
        if (threadIdx.x % 4 == 0)
            *reinterpret_cast<float2 *>(to + WIDTH) = {segment.peak, segment.total};
    }

    /* Whichever block stores a token's last partial folds them all, in order. */
    __device__ void fold_partials() const
    {
        int n_segments = task.first_position / (KEYS * ISB_SEGMENT_PAGES) + 1;
        int32_t *arrivals =
            args.arrivals + task.first_partial * args.attention.heads.n_kv + kv_head;
        __threadfence();
        __syncthreads();
        if (!__syncthreads_or(threadIdx.x == 0 && atomicAdd(arrivals, 1) == n_segments - 1))
            return;
        __threadfence();
        if (threadIdx.x == 0)
            *arrivals = 0;

        for (int at = 4 * threadIdx.x; at < group * WIDTH; at += 4 * THREADS) {
            softmax whole;
            float4 sum = {};
#pragma unroll 8
            for (int segment = 0; segment < n_segments; segment++) {
                const float *from = partial(segment, at / WIDTH);
                float2 state = __ldcg(reinterpret_cast<const float2 *>(from + WIDTH));
                float4 part = __ldcg(reinterpret_cast<const float4 *>(from + at % WIDTH));
                fold f(whole, {state.x, state.y});
                sum = {f(sum.x, part.x), f(sum.y, part.y), f(sum.z, part.z), f(sum.w, part.w)};
            }
            *reinterpret_cast<uint2 *>(output(at / WIDTH) + at % WIDTH) = {
                normalize(sum.x, sum.y, whole), normalize(sum.z, sum.w, whole)};
        }
    }

    __device__ void run() const
    {
        bool warp_has_rows = threadIdx.x / WARP * 16 < task.n_tokens * group;
        uint32_t queries[WIDTH / 16][4];
        load_page(task.first_page);
        load_queries(queries);

        softmax whole[2];
        float sums[WIDTH / 2] = {};
        for (int page = task.first_page; page < task.end_page;) {
            softmax segment[2];
            float values[WIDTH / 2] = {};
            for (int end = min(page + ISB_SEGMENT_PAGES, task.end_page); page < end; page++) {
                wait_for_copies<0>();
                __syncthreads();
                if (page + 1 < task.end_page)
                    load_page(page + 1);
                if (!warp_has_rows)
                    continue;
                float scores[KEYS / 2] = {};
                score(scores, queries, page);
                weigh(scores, segment, values);
                gather(values, scores, page);
            }
#pragma unroll
            for (int lower = 0; lower < 2; lower++) {
                segment[lower].total = sum_lanes<4>(segment[lower].total);
                if (task.first_partial >= 0 && is_real(lower))
                    store_partial(values, segment[lower], lower);
                fold f(whole[lower], segment[lower]);
#pragma unroll
                for (int i = 2 * lower; i < WIDTH / 2; i += 4) {
                    sums[i] = f(sums[i], values[i]);
                    sums[i + 1] = f(sums[i + 1], values[i + 1]);
                }
            }
        }
        if (task.first_partial >= 0)
            return fold_partials();

#pragma unroll
        for (int lower = 0; lower < 2; lower++) {
            uint32_t *to = reinterpret_cast<uint32_t *>(output(row(lower))) + threadIdx.x % 4;
#pragma unroll
            for (int i = 0; i < WIDTH / 8; i++)
                if (is_real(lower))
                    to[4 * i] = normalize(sums[4 * i + 2 * lower], sums[4 * i + 2 * lower + 1],
                                          whole[lower]);
        }
        __syncthreads(); /* before the next task overwrites a stage */
    }
};

template <int WIDTH>
static __global__ void __launch_bounds__(THREADS, 2) attend(const __grid_constant__ arguments args)
{
    extern __shared__ __align__(128) char stages[];
    let_next_kernel_start();
    const isb_heads &heads = args.attention.heads;
    const auto *tasks = reinterpret_cast<const isb_attention_task *>(
        reinterpret_cast<const int32_t *>(args.step) + args.step->attention.tasks);
    int n_jobs = args.step->attention.n_tasks * heads.n_kv;

    /* Tasks come longest first, and are dealt to the blocks back and forth. */
    for (int round = 0;; round++) {
        int job = round * gridDim.x + (round % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
        if (job >= n_jobs)
            return;
        worker<WIDTH> work = {args, tasks[job / heads.n_kv], job % heads.n_kv,
                              heads.n_query / heads.n_kv, shared_address(stages)};
        if (round == 0) {
            work.prefetch();
            wait_for_earlier_kernels();
        }
        work.run();
    }
}

extern "C" cudaError_t isb_launch_step_attention(const isb_queue *queue, const isb_cuda_step *step,
                                                 const isb_attention *attention,
                                                 const isb_attention_scratch *scratch)
{
    bool narrow = attention->heads.width == 64;
    auto kernel = narrow ? attend<64> : attend<128>;
    int shared_bytes = 2 * (narrow ? worker<64>::BLOCK_BYTES : worker<128>::BLOCK_BYTES);
    cudaError_t error = allow_shared_bytes(kernel, shared_bytes);
    if (error != cudaSuccess)
        return error;
    return launch(queue, kernel, {dim3(2 * queue->n_multiprocessors), THREADS, shared_bytes},
                  arguments{step, *attention, scratch->partials, scratch->arrivals});
}
