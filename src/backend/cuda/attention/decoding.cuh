/* What the decode kernels share. They repeat the arithmetic of `tally` in softmax.cuh for another
 * layout, and must keep its bits.
 *
 * A step of a few sequences takes as long as its kernels take once the one before has ended. So a
 * thread block takes one segment, and has all of it at hand by then; in streaming.cu, one block of
 * keys. Each warp scores and weighs its own keys; then the first team, a quarter of the columns to
 * a warp, runs the chain over the values. */
#ifndef ISB_BACKEND_CUDA_ATTENTION_DECODING_CUH
#define ISB_BACKEND_CUDA_ATTENTION_DECODING_CUH

#include "backend/cuda/attention/output.cuh"
#include "backend/cuda/shared/launch.cuh"

constexpr int WARPS = 16;
constexpr int THREADS = WARPS * WARP;
constexpr int BLOCK_WARPS = 4; /* whose keys make a block */
constexpr int OUTPUT_BARRIER = 1;

/* The keys of a job, counted from the start of its first block. The new one may lie beyond them. */
template <int WARP_KEYS> struct own_keys {
    static constexpr int BLOCK_KEYS = BLOCK_WARPS * WARP_KEYS;
    int origin, first, newest, n_blocks;

    __device__ explicit own_keys(const isb_attention_task &task)
        : origin(task.first_key / BLOCK_KEYS * BLOCK_KEYS), first(task.first_key - origin),
          newest(task.first_position - origin),
          n_blocks(ISB_CEIL_DIV(task.end_key - origin, BLOCK_KEYS))
    {
    }
    __device__ bool is_cached(int key) const
    {
        return key >= first && key < newest;
    }
    __device__ own_keys after_first_block() const
    {
        own_keys rest = *this;
        rest.origin += BLOCK_KEYS;
        rest.first = 0;
        rest.newest -= BLOCK_KEYS;
        rest.n_blocks--;
        return rest;
    }
    /* The warp's rows of a swizzled tile. The new token's is left alone, and hidden ones are zeros.
     */
    template <int WIDTH> __device__ void copy_rows(uint32_t tile, const bf16 *from, int warp) const
    {
        constexpr int CHUNKS = WIDTH / 8;
        int lane = threadIdx.x % WARP;
#pragma unroll
        for (int at = 0; at < WARP_KEYS * CHUNKS; at += WARP) {
            int key = warp * WARP_KEYS + at / CHUNKS + lane / CHUNKS;
            if (key != newest)
                copy_async(tile + swizzled<2 * WIDTH>(key, lane % CHUNKS), from + 8 * (at + lane),
                           is_cached(key));
        }
    }
    /* Of the warp's first key. If it has none to load, of one that exists. */
    __device__ key_place place_of(const problem &p, const job &work, int warp) const
    {
        return work.place_of(p, origin + max(min(warp * WARP_KEYS, newest), first & -WARP_KEYS));
    }
};

/* Lives in shared memory. A lane has row lane / 4, as multiply_add leaves it, and with two HALVES
 * also the row 8 below. Its score i is that of the warp's key i / 2 * 8 + lane % 4 * 2 + i % 2. */
template <int WARP_KEYS, int HALVES, int N_WARPS = WARPS> struct __align__(16) segment_weights
{
    static constexpr int N = WARP_KEYS / 4;
    float4 weights[N_WARPS * WARP_KEYS / 16][HALVES][WARP]; /* a lane's own of 16 keys */
    float largest[8 * HALVES][N_WARPS];                     /* of each warp's scores */

    /* Hides what is not the job's. The block must meet before it weighs. */
    __device__ void note(float(&scores)[HALVES][N], const own_keys<WARP_KEYS> &keys, int warp)
    {
        int lane = threadIdx.x % WARP;
#pragma unroll
        for (int lower = 0; lower < HALVES; lower++) {
            float own = -INFINITY;
#pragma unroll
            for (int i = 0; i < N; i++) {
                int key = warp * WARP_KEYS + i / 2 * 8 + lane % 4 * 2 + i % 2;
                scores[lower][i] =
                    key >= keys.first && key <= keys.newest ? scores[lower][i] : -INFINITY;
                own = fmaxf(own, scores[lower][i]);
            }
            own = max_lanes<4>(own);
            if (lane % 4 == 0)
                largest[8 * lower + lane / 4][warp] = own;
        }
    }

    __device__ float raise_peak(float peak, int lower, int block, float factor) const
    {
        float4 own =
            reinterpret_cast<const float4 *>(largest[8 * lower + threadIdx.x % WARP / 4])[block];
        return fmaxf(peak, fmaxf(fmaxf(own.x, own.y), fmaxf(own.z, own.w)) * factor);
    }

    /* The block must meet before it gathers. `before` is of the segment's earlier blocks. */
    __device__ void weigh(const float(&scores)[HALVES][N], int warp, float factor,
                          const softmax(&before)[HALVES] = {})
    {
#pragma unroll
        for (int lower = 0; lower < HALVES; lower++) {
            float peak = before[lower].peak;
#pragma unroll
            for (int block = 0; block < N_WARPS / BLOCK_WARPS; block++)
                peak = block <= warp / BLOCK_WARPS ? raise_peak(peak, lower, block, factor) : peak;
            float origin = origin_of(peak);
            bool is_large = fabsf(origin) > MAX_FUSED_PEAK;
            auto weight = [&](int i) {
                float score = scores[lower][i];
                return power_of_two(is_large ? score * factor - origin
                                             : fmaf(score, factor, -origin));
            };
#pragma unroll
            for (int i = 0; i < N; i += 4)
                weights[warp * N / 4 + i / 4][lower][threadIdx.x % WARP] = {
                    weight(i), weight(i + 1), weight(i + 2), weight(i + 3)};
        }
    }
};

