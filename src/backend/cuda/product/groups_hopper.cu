/* The grouped product (grouped GEMM) for sm_90a. Its order is in epilogue.cuh.
 *
 * Each block is persistent. One thread streams weights into a ring through the copy engine (TMA),
 * and never waits for the kernel before. Two warps gather the inputs' scattered rows into the same
 * stages. One or two warpgroups, of 64 rows each, multiply. */
#include "backend/cuda/product/gather.cuh"

struct grouped_problem {
    CUtensorMap weights;
    isb_grouped_product product;
    int loaded_rows; /* room for this many in a stage; the sums of rows not loaded are dropped */
    int n_stages;
    uint64_t weight_policy;
};

__device__ inline int count_input_tiles(const grouped_problem &p)
{
    return p.product.first_matrix.shape.n_inputs / ISB_TILE_INPUTS;
}

template <typename Tiling>
__device__ void stream_weights(const grouped_problem &p, const directory<Tiling::rows> &tiles,
                               cursor<Tiling> at)
{
    /* One row's experts are over too soon to gain from it. */
    throttle requests = {at.of_weights(), p.product.n_rows > 1
                                              ? IN_FLIGHT_BYTES / Tiling::weight_bytes
                                              : MAX_STAGES};
    for (int index = blockIdx.x; index < tiles.count_tiles(); index += gridDim.x) {
        group_tile tile = tiles.locate(index);
        int panel = tile.matrix * count_panels(p.product) + tile.panel;
        for (int k = 0; k < count_input_tiles(p); k += Tiling::depth, at.advance()) {
            barrier_wait(at.emptied(), at.parity ^ 1);
            if constexpr (Tiling::is_throttled)
                requests.wait();
            uint32_t filled = at.of_weights().filled();
            barrier_arrive_expecting(filled, Tiling::weight_bytes);
            copy_box(at.weights(), &p.weights, 0, panel, k, filled, p.weight_policy);
        }
    }
}

template <typename Tiling>
__device__ void multiply_tiles(const grouped_problem &p, const directory<Tiling::rows> &tiles,
                               cursor<Tiling> at)
{
    int warp = uniform(threadIdx.x / WARP);
    wait_for_earlier_kernels();
    int n_tiles = uniform(tiles.count_tiles());
    for (int index = blockIdx.x; index < n_tiles; index += gridDim.x) {
        group_tile tile = tiles.locate(index);
        if (Tiling::warpgroups > 1 && warp / 4 * 64 >= uniform(tile.n_rows)) {
            for (int k = 0; k < count_input_tiles(p); k += Tiling::depth, at.advance()) {
                barrier_wait(at.filled(), at.parity);
                warp_arrive(at.emptied());
            }
            continue;
        }
        own_members members(p.product, tile, Tiling::warp_row(warp));
        float sums[Tiling::n_sums] = {};
        multiply_tile<true>(sums, at, warp, count_input_tiles(p));
        members.finish(p.product, sums, tile.panel + Tiling::warp_panel(warp));
    }
}

template <typename Tiling>
static __global__ void __launch_bounds__(Tiling::multipliers + GATHERERS + WARP, 1)
    multiply_groups(const __grid_constant__ grouped_problem p)
{
    __shared__ directory<Tiling::rows> tiles;
    cursor<Tiling> start = open_ring<Tiling>(p.loaded_rows, p.n_stages, GATHERERS);
    if (threadIdx.x == Tiling::multipliers + GATHERERS)
        prefetch_map(&p.weights);
    tiles.fill(p.product, Tiling::panels);

    if (threadIdx.x < Tiling::multipliers)
        multiply_tiles<Tiling>(p, tiles, start);
    else if (threadIdx.x < Tiling::multipliers + GATHERERS)
        gather_inputs<Tiling>(p.product, tiles, start, p.loaded_rows, count_input_tiles(p));
    else if (threadIdx.x % WARP == 0)
        stream_weights<Tiling>(p, tiles, start);
}

template <typename Tiling>
static cudaError_t launch_tiled(const isb_queue *queue, const isb_grouped_product *product)
{
    grouped_problem p = {};
    p.product = *product;
    p.loaded_rows = ISB_MIN(ISB_ROUND_UP(product->n_rows, 8), Tiling::rows);
    p.weight_policy = product->n_rows <= Tiling::rows ? EVICT_FIRST : EVICT_NORMAL;
    int stage_bytes = Tiling::depth * p.loaded_rows * TILE_ROW_BYTES + Tiling::weight_bytes;
    /* A smaller ring for small products is no faster. */
    p.n_stages = ISB_MIN(RING_BYTES / stage_bytes, MAX_STAGES);
    if (!map_weights<Tiling>(queue, &p.weights, product->first_matrix.data,
                             cuuint64_t(product->projection.n_matrices) * count_panels(*product),
                             product->first_matrix.shape.n_inputs / ISB_TILE_INPUTS))
        return cudaErrorInvalidValue;

    cudaError_t error = allow_shared_bytes(multiply_groups<Tiling>, RING_BYTES + RING_SLACK);
    if (error != cudaSuccess)
        return error;
    int n_blocks =
        ISB_MIN(bound_tiles(*product, Tiling::rows, Tiling::panels), queue->n_multiprocessors);
    return launch(queue, multiply_groups<Tiling>,
                  {dim3(n_blocks), Tiling::multipliers + GATHERERS + WARP,
                   p.n_stages * stage_bytes + RING_SLACK},
                  p);
}

extern "C" cudaError_t isb_launch_hopper_groups(const isb_queue *queue,
                                                const isb_grouped_product *product)
{
    if (!grouped_forms::has(epilogue_of(*product), product->first_matrix.shape))
        return cudaErrorNotSupported;
    /* Tiles of 32 outputs are no faster, though they spread more evenly. */
    if (product->n_rows <= 8)
        return launch_tiled<tiling<8, 64>>(queue, product);
    /* Up to here a matrix seldom has more than 64 rows, and the product only streams weights. */
    if (product->n_rows <= 64 || mean_members(*product) <= 32)
        return launch_tiled<tiling<64, 64>>(queue, product);
    if (product->first_matrix.shape.n_rows <= 128)
        return launch_tiled<tiling<128, 128>>(queue, product);
    return launch_tiled<tiling<128, 256>>(queue, product);
}
