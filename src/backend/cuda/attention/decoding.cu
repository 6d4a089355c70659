/* Appending and attending in one kernel, for a few sequences that each add one token. It repeats
 * the arithmetic of `tally` in softmax.cuh for another layout, and must keep its bits.
 *
 * Such a step's time is how long each kernel takes once the one before has ended. So a block takes
 * one segment of one key head, and has all of it at hand by then: the keys in registers, 32 to a
 * warp, and the values in shared memory. Every warp scores and weighs its own keys; then the first
 * team, a quarter of the columns to a warp, runs the chain over the values. */
#include "backend/cuda/attention/append.cuh"
#include "backend/cuda/attention/output.cuh"
#include "backend/cuda/shared/launch.cuh"

constexpr int KEYS = ISB_SEGMENT_KEYS(128);
constexpr int BLOCK_KEYS = ISB_BLOCK_KEYS(128);
constexpr int BLOCK_WARPS = BLOCK_KEYS / WARP;
constexpr int ROWS = ISB_MAX_DECODED_GROUP;
constexpr int OUTPUT_BARRIER = 1;

template <int WIDTH> struct __align__(128) workspace
{
    bf16 tile[KEYS * WIDTH];          /* swizzled: the keys on their way, then the values */
    bf16 heads[ROWS + 1][WIDTH + 8];  /* the queries, and the new key */
    float4 weights[KEYS / 16][WARP];  /* a lane's own of 16 keys */
    float largest[ROWS][KEYS / WARP]; /* of each warp's scores */
};

