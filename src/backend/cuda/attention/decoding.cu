/* Appending and attending in one kernel, for sequences that each add one token: see decoding.cuh.
 * A block holds one key head's segment: the keys in registers, and the values in shared memory. */
#include "backend/cuda/attention/decoding.cuh"

#include "backend/cuda/attention/append.cuh"

constexpr int KEYS = ISB_SEGMENT_KEYS(128);
static_assert(KEYS == THREADS && ISB_BLOCK_KEYS(128) == BLOCK_WARPS * WARP);

template <int WIDTH, int HALVES> struct __align__(128) workspace
{
    bf16 tile[KEYS * WIDTH];               /* swizzled: the keys on their way, then the values */
    bf16 heads[8 * HALVES + 1][WIDTH + 8]; /* the queries, and the new key */
    segment_weights<WARP, HALVES> softmax;
};

template <int WIDTH, int HALVES> struct decoder {
    static constexpr int ROWS = 8 * HALVES;
    static constexpr int ROW_BYTES = 2 * WIDTH;
    static constexpr int STEPS = WIDTH / 16;

    const problem &p;
    const job &work;
    workspace<WIDTH, HALVES> &shared;
    int lane = threadIdx.x % WARP, warp = uniform(threadIdx.x / WARP);
    own_keys<WARP> own = own_keys<WARP>(work.task);
    bool has_keys = warp < own.n_blocks * BLOCK_WARPS;

    __device__ void copy_rows(const bf16 *from) const
    {
        own.template copy_rows<WIDTH>(shared_address(shared.tile), from, warp);
        commit_copies();
    }

    __device__ void load_segment(uint32_t (&keys)[2][STEPS][4]) const
    {
        key_place at = own.place_of(p, work, warp);
        const bf16 *values = head_at(p.v, at.page, at.token, work.kv_head);
        copy_rows(head_at(p.k, at.page, at.token, work.kv_head));
        for (int column = 0; column < WIDTH && own.is_cached(threadIdx.x); column += 64)
            prefetch_line(values + lane * WIDTH + column);
        wait_for_copies<0>();
        __syncwarp();
#pragma unroll
        for (int i = 0; i < 2 * STEPS; i++)
            load_operand_b<ROW_BYTES>(keys[i % 2][i / 2], shared_address(shared.tile),
                                      warp * WARP + i % 2 * 16, i / 2);
        __syncwarp();
        copy_rows(values);
    }

    /* Of this job's query heads and then its key head, which the thread has a share of. */
    __device__ static int own_head()
    {
        return threadIdx.x / share<WIDTH>::LANES;
    }

    __device__ void read_token(new_head<WIDTH> &head, int page) const
    {
        head.read(work.task.first_query);
        if (head.is_query)
            return head.rotated.store(shared.heads[own_head()]);
        if (own_head() > p.shape.group || own.newest >= own.n_blocks * own.BLOCK_KEYS)
            return;
        head.rotated.store(shared.heads[ROWS]);
        auto chunks = reinterpret_cast<uint4 *>(shared.tile);
        int chunk = share<WIDTH>::first() / 8;
        chunks[swizzled<ROW_BYTES>(own.newest, chunk) / 16] = head.value.low;
        chunks[swizzled<ROW_BYTES>(own.newest, chunk + WIDTH / 16) / 16] = head.value.high;
        head.append(page, work.task.first_position);
    }

    __device__ void score(float (&scores)[HALVES][8], const uint32_t (&keys)[2][STEPS][4]) const
    {
        float sums[4][4] = {}, new_sums[4] = {};
        bool has_new_key = own.newest / WARP == warp;
#pragma unroll
        for (int step = 0; step < STEPS; step += 2) {
            uint32_t queries[2][4] = {}, key[4] = {};
            int column = 16 * step + lane / 8 * 8;
#pragma unroll
            for (int lower = 0; lower < HALVES; lower++)
                load_matrices(queries[lower],
                              shared_address(shared.heads[8 * lower + lane % 8] + column));
            if (has_new_key)
                load_matrices(key, shared_address(shared.heads[ROWS] + column));
#pragma unroll
            for (int i = 0; i < 2; i++) {
                const uint32_t a[] = {queries[0][2 * i], queries[1][2 * i], queries[0][2 * i + 1],
                                      queries[1][2 * i + 1]};
#pragma unroll
                for (int tile = 0; tile < 4; tile++) {
                    const uint32_t *b = keys[tile / 2][step + i] + tile % 2 * 2;
                    multiply_add(sums[tile], a, b[0], b[1]);
                }
                multiply_add(new_sums, a, key[2 * i], key[2 * i + 1]);
            }
        }
#pragma unroll
        for (int lower = 0; lower < HALVES; lower++) {
#pragma unroll
            for (int i = 0; i < 8; i++) {
                bool is_new = warp * WARP + i / 2 * 8 + lane % 4 * 2 + i % 2 == own.newest;
                scores[lower][i] = is_new ? new_sums[2 * lower] : sums[i / 2][2 * lower + i % 2];
            }
            cap_scores(scores[lower], p.scale, p.soft_cap);
        }
    }

    __device__ void run(const isb_attention &attention) const
    {
        int page = work.place_of(p, work.task.first_position).page;
        float factor = (p.soft_cap == 0 ? p.scale : p.soft_cap) * LOG2_E;
        uint32_t keys[2][STEPS][4];
        if (has_keys)
            load_segment(keys);
        new_head<WIDTH> head(attention, own_head() < p.shape.group
                                            ? work.kv_head * p.shape.group + own_head()
                                            : attention.heads.n_query + work.kv_head);
        __syncthreads(); /* no warp is still reading the new token's row as a key */
        wait_for_earlier_kernels();
        if (warp * WARP <= p.shape.group * share<WIDTH>::LANES)
            read_token(head, page);
        __syncthreads();
        float scores[HALVES][8];
        if (has_keys) {
            score(scores, keys);
            shared.softmax.note(scores, own, warp);
        }
        __syncthreads();
        if (has_keys)
            shared.softmax.weigh(scores, warp, factor);
        wait_for_copies<0>();
        __syncthreads();
        if (threadIdx.x >= TEAM)
            return;
        gathered<WIDTH, HALVES> sums;
        job_output<false, WIDTH, false> output = {p, work, 0, 0, WIDTH, OUTPUT_BARRIER};
        sums.template gather<ROW_BYTES>(shared.softmax, shared_address(shared.tile), own.n_blocks,
                                        factor);
        sums.store(output);
        if (work.task.n_segments > 0)
            output.fold_if_last();
    }
};

