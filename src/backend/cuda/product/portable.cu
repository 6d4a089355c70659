/* The plain and the grouped product (GEMM) for sm_80 and later, on mma.sync. Their order is in
 * epilogue.cuh. */
#include "backend/cuda/product/groups.cuh"

/* The warps that multiply lie DOWN the rows and ACROSS the panels. Where they are too few to hide
 * each other's delays, LOADER_WARPS more do the loading. */
template <int DOWN, int WARP_STRIPS, int ACROSS, int WARP_PANELS, int DEPTH, int STAGES,
          int LOADER_WARPS = 0>
struct tiling {
    static constexpr int down = DOWN;
    static constexpr int strips = WARP_STRIPS; /* of 16 rows, in a warp */
    static constexpr int warp_panels = WARP_PANELS;
    static constexpr int depth = DEPTH; /* tiles of 64 inputs in a stage */
    static constexpr int stages = STAGES;
    static constexpr int rows = DOWN * 16 * WARP_STRIPS;
    static constexpr int panels = WARP_PANELS * ACROSS;
    static constexpr int multipliers = DOWN * ACROSS * WARP;
    static constexpr int threads = multipliers + LOADER_WARPS * WARP;
    static constexpr int loaders = LOADER_WARPS ? LOADER_WARPS * WARP : threads;
    static constexpr int abreast = loaders / 8; /* rows that are loaded at once */
    static constexpr int input_bytes = rows * TILE_ROW_BYTES;
    static constexpr int tile_bytes = input_bytes + panels * ISB_PANEL_ROWS * TILE_ROW_BYTES;
    static constexpr int shared_bytes = STAGES * DEPTH * tile_bytes;
    /* The most that the smallest of these GPUs gives a block. */
    static_assert(shared_bytes <= 99 << 10);
};

extern __shared__ __align__(128) char stages[];

template <typename Tiling> struct block_operands {
    isb_matrix matrix;
    int first_panel;
    /* The rows that this thread loads. Beyond the last they are NULL, and their sums garbage. */
    const bf16 *inputs[Tiling::rows / Tiling::abreast];
    const bf16 *panels[Tiling::panels];

    __device__ static bool loads()
    {
        return int(threadIdx.x) >= Tiling::threads - Tiling::loaders;
    }
    __device__ static int loaded_row(int index)
    {
        return index * Tiling::abreast + threadIdx.x % Tiling::loaders / 8;
    }
    __device__ static int warp_row()
    {
        return threadIdx.x / WARP % Tiling::down * 16 * Tiling::strips;
    }
    __device__ static int warp_panel()
    {
        return threadIdx.x / WARP / Tiling::down * Tiling::warp_panels;
    }
    __device__ int count_tiles() const
    {
        return matrix.shape.n_inputs / ISB_TILE_INPUTS;
    }
    __device__ int count_stages() const
    {
        return ISB_CEIL_DIV(count_tiles(), Tiling::depth);
    }
    __device__ static uint32_t place_of(int slot)
    {
        return shared_address(stages) + slot * Tiling::depth * Tiling::tile_bytes;
    }

    /* Tiles past the last are loaded as zeros, which leave a sum as it is. */
    __device__ void load_inputs(int slot, int stage) const
    {
        uint32_t to = place_of(slot) + swizzled<TILE_ROW_BYTES>(loaded_row(0), threadIdx.x % 8);
#pragma unroll
        for (int own = 0; own < Tiling::depth; own++, to += Tiling::tile_bytes) {
            int tile = stage * Tiling::depth + own;
            bool real = tile < count_tiles();
#pragma unroll
            for (int i = 0; i < Tiling::rows / Tiling::abreast; i++)
                if (inputs[i])
                    copy_async(to + i * Tiling::abreast * TILE_ROW_BYTES,
                               inputs[i] + (real ? tile : 0) * ISB_TILE_INPUTS, real);
        }
    }

    __device__ void load_weights(int slot, int stage) const
    {
        uint32_t to = place_of(slot) + Tiling::input_bytes +
                      swizzled<TILE_ROW_BYTES>(loaded_row(0), threadIdx.x % 8);
#pragma unroll
        for (int own = 0; own < Tiling::depth; own++, to += Tiling::tile_bytes) {
            int tile = stage * Tiling::depth + own;
            bool real = tile < count_tiles();
#pragma unroll
            for (int row = 0; row < Tiling::panels * ISB_PANEL_ROWS; row += Tiling::abreast)
                copy_async(to + row * TILE_ROW_BYTES,
                           panels[row / ISB_PANEL_ROWS] + (real ? tile : 0) * TILE_VALUES +
                               row % ISB_PANEL_ROWS * ISB_TILE_INPUTS,
                           real);
        }
    }

    /* Each takes a place in the row's or the panel's first tile. A block at the edge takes the last
     * panel again, and drops those sums. */
    __device__ void aim_loads()
    {
#pragma unroll
        for (int i = 0; i < Tiling::rows / Tiling::abreast; i++)
            inputs[i] = inputs[i] ? inputs[i] + threadIdx.x % 8 * 8 : nullptr;
#pragma unroll
        for (int i = 0; i < Tiling::panels; i++) {
            int64_t panel = min(first_panel + i, (matrix.shape.n_rows - 1) / ISB_PANEL_ROWS);
            panels[i] = static_cast<const bf16 *>(matrix.data) +
                        panel * count_tiles() * TILE_VALUES + threadIdx.x % Tiling::loaders * 8;
        }
    }

    /* Weights do not depend on the kernel before. */
    __device__ void start_loads()
    {
        aim_loads();
#pragma unroll 1
        for (int stage = 0; stage < Tiling::stages; stage++)
            load_weights(stage, stage);
        wait_for_earlier_kernels();
#pragma unroll 1
        for (int stage = 0; stage < Tiling::stages; stage++) {
            load_inputs(stage, stage);
            commit_copies();
        }
        wait_for_copies<Tiling::stages - 1>();
    }

    /* The block meets when `stage` has been read and the next has come. */
    template <bool LOADS> __device__ int pass_stage(int slot, int stage) const
    {
        if constexpr (LOADS)
            wait_for_copies<Tiling::stages - 2>();
        meet();
        if constexpr (LOADS) {
            load_weights(slot, stage + Tiling::stages);
            load_inputs(slot, stage + Tiling::stages);
            commit_copies();
        }
        return slot + 1 < Tiling::stages ? slot + 1 : 0;
    }
};

