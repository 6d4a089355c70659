/* A leg is 256 inputs of a panel. A warp takes it from shared memory into its registers, as the
 * first operands of mma.sync. */
#ifndef ISB_BACKEND_CUDA_RELAY_LEGS_CUH
#define ISB_BACKEND_CUDA_RELAY_LEGS_CUH

#include "backend/cuda/slabs/widen.cuh"

constexpr int LEG_CHUNKS = 2;
constexpr int LEG_INPUTS = LEG_CHUNKS * CHUNK_INPUTS;
constexpr int LEG_TILES = LEG_INPUTS / ISB_TILE_INPUTS;
constexpr int LEG_STEPS = LEG_INPUTS / 16;
constexpr int STRIPS = 2; /* of 16 outputs, in a panel */

template <bool QUANTISED> struct leg_weights {
    uint32_t operands[LEG_STEPS][STRIPS][4];

    /* Of a strip's outputs, the one that a lane has in its upper or its lower sums. */
    __device__ static int own_output(int lane, int lower)
    {
        int row = lane / 4;
        return QUANTISED ? row + 8 * lower : row / 2 * 4 + 2 * lower + row % 2;
    }

    __device__ __forceinline__ void load_tiles(uint32_t leg)
    {
        int lane = threadIdx.x % WARP;
#pragma unroll
        for (int step = 0; step < LEG_STEPS; step++)
#pragma unroll
            for (int strip = 0; strip < STRIPS; strip++)
                load_matrices(operands[step][strip],
                              leg + (step / 4 * ISB_PANEL_ROWS + 16 * strip) * TILE_ROW_BYTES +
                                  swizzled<TILE_ROW_BYTES>(lane % 16, step % 4 * 2 + lane / 16));
        publish_copies(); /* waits for the loads */
    }

    template <isb_encoding ENCODING> __device__ __forceinline__ void widen_slabs(uint32_t leg)
    {
        constexpr int slab_bytes = form_of(ENCODING).bytes();
        int lane = fresh_thread_index() % WARP;
#pragma unroll
        for (int slab = 0; slab < LEG_CHUNKS * PANEL_SLABS; slab++) {
            /* The assembler moves nothing across this, which otherwise does no work. Without it,
             * it starts on all the slabs at once and runs out of registers. */
            if (slab == PANEL_SLABS)
                asm volatile("pmevent 0;");
            lane_weights<ENCODING> own;
            own.load(in_shared(leg) + slab * slab_bytes, lane);
#pragma unroll
            for (int step = 0; step < CHUNK_STEPS; step++) {
                uint32_t *to = operands[slab / PANEL_SLABS * CHUNK_STEPS + step][slab / 2 % STRIPS];
                uint2 pairs = own.widen(step);
                to[slab % 2] = pairs.x;
                to[slab % 2 + 2] = pairs.y;
            }
        }
    }

    /* After this the copy engine may overwrite the leg. Widening needs no fence: it has used all
     * its loads where the encodings' branches join, and no code can be moved past that. */
    __device__ __forceinline__ void load(uint32_t leg, isb_encoding encoding)
    {
        if constexpr (QUANTISED)
            choose_encoding(encoding, [&](auto chosen) { widen_slabs<chosen.value>(leg); });
        else
            load_tiles(leg);
    }
};

#endif
