/* The plain and the grouped product (GEMM) for sm_80 and later, on mma.sync. Their order is in
 * epilogue.cuh. */
#include "backend/cuda/product/groups.cuh"

/* Four warps down the rows, and WARPS_ACROSS across the panels. */
template <int WARP_STRIPS, int WARP_PANELS, int WARPS_ACROSS, int STAGES> struct tiling {
    static constexpr int strips = WARP_STRIPS; /* of 16 rows, in a warp */
    static constexpr int warp_panels = WARP_PANELS;
    static constexpr int stages = STAGES;
    static constexpr int rows = 4 * 16 * WARP_STRIPS;
    static constexpr int panels = WARP_PANELS * WARPS_ACROSS;
    static constexpr int threads = 4 * WARPS_ACROSS * WARP;
    static constexpr int loads = rows / (threads / 8); /* of input rows, by each thread */
    static constexpr int input_bytes = rows * TILE_ROW_BYTES;
    static constexpr int stage_bytes = input_bytes + panels * ISB_PANEL_ROWS * TILE_ROW_BYTES;
};

/* All stay within the 99 KiB that the smallest of these GPUs gives a block; the last two, beside
 * a directory. */
using narrow = tiling<1, 1, 1, 8>;
using wide = tiling<2, 2, 2, 3>;
using narrow_group = tiling<1, 1, 1, 7>;
using wide_group = tiling<2, 1, 2, 3>;

template <typename Tiling> struct block_operands {
    isb_matrix matrix;
    int first_panel;
    int n_rows;
    const bf16 *inputs[Tiling::loads]; /* the rows that this thread loads; NULL beyond the last */

    __device__ static int loaded_row(int index)
    {
        return index * (Tiling::threads / 8) + threadIdx.x / 8;
    }
    __device__ static int warp_row()
    {
        return threadIdx.x / WARP % 4 * 16 * Tiling::strips;
    }
    __device__ static int warp_panel()
    {
        return threadIdx.x / WARP / 4 * Tiling::warp_panels;
    }
};

template <typename Tiling>
__device__ void load_stage(const block_operands<Tiling> &block, uint32_t stage, int tile)
{
    const isb_matrix_shape &shape = block.matrix.shape;
    const bf16 *weights = static_cast<const bf16 *>(block.matrix.data);
    int chunk = threadIdx.x % 8;
#pragma unroll
    for (int i = 0; i < Tiling::loads; i++) {
        const bf16 *row = block.inputs[i];
        copy_async(stage + swizzled<TILE_ROW_BYTES>(block.loaded_row(i), chunk),
                   row ? row + tile * ISB_TILE_INPUTS + 8 * chunk : weights, row != nullptr);
    }
#pragma unroll
    for (int i = 0; i < Tiling::panels * ISB_PANEL_ROWS; i += Tiling::threads / 8) {
        int slot = i + threadIdx.x / 8;
        int64_t panel = block.first_panel + slot / ISB_PANEL_ROWS;
        bool real = panel * ISB_PANEL_ROWS < shape.n_rows;
        int64_t at = (panel * (shape.n_inputs / ISB_TILE_INPUTS) + tile) * TILE_VALUES +
                     slot % ISB_PANEL_ROWS * ISB_TILE_INPUTS + 8 * chunk;
        copy_async(stage + Tiling::input_bytes + swizzled<TILE_ROW_BYTES>(slot, chunk),
                   weights + (real ? at : 0), real);
    }
}

template <typename Tiling>
__device__ void multiply_block(const block_operands<Tiling> &block,
                               float (&sums)[Tiling::strips][16 * Tiling::warp_panels])
{
    extern __shared__ __align__(128) char stages[];
    int n_tiles = block.matrix.shape.n_inputs / ISB_TILE_INPUTS;
    int lane = threadIdx.x % WARP;
    int warp_row = block.warp_row(), warp_panel = block.warp_panel();

    auto stage_of = [&](int tile) {
        return shared_address(stages) + tile % Tiling::stages * Tiling::stage_bytes;
    };
    auto load = [&](int tile) {
        if (tile < n_tiles)
            load_stage(block, stage_of(tile), tile);
        commit_copies();
    };
    for (int tile = 0; tile < Tiling::stages - 1; tile++)
        load(tile);

    for (int tile = 0; tile < n_tiles; tile++) {
        wait_for_copies<Tiling::stages - 2>();
        __syncthreads();
        load(tile + Tiling::stages - 1);
        if (warp_row >= block.n_rows)
            continue;
#pragma unroll
        for (int step = 0; step < ISB_TILE_INPUTS / 16; step++) {
            uint32_t a[Tiling::strips][4];
#pragma unroll
            for (int strip = 0; strip < Tiling::strips; strip++)
                load_matrices(a[strip], stage_of(tile) + swizzled<TILE_ROW_BYTES>(
                                                             warp_row + 16 * strip + lane % 16,
                                                             2 * step + lane / 16));
#pragma unroll
            for (int half = 0; half < 2 * Tiling::warp_panels; half++) {
                uint32_t b[4];
                load_operand_b<TILE_ROW_BYTES>(b, stage_of(tile) + Tiling::input_bytes,
                                               (2 * warp_panel + half) * HALF_PANEL, step);
#pragma unroll
                for (int strip = 0; strip < Tiling::strips; strip++) {
                    multiply_add(sums[strip] + 8 * half, a[strip], b[0], b[1]);
                    multiply_add(sums[strip] + 8 * half + 4, a[strip], b[2], b[3]);
                }
            }
        }
    }
}

