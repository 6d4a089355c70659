/* Appending and attending in one kernel, for sequences that each add one token, when there are more
 * keys than decoding.cu can hold. It shares decoding.cuh with that.
 *
 * A thread block is one team, and streams a job's keys and values a block at a time. Several share
 * a multiprocessor, so the memory stays busy while one of them sums or changes jobs. */
#include "backend/cuda/attention/decoding.cuh"

#include "backend/cuda/attention/append.cuh"

template <int WIDTH, int HALVES> struct __align__(128) streamed_block
{
    static constexpr int KEYS = ISB_BLOCK_KEYS(WIDTH);
    bf16 tiles[2][KEYS * WIDTH]; /* swizzled: the keys, and the values */
    bf16 queries[8 * HALVES][WIDTH + 8];
    bf16 newest[2][WIDTH]; /* the new token's key and value */
    segment_weights<KEYS / BLOCK_WARPS, HALVES, BLOCK_WARPS> softmax;
    uint32_t claim;
};

template <int WIDTH, int HALVES> struct streamer {
    static constexpr int KEYS = ISB_BLOCK_KEYS(WIDTH), WARP_KEYS = KEYS / BLOCK_WARPS;
    static constexpr int ROW_BYTES = 2 * WIDTH, CHUNKS = WIDTH / 8;
    using keys = own_keys<WARP_KEYS>;

    const problem &p;
    const job &work;
    streamed_block<WIDTH, HALVES> &shared;
    int lane = threadIdx.x % WARP, warp = uniform(threadIdx.x / WARP);

    __device__ void copy_rows(int tile, const keys &own, key_place at) const
    {
        if (own.n_blocks > 0)
            own.template copy_rows<WIDTH>(
                shared_address(shared.tiles[tile]),
                head_at(tile ? p.v : p.k, at.page, at.token, work.kv_head), warp);
        commit_copies();
    }

    /* Waits for the warp's rows, and puts the new token's among them. */
    __device__ void take_rows(int tile, const keys &own) const
    {
        wait_for_copies<1>();
        if (own.newest / WARP_KEYS == warp && lane < CHUNKS)
            reinterpret_cast<uint4 *>(
                shared.tiles[tile])[swizzled<ROW_BYTES>(own.newest, lane) / 16] =
                reinterpret_cast<const uint4 *>(shared.newest[tile])[lane];
        __syncwarp();
    }

    /* The job's query heads, and then its key head. */
    __device__ void read_token(const isb_attention &attention) const
    {
        constexpr int LANES = share<WIDTH>::LANES;
        int page = work.place_of(p, work.task.first_position).page, group = p.shape.group;
        for (int first = warp * WARP / LANES; first <= group; first += TEAM / LANES) {
            int own = first + lane / LANES;
            new_head<WIDTH> head(attention, own < group ? work.kv_head * group + own
                                                        : attention.heads.n_query + work.kv_head);
            wait_for_earlier_kernels();
            head.read(work.task.first_query);
            if (head.is_query) {
                head.rotated.store(shared.queries[own]);
            } else if (own == group && work.task.first_position < work.task.end_key) {
                head.rotated.store(shared.newest[0]);
                head.value.store(shared.newest[1]);
                head.append(page, work.task.first_position);
            }
        }
    }

    __device__ void score(float (&scores)[HALVES][WARP_KEYS / 4]) const
    {
        float sums[WARP_KEYS / 8][4] = {};
#pragma unroll
        for (int step = 0; step < WIDTH / 16; step += 2) {
            uint32_t queries[2][4] = {};
#pragma unroll
            for (int lower = 0; lower < HALVES; lower++)
                load_matrices(queries[lower], shared_address(shared.queries[8 * lower + lane % 8] +
                                                             16 * step + lane / 8 * 8));
#pragma unroll
            for (int i = 0; i < 2; i++) {
                const uint32_t a[] = {queries[0][2 * i], queries[1][2 * i], queries[0][2 * i + 1],
                                      queries[1][2 * i + 1]};
#pragma unroll
                for (int key = 0; key < WARP_KEYS; key += 16) {
                    uint32_t b[4];
                    load_operand_b<ROW_BYTES>(b, shared_address(shared.tiles[0]),
                                              warp * WARP_KEYS + key, step + i);
                    multiply_add(sums[key / 8], a, b[0], b[1]);
                    multiply_add(sums[key / 8 + 1], a, b[2], b[3]);
                }
            }
        }
#pragma unroll
        for (int lower = 0; lower < HALVES; lower++) {
#pragma unroll
            for (int i = 0; i < WARP_KEYS / 4; i++)
                scores[lower][i] = sums[i / 2][2 * lower + i % 2];
            cap_scores(scores[lower], p.scale, p.soft_cap);
        }
    }

    /* Leaves its claim on another job in `shared`. There is one claim for each job, so the counter
     * wraps back to 0. */
    __device__ void run(const isb_attention &attention, uint32_t n_jobs) const
    {
        float factor = (p.soft_cap == 0 ? p.scale : p.soft_cap) * LOG2_E;
        keys own(work.task);
        key_place at = own.place_of(p, work, warp);
        copy_rows(0, own, at);
        copy_rows(1, own, at);
        read_token(attention);
        uint32_t claim = 0;
        __syncthreads();
        gathered<WIDTH, HALVES> sums;
#pragma unroll 1
        while (own.n_blocks > 0) {
            keys next = own.after_first_block();
            if (next.n_blocks > 0)
                at = next.place_of(p, work, warp);
            else if (threadIdx.x == 0)
                claim = atomicInc(p.scratch.counters, n_jobs - 1);
            float scores[HALVES][WARP_KEYS / 4];
            take_rows(0, own);
            score(scores);
            shared.softmax.note(scores, own, warp);
            __syncthreads();
            copy_rows(0, next, at);
            shared.softmax.weigh(scores, warp, factor, sums.segment);
            take_rows(1, own);
            __syncthreads();
            sums.template add_block<ROW_BYTES>(shared.softmax, shared_address(shared.tiles[1]), 0,
                                               factor);
            __syncthreads();
            copy_rows(1, next, at);
            own = next;
            if (own.n_blocks > 0 && (own.origin & (p.shape.segment_keys - 1)) == 0)
                sums.open_segment();
        }
        sums.close_segment();
        job_output<false, WIDTH, false> output = {p, work, 0, 0, WIDTH, OUTPUT_BARRIER};
        sums.store(output);
        if (threadIdx.x == 0)
            shared.claim = claim;
        if (work.task.n_segments > 0)
            output.fold_if_last();
        __syncthreads();
    }
};

