/* The plain and the grouped product (GEMM) with quantised matrices, for sm_80 and later. Its order
 * is in product/epilogue.cuh.
 *
 * A block takes one tile. Two warps load a stage for each chunk, and the others widen and multiply.
 * All meet once a stage. */
#include "backend/cuda/slabs/epilogue.cuh"
#include "backend/cuda/slabs/widen.cuh"

constexpr int LOADERS = 2 * WARP;
constexpr int CHUNK_ROW_BYTES = 2 * CHUNK_INPUTS;

/* A warp takes STRIPS times 16 outputs, for all the rows. */
template <int ROWS, int STRIPS, int WARPS, int STAGES> struct slab_tiling {
    static constexpr int rows = ROWS;
    static constexpr int strips = STRIPS;
    static constexpr int panels = STRIPS * WARPS / 2;
    static constexpr int multipliers = WARPS * WARP;
    static constexpr int stages = STAGES;
    static constexpr int input_bytes = ROWS * CHUNK_ROW_BYTES;
    static constexpr int turned_rows = ISB_MIN(ROWS, 16);

    __host__ __device__ static constexpr int stage_bytes(int slab_bytes)
    {
        return input_bytes + panels * PANEL_SLABS * slab_bytes;
    }
};

/* With 8 bits, all stay within the 99 KiB that the smallest of these GPUs gives a block. */
using few_rows = slab_tiling<8, 1, 2, 8>;
using some_rows = slab_tiling<32, 1, 2, 5>;
using many_rows = slab_tiling<64, 2, 4, 2>;

extern __shared__ __align__(128) char stages[];

template <typename Tiling>
__device__ void load_stages(const isb_slab_product &product, const group_tile &tile, int slab_bytes)
{
    constexpr int abreast = LOADERS / 16;
    const isb_matrix_shape &shape = product.groups.first_matrix.shape;
    int thread = threadIdx.x % LOADERS, n_chunks = count_chunks(shape);
    int chunk_bytes = PANEL_SLABS * slab_bytes;
    const bf16 *rows[Tiling::rows / abreast];
#pragma unroll
    for (int i = 0; i < Tiling::rows / abreast; i++)
        rows[i] = find_input(product.groups,
                             find_member(product.groups, tile, i * abreast + thread / 16));
    const char *panels[Tiling::panels];
#pragma unroll
    for (int i = 0; i < Tiling::panels; i++)
        panels[i] = find_panel(product, tile, i, chunk_bytes);
    wait_for_earlier_kernels();

    for (int chunk = 0; chunk < n_chunks + Tiling::stages - 1; chunk++) {
        if (chunk >= Tiling::stages - 1) {
            wait_for_copies<Tiling::stages - 2>();
            meet();
        }
        if (chunk < n_chunks) {
            uint32_t to =
                shared_address(stages) + chunk % Tiling::stages * Tiling::stage_bytes(slab_bytes);
            int input = chunk * CHUNK_INPUTS + thread % 16 * 8;
            bool real = input < shape.n_inputs;
#pragma unroll
            for (int i = 0; i < Tiling::rows / abreast; i++)
                if (rows[i])
                    copy_async(
                        to + swizzled<CHUNK_ROW_BYTES>(i * abreast + thread / 16, thread % 16),
                        rows[i] + (real ? input : 0), real);
#pragma unroll 1
            for (int at = 16 * thread; at < chunk_bytes; at += 16 * LOADERS)
#pragma unroll
                for (int i = 0; i < Tiling::panels; i++)
                    copy_async(to + Tiling::input_bytes + i * chunk_bytes + at,
                               panels[i] + chunk * chunk_bytes + at);
        }
        commit_copies();
    }
}

template <isb_encoding ENCODING, typename Tiling>
__device__ void run_chains(float (&sums)[Tiling::strips][Tiling::rows / 2], int n_chunks)
{
    constexpr int slab_bytes = form_of(ENCODING).bytes();
    constexpr int slabs = 2 * Tiling::strips;
    int lane = threadIdx.x % WARP;
#pragma unroll 1
    for (int chunk = 0; chunk < n_chunks; chunk++) {
        const char *stage = stages + chunk % Tiling::stages * Tiling::stage_bytes(slab_bytes);
        lane_weights<ENCODING> own[slabs];
        meet();
#pragma unroll
        for (int i = 0; i < slabs; i++)
            own[i].load(stage + Tiling::input_bytes + (threadIdx.x / WARP * slabs + i) * slab_bytes,
                        lane);
#pragma unroll
        for (int step = 0; step < CHUNK_STEPS; step += 2) {
            uint32_t widened[Tiling::strips][2][4];
#pragma unroll
            for (int i = 0; i < 2 * slabs; i++) {
                uint2 pairs = own[i / 2].widen(step + i % 2);
                widened[i / 4][i % 2][i / 2 % 2] = pairs.x;
                widened[i / 4][i % 2][i / 2 % 2 + 2] = pairs.y;
            }
#pragma unroll
            for (int row = 0; row < Tiling::rows; row += 8) {
                uint32_t x[4];
                load_matrices(x, shared_address(stage) + swizzled<CHUNK_ROW_BYTES>(
                                                             row + lane % 8, 2 * step + lane / 8));
#pragma unroll
                for (int strip = 0; strip < Tiling::strips; strip++) {
                    multiply_add(sums[strip] + row / 2, widened[strip][0], x[0], x[1]);
                    multiply_add(sums[strip] + row / 2, widened[strip][1], x[2], x[3]);
                }
            }
        }
    }
}

