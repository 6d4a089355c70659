/* The matrix product (GEMM) for sm_90a. Its order is in epilogue.cuh.
 *
 * Each block is persistent. Two threads keep a ring of stages full through the copy engine (TMA);
 * one or two warpgroups, of 64 rows each, multiply. Weights do not depend on the kernel before, so
 * the thread that loads them never waits for that one. */
#include "backend/cuda/product/epilogue.cuh"
#include "backend/cuda/product/ring.cuh"
#include "backend/cuda/shared/launch.cuh"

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

/* Calls `load` for each of the block's stages, once it is empty. */
template <typename Tiling, typename Load>
__device__ void fill_stages(const problem &p, cursor<Tiling> at, Load load)
{
    int n_tiles = p.product.matrix.shape.n_inputs / ISB_TILE_INPUTS;
    for (int index = blockIdx.x; index < p.blocks_down * p.blocks_across; index += gridDim.x) {
        origin from = locate<Tiling>(p, index);
        for (int tile = 0; tile < n_tiles; tile += Tiling::depth, at.advance()) {
            barrier_wait(at.emptied(), at.parity ^ 1);
            load(at, from, tile);
        }
    }
}

template <typename Tiling> __device__ void load_weights(const problem &p, cursor<Tiling> start)
{
    throttle requests = {start.of_weights(), IN_FLIGHT_BYTES / Tiling::weight_bytes};
    fill_stages(p, start, [&](const cursor<Tiling> &at, origin from, int tile) {
        if constexpr (Tiling::is_throttled)
            requests.wait();
        uint32_t filled = at.of_weights().filled();
        barrier_arrive_expecting(filled, Tiling::weight_bytes);
        int part = blockIdx.x % Tiling::sharers;
        uint32_t to = at.weights() + part * (Tiling::weight_bytes / Tiling::sharers);
        int panel = from.panel + part * (Tiling::panels / Tiling::sharers);
        if constexpr (Tiling::sharers > 1)
            copy_box_to_pair(to, &p.weights, 0, panel, tile, filled, p.weight_policy);
        else
            copy_box(to, &p.weights, 0, panel, tile, filled, p.weight_policy);
    });
}

template <typename Tiling> __device__ void load_inputs(const problem &p, cursor<Tiling> start)
{
    prefetch_map(&p.inputs);
    wait_for_earlier_kernels();
    fill_stages(p, start, [&](const cursor<Tiling> &at, origin from, int tile) {
        barrier_arrive_expecting(at.filled(), at.input_bytes());
        copy_box(at.start(), &p.inputs, from.row, 0, tile, at.filled(), EVICT_NORMAL);
    });
}

template <typename Tiling> __device__ void run_multiplier(const problem &p, cursor<Tiling> at)
{
    int n_tiles = p.product.matrix.shape.n_inputs / ISB_TILE_INPUTS;
    int warp = uniform(threadIdx.x / WARP);
    wait_for_earlier_kernels();

    for (int index = blockIdx.x; index < p.blocks_down * p.blocks_across; index += gridDim.x) {
        float sums[Tiling::n_sums] = {};
        multiply_tile<false>(sums, at, warp, n_tiles);
        origin from = locate<Tiling>(p, index);
        finish(p.product, sums, from.row + 16 * warp, from.panel, from.first_own_row);
    }
}

template <typename Tiling>
static __global__ void __launch_bounds__(Tiling::multipliers + 2 * WARP, 1)
    multiply(const __grid_constant__ problem p)
{
    let_next_kernel_start();
    cursor<Tiling> start = open_ring<Tiling>(p.loaded_rows, p.n_stages, 1);
    __syncthreads();
    if constexpr (Tiling::sharers > 1)
        meet_in_cluster();

    if (threadIdx.x < Tiling::multipliers)
        run_multiplier(p, start);
    else if (threadIdx.x == Tiling::multipliers)
        load_weights(p, start);
    else if (threadIdx.x == Tiling::multipliers + WARP)
        load_inputs(p, start);
    /* A block must outlast the other's arrivals at its barriers. */
    if constexpr (Tiling::sharers > 1) {
        __syncwarp();
        meet_in_cluster();
    }
}

