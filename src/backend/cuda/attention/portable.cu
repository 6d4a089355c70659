/* Attention for every GPU. Its order is in softmax.cuh. A block is one team, and takes
 * 128 columns of a job at a time. Keys load while values are used, and values while keys are. */
#include "backend/cuda/attention/output.cuh"
#include "backend/cuda/shared/launch.cuh"

constexpr int COLUMNS = ISB_PART_COLUMNS;
constexpr int BLOCKS_PER_MULTIPROCESSOR = 2;
constexpr int MAX_SHARED_BYTES = 88 << 10;

template <bool HALF, int KEYS, bool JOINT> struct worker {
    static constexpr int SLAB_BYTES = KEYS * SLAB_ROW_BYTES;

    const problem &p;
    job work;
    int first_column;
    uint32_t value_tile;
    uint32_t key_tile = value_tile + COLUMNS / SLAB_COLUMNS * SLAB_BYTES;
    int n_columns = min(COLUMNS, p.shape.value_width - first_column);

    __device__ void load(uint32_t tile, const isb_head_rows &rows, int block, int first,
                         int width) const
    {
        job source = JOINT ? work.narrowed_to(work.visit(p, block)) : work;
        int start = (JOINT ? source.first_block<KEYS>() : block) * KEYS;
        const uint16_t *own = source.key_at(p, rows, start + loaded_row<KEYS>());
        load_tile<KEYS>(tile, own ? own + first : nullptr, width / SLAB_COLUMNS);
        commit_copies();
    }

    __device__ void score(float (&scores)[KEYS / 2], const uint16_t *const (&queries)[2]) const
    {
#pragma unroll 1
        for (int slab = 0; slab < p.shape.key_width / SLAB_COLUMNS; slab++) {
#pragma unroll
            for (int step = 0; step < 4; step++) {
                uint32_t a[4];
#pragma unroll
                for (int i = 0; i < 4; i++)
                    a[i] = reinterpret_cast<const uint32_t *>(
                        queries[i % 2])[32 * slab + 8 * step + i / 2 * 4 + threadIdx.x % 4];
#pragma unroll
                for (int key = 0; key < KEYS; key += 16) {
                    uint32_t b[4];
                    load_operand_b<SLAB_ROW_BYTES>(b, key_tile + slab * SLAB_BYTES, key, step);
                    multiply_add<HALF>(scores + key / 2, a, b[0], b[1]);
                    multiply_add<HALF>(scores + key / 2 + 4, a, b[2], b[3]);
                }
            }
        }
    }

    __device__ void gather(float (&values)[COLUMNS / 2], const uint32_t (&weights)[KEYS / 4]) const
    {
        int lane = threadIdx.x % WARP;
#pragma unroll
        for (int slab = 0; slab < COLUMNS / SLAB_COLUMNS; slab++) {
            if (slab * SLAB_COLUMNS >= n_columns)
                break;
#pragma unroll
            for (int key = 0; key < KEYS; key += 16) {
                const uint32_t *w = weights + key / 4;
                const uint32_t a[] = {w[0], w[1], w[2], w[3]};
#pragma unroll
                for (int step = 0; step < 4; step++) {
                    uint32_t b[4];
                    load_matrices_transposed(
                        b, value_tile + slab * SLAB_BYTES +
                               swizzled<SLAB_ROW_BYTES>(key + lane % 16, 2 * step + lane / 16));
                    multiply_add<HALF>(values + 32 * slab + 8 * step, a, b[0], b[1]);
                    multiply_add<HALF>(values + 32 * slab + 8 * step + 4, a, b[2], b[3]);
                }
            }
        }
    }

    /* For any block but the job's first. */
    __device__ bool opens_segment(int block) const
    {
        int n_keys = p.shape.segment_keys;
        return JOINT ? !lie_in_one_segment(work.visit(p, block - 1), work.visit(p, block), n_keys)
                     : (block * KEYS & (n_keys - 1)) == 0;
    }

    __device__ void run() const
    {
        int first = work.first_block<KEYS>(), last = work.last_block<KEYS>();
        int last_row = work.task.n_rows - 1;
        bool warp_has_rows = int(threadIdx.x) / WARP * 16 <= last_row;
        load(key_tile, p.k, first, 0, p.shape.key_width);
        const uint16_t *const queries[] = {work.row_at<JOINT>(p, p.q, min(own_row(0), last_row)),
                                           work.row_at<JOINT>(p, p.q, min(own_row(1), last_row))};
        sight<KEYS> view(p, work, 0);
        auto *stashes = reinterpret_cast<float4 *>(p.scratch.stashes);
        tally<COLUMNS> sums = {stashes + stash_index<COLUMNS>(blockIdx.x * TEAM + threadIdx.x)};

        for (int block = first; block <= last; block++) {
            visibility mask = view.read_mask(block);
            wait_for_copies<0>();
            __syncthreads();
            load(value_tile, p.v, block, first_column, n_columns);
            float scores[KEYS / 2] = {};
            if (warp_has_rows)
                score(scores, queries);
            wait_for_copies<0>();
            __syncthreads();
            if (block < last)
                load(key_tile, p.k, block + 1, 0, p.shape.key_width);
            if (!warp_has_rows)
                continue;

            bool opens = block > first && opens_segment(block);
            float factor = cap_scores(scores, p.scale, p.soft_cap);
            if constexpr (JOINT)
                joint_sight<KEYS>(p, work).hide(scores, work.visit(p, block));
            else
                view.hide(scores, block, mask);
            sums.weigh(scores, factor, opens);
            sums.rescale(opens);
            uint32_t weights[KEYS / 4];
            round_weights<HALF>(weights, scores);
            gather(sums.values, weights);
        }
        job_output<HALF, COLUMNS, JOINT>{p, work, 0, first_column, n_columns, 1}.store(sums);
    }
};