/* A lane has row lane / 4, as multiply_add leaves it; the rows from 8 on are not used. */
template <int WIDTH> struct decoder {
    static constexpr int ROW_BYTES = 2 * WIDTH;
    static constexpr int STEPS = WIDTH / 16;
    static constexpr int COLUMNS = WIDTH / (TEAM / WARP);

    const problem &p;
    const job &work;
    workspace<WIDTH> &shared;
    int lane = threadIdx.x % WARP, warp = uniform(threadIdx.x / WARP);
    /* Keys are counted from the segment's first. The new one may lie beyond its last. */
    int new_key = work.task.first_position - work.task.first_key;
    int n_blocks = ISB_CEIL_DIV(work.task.end_key - work.task.first_key, BLOCK_KEYS);
    bool has_keys = warp < n_blocks * BLOCK_WARPS;
    float factor = p.scale * LOG2_E;

    /* The warp's rows of the tile. The new token's is left alone, and later ones are zeros. */
    __device__ void copy_rows(const bf16 *from) const
    {
        constexpr int CHUNKS = WIDTH / 8;
#pragma unroll 4
        for (int at = lane; at < WARP * CHUNKS; at += WARP) {
            int key = warp * WARP + at / CHUNKS;
            if (key != new_key)
                copy_async(shared_address(shared.tile) + swizzled<ROW_BYTES>(key, at % CHUNKS),
                           from + 8 * at, key < new_key);
        }
        commit_copies();
    }

    __device__ void load_segment(uint32_t (&keys)[2][STEPS][4]) const
    {
        key_place at = work.place_of(p, work.task.first_key + min(warp * WARP, new_key));
        const bf16 *values = head_at(p.v, at.page, at.token, work.kv_head);
        copy_rows(head_at(p.k, at.page, at.token, work.kv_head));
        for (int column = 0; column < WIDTH && warp * WARP + lane < new_key; column += 64)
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
        if (own_head() > p.shape.group || new_key >= KEYS)
            return;
        head.rotated.store(shared.heads[ROWS]);
        auto chunks = reinterpret_cast<uint4 *>(shared.tile);
        int chunk = share<WIDTH>::first() / 8;
        chunks[swizzled<ROW_BYTES>(new_key, chunk) / 16] = head.value.low;
        chunks[swizzled<ROW_BYTES>(new_key, chunk + WIDTH / 16) / 16] = head.value.high;
        head.append(page, work.task.first_position);
    }

    /* Score i is that of the warp's key i / 2 * 8 + lane % 4 * 2 + i % 2. */
    __device__ void score(float (&scores)[8], const uint32_t (&keys)[2][STEPS][4]) const
    {
        float sums[4][4] = {}, new_sums[4] = {};
        bool has_new_key = new_key / WARP == warp;
#pragma unroll
        for (int step = 0; step < STEPS; step += 2) {
            uint32_t queries[4], key[4] = {};
            int column = 16 * step + lane / 8 * 8;
            load_matrices(queries, shared_address(shared.heads[lane % 8] + column));
            if (has_new_key)
                load_matrices(key, shared_address(shared.heads[ROWS] + column));
#pragma unroll
            for (int i = 0; i < 2; i++) {
                const uint32_t a[] = {queries[2 * i], 0, queries[2 * i + 1], 0};
#pragma unroll
                for (int tile = 0; tile < 4; tile++) {
                    const uint32_t *b = keys[tile / 2][step + i] + tile % 2 * 2;
                    multiply_add(sums[tile], a, b[0], b[1]);
                }
                multiply_add(new_sums, a, key[2 * i], key[2 * i + 1]);
            }
        }
        float largest = -INFINITY;
#pragma unroll
        for (int i = 0; i < 8; i++) {
            int key = warp * WARP + i / 2 * 8 + lane % 4 * 2 + i % 2;
            scores[i] = key < new_key    ? sums[i / 2][i % 2]
                        : key == new_key ? new_sums[0]
                                         : -INFINITY;
            largest = fmaxf(largest, scores[i]);
        }
        largest = max_lanes<4>(largest);
        if (lane % 4 == 0)
            shared.largest[lane / 4][warp] = largest;
    }

    __device__ float raise_peak(float peak, int block) const
    {
        float4 own = reinterpret_cast<const float4 *>(shared.largest[lane / 4])[block];
        return fmaxf(peak, fmaxf(fmaxf(own.x, own.y), fmaxf(own.z, own.w)) * factor);
    }

    __device__ void weigh(float (&scores)[8]) const
    {
        float peak = -INFINITY;
#pragma unroll
        for (int block = 0; block < KEYS / BLOCK_KEYS; block++)
            peak = block <= warp / BLOCK_WARPS ? raise_peak(peak, block) : peak;
        float origin = origin_of(peak);
        bool is_large = fabsf(origin) > MAX_FUSED_PEAK;
#pragma unroll
        for (int i = 0; i < 8; i++)
            scores[i] = power_of_two(is_large ? scores[i] * factor - origin
                                              : fmaf(scores[i], factor, -origin));
        shared.weights[2 * warp][lane] = {scores[0], scores[1], scores[2], scores[3]};
        shared.weights[2 * warp + 1][lane] = {scores[4], scores[5], scores[6], scores[7]};
    }

    __device__ softmax gather(float (&values)[COLUMNS / 8][4]) const
    {
        softmax segment;
#pragma unroll 1
        for (int block = 0; block < n_blocks; block++) {
            float peak = raise_peak(segment.peak, block);
            float keep = power_of_two(segment.peak - origin_of(peak));
            segment = {peak, segment.total * keep};
#pragma unroll
            for (int i = 0; i < COLUMNS / 4; i++)
                values[i / 2][i % 2] *= keep;
#pragma unroll
            for (int step = 0; step < BLOCK_KEYS / 16; step++) {
                int first_key = block * BLOCK_KEYS + 16 * step;
                float4 w = shared.weights[first_key / 16][lane];
                segment.total = segment.total + w.x + w.y + w.z + w.w;
                const uint32_t a[] = {pack_bf16(w.x, w.y), 0, pack_bf16(w.z, w.w), 0};
#pragma unroll
                for (int tile = 0; tile < COLUMNS / 8; tile += 2) {
                    uint32_t b[4];
                    load_matrices_transposed(
                        b, shared_address(shared.tile) +
                               swizzled<ROW_BYTES>(first_key + lane % 16,
                                                   warp * COLUMNS / 8 + tile + lane / 16));
                    multiply_add(values[tile], a, b[0], b[1]);
                    multiply_add(values[tile + 1], a, b[2], b[3]);
                }
            }
        }
        softmax whole;
        fold::into(whole, {segment.peak, sum_lanes<4>(segment.total)});
        return whole;
    }

    __device__ void finish(float (&values)[COLUMNS / 8][4], softmax whole) const
    {
        int row = lane / 4, column = warp * COLUMNS + lane % 4 * 2;
        if (work.task.n_segments == 0) {
            bf16 *to = work.row_at<false>(p, p.out, row);
            float scale = normalizer(whole);
#pragma unroll
            for (int tile = 0; to && tile < COLUMNS / 8; tile++)
                *reinterpret_cast<uint32_t *>(to + column + 8 * tile) =
                    normalize<false>(values[tile][0], values[tile][1], scale);
            return;
        }
        job_output<false, WIDTH, false> output = {p, work, 0, 0, WIDTH, OUTPUT_BARRIER};
        if (row < work.task.n_rows) {
            float *to = output.partial(work.task.segment, row);
#pragma unroll
            for (int tile = 0; tile < COLUMNS / 8; tile++)
                *reinterpret_cast<float2 *>(to + column + 8 * tile) = {values[tile][0],
                                                                       values[tile][1]};
            if (column == 0)
                *reinterpret_cast<float2 *>(to + WIDTH) = {whole.peak, whole.total};
        }
        output.fold_if_last();
    }

    __device__ void run(const isb_attention &attention) const
    {
        int page = work.place_of(p, work.task.first_position).page;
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
        float scores[8];
        if (has_keys)
            score(scores, keys);
        __syncthreads();
        if (has_keys)
            weigh(scores);
        wait_for_copies<0>();
        __syncthreads();
        if (threadIdx.x >= TEAM)
            return;
        float values[COLUMNS / 8][4] = {};
        finish(values, gather(values));
    }
};

template <int WIDTH>
static __global__ void __launch_bounds__(KEYS, 1)
    decode(const __grid_constant__ problem p, const __grid_constant__ isb_attention attention)
{
    extern __shared__ __align__(128) char memory[];
    let_next_kernel_start();
    if (blockIdx.x >= p.list->n_tasks * p.shape.n_kv)
        return;
    job work = job::find(p, blockIdx.x);
    decoder<WIDTH>{p, work, *reinterpret_cast<workspace<WIDTH> *>(memory)}.run(attention);
}

template <int WIDTH>
static cudaError_t launch_width(const isb_queue *queue, const problem &p,
                                const isb_attention &attention)
{
    constexpr int n_bytes = sizeof(workspace<WIDTH>);
    static_assert(n_bytes <= ISB_DECODING_SHARED_BYTES);
    cudaError_t error = allow_shared_bytes(decode<WIDTH>, n_bytes);
    if (error != cudaSuccess)
        return error;
    return launch(queue, decode<WIDTH>, {dim3(queue->n_multiprocessors), KEYS, n_bytes}, p,
                  attention);
}

extern "C" cudaError_t isb_launch_decoding_attention(const isb_queue *queue, const problem *p,
                                                     const isb_attention *attention)
{
    return (p->shape.key_width == 64 ? launch_width<64> : launch_width<128>)(queue, *p, *attention);
}
