/* The plain and the grouped product (GEMM) with quantised matrices, for sm_80 and later. Its order
 * is in product/epilogue.cuh.
 *
 * A block takes one tile. Two warps load its stages, and the others widen and multiply.
 * All meet once a stage. */
#include "backend/cuda/slabs/epilogue.cuh"
#include "backend/cuda/slabs/warp_chains.cuh"

constexpr int LOADERS = 2 * WARP;

/* Four warps each take SLABS slabs, for all the rows. */
template <int ROWS, int SLABS, int CHUNKS, int STAGES> struct slab_tiling {
    static constexpr int rows = ROWS;
    static constexpr int slabs = SLABS;
    static constexpr int panels = SLABS;
    static constexpr int chunks = CHUNKS; /* in a stage */
    static constexpr int stages = STAGES;
    static constexpr int multipliers = 4 * WARP;
    static constexpr int tile_bytes = ROWS * TILE_ROW_BYTES;
    static constexpr int input_bytes = 2 * CHUNKS * tile_bytes;
    static constexpr int turned_rows = ISB_MIN(ROWS, 16);

    __host__ __device__ static constexpr int stage_bytes(int slab_bytes)
    {
        return input_bytes + panels * CHUNKS * PANEL_SLABS * slab_bytes;
    }
};

/* With 8 bits, all stay within the 99 KiB that the smallest of these GPUs gives a block. */
using few_rows = slab_tiling<8, 1, 2, 6>;
using some_rows = slab_tiling<32, 2, 1, 3>;
using many_rows = slab_tiling<64, 4, 1, 2>;

extern __shared__ __align__(128) char stages[];

template <typename Tiling> __device__ int count_stages(const isb_slab_product &product)
{
    return ISB_CEIL_DIV(count_chunks(product.groups.first_matrix.shape), Tiling::chunks);
}

/* The last stage is filled up with inputs that are zeros, and the last chunk again. */
template <typename Tiling>
__device__ void load_stages(const isb_slab_product &product, const group_tile &tile, int slab_bytes)
{
    constexpr int abreast = LOADERS / 16;
    const isb_matrix_shape &shape = product.groups.first_matrix.shape;
    int thread = threadIdx.x % LOADERS, n_stages = count_stages<Tiling>(product);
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

    for (int stage = 0; stage < n_stages + Tiling::stages; stage++) {
        /* They meet when one stage has been read and the next has come. */
        if (stage >= Tiling::stages) {
            if (stage == Tiling::stages) {
                wait_for_copies<Tiling::stages - 1>();
                meet();
            }
            wait_for_copies<Tiling::stages - 2>();
            meet();
        }
        uint32_t to =
            shared_address(stages) + stage % Tiling::stages * Tiling::stage_bytes(slab_bytes);
#pragma unroll
        for (int own = 0; own < Tiling::chunks && stage < n_stages; own++) {
            int chunk = stage * Tiling::chunks + own;
            int input = chunk * CHUNK_INPUTS + thread % 16 * 8;
            bool real = input < shape.n_inputs;
#pragma unroll
            for (int i = 0; i < Tiling::rows / abreast; i++)
                if (rows[i])
                    copy_async(to + (2 * own + thread % 16 / 8) * Tiling::tile_bytes +
                                   swizzled<TILE_ROW_BYTES>(i * abreast + thread / 16, thread % 8),
                               rows[i] + (real ? input : 0), real);
            int from = min(chunk, count_chunks(shape) - 1) * chunk_bytes;
#pragma unroll 1
            for (int at = 16 * thread; at < chunk_bytes; at += 16 * LOADERS)
#pragma unroll
                for (int i = 0; i < Tiling::panels; i++)
                    copy_async(to + Tiling::input_bytes + (i * Tiling::chunks + own) * chunk_bytes +
                                   at,
                               panels[i] + from + at);
        }
        commit_copies();
    }
}

template <typename Tiling> struct stage_feed {
    int stage_bytes;
    int stage = 0;

    __device__ slab_stage take(bool) const
    {
        meet();
        uint32_t start = shared_address(stages) + stage * stage_bytes;
        return {start, start + Tiling::input_bytes};
    }
    /* The next meeting does that. */
    __device__ void release() const
    {
    }
    __device__ void advance()
    {
        stage = stage + 1 < Tiling::stages ? stage + 1 : 0;
    }
};

template <typename Tiling>
__device__ void multiply_tile(const isb_slab_product &product, const group_tile &tile,
                              int slab_bytes)
{
    constexpr int pass_rows = Tiling::turned_rows;
    constexpr int strips = ISB_CEIL_DIV(Tiling::slabs, 2);
    int member = find_member(product.groups, tile, threadIdx.x);
    float sums[strips][Tiling::rows / 2] = {};
    stage_feed<Tiling> feed = {Tiling::stage_bytes(slab_bytes)};
    choose_encoding(product.groups.first_matrix.shape.encoding, [&](auto chosen) {
        run_warp_chains<chosen.value, Tiling>(sums, feed, count_stages<Tiling>(product),
                                              Tiling::tile_bytes);
    });

    auto &turned = *reinterpret_cast<turned_sums<pass_rows, Tiling::panels> *>(stages);
    wait_for_earlier_kernels();
    for (int pass = 0; pass * pass_rows < tile.n_rows; pass++) {
        meet_at<Tiling::multipliers>(1);
#pragma unroll
        for (int strip = 0; strip < strips; strip++)
            turned.template take<Tiling::slabs>(sums[strip], pass,
                                                threadIdx.x / WARP * Tiling::slabs + 2 * strip,
                                                threadIdx.x % WARP);
        if (threadIdx.x / pass_rows == pass)
            turned.members[threadIdx.x % pass_rows] = member;
        meet_at<Tiling::multipliers>(1);
        turned.template finish<Tiling::multipliers>(product, tile.panel, threadIdx.x);
    }
}

template <typename Tiling>
static __global__ void __launch_bounds__(Tiling::multipliers + LOADERS, 2)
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
        multiply_tile<Tiling>(product, tile, slab_bytes);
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