/* Only with SHARES can it run joint tasks. */
template <bool HALF, int KEYS, bool SHARES>
static __global__ void __launch_bounds__(TEAM, BLOCKS_PER_MULTIPROCESSOR)
    attend(const __grid_constant__ problem p)
{
    extern __shared__ __align__(128) char tiles[];
    let_next_kernel_start();
    wait_for_earlier_kernels();
    int n_parts = ISB_CEIL_DIV(p.shape.value_width, COLUMNS);
    int64_t n_turns = int64_t(p.list->n_tasks) * p.shape.n_kv * n_parts;

    /* Tasks come longest first, and are dealt to the blocks back and forth. */
    for (int64_t round = 0;; round++) {
        int64_t turn = round * gridDim.x + (round % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
        if (turn >= n_turns)
            return;
        job work = job::find(p, int(turn / n_parts));
        int first_column = int(turn % n_parts) * COLUMNS;
        if (SHARES && work.task.members)
            worker<HALF, KEYS, true>{p, work, first_column, shared_address(tiles)}.run();
        else
            worker<HALF, KEYS, false>{p, work, first_column, shared_address(tiles)}.run();
    }
}

template <int KEYS> static auto choose_kernel(const problem &p)
{
    return p.shares               ? attend<false, KEYS, true>
           : p.element == ISB_F16 ? attend<true, KEYS, false>
                                  : attend<false, KEYS, false>;
}

extern "C" cudaError_t isb_launch_portable_attention(const isb_queue *queue, const problem *p)
{
    int keys = ISB_BLOCK_KEYS(p->shape.value_width);
    auto kernel = keys == 64 ? choose_kernel<64>(*p) : choose_kernel<128>(*p);
    cudaError_t error = allow_shared_bytes(kernel, MAX_SHARED_BYTES);
    if (error != cudaSuccess)
        return error;
    return launch(queue, kernel,
                  {dim3(BLOCKS_PER_MULTIPROCESSOR * queue->n_multiprocessors), TEAM,
                   2 * keys * (p->shape.key_width + COLUMNS)},
                  *p);
}