template <int WIDTH, int HALVES>
static __global__ void __launch_bounds__(TEAM, ISB_STREAMING_TEAMS)
    stream(const __grid_constant__ problem p, const __grid_constant__ isb_attention attention)
{
    extern __shared__ __align__(128) char memory[];
    auto &shared = *reinterpret_cast<streamed_block<WIDTH, HALVES> *>(memory);
    let_next_kernel_start();
    uint32_t n_jobs = p.list->n_tasks * p.shape.n_kv;
    for (uint32_t index = blockIdx.x; index < n_jobs; index = gridDim.x + shared.claim) {
        job work = job::find(p, index);
        streamer<WIDTH, HALVES>{p, work, shared}.run(attention, n_jobs);
    }
}

template <int WIDTH, int HALVES>
static cudaError_t launch_shaped(const isb_queue *queue, const problem &p,
                                 const isb_attention &attention)
{
    constexpr int n_bytes = sizeof(streamed_block<WIDTH, HALVES>);
    constexpr int reserved_bytes = 1024; /* for each block */
    int n_teams = ISB_MIN((queue->max_shared_bytes + reserved_bytes) / (n_bytes + reserved_bytes),
                          int(ISB_STREAMING_TEAMS));
    cudaError_t error = allow_shared_bytes(stream<WIDTH, HALVES>, n_bytes);
    if (error != cudaSuccess)
        return error;
    return launch(queue, stream<WIDTH, HALVES>,
                  {dim3(n_teams * queue->n_multiprocessors), TEAM, n_bytes}, p, attention);
}

template <int WIDTH, int HALVES> static constexpr decoding_kernel describe()
{
    return {WIDTH, 8 * HALVES, sizeof(streamed_block<WIDTH, HALVES>), launch_shaped<WIDTH, HALVES>};
}

static const decoding_kernel kernels[] = {describe<64, 1>(), describe<128, 1>(), describe<128, 2>(),
                                          describe<256, 1>()};

extern "C" bool isb_has_streaming_kernel(const isb_queue *queue, const isb_attention_shape *shape)
{
    return find_kernel(kernels, queue, *shape) != nullptr;
}

extern "C" cudaError_t isb_launch_streaming_attention(const isb_queue *queue, const problem *p,
                                                      const isb_attention *attention)
{
    return find_kernel(kernels, queue, p->shape)->launch(queue, *p, *attention);
}