/* A warp's operands for one step. */
template <typename Tiling> struct fragments {
    uint32_t a[Tiling::strips][4], b[2 * Tiling::warp_panels][4];

    __device__ void load(uint32_t stage, int step)
    {
        using block = block_operands<Tiling>;
        int lane = threadIdx.x % WARP;
        uint32_t tile = stage + step / 4 * Tiling::tile_bytes;
#pragma unroll
        for (int strip = 0; strip < Tiling::strips; strip++)
            load_matrices(a[strip],
                          tile + (block::warp_row() + 16 * strip) * TILE_ROW_BYTES +
                              swizzled<TILE_ROW_BYTES>(lane % 16, step % 4 * 2 + lane / 16));
#pragma unroll
        for (int half = 0; half < 2 * Tiling::warp_panels; half++)
            load_operand_b<TILE_ROW_BYTES>(b[half],
                                           tile + Tiling::input_bytes +
                                               (2 * block::warp_panel() + half) * HALF_PANEL *
                                                   TILE_ROW_BYTES,
                                           0, step % 4);
    }

    __device__ void multiply(float (&sums)[Tiling::strips][16 * Tiling::warp_panels]) const
    {
#pragma unroll
        for (int half = 0; half < 2 * Tiling::warp_panels; half++) {
#pragma unroll
            for (int strip = 0; strip < Tiling::strips; strip++) {
                multiply_add(sums[strip] + 8 * half, a[strip], b[half][0], b[half][1]);
                multiply_add(sums[strip] + 8 * half + 4, a[strip], b[half][2], b[half][3]);
            }
        }
    }
};

/* Returns whether the warp has sums. Its operands are loaded some steps ahead, across stages too.
 */
template <typename Tiling>
__device__ bool multiply_block(block_operands<Tiling> &block,
                               float (&sums)[Tiling::strips][16 * Tiling::warp_panels])
{
    constexpr bool all_load = Tiling::loaders == Tiling::threads;
    constexpr int n_steps = Tiling::depth * ISB_TILE_INPUTS / 16;
    constexpr int held = Tiling::strips * Tiling::warp_panels > 2 ? 2 : 4;
    if (block.loads())
        block.start_loads();
    meet();
    int slot = 0;
    if (!all_load && block.loads()) {
        for (int stage = 0; stage < block.count_stages(); stage++)
            slot = block.template pass_stage<true>(slot, stage);
        wait_for_copies<0>();
        return false;
    }
    fragments<Tiling> operands[held];
#pragma unroll
    for (int step = 0; step < held - 1; step++)
        operands[step].load(block.place_of(0), step);
#pragma unroll 1
    for (int stage = 0; stage < block.count_stages(); stage++) {
#pragma unroll
        for (int step = 0; step < n_steps; step++) {
            int later = step + held - 1;
            if (later == n_steps)
                slot = block.template pass_stage<all_load>(slot, stage);
            operands[later % held].load(block.place_of(slot), later % n_steps);
            operands[step % held].multiply(sums);
        }
    }
    wait_for_copies<0>();
    wait_for_earlier_kernels();
    return true;
}

