/* Attention to a latent (MLA), for sequences that each add one token: see decoding.cuh.
 *
 * A segment is too large for shared memory, so two blocks take it. Each keeps there its own half of
 * the values and the rotated columns, and holds the other half, as keys, in registers. */
#include "backend/cuda/attention/decoding.cuh"

constexpr int KEYS = ISB_SEGMENT_KEYS(ISB_LATENT_KEY_WIDTH);
constexpr int WARP_KEYS = KEYS / WARPS;
constexpr int PART = ISB_LATENT_VALUE_WIDTH / ISB_LATENT_DECODING_PARTS;
constexpr int ROTATED = ISB_LATENT_KEY_WIDTH - ISB_LATENT_VALUE_WIDTH;
constexpr int ROW_BYTES = 2 * (PART + ROTATED);
constexpr int ROWS = 16; /* of queries, at a time */
static_assert(ISB_BLOCK_KEYS(ISB_LATENT_VALUE_WIDTH) == BLOCK_WARPS * WARP_KEYS && WARP_KEYS == 16);

struct __align__(128) latent_workspace
{
    char tile[KEYS * ROW_BYTES]; /* swizzled */
    bf16 queries[ROWS][ISB_LATENT_KEY_WIDTH + 8];
    uint32_t new_key[PART / 2]; /* its other half */
    segment_weights<WARP_KEYS, 2> softmax;
};

struct latent_decoder {
    const problem &p;
    const job &work;
    latent_workspace &shared;
    int own_column;
    int other_column = PART - own_column;
    int lane = threadIdx.x % WARP, warp = uniform(threadIdx.x / WARP);
    own_keys<WARP_KEYS> own = own_keys<WARP_KEYS>(work.task);
    bool has_keys = warp < own.n_blocks * BLOCK_WARPS;
    uint32_t tile = shared_address(shared.tile);

    /* WIDTH columns of the warp's rows. The new token's is left alone, and later ones are zeros. */
    template <int WIDTH> __device__ void copy_rows(int to_column, const bf16 *from) const
    {
        constexpr int CHUNKS = WIDTH / 8;
#pragma unroll 4
        for (int at = lane; at < WARP_KEYS * CHUNKS; at += WARP) {
            int key = warp * WARP_KEYS + at / CHUNKS;
            if (key != own.newest)
                copy_async(tile + swizzled<ROW_BYTES>(key, to_column / 8 + at % CHUNKS),
                           from + at / CHUNKS * ISB_LATENT_KEY_WIDTH + at % CHUNKS * 8,
                           own.is_cached(key));
        }
    }

    __device__ void load_segment(uint32_t (&keys)[PART / 16][4]) const
    {
        key_place at = own.place_of(p, work, warp);
        const bf16 *rows = head_at(p.k, at.page, at.token, 0);
        copy_rows<PART>(0, rows + other_column);
        copy_rows<ROTATED>(PART, rows + ISB_LATENT_VALUE_WIDTH);
        commit_copies();
        wait_for_copies<0>();
        __syncwarp();
#pragma unroll
        for (int step = 0; step < PART / 16; step++)
            load_operand_b<ROW_BYTES>(keys[step], tile, warp * WARP_KEYS, step);
        __syncwarp();
        copy_rows<PART>(0, rows + own_column);
    }

    /* By the warp that has it, once it is in its page. */
    __device__ void copy_new_key(const bf16 *key) const
    {
        copy_async(tile + swizzled<ROW_BYTES>(own.newest, lane), key + own_column + 8 * lane);
        copy_async(shared_address(shared.new_key + 4 * lane), key + other_column + 8 * lane);
        if (lane < ROTATED / 8)
            copy_async(tile + swizzled<ROW_BYTES>(own.newest, PART / 8 + lane),
                       key + ISB_LATENT_VALUE_WIDTH + 8 * lane);
    }

    __device__ void take_new_key(uint32_t (&keys)[PART / 16][4]) const
    {
#pragma unroll
        for (int i = 0; i < PART / 4; i++)
            if (own.newest % WARP_KEYS == i % 4 / 2 * 8 + lane / 4)
                keys[i / 4][i % 4] = shared.new_key[i / 4 * 8 + i % 2 * 4 + lane % 4];
    }

    /* A warp to each row. */
    __device__ void copy_queries(int first_row) const
    {
        const bf16 *row = work.row_at<false>(p, p.q, min(first_row + warp, work.task.n_rows - 1));
        for (int column = 8 * lane; column < ISB_LATENT_KEY_WIDTH; column += 8 * WARP)
            copy_async(shared_address(shared.queries[warp] + column), row + column);
        commit_copies();
    }

