/* What the products for sm_90a share: a ring of stages in shared memory, which loaders fill and
 * warpgroups multiply. */
#ifndef ISB_BACKEND_CUDA_PRODUCT_RING_CUH
#define ISB_BACKEND_CUDA_PRODUCT_RING_CUH

#include "backend/cuda/product/layout.cuh"
#include "backend/cuda/shared/ptx_hopper.cuh"
#include "backend/cuda/shared/tensor_map.cuh"
#include "base/memory.h"

constexpr int MAX_STAGES = 16;
constexpr int OPENED_TOGETHER = 8; /* there must be barriers for a multiple of this many stages */
constexpr int STAGE_ALIGNMENT = 1024;
/* Over half of a multiprocessor's memory on purpose. With two products on one, their blocks spread
 * unevenly, and decoding Llama-3.1-8B on an H100 takes 14% longer. */
constexpr int RING_BYTES = 200 << 10;
/* For aligning the ring, and for the unused half of a swapped step to read. */
constexpr int RING_SLACK = STAGE_ALIGNMENT + 2 * TILE_VALUES;

/* With a grouped product's 8 rows the operands change places: the weights are the 64 rows of each
 * step, and the inputs its 8 columns. That gives the same bits, and a faster chain.
 *
 * PAIRED blocks lie one above the other in a cluster, and each loads half of the weights for both.
 * That saves power, which is what limits a large product. */
template <int ROWS, int COLUMNS, bool PAIRED = false> struct tiling {
    static constexpr int sharers = PAIRED ? 2 : 1;
    static constexpr bool swapped = ROWS == 8;
    static constexpr int warpgroups = ISB_CEIL_DIV(ROWS, 64);
    /* It mostly streams weights, which then have barriers of their own. */
    static constexpr bool is_throttled = ROWS <= 64;
    static constexpr int rows = ROWS;
    static constexpr int columns = COLUMNS;
    static constexpr int panels = COLUMNS / ISB_PANEL_ROWS;
    static constexpr int multipliers = warpgroups * WARPGROUP;
    /* Tiles of 64 inputs in a stage: narrow blocks take several, to wait less often. */
    static constexpr int depth = COLUMNS >= 128 ? 1 : 128 / COLUMNS;
    static constexpr int weight_bytes = depth * COLUMNS * TILE_ROW_BYTES;
    static constexpr int n_sums = swapped ? 16 : COLUMNS / 2;
    static_assert((!swapped || COLUMNS <= 64) && (!PAIRED || (depth == 1 && warpgroups == 2)));

    /* Where in the tile the sums lie that multiply_tile gives a warp. */
    __device__ static int warp_row(int warp)
    {
        return !swapped ? 16 * warp : warp < panels ? 0 : rows;
    }
    __device__ static int warp_panel(int warp)
    {
        return swapped ? warp : 0;
    }
};

/* A place in a ring. */
struct ring_cursor {
    uint32_t ring, barriers;
    int stage_bytes, n_stages;
    int stage = 0;
    uint32_t parity = 0;

    /* One warp calls this, and the block meets before the ring is used. A stage is full, and empty
     * again, after so many arrivals. */
    __device__ void open(int n_fillers, int n_emptiers) const
    {
        /* Lanes would take turns at this, at some 50 cycles each. */
        if (threadIdx.x % WARP > 0)
            return;
#pragma unroll 1
        for (int first = 0; first < n_stages; first += OPENED_TOGETHER)
#pragma unroll
            for (int i = 0; i < OPENED_TOGETHER; i++) {
                barrier_init(barriers + 16 * (first + i), n_fillers);
                barrier_init(barriers + 16 * (first + i) + 8, n_emptiers);
            }
        publish_barriers();
    }
    __device__ uint32_t start() const
    {
        return ring + stage * stage_bytes;
    }
    __device__ uint32_t filled() const
    {
        return barriers + 16 * stage;
    }
    __device__ uint32_t emptied() const
    {
        return filled() + 8;
    }
    __device__ void advance()
    {
        if (++stage == n_stages) {
            stage = 0;
            parity ^= 1;
        }
    }
    /* By no more than the whole ring. */
    __device__ void skip(int count)
    {
        if ((stage += count) >= n_stages) {
            stage -= n_stages;
            parity ^= 1;
        }
    }
};

