/* Gathering the scattered input rows of a grouped product into a ring, on sm_90a. */
#ifndef ISB_BACKEND_CUDA_PRODUCT_GATHER_CUH
#define ISB_BACKEND_CUDA_PRODUCT_GATHER_CUH

#include "backend/cuda/product/groups.cuh"
#include "backend/cuda/product/ring.cuh"

constexpr int GATHERERS = 2 * WARP;

/* Counts as the thread's arrival, once its copies so far have landed. */
__device__ inline void arrive_after_copies(uint32_t barrier)
{
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

/* A stage begins with Tiling::depth tiles of inputs. Those past the last are zeros. */
template <typename Tiling>
__device__ void gather_inputs(const isb_grouped_product &product,
                              const directory<Tiling::rows> &tiles, ring_cursor at, int loaded_rows,
                              int n_input_tiles)
{
    constexpr int abreast = GATHERERS / 8;
    int first_row = threadIdx.x % GATHERERS / 8, chunk = threadIdx.x % 8;
    int n_tiles = tiles.count_tiles();
    /* Members are fetched a tile ahead, since a busy memory is slow to answer. */
    int members[Tiling::rows / abreast];
    auto fetch_members = [&](int index) {
        group_tile tile = index < n_tiles ? tiles.locate(index) : group_tile{};
#pragma unroll
        for (int i = 0; i < Tiling::rows / abreast; i++)
            members[i] = find_member(product, tile, first_row + i * abreast);
    };
    fetch_members(blockIdx.x);
    for (int index = blockIdx.x; index < n_tiles; index += gridDim.x) {
        const bf16 *rows[Tiling::rows / abreast];
#pragma unroll
        for (int i = 0; i < Tiling::rows / abreast; i++)
            rows[i] = find_input(product, members[i]);
        fetch_members(index + gridDim.x);
        wait_for_earlier_kernels();

        for (int k = 0; k < n_input_tiles; k += Tiling::depth, at.advance()) {
            barrier_wait(at.emptied(), at.parity ^ 1);
#pragma unroll
            for (int layer = 0; layer < Tiling::depth; layer++) {
                bool real = (k + layer) * ISB_TILE_INPUTS < product.first_matrix.shape.n_inputs;
                int column = real ? (k + layer) * ISB_TILE_INPUTS + 8 * chunk : 0;
                uint32_t to = at.start() + layer * loaded_rows * TILE_ROW_BYTES +
                              swizzled<TILE_ROW_BYTES>(first_row, chunk);
#pragma unroll
                for (int i = 0; i < Tiling::rows / abreast; i++)
                    if (rows[i])
                        copy_async(to + i * abreast * TILE_ROW_BYTES, rows[i] + column, real);
            }
            arrive_after_copies(at.filled());
        }
    }
    commit_copies();
    wait_for_copies<0>();
}

#endif