    __device__ void add_step(float (&sums)[2][4], int column, const uint32_t (&keys)[4]) const
    {
        uint32_t a[4];
        load_matrices(a, shared_address(shared.queries[lane % 16] + column + lane / 16 * 8));
        multiply_add(sums[0], a, keys[0], keys[1]);
        multiply_add(sums[1], a, keys[2], keys[3]);
    }

    template <int WIDTH>
    __device__ void add_from_tile(float (&sums)[2][4], int column, int tile_column) const
    {
#pragma unroll
        for (int step = 0; step < WIDTH / 16; step++) {
            uint32_t b[4];
            load_operand_b<ROW_BYTES>(b, tile, warp * WARP_KEYS, tile_column / 16 + step);
            add_step(sums, column + 16 * step, b);
        }
    }

    __device__ void score(float (&scores)[2][4], const uint32_t (&keys)[PART / 16][4]) const
    {
        float sums[2][4] = {};
        if (own_column == 0)
            add_from_tile<PART>(sums, 0, 0);
#pragma unroll
        for (int step = 0; step < PART / 16; step++)
            add_step(sums, other_column + 16 * step, keys[step]);
        if (own_column > 0)
            add_from_tile<PART>(sums, PART, 0);
        add_from_tile<ROTATED>(sums, ISB_LATENT_VALUE_WIDTH, PART);
#pragma unroll
        for (int i = 0; i < 8; i++)
            scores[i / 4][i % 4] = sums[i % 4 / 2][i / 4 * 2 + i % 2];
    }

    __device__ void run() const
    {
        float factor = p.scale * LOG2_E;
        key_place newest = work.place_of(p, work.task.first_position);
        bool has_new_key = has_keys && own.newest / WARP_KEYS == warp;
        uint32_t keys[PART / 16][4];
        if (has_keys)
            load_segment(keys);
        wait_for_earlier_kernels();
        if (has_new_key)
            copy_new_key(head_at(p.k, newest.page, newest.token, 0));

        job_output<false, PART, false> output = {p, work, 0, own_column, PART, OUTPUT_BARRIER};
#pragma unroll 1
        for (; output.first_row < work.task.n_rows; output.first_row += ROWS) {
            copy_queries(output.first_row);
            wait_for_copies<0>();
            __syncthreads();
            if (has_new_key)
                take_new_key(keys);
            float scores[2][4];
            if (has_keys) {
                score(scores, keys);
                shared.softmax.note(scores, own, warp);
            }
            __syncthreads();
            if (has_keys)
                shared.softmax.weigh(scores, warp, factor);
            __syncthreads();
            if (threadIdx.x < TEAM) {
                gathered<PART, 2> sums;
                sums.gather<ROW_BYTES>(shared.softmax, tile, own.n_blocks, factor);
                sums.store(output);
            }
        }
        /* With all the threads, each has few columns, and so many segments in flight. */
        if (work.task.n_segments > 0)
            job_output<false, ISB_PART_COLUMNS, false>{p, work, 0, own_column, PART, OUTPUT_BARRIER}
                .fold_if_last<THREADS>();
    }
};

static __global__ void __launch_bounds__(THREADS, 1)
    decode_latent(const __grid_constant__ problem p)
{
    extern __shared__ __align__(128) char memory[];
    let_next_kernel_start();
    if (blockIdx.x >= p.list->n_tasks * ISB_LATENT_DECODING_PARTS)
        return;
    job work = job::find(p, blockIdx.x / ISB_LATENT_DECODING_PARTS);
    latent_decoder{p, work, *reinterpret_cast<latent_workspace *>(memory),
                   int(blockIdx.x % ISB_LATENT_DECODING_PARTS) * PART}
        .run();
}

extern "C" bool isb_has_latent_decoding_kernel(const isb_queue *queue)
{
    return sizeof(latent_workspace) <= size_t(queue->max_shared_bytes);
}

extern "C" cudaError_t isb_launch_latent_decoding(const isb_queue *queue, const problem *p)
{
    constexpr int n_bytes = sizeof(latent_workspace);
    cudaError_t error = allow_shared_bytes(decode_latent, n_bytes);
    if (error != cudaSuccess)
        return error;
    return launch(queue, decode_latent, {dim3(queue->n_multiprocessors), THREADS, n_bytes}, *p);
}
