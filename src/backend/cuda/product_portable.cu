/* The matrix product for sm_80 and later, on mma.sync. Its order is in epilogue.cuh. */
#include "backend/cuda/epilogue.cuh"
#include "backend/cuda/launch.cuh"

/* Four warps down the rows, and WARPS_ACROSS across the panels. */
template <int WARP_STRIPS, int WARP_PANELS, int WARPS_ACROSS, int STAGES> struct tiling {
    static constexpr int strips = WARP_STRIPS; /* of 16 rows, in a warp */
    static constexpr int warp_panels = WARP_PANELS;
    static constexpr int stages = STAGES;
    static constexpr int rows = 4 * 16 * WARP_STRIPS;
    static constexpr int panels = WARP_PANELS * WARPS_ACROSS;
    static constexpr int threads = 4 * WARPS_ACROSS * WARP;
    static constexpr int input_bytes = rows * TILE_ROW_BYTES;
    static constexpr int stage_bytes = input_bytes + panels * ISB_PANEL_ROWS * TILE_ROW_BYTES;
};

/* Both stay within the 99 KiB that the smallest of these GPUs gives a block. */
using narrow = tiling<1, 1, 1, 8>;
using wide = tiling<2, 2, 2, 3>;

template <typename Tiling>
__device__ void load_stage(const isb_product &product, uint32_t stage, int first_row,
                           int first_panel, int tile)
{
    const isb_matrix_shape &shape = product.matrix.shape;
    const bf16 *input = static_cast<const bf16 *>(product.input);
    const bf16 *weights = static_cast<const bf16 *>(product.matrix.data);
    int chunk = threadIdx.x % 8;
#pragma unroll
    for (int i = 0; i < Tiling::rows; i += Tiling::threads / 8) {
        int row = i + threadIdx.x / 8;
        bool real = first_row + row < product.n_rows;
        int64_t at = int64_t(first_row + row) * shape.n_inputs + tile * ISB_TILE_INPUTS + 8 * chunk;
        copy_async(stage + swizzled<TILE_ROW_BYTES>(row, chunk), input + (real ? at : 0), real);
    }
#pragma unroll
    for (int i = 0; i < Tiling::panels * ISB_PANEL_ROWS; i += Tiling::threads / 8) {
        int slot = i + threadIdx.x / 8;
        int64_t panel = first_panel + slot / ISB_PANEL_ROWS;
        bool real = panel * ISB_PANEL_ROWS < shape.n_rows;
        int64_t at = (panel * (shape.n_inputs / ISB_TILE_INPUTS) + tile) * TILE_VALUES +
                     slot % ISB_PANEL_ROWS * ISB_TILE_INPUTS + 8 * chunk;
        copy_async(stage + Tiling::input_bytes + swizzled<TILE_ROW_BYTES>(slot, chunk),
                   weights + (real ? at : 0), real);
    }
}

template <typename Tiling>
static __global__ void __launch_bounds__(Tiling::threads) multiply(isb_product product)
{
    extern __shared__ __align__(128) char stages[];
    let_next_kernel_start();
    wait_for_earlier_kernels();
    int n_row_blocks = ISB_CEIL_DIV(product.n_rows, Tiling::rows);
    int first_row = blockIdx.x % n_row_blocks * Tiling::rows;
    int first_panel = blockIdx.x / n_row_blocks * Tiling::panels;
    int n_tiles = product.matrix.shape.n_inputs / ISB_TILE_INPUTS;
    int lane = threadIdx.x % WARP;
    int warp_row = threadIdx.x / WARP % 4 * 16 * Tiling::strips;
    int warp_panel = threadIdx.x / WARP / 4 * Tiling::warp_panels;

    auto stage_of = [&](int tile) {
        return shared_address(stages) + tile % Tiling::stages * Tiling::stage_bytes;
    };
    auto load = [&](int tile) {
        if (tile < n_tiles)
            load_stage<Tiling>(product, stage_of(tile), first_row, first_panel, tile);
        commit_copies();
    };
    for (int tile = 0; tile < Tiling::stages - 1; tile++)
        load(tile);

    float sums[Tiling::strips][16 * Tiling::warp_panels] = {};
    for (int tile = 0; tile < n_tiles; tile++) {
        wait_for_copies<Tiling::stages - 2>();
        __syncthreads();
        load(tile + Tiling::stages - 1);
        if (first_row + warp_row >= product.n_rows)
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
#pragma unroll
    for (int strip = 0; strip < Tiling::strips; strip++)
        finish(product, sums[strip], first_row + warp_row + 16 * strip, first_panel + warp_panel,
               0);
}

template <typename Tiling> static int count_blocks(const isb_product *product)
{
    return ISB_CEIL_DIV(product->n_rows, Tiling::rows) *
           ISB_CEIL_DIV(product->matrix.shape.n_rows, Tiling::panels * ISB_PANEL_ROWS);
}

template <typename Tiling>
static cudaError_t launch_tiled(const isb_queue *queue, const isb_product *product)
{
    constexpr int shared_bytes = Tiling::stages * Tiling::stage_bytes;
    cudaError_t error = allow_shared_bytes(multiply<Tiling>, shared_bytes);
    if (error != cudaSuccess)
        return error;
    return launch(queue, multiply<Tiling>,
                  {dim3(count_blocks<Tiling>(product)), Tiling::threads, shared_bytes}, *product);
}

extern "C" cudaError_t isb_launch_portable_product(const isb_queue *queue,
                                                   const isb_product *product)
{
    bool fills_gpu = 2 * count_blocks<wide>(product) >= queue->n_multiprocessors;
    return product->n_rows > narrow::rows && fills_gpu ? launch_tiled<wide>(queue, product)
                                                       : launch_tiled<narrow>(queue, product);
}