template <typename Tiling>
static __global__ void __launch_bounds__(Tiling::threads) multiply(isb_product product)
{
    let_next_kernel_start();
    wait_for_earlier_kernels();
    int n_row_blocks = ISB_CEIL_DIV(product.n_rows, Tiling::rows);
    int first_row = blockIdx.x % n_row_blocks * Tiling::rows;
    block_operands<Tiling> block = {product.matrix, int(blockIdx.x) / n_row_blocks * Tiling::panels,
                                    product.n_rows - first_row};
#pragma unroll
    for (int i = 0; i < Tiling::loads; i++) {
        int64_t row = first_row + block.loaded_row(i);
        if (row < product.n_rows)
            block.inputs[i] = static_cast<const bf16 *>(product.input) + row * product.input_stride;
    }
    float sums[Tiling::strips][16 * Tiling::warp_panels] = {};
    multiply_block(block, sums);
#pragma unroll
    for (int strip = 0; strip < Tiling::strips; strip++)
        finish(product, sums[strip], first_row + block.warp_row() + 16 * strip,
               block.first_panel + block.warp_panel(), 0);
}

template <typename Tiling>
static __global__ void __launch_bounds__(Tiling::threads)
    multiply_groups(isb_grouped_product product)
{
    __shared__ directory<Tiling> tiles;
    tiles.fill(product);
    wait_for_earlier_kernels();
    if (blockIdx.x >= tiles.count_tiles(product))
        return;
    group_tile tile = tiles.locate(product, blockIdx.x);
    block_operands<Tiling> block = {product.first_matrix, tile.panel, tile.n_rows};
    block.matrix.data =
        static_cast<bf16 *>(block.matrix.data) +
        int64_t(tile.matrix) * count_panels(product) * ISB_PANEL_ROWS * block.matrix.shape.n_inputs;
#pragma unroll
    for (int i = 0; i < Tiling::loads; i++)
        block.inputs[i] = find_input(product, find_member(product, tile, block.loaded_row(i)));
    float sums[Tiling::strips][16 * Tiling::warp_panels] = {};
    multiply_block(block, sums);
#pragma unroll
    for (int strip = 0; strip < Tiling::strips; strip++)
        own_members(product, tile, block.warp_row() + 16 * strip)
            .finish(product, sums[strip], tile.panel + block.warp_panel());
}

template <typename Tiling> static int count_blocks(const isb_product *product)
{
    return ISB_CEIL_DIV(product->n_rows, Tiling::rows) *
           ISB_CEIL_DIV(product->matrix.shape.n_rows, Tiling::panels * ISB_PANEL_ROWS);
}

template <typename Tiling, typename Product>
static cudaError_t launch_tiled(const isb_queue *queue, void (*kernel)(Product), int n_blocks,
                                const Product *product)
{
    constexpr int shared_bytes = Tiling::stages * Tiling::stage_bytes;
    cudaError_t error = allow_shared_bytes(kernel, shared_bytes);
    if (error != cudaSuccess)
        return error;
    return launch(queue, kernel, {dim3(n_blocks), Tiling::threads, shared_bytes}, *product);
}

extern "C" cudaError_t isb_launch_portable_product(const isb_queue *queue,
                                                   const isb_product *product)
{
    if (!product_forms::has(product->epilogue, product->matrix.shape))
        return cudaErrorNotSupported;
    bool fills_gpu = 2 * count_blocks<wide>(product) >= queue->n_multiprocessors;
    if (product->n_rows > narrow::rows && fills_gpu)
        return launch_tiled<wide>(queue, multiply<wide>, count_blocks<wide>(product), product);
    return launch_tiled<narrow>(queue, multiply<narrow>, count_blocks<narrow>(product), product);
}

extern "C" cudaError_t isb_launch_portable_groups(const isb_queue *queue,
                                                  const isb_grouped_product *product)
{
    if (!grouped_forms::has(epilogue_of(*product), product->first_matrix.shape))
        return cudaErrorNotSupported;
    if (mean_members(*product) > narrow_group::rows)
        return launch_tiled<wide_group>(queue, multiply_groups<wide_group>,
                                        bound_tiles<wide_group>(*product), product);
    return launch_tiled<narrow_group>(queue, multiply_groups<narrow_group>,
                                      bound_tiles<narrow_group>(*product), product);
}