/* Enough to keep the memory busy. Further requests only queue, and the small loads that a step is
 * waiting for queue behind them. */
constexpr int IN_FLIGHT_BYTES = 48 << 10;

/* Keeps a loader within some stages of the oldest one that has not landed. */
struct throttle {
    ring_cursor oldest;
    int n_free;

    __device__ throttle(ring_cursor start, int n_stages)
        : oldest(start), n_free(min(n_stages, start.n_stages))
    {
    }
    __device__ void wait()
    {
        if (n_free > 0) {
            n_free--;
            return;
        }
        barrier_wait(oldest.filled(), oldest.parity);
        oldest.advance();
    }
};

/* A stage is its inputs, then its weights. */
template <typename Tiling> struct cursor : ring_cursor {
    __device__ int input_bytes() const
    {
        return stage_bytes - Tiling::weight_bytes;
    }
    __device__ uint32_t weights() const
    {
        return start() + input_bytes();
    }
    /* Its `filled` is the weights' barrier. */
    __device__ ring_cursor of_weights() const
    {
        ring_cursor own = *this;
        own.barriers += Tiling::is_throttled ? 16 * MAX_STAGES : 0;
        return own;
    }
};

/* The block must meet before the ring is used. A stage's inputs have come after `n_fillers`
 * arrivals, and its weights after one. */
template <typename Tiling>
__device__ cursor<Tiling> open_ring(int loaded_rows, int n_stages, int n_fillers)
{
    extern __shared__ char ring[];
    __shared__ uint64_t barriers[(Tiling::is_throttled ? 4 : 2) * MAX_STAGES];
    /* Else each use works the addresses out anew, from a slow special register. */
    uint32_t stages = uniform(ISB_ROUND_UP(shared_address(ring), STAGE_ALIGNMENT));
    cursor<Tiling> start = {{stages, uint32_t(uniform(shared_address(barriers))),
                             Tiling::depth * loaded_rows * TILE_ROW_BYTES + Tiling::weight_bytes,
                             n_stages}};
    if (threadIdx.x < WARP)
        start.open(n_fillers + !Tiling::is_throttled, 4 * Tiling::warpgroups * Tiling::sharers);
    else if (Tiling::is_throttled && threadIdx.x < 2 * WARP)
        start.of_weights().open(1, 1);
    return start;
}

__device__ inline uint64_t move_operand(uint64_t operand, uint32_t n_bytes)
{
    return operand >> 32 << 32 | uint32_t(operand) + n_bytes / 16;
}

/* Tiles of inputs past the last are loaded as zeros, which leave a sum as it is. A lone warpgroup
 * starts on a stage before it has finished the last; two keep the tensor cores busy in turns. */
