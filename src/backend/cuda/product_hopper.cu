/* The matrix product for sm_90a. Its order is in epilogue.cuh.
 *
 * Each block is persistent. One thread, the loader, keeps a ring of stages full through the copy
 * engine; one or two warpgroups, of 64 rows each, multiply. Weights do not depend on the kernel
 * before, so the loader fetches them while that one still runs. */
#include "backend/cuda/epilogue.cuh"
#include "backend/cuda/launch.cuh"
#include "backend/cuda/ptx_hopper.cuh"

constexpr int MAX_STAGES = 16;
constexpr int STAGE_ALIGNMENT = 1024;
/* Over half of a multiprocessor's memory on purpose. With two products on one, their blocks spread
 * unevenly, and decoding Llama-3.1-8B on an H100 takes 14% longer. */
constexpr int RING_BYTES = 200 << 10;
/* Rows that sweep the weights together, so that both stay in the L2 cache. */
constexpr int SWEEP_ROWS = 2048;

template <int WARPGROUPS, int COLUMNS> struct tiling {
    static constexpr int warpgroups = WARPGROUPS;
    static constexpr int rows = 64 * WARPGROUPS;
    static constexpr int columns = COLUMNS;
    static constexpr int panels = COLUMNS / ISB_PANEL_ROWS;
    static constexpr int threads = WARPGROUPS * WARPGROUP + WARP;
    /* Tiles of 64 inputs in a stage: narrow blocks take several, to wait less often. */
    static constexpr int depth = COLUMNS >= 128 ? 1 : 128 / COLUMNS;
    static constexpr int weight_bytes = depth * COLUMNS * TILE_ROW_BYTES;
};

struct problem {
    CUtensorMap inputs;
    CUtensorMap weights;
    isb_product product;
    /* Rows of the input in a stage. If the block has more, the tensor cores read on into whatever
     * follows in the stage, and those rows' sums are dropped. */
    int loaded_rows;
    int n_stages;
    int blocks_down, blocks_across;
    uint64_t weight_policy;
};

struct origin {
    int row, panel;
    /* The copy engine is slow beyond a tensor's edge, so the last block of rows is moved up to end
     * with the input. It leaves the rows before this one to the block above. */
    int first_own_row;
};

template <typename Tiling> __device__ origin locate(const problem &p, int index)
{
    constexpr int sweep = SWEEP_ROWS / Tiling::rows;
    int first = index / (sweep * p.blocks_across) * sweep;
    int height = min(sweep, p.blocks_down - first);
    int within = index % (sweep * p.blocks_across);
    int row = (first + within % height) * Tiling::rows;
    return {max(min(row, p.product.n_rows - Tiling::rows), 0), within / height * Tiling::panels,
            row};
}