template <typename Tiling>
static cudaError_t launch_tiled(const isb_queue *queue, const isb_product *product)
{
    const isb_matrix_shape &shape = product->matrix.shape;
    cuuint64_t n_tiles = shape.n_inputs / ISB_TILE_INPUTS;
    cuuint64_t n_panels = ISB_CEIL_DIV(shape.n_rows, ISB_PANEL_ROWS);

    problem p = {};
    p.product = *product;
    p.loaded_rows = ISB_MIN(ISB_ROUND_UP(product->n_rows, 8), Tiling::rows);
    p.blocks_down = ISB_CEIL_DIV(product->n_rows, Tiling::rows * Tiling::sharers) * Tiling::sharers;
    p.blocks_across = ISB_CEIL_DIV(shape.n_rows, Tiling::columns);
    p.weight_policy = p.blocks_down == 1 ? EVICT_FIRST : EVICT_NORMAL;
    int stage_bytes = Tiling::depth * p.loaded_rows * TILE_ROW_BYTES + Tiling::weight_bytes;
    p.n_stages = ISB_MIN(RING_BYTES / stage_bytes, MAX_STAGES);

    if (!map_inputs(queue, &p.inputs, product->input, product->input_stride, product->n_rows,
                    shape.n_inputs, p.loaded_rows, Tiling::depth) ||
        !map_weights<Tiling>(queue, &p.weights, product->matrix.data, n_panels, n_tiles))
        return cudaErrorInvalidValue;

    cudaError_t error = allow_shared_bytes(multiply<Tiling>, RING_BYTES + RING_SLACK);
    if (error != cudaSuccess)
        return error;
    int n_blocks = ISB_MIN(p.blocks_down * p.blocks_across,
                           queue->n_multiprocessors / Tiling::sharers * Tiling::sharers);
    return launch(queue, multiply<Tiling>,
                  {dim3(n_blocks), Tiling::multipliers + 2 * WARP,
                   p.n_stages * stage_bytes + RING_SLACK, Tiling::sharers},
                  p);
}

struct candidate {
    int rows, columns;     /* of a block, or of a pair */
    int wave_microseconds; /* for one block on every multiprocessor of an H100, at 4,096 inputs */
    cudaError_t (*launch)(const isb_queue *, const isb_product *);
    int sharers = 1;

    int estimate(const isb_queue *queue, const isb_product *product) const
    {
        int n_blocks = ISB_CEIL_DIV(product->n_rows, rows) *
                       ISB_CEIL_DIV(product->matrix.shape.n_rows, columns);
        return ISB_CEIL_DIV(n_blocks, queue->n_multiprocessors / sharers) * wave_microseconds;
    }
};

static const candidate candidates[] = {
    {64, 32, 12, launch_tiled<tiling<64, 32>>},
    {64, 64, 15, launch_tiled<tiling<64, 64>>},
    {128, 64, 18, launch_tiled<tiling<128, 64>>},
    {128, 128, 24, launch_tiled<tiling<128, 128>>},
    {128, 256, 43, launch_tiled<tiling<128, 256>>},
    {256, 256, 41, launch_tiled<tiling<128, 256, true>>, 2},
};

extern "C" cudaError_t isb_launch_hopper_product(const isb_queue *queue, const isb_product *product)
{
    if (!product_forms::has(product->epilogue, product->matrix.shape))
        return cudaErrorNotSupported;
    const candidate *best = candidates;
    for (const candidate &other : candidates)
        if (other.rows - 64 < product->n_rows &&
            other.estimate(queue, product) < best->estimate(queue, product))
            best = &other;
    return best->launch(queue, product);
}
