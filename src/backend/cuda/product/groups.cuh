/* The tiles of a grouped product (grouped GEMM). The input rows that go to one matrix are its
 * members. A tile is some of them times some of that matrix's panels. Every block works the tiles
 * out from the routing's counts, so that no kernel has to run between the routing and the product.
 */
#ifndef ISB_BACKEND_CUDA_PRODUCT_GROUPS_CUH
#define ISB_BACKEND_CUDA_PRODUCT_GROUPS_CUH

#include "backend/cuda/product/epilogue.cuh"
#include "backend/cuda/shared/launch.cuh"

struct group_tile {
    int matrix;
    int first_member, n_rows;
    int panel; /* the first, within the matrix */
};

__host__ __device__ inline int count_panels(const isb_grouped_product &product)
{
    return ISB_CEIL_DIV(product.first_matrix.shape.n_rows, ISB_PANEL_ROWS);
}

__host__ __device__ inline isb_epilogue epilogue_of(const isb_grouped_product &product)
{
    return {product.projection.activation, ISB_STORE};
}

inline int mean_members(const isb_grouped_product &product)
{
    return int(int64_t(product.n_rows) * product.projection.n_places /
               product.projection.n_matrices);
}

/* No routing gives more tiles of this size. */
inline int bound_tiles(const isb_grouped_product &product, int rows, int panels)
{
    int64_t n_members = int64_t(product.n_rows) * product.projection.n_places;
    int64_t n_used = ISB_MIN(n_members, product.projection.n_matrices);
    int64_t n_bands =
        ISB_MIN(n_used + n_members / rows, n_used * ISB_CEIL_DIV(product.n_rows, rows));
    return int(n_bands * ISB_CEIL_DIV(count_panels(product), panels));
}

/* How many bands there are if each row chooses its matrices at random. */
inline int expect_bands(const isb_grouped_product &product, int rows)
{
    int n_matrices = product.projection.n_matrices;
    if (!product.projection.routes || product.projection.n_places == n_matrices)
        return n_matrices * ISB_CEIL_DIV(product.n_rows, rows);
    float share = float(product.projection.n_places) / n_matrices;
    float n_used = n_matrices * (1 - powf(1 - share, product.n_rows));
    return int(fmaxf(n_used, n_matrices * share * product.n_rows / rows + n_used / 2) + 0.5F);
}

/* Lives in shared memory. A band is as many members as a tile has rows. */
template <int ROWS> struct directory {
    int n_members[ISB_MAX_STACKED];
    int end_band[ISB_MAX_STACKED];
    int n_matrices;
    int tile_panels, across; /* the tiles of a band */

    /* All the block's threads call this. The next kernel is let start only once the routing is
     * complete, so if that is a grouped product too, it need not wait to read the counts. */
    __device__ void fill(const isb_grouped_product &product, int panels)
    {
        if (threadIdx.x == 0) {
            n_matrices = product.projection.n_matrices;
            tile_panels = panels;
            across = ISB_CEIL_DIV(count_panels(product), panels);
        }
        if (product.follows_routing)
            wait_for_earlier_kernels();
        let_next_kernel_start();
        if (product.projection.n_matrices == 1 && !product.projection.routes) {
            if (threadIdx.x == 0) {
                n_members[0] = product.n_rows;
                end_band[0] = ISB_CEIL_DIV(product.n_rows, ROWS);
            }
            return __syncthreads();
        }
#pragma unroll 1
        for (int i = threadIdx.x; i < product.projection.n_matrices; i += blockDim.x)
            n_members[i] = product.projection.routes
                               ? __ldcg(product.routes.counts + i * ISB_COUNT_STRIDE)
                               : product.n_rows;
        __syncthreads();
        if (threadIdx.x < WARP)
            count_bands();
        __syncthreads();
    }

    __device__ void count_bands()
    {
        int share = ISB_CEIL_DIV(n_matrices, WARP);
        int first = threadIdx.x * share, end = min(first + share, n_matrices);
        int own = 0;
#pragma unroll 1
        for (int i = first; i < end; i++)
            own += ISB_CEIL_DIV(n_members[i], ROWS);
        int total = own;
#pragma unroll
        for (int stride = 1; stride < WARP; stride *= 2) {
            int earlier = __shfl_up_sync(ALL_LANES, total, stride);
            total += threadIdx.x >= stride ? earlier : 0;
        }
        total -= own;
#pragma unroll 1
        for (int i = first; i < end; i++)
            end_band[i] = total += ISB_CEIL_DIV(n_members[i], ROWS);
    }

    __device__ int count_tiles() const
    {
        return end_band[n_matrices - 1] * across;
    }

    /* A matrix's tiles are consecutive, so that they meet in the L2 cache. */
    __device__ group_tile locate(int index) const
    {
        constexpr int sweep = SWEEP_ROWS / ROWS;
        int matrix = 0;
        for (int high = n_matrices - 1; matrix < high;) {
            int middle = (matrix + high) / 2;
            if (end_band[middle] * across <= index)
                matrix = middle + 1;
            else
                high = middle;
        }
        int n_bands = ISB_CEIL_DIV(n_members[matrix], ROWS);
        int within = index - (end_band[matrix] - n_bands) * across;
        if (n_bands == 1)
            return {matrix, 0, n_members[matrix], within * tile_panels};
        int first = within / (sweep * across) * sweep;
        int height = min(sweep, n_bands - first);
        within -= first * across;
        int first_member = (first + within % height) * ROWS;
        return {matrix, first_member, min(n_members[matrix] - first_member, ROWS),
                within / height * tile_panels};
    }
};

/* As in isb_routes, or -1 beyond the tile's rows. */
__device__ inline int find_member(const isb_grouped_product &product, const group_tile &tile,
                                  int row)
{
    if (row >= tile.n_rows)
        return -1;
    if (!product.projection.routes)
        return (tile.first_member + row) * ISB_MAX_STACKED + tile.matrix;
    return __ldcg(product.routes.members + int64_t(tile.matrix) * product.routes.max_rows +
                  tile.first_member + row);
}

__device__ inline int64_t offset_of(const isb_places &places, unsigned member)
{
    return member / ISB_MAX_STACKED * places.row_stride +
           member % ISB_MAX_STACKED * places.place_stride;
}

__device__ inline const bf16 *find_input(const isb_grouped_product &product, int member)
{
    const isb_places &input = product.projection.input;
    return member < 0 ? nullptr : static_cast<const bf16 *>(input.data) + offset_of(input, member);
}

/* The two rows that a thread has sums of, among the 16 from `first_row`. */
struct own_members {
    int upper, lower;

    __device__ own_members(const isb_grouped_product &product, const group_tile &tile,
                           int first_row)
        : upper(find_member(product, tile, first_row + threadIdx.x % WARP / 4)),
          lower(find_member(product, tile, first_row + threadIdx.x % WARP / 4 + 8))
    {
    }

    template <int N_SUMS>
    __device__ void finish(const isb_grouped_product &grouped, const float (&sums)[N_SUMS],
                           int first_panel) const
    {
        const isb_places &output = grouped.projection.output;
        isb_product product = {nullptr, 0, grouped.first_matrix, nullptr, {}, output.data};
        grouped_forms::choose(epilogue_of(grouped), product.matrix.shape, [&](auto chosen) {
#pragma unroll
            for (int half = 0; half < 2; half++) {
                int member = half ? lower : upper;
                if (member >= 0)
                    finish_row<decltype(chosen)>(product, sums, half, offset_of(output, member),
                                                 first_panel);
            }
        });
    }
};

#endif