/* A place in the ring. A stage is its inputs, then its weights. */
template <typename Tiling> struct cursor {
    uint32_t ring, barriers;
    int input_bytes, n_stages;
    int stage = 0;
    uint32_t parity = 0;

    __device__ uint32_t inputs() const
    {
        return ring + stage * (input_bytes + Tiling::weight_bytes);
    }
    __device__ uint32_t weights() const
    {
        return inputs() + input_bytes;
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
};

template <typename Tiling>
__device__ void load_weights(const problem &p, const cursor<Tiling> &at, int panel, int tile)
{
    barrier_arrive_expecting(at.filled(), at.input_bytes + Tiling::weight_bytes);
    copy_box(at.weights(), &p.weights, 0, panel, tile, at.filled(), p.weight_policy);
}

template <typename Tiling> __device__ void run_loader(const problem &p, cursor<Tiling> at)
{
    int n_tiles = p.product.matrix.shape.n_inputs / ISB_TILE_INPUTS;
    int n_early = min(p.n_stages * Tiling::depth, n_tiles);
    int first_panel = locate<Tiling>(p, blockIdx.x).panel;
    prefetch_map(&p.inputs);
    cursor<Tiling> early = at;
    for (int tile = 0; tile < n_early; tile += Tiling::depth, early.advance())
        load_weights(p, early, first_panel, tile);
    wait_for_earlier_kernels();

    for (int index = blockIdx.x; index < p.blocks_down * p.blocks_across; index += gridDim.x) {
        origin from = locate<Tiling>(p, index);
        for (int tile = 0; tile < n_tiles; tile += Tiling::depth, at.advance()) {
            if (tile >= n_early) {
                barrier_wait(at.emptied(), at.parity ^ 1);
                load_weights(p, at, from.panel, tile);
            }
            copy_box(at.inputs(), &p.inputs, from.row, 0, tile, at.filled(), EVICT_NORMAL);
        }
        n_early = 0;
    }
}

template <typename Tiling> __device__ void run_multiplier(const problem &p, cursor<Tiling> at)
{
    int n_tiles = p.product.matrix.shape.n_inputs / ISB_TILE_INPUTS;
    int warp = __shfl_sync(ALL_LANES, threadIdx.x / WARP, 0);
    wait_for_earlier_kernels();

    for (int index = blockIdx.x; index < p.blocks_down * p.blocks_across; index += gridDim.x) {
        float sums[Tiling::columns / 2] = {};
        /* Tiles past the last are loaded as zeros, which leave a sum as it is. */
        for (int tile = 0; tile < n_tiles; tile += Tiling::depth, at.advance()) {
            uint64_t a = describe_operand(at.inputs() + warp / 4 * 64 * TILE_ROW_BYTES);
            uint64_t b = describe_operand(at.weights());
            barrier_wait(at.filled(), at.parity);
            warpgroup_begin(sums);
#pragma unroll
            for (int step = 0; step < 4 * Tiling::depth; step++) /* offsets count 16 bytes */
                warpgroup_multiply_add(sums, a + step / 4 * 8 * p.loaded_rows + step % 4 * 2,
                                       b + step / 4 * 8 * Tiling::columns + step % 4 * 2);
            warpgroup_end(sums);
            if (threadIdx.x % WARP == 0)
                barrier_arrive(at.emptied());
        }
        origin from = locate<Tiling>(p, index);
        finish(p.product, sums, from.row + 16 * warp, from.panel, from.first_own_row);
    }
}

template <typename Tiling>
static __global__ void __launch_bounds__(Tiling::threads, 1)
    multiply(const __grid_constant__ problem p)
{
    extern __shared__ char ring[];
    __shared__ uint64_t barriers[2 * MAX_STAGES];
    let_next_kernel_start();
    cursor<Tiling> start = {ISB_ROUND_UP(shared_address(ring), STAGE_ALIGNMENT),
                            shared_address(barriers),
                            Tiling::depth * p.loaded_rows * TILE_ROW_BYTES, p.n_stages};
    if (threadIdx.x == 0) {
        for (cursor<Tiling> at = start; at.parity == 0; at.advance()) {
            barrier_init(at.filled(), 1);
            barrier_init(at.emptied(), 4 * Tiling::warpgroups);
        }
        publish_barriers();
    }
    __syncthreads();

    if (threadIdx.x < Tiling::warpgroups * WARPGROUP)
        run_multiplier(p, start);
    else if (threadIdx.x % WARP == 0)
        run_loader(p, start);
}

/* Four dimensions of bf16, of which the first is one tile's 64 inputs. */
static bool encode_map(const isb_queue *queue, CUtensorMap *map, const void *data,
                       const cuuint64_t (&sizes)[4], const cuuint64_t (&strides)[3],
                       const cuuint32_t (&box)[4])
{
    const cuuint32_t steps[] = {1, 1, 1, 1};
    return queue->encode_tensor_map(map, CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, 4,
                                    const_cast<void *>(data), sizes, strides, box, steps,
                                    CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                                    CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
                                    CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) == CUDA_SUCCESS;
}

template <typename Tiling>
static cudaError_t launch_tiled(const isb_queue *queue, const isb_product *product)
{
    const isb_matrix_shape &shape = product->matrix.shape;
    cuuint64_t n_tiles = shape.n_inputs / ISB_TILE_INPUTS;
    cuuint64_t n_panels = ISB_CEIL_DIV(shape.n_rows, ISB_PANEL_ROWS);
    cuuint64_t row_bytes = n_tiles * TILE_ROW_BYTES;

    problem p = {};
    p.product = *product;
    p.loaded_rows = ISB_MIN(ISB_ROUND_UP(product->n_rows, 8), Tiling::rows);
    p.blocks_down = ISB_CEIL_DIV(product->n_rows, Tiling::rows);
    p.blocks_across = ISB_CEIL_DIV(shape.n_rows, Tiling::columns);
    p.weight_policy = p.blocks_down == 1 ? EVICT_FIRST : EVICT_NORMAL;
    int stage_bytes = Tiling::depth * p.loaded_rows * TILE_ROW_BYTES + Tiling::weight_bytes;
    p.n_stages = ISB_MIN(RING_BYTES / stage_bytes, MAX_STAGES);

    if (!encode_map(queue, &p.inputs, product->input,
                    {ISB_TILE_INPUTS, cuuint64_t(product->n_rows), 1, n_tiles},
                    {row_bytes, row_bytes * product->n_rows, TILE_ROW_BYTES},
                    {ISB_TILE_INPUTS, cuuint32_t(p.loaded_rows), 1, Tiling::depth}) ||
        !encode_map(queue, &p.weights, product->matrix.data,
                    {ISB_TILE_INPUTS, ISB_PANEL_ROWS, n_panels, n_tiles},
                    {TILE_ROW_BYTES, row_bytes * ISB_PANEL_ROWS, 2 * TILE_VALUES},
                    {ISB_TILE_INPUTS, ISB_PANEL_ROWS, Tiling::panels, Tiling::depth}))
        return cudaErrorInvalidValue;

    cudaError_t error = allow_shared_bytes(multiply<Tiling>, RING_BYTES + STAGE_ALIGNMENT);
    if (error != cudaSuccess)
        return error;
    int n_blocks = ISB_MIN(p.blocks_down * p.blocks_across, queue->n_multiprocessors);
    return launch(queue, multiply<Tiling>,
                  {dim3(n_blocks), Tiling::threads, p.n_stages * stage_bytes + STAGE_ALIGNMENT}, p);
}

struct candidate {
    int rows, columns;
    int wave_microseconds; /* for one block on every multiprocessor of an H100, at 4,096 inputs */
    cudaError_t (*launch)(const isb_queue *, const isb_product *);

    int estimate(const isb_queue *queue, const isb_product *product) const
    {
        int n_blocks = ISB_CEIL_DIV(product->n_rows, rows) *
                       ISB_CEIL_DIV(product->matrix.shape.n_rows, columns);
        return ISB_CEIL_DIV(n_blocks, queue->n_multiprocessors) * wave_microseconds;
    }
};

static const candidate candidates[] = {
    {64, 32, 12, launch_tiled<tiling<1, 32>>},    {64, 64, 15, launch_tiled<tiling<1, 64>>},
    {128, 64, 18, launch_tiled<tiling<2, 64>>},   {128, 128, 24, launch_tiled<tiling<2, 128>>},
    {128, 256, 43, launch_tiled<tiling<2, 256>>},
};

extern "C" cudaError_t isb_launch_hopper_product(const isb_queue *queue, const isb_product *product)
{
    const candidate *best = candidates;
    for (const candidate &other : candidates)
        if (other.rows - 64 < product->n_rows &&
            other.estimate(queue, product) < best->estimate(queue, product))
            best = &other;
    return best->launch(queue, product);
}