template <bool GATHERED, typename Tiling, int N>
__device__ void run_chains(float (&sums)[N], cursor<Tiling> &at, int warp, int n_input_tiles)
{
    constexpr bool overlaps = Tiling::warpgroups == 1;
    uint32_t layer_bytes =
        Tiling::swapped ? 8 * TILE_ROW_BYTES : uniform(at.input_bytes() / Tiling::depth);
    uint32_t held = 0;
    int tile = 0;
    /* If the loop could be skipped, the assembler would make each step wait for the last. */
    do {
        /* With addresses that are known to be uniform, steps issue back to back. */
        uint32_t stage = uniform(at.start());
        uint64_t inputs = describe_operand(stage + warp / 4 * 64 * TILE_ROW_BYTES);
        uint64_t weights = describe_operand(stage + Tiling::depth * layer_bytes);
        if constexpr (Tiling::is_throttled)
            barrier_wait_both(at.filled(), at.parity, at.of_weights().filled(), at.parity);
        else
            barrier_wait(at.filled(), at.parity);
        if constexpr (GATHERED) /* and not written by the copy engine */
            publish_copies();
        warpgroup_begin(sums);
#pragma unroll
        for (int step = 0; step < 4 * Tiling::depth; step++) {
            uint64_t x = move_operand(inputs, step / 4 * layer_bytes + step % 4 * 32);
            uint64_t w =
                move_operand(weights, step / 4 * Tiling::columns * TILE_ROW_BYTES + step % 4 * 32);
            warpgroup_multiply_add(sums, Tiling::swapped ? w : x, Tiling::swapped ? x : w);
        }
        if constexpr (overlaps) {
            warpgroup_commit();
            warpgroup_wait<1>(sums);
            if (tile > 0)
                warp_arrive(held);
            held = at.emptied();
        } else {
            warpgroup_end(sums);
            if constexpr (Tiling::sharers > 1)
                warp_arrive_in_pair(at.emptied());
            else
                warp_arrive(at.emptied());
        }
        at.advance();
    } while ((tile += Tiling::depth) < n_input_tiles);
    if constexpr (overlaps) {
        warpgroup_wait<0>(sums);
        warp_arrive(held);
    }
}

/* Gives each warp a panel of a swapped tile, laid out as if it were not. */
__device__ inline void turn_sums(float (&sums)[16], const float (&swapped)[4], int warp)
{
    __shared__ float turned[8][64 + 4];
    int upper = threadIdx.x % WARP / 4, pair = threadIdx.x % 4 * 2;
    meet_at<WARPGROUP>(1);
#pragma unroll
    for (int i = 0; i < 4; i++)
        turned[pair + i % 2][16 * warp + upper + i / 2 * 8] = swapped[i];
    meet_at<WARPGROUP>(1);
#pragma unroll
    for (int i = 0; i < 8; i++)
        sums[i / 2 * 4 + i % 2] =
            turned[upper][warp % 2 * ISB_PANEL_ROWS + i / 2 * 8 + pair + i % 2];
}

/* Takes a tile's stages as they fill. `sums` must be zero. */
template <bool GATHERED, typename Tiling>
__device__ void multiply_tile(float (&sums)[Tiling::n_sums], cursor<Tiling> &at, int warp,
                              int n_input_tiles)
{
    if constexpr (Tiling::swapped) {
        float swapped[4] = {};
        run_chains<GATHERED>(swapped, at, warp, n_input_tiles);
        turn_sums(sums, swapped, warp);
    } else {
        run_chains<GATHERED>(sums, at, warp, n_input_tiles);
    }
}

/* A box is `depth` tiles of `box_rows` rows. */
inline bool map_inputs(const isb_queue *queue, CUtensorMap *map, const void *data, int64_t stride,
                       cuuint64_t n_rows, cuuint64_t n_inputs, cuuint32_t box_rows,
                       cuuint32_t depth)
{
    cuuint64_t row_bytes = stride * sizeof(bf16);
    return encode_map(queue, map, data, {ISB_TILE_INPUTS, n_rows, 1, n_inputs / ISB_TILE_INPUTS},
                      {row_bytes, row_bytes * n_rows, TILE_ROW_BYTES},
                      {ISB_TILE_INPUTS, box_rows, 1, depth});
}

template <typename Tiling>
bool map_weights(const isb_queue *queue, CUtensorMap *map, const void *data, cuuint64_t n_panels,
                 cuuint64_t n_tiles)
{
    return encode_map(
        queue, map, data, {ISB_TILE_INPUTS, ISB_PANEL_ROWS, n_panels, n_tiles},
        {TILE_ROW_BYTES, n_tiles * TILE_ROW_BYTES * ISB_PANEL_ROWS, 2 * TILE_VALUES},
        {ISB_TILE_INPUTS, ISB_PANEL_ROWS, Tiling::panels / Tiling::sharers, Tiling::depth});
}

#endif
