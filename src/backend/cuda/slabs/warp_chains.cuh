/* One warp's chains over its slabs, on mma.sync. Few warps can share a matrix with few outputs, so
 * each hides its own delays: it loads its operands a few steps ahead, and widens weights while its
 * chain runs. */
#ifndef ISB_BACKEND_CUDA_SLABS_WARP_CHAINS_CUH
#define ISB_BACKEND_CUDA_SLABS_WARP_CHAINS_CUH

#include "backend/cuda/slabs/widen.cuh"

/* A stage in shared memory: tiles of 64 inputs with swizzled rows, and [panel][chunk][slab]. */
struct slab_stage {
    uint32_t inputs, weights;
};

/* Counts the slabs of a stage that lie before the warp's first. */
template <typename Tiling> __device__ int count_earlier_slabs(int thread)
{
    int slab = thread / WARP * Tiling::slabs;
    return slab / PANEL_SLABS * Tiling::chunks * PANEL_SLABS + slab % PANEL_SLABS;
}

/* A strip is two slabs; a lone slab leaves half of its sums empty. `feed` waits for its stage by
 * `take`, moves to the next by `advance`, and gives back the one before by `release`. */
template <isb_encoding ENCODING, typename Tiling, int STRIPS, typename Feed>
__device__ __forceinline__ void run_warp_chains(float (&sums)[STRIPS][Tiling::rows / 2], Feed &feed,
                                                int n_stages, int tile_bytes)
{
    constexpr int slab_bytes = form_of(ENCODING).bytes();
    constexpr int ahead = Tiling::rows <= 8 ? 4 : 2; /* steps */
    constexpr int n_steps = Tiling::chunks * CHUNK_STEPS;
    int thread = fresh_thread_index(), lane = thread % WARP;
    int offset = count_earlier_slabs<Tiling>(thread) * slab_bytes;
    lane_weights<ENCODING> own[Tiling::slabs], next[Tiling::slabs];
    uint32_t x[2][ahead / 2][Tiling::rows / 8][4];
    slab_stage stage = feed.take(true);
    auto load = [&](int step) {
#pragma unroll
        for (int i = 0; i < Tiling::slabs && step % CHUNK_STEPS == 0; i++)
            next[i].load(in_shared(stage.weights + offset) +
                             (step / CHUNK_STEPS * PANEL_SLABS + i) * slab_bytes,
                         lane);
#pragma unroll
        for (int i = 0; i < ahead; i += 2)
#pragma unroll
            for (int row = 0; row < Tiling::rows; row += 8)
                load_matrices(
                    x[step / ahead % 2][i / 2][row / 8],
                    stage.inputs + step / 4 * tile_bytes + row * TILE_ROW_BYTES +
                        swizzled<TILE_ROW_BYTES>(lane % 8, (step + i) % 4 * 2 + lane / 8));
    };
    load(0);
#pragma unroll 1
    for (int n_left = n_stages; n_left > 0; n_left--) {
        if (n_left < n_stages)
            feed.release();
#pragma unroll
        for (int step = 0; step < n_steps; step++) {
#pragma unroll
            for (int i = 0; i < Tiling::slabs && step % CHUNK_STEPS == 0; i++)
                own[i] = next[i];
            if (step + ahead == n_steps) {
                feed.advance();
                stage = feed.take(n_left > 1); /* after the last, what is loaded goes unused */
            }
            if (step % ahead == 0)
                load((step + ahead) % n_steps);
#pragma unroll
            for (int i = 0; i < Tiling::slabs; i += 2) {
                uint2 upper = own[i].widen(step % CHUNK_STEPS), lower = {};
                if constexpr (Tiling::slabs > 1)
                    lower = own[i + 1].widen(step % CHUNK_STEPS);
                const uint32_t weights[] = {upper.x, lower.x, upper.y, lower.y};
#pragma unroll
                for (int row = 0; row < Tiling::rows; row += 8) {
                    const uint32_t *b =
                        x[step / ahead % 2][step % ahead / 2][row / 8] + step % 2 * 2;
                    multiply_add(sums[i / 2] + row / 2, weights, b[0], b[1]);
                }
            }
        }
    }
    feed.release();
}

#endif