template <typename Tiling>
static __global__ void __launch_bounds__(Tiling::threads, 2) multiply(isb_product product)
{
    let_next_kernel_start();
    constexpr int sweep = SWEEP_ROWS / Tiling::rows;
    int down = ISB_CEIL_DIV(product.n_rows, Tiling::rows), across = gridDim.x / down;
    int first_band = blockIdx.x / (sweep * across) * sweep;
    int height = min(sweep, down - first_band), within = blockIdx.x - first_band * across;
    int first_row = (first_band + within % height) * Tiling::rows;
    block_operands<Tiling> block = {product.matrix, within / height * Tiling::panels};
#pragma unroll
    for (int i = 0; i < Tiling::rows / Tiling::abreast; i++) {
        int64_t row = first_row + block.loaded_row(i);
        if (row < product.n_rows)
            block.inputs[i] = static_cast<const bf16 *>(product.input) + row * product.input_stride;
    }
    float sums[Tiling::strips][16 * Tiling::warp_panels] = {};
    if (!multiply_block(block, sums))
        return;
#pragma unroll
    for (int strip = 0; strip < Tiling::strips; strip++)
        finish(product, sums[strip], first_row + block.warp_row() + 16 * strip,
               block.first_panel + block.warp_panel(), 0);
}

template <typename Tiling>
static __global__ void __launch_bounds__(Tiling::threads, 2)
    multiply_groups(isb_grouped_product product)
{
    auto &tiles = *reinterpret_cast<directory<Tiling::rows> *>(stages);
    tiles.fill(product, Tiling::panels);
    if (blockIdx.x >= tiles.count_tiles()) {
        wait_for_earlier_kernels();
        return;
    }
    group_tile tile = tiles.locate(blockIdx.x);
    __syncthreads(); /* the stages take the directory's place */
    block_operands<Tiling> block = {product.first_matrix, tile.panel};
    block.matrix.data =
        static_cast<bf16 *>(block.matrix.data) +
        int64_t(tile.matrix) * count_panels(product) * ISB_PANEL_ROWS * block.matrix.shape.n_inputs;
#pragma unroll
    for (int i = 0; i < Tiling::rows / Tiling::abreast; i++)
        block.inputs[i] = find_input(product, find_member(product, tile, block.loaded_row(i)));
    float sums[Tiling::strips][16 * Tiling::warp_panels] = {};
    if (!multiply_block(block, sums))
        return;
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
static cudaError_t launch_blocks(const isb_queue *queue, void (*kernel)(Product), int n_blocks,
                                 const Product *product)
{
    cudaError_t error = allow_shared_bytes(kernel, Tiling::shared_bytes);
    if (error != cudaSuccess)
        return error;
    return launch(queue, kernel, {dim3(n_blocks), Tiling::threads, Tiling::shared_bytes}, *product);
}

template <typename Tiling>
static cudaError_t launch_tiled(const isb_queue *queue, const isb_product *product)
{
    return launch_blocks<Tiling>(queue, multiply<Tiling>, count_blocks<Tiling>(product), product);
}

template <typename Tiling>
static cudaError_t launch_tiled(const isb_queue *queue, const isb_grouped_product *product)
{
    return launch_blocks<Tiling>(queue, multiply_groups<Tiling>,
                                 bound_tiles(*product, Tiling::rows, Tiling::panels), product);
}

using few_rows = tiling<1, 1, 1, 1, 4, 4, 2>;
using some_rows = tiling<2, 1, 1, 1, 2, 6, 2>;
using narrow = tiling<2, 2, 1, 1, 2, 4, 4>;
using middling = tiling<2, 2, 2, 2, 1, 4>;
using wide = tiling<2, 4, 2, 2, 1, 3>;

extern "C" cudaError_t isb_launch_portable_product(const isb_queue *queue,
                                                   const isb_product *product)
{
    if (!product_forms::has(product->epilogue, product->matrix.shape))
        return cudaErrorNotSupported;
    auto fills_gpu = [&](int n_blocks) { return 3 * n_blocks >= 2 * queue->n_multiprocessors; };
    if (product->n_rows <= few_rows::rows)
        return launch_tiled<few_rows>(queue, product);
    if (product->n_rows > middling::rows && fills_gpu(count_blocks<wide>(product)))
        return launch_tiled<wide>(queue, product);
    if (fills_gpu(count_blocks<middling>(product)))
        return launch_tiled<middling>(queue, product);
    if (product->n_rows <= some_rows::rows)
        return launch_tiled<some_rows>(queue, product);
    return launch_tiled<narrow>(queue, product);
}

extern "C" cudaError_t isb_launch_portable_groups(const isb_queue *queue,
                                                  const isb_grouped_product *product)
{
    if (!grouped_forms::has(epilogue_of(*product), product->first_matrix.shape))
        return cudaErrorNotSupported;
    /* Experts have few inputs, so more blocks with fewer stages keep more loads in flight. */
    using few_members = tiling<1, 1, 1, 1, 2, 5, 2>;
    if (product->n_rows <= few_members::rows || 2 * mean_members(*product) <= few_members::rows)
        return launch_tiled<few_members>(queue, product);
    return launch_tiled<middling>(queue, product);
}