template <typename Tiling>
__device__ void multiply_tile(const isb_slab_product &product, const group_tile &tile)
{
    constexpr int pass_rows = Tiling::turned_rows;
    const isb_matrix_shape &shape = product.groups.first_matrix.shape;
    int member = find_member(product.groups, tile, threadIdx.x);
    float sums[Tiling::strips][Tiling::rows / 2] = {};
    choose_encoding(shape.encoding, [&](auto chosen) {
        run_chains<chosen.value, Tiling>(sums, count_chunks(shape));
    });

    auto &turned = *reinterpret_cast<turned_sums<pass_rows, Tiling::panels> *>(stages);
    wait_for_earlier_kernels();
    for (int pass = 0; pass * pass_rows < tile.n_rows; pass++) {
        meet_at<Tiling::multipliers>(1);
#pragma unroll
        for (int strip = 0; strip < Tiling::strips; strip++)
            turned.template take<1>(sums[strip], pass,
                                    2 * (threadIdx.x / WARP * Tiling::strips + strip),
                                    threadIdx.x % WARP);
        if (threadIdx.x / pass_rows == pass)
            turned.members[threadIdx.x % pass_rows] = member;
        meet_at<Tiling::multipliers>(1);
        turned.template finish<Tiling::multipliers>(product, tile.panel, threadIdx.x);
    }
}

template <typename Tiling>
static __global__ void __launch_bounds__(Tiling::multipliers + LOADERS)
    multiply_slabs(isb_slab_product product, int slab_bytes)
{
    auto &tiles = *reinterpret_cast<directory<Tiling::rows> *>(stages);
    tiles.fill(product.groups, Tiling::panels);
    if (blockIdx.x >= tiles.count_tiles()) {
        wait_for_earlier_kernels();
        return;
    }
    group_tile tile = tiles.locate(blockIdx.x);
    __syncthreads(); /* the stages take the directory's place */
    if (threadIdx.x < Tiling::multipliers)
        multiply_tile<Tiling>(product, tile);
    else
        load_stages<Tiling>(product, tile, slab_bytes);
}

template <typename Tiling>
static cudaError_t launch_tiled(const isb_queue *queue, const isb_slab_product *product)
{
    constexpr int most_bytes =
        Tiling::stages * Tiling::stage_bytes(form_of(ISB_ENCODING_Q8_0).bytes());
    cudaError_t error = allow_shared_bytes(multiply_slabs<Tiling>, most_bytes);
    if (error != cudaSuccess)
        return error;
    int slab_bytes = form_of(product->groups.first_matrix.shape.encoding).bytes();
    return launch(queue, multiply_slabs<Tiling>,
                  {dim3(bound_tiles(product->groups, Tiling::rows, Tiling::panels)),
                   Tiling::multipliers + LOADERS, Tiling::stages * Tiling::stage_bytes(slab_bytes)},
                  *product, slab_bytes);
}

extern "C" cudaError_t isb_launch_portable_slabs(const isb_queue *queue,
                                                 const isb_slab_product *product)
{
    if (!has_epilogue(*product))
        return cudaErrorNotSupported;
    const isb_grouped_product &groups = product->groups;
    if (groups.n_rows <= few_rows::rows || 2 * mean_members(groups) <= few_rows::rows)
        return launch_tiled<few_rows>(queue, product);
    int n_wide = expect_bands(groups, many_rows::rows) *
                 ISB_CEIL_DIV(count_panels(groups), many_rows::panels);
    if (mean_members(groups) > some_rows::rows && 2 * n_wide >= queue->n_multiprocessors)
        return launch_tiled<many_rows>(queue, product);
    return launch_tiled<some_rows>(queue, product);
}