template <int WIDTH, int HALVES>
static __global__ void __launch_bounds__(THREADS, 1)
    decode(const __grid_constant__ problem p, const __grid_constant__ isb_attention attention)
{
    extern __shared__ __align__(128) char memory[];
    let_next_kernel_start();
    if (blockIdx.x >= p.list->n_tasks * p.shape.n_kv)
        return;
    job work = job::find(p, blockIdx.x);
    decoder<WIDTH, HALVES>{p, work, *reinterpret_cast<workspace<WIDTH, HALVES> *>(memory)}.run(
        attention);
}

template <int WIDTH, int HALVES>
static cudaError_t launch_shaped(const isb_queue *queue, const problem &p,
                                 const isb_attention &attention)
{
    constexpr int n_bytes = sizeof(workspace<WIDTH, HALVES>);
    cudaError_t error = allow_shared_bytes(decode<WIDTH, HALVES>, n_bytes);
    if (error != cudaSuccess)
        return error;
    return launch(queue, decode<WIDTH, HALVES>, {dim3(queue->n_multiprocessors), THREADS, n_bytes},
                  p, attention);
}

template <int WIDTH, int HALVES> static constexpr decoding_kernel describe()
{
    return {WIDTH, 8 * HALVES, sizeof(workspace<WIDTH, HALVES>), launch_shaped<WIDTH, HALVES>};
}

static const decoding_kernel kernels[] = {describe<64, 1>(), describe<128, 1>(),
                                          describe<128, 2>()};

extern "C" bool isb_has_decoding_kernel(const isb_queue *queue, const isb_attention_shape *shape)
{
    return find_kernel(kernels, queue, *shape) != nullptr;
}

extern "C" cudaError_t isb_launch_decoding_attention(const isb_queue *queue, const problem *p,
                                                     const isb_attention *attention)
{
    return find_kernel(kernels, queue, p->shape)->launch(queue, *p, *attention);
}