/* The first team's sums, for a tile of values whose first COLUMNS columns are the job's. */
template <int COLUMNS, int HALVES> struct gathered {
    static constexpr int TILES = COLUMNS / 8 / (TEAM / WARP);
    float values[TILES][4] = {};
    float earlier[TILES][4]; /* of the segments before, if there are any */
    bool has_earlier = false;
    softmax segment[HALVES], whole[HALVES];

    template <int ROW_BYTES, int WARP_KEYS, int N_WARPS>
    __device__ void add_block(const segment_weights<WARP_KEYS, HALVES, N_WARPS> &from,
                              uint32_t tile, int block, float factor)
    {
        constexpr int STEPS = BLOCK_WARPS * WARP_KEYS / 16;
        int lane = threadIdx.x % WARP, first_chunk = threadIdx.x / WARP * TILES + lane / 16;
#pragma unroll
        for (int lower = 0; lower < HALVES; lower++) {
            float peak = from.raise_peak(segment[lower].peak, lower, block, factor);
            float keep = power_of_two(segment[lower].peak - origin_of(peak));
            segment[lower] = {peak, segment[lower].total * keep};
#pragma unroll
            for (int i = 0; i < 2 * TILES; i++)
                values[i / 2][2 * lower + i % 2] *= keep;
        }
#pragma unroll
        for (int i = 0; i < STEPS; i++) {
            int step = block * STEPS + i;
            uint32_t a[4] = {};
#pragma unroll
            for (int lower = 0; lower < HALVES; lower++) {
                float4 w = from.weights[step][lower][lane];
                segment[lower].total = segment[lower].total + w.x + w.y + w.z + w.w;
                a[lower] = pack_bf16(w.x, w.y);
                a[lower + 2] = pack_bf16(w.z, w.w);
            }
#pragma unroll
            for (int at = 0; at < TILES; at += 2) {
                uint32_t b[4];
                load_matrices_transposed(
                    b, tile + swizzled<ROW_BYTES>(16 * step + lane % 16, first_chunk + at));
                multiply_add(values[at], a, b[0], b[1]);
                multiply_add(values[at + 1], a, b[2], b[3]);
            }
        }
    }

    /* Leaves the sums so far in `values` and `whole`. */
    __device__ void close_segment()
    {
#pragma unroll
        for (int lower = 0; lower < HALVES; lower++) {
            fold f =
                fold::into(whole[lower], {segment[lower].peak, sum_lanes<4>(segment[lower].total)});
#pragma unroll
            for (int i = 0; i < 2 * TILES && has_earlier; i++) {
                float &value = values[i / 2][2 * lower + i % 2];
                value = f(earlier[i / 2][2 * lower + i % 2], value);
            }
            segment[lower] = {};
        }
    }

    __device__ void open_segment()
    {
        close_segment();
        has_earlier = true;
#pragma unroll
        for (int i = 0; i < 4 * TILES; i++) {
            earlier[i / 4][i % 4] = values[i / 4][i % 4];
            values[i / 4][i % 4] = 0;
        }
    }

    /* A whole segment. */
    template <int ROW_BYTES, typename Weights>
    __device__ void gather(const Weights &from, uint32_t tile, int n_blocks, float factor)
    {
#pragma unroll 1
        for (int block = 0; block < n_blocks; block++)
            add_block<ROW_BYTES>(from, tile, block, factor);
        close_segment();
    }

    /* Writes the rows from output.first_row on, or their partials. */
    __device__ void store(const job_output<false, COLUMNS, false> &output) const
    {
        const problem &p = output.p;
        const job &work = output.work;
        int own_column = threadIdx.x / WARP * TILES * 8 + threadIdx.x % 4 * 2;
        int column = output.first_column + own_column;
#pragma unroll
        for (int lower = 0; lower < HALVES; lower++) {
            int row = output.first_row + 8 * lower + threadIdx.x % WARP / 4;
            if (row >= work.task.n_rows)
                continue;
            if (work.task.n_segments == 0) {
                uint16_t *to = work.row_at<false>(p, p.out, row) + column;
                float scale = normalizer(whole[lower]);
#pragma unroll
                for (int at = 0; at < TILES; at++)
                    *reinterpret_cast<uint32_t *>(to + 8 * at) =
                        normalize<false>(values[at][2 * lower], values[at][2 * lower + 1], scale);
                if (own_column == 0)
                    output.store_lse(row, whole[lower]);
                continue;
            }
            float *to = output.partial(work.task.segment, row);
#pragma unroll
            for (int at = 0; at < TILES; at++)
                *reinterpret_cast<float2 *>(to + column + 8 * at) = {values[at][2 * lower],
                                                                     values[at][2 * lower + 1]};
            if (own_column == 0)
                *reinterpret_cast<float2 *>(to + p.shape.value_width) = {whole[lower].peak,
                                                                         whole[lower].total};
        }
    }
};

struct decoding_kernel {
    int width, max_group, shared_bytes;
    cudaError_t (*launch)(const isb_queue *, const problem &, const isb_attention &);
};

template <int N>
const decoding_kernel *find_kernel(const decoding_kernel (&kernels)[N], const isb_queue *queue,
                                   const isb_attention_shape &shape)
{
    for (const decoding_kernel &kernel : kernels)
        if (kernel.width == shape.key_width && kernel.max_group >= shape.group &&
            kernel.shared_bytes <= queue->max_shared_bytes)
            return &kernel;
    return nullptr;
}

#endif
