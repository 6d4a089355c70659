/* The scan's state, in registers: see scan_chunk.cuh. */
#ifndef ISB_BACKEND_CUDA_RECURRENT_SCAN_KEEPER_CUH
#define ISB_BACKEND_CUDA_RECURRENT_SCAN_KEEPER_CUH

#include "backend/cuda/recurrent/scan_finisher.cuh"

/* The block's first warps. Unless the call ends a chunk and so ADVANCES the state, its rounded
 * plane is enough. */
template <int STATE_WIDTH, bool ADVANCES> struct keeper {
    using layout = stage_layout<STATE_WIDTH>;
    static constexpr int STEPS = STATE_WIDTH / 16;
    static constexpr int ROW_BYTES = layout::ROW_BYTES;

    const head_walk &walk;
    float state[STEPS][8];
    uint4 plane[STEPS]; /* in place of the state, unless it ADVANCES */

    __device__ static uint4 *own_part(uint16_t *plane)
    {
        return reinterpret_cast<uint4 *>(plane) + threadIdx.x / WARP * STEPS * WARP +
               threadIdx.x % WARP;
    }

    __device__ void round_state(int step, uint32_t (&out)[4]) const
    {
        const uint32_t loaded[] = {plane[step].x, plane[step].y, plane[step].z, plane[step].w};
#pragma unroll
        for (int i = 0; i < 4; i++)
            out[i] = ADVANCES ? pack_bf16(state[step][2 * i], state[step][2 * i + 1]) : loaded[i];
    }

    __device__ void load_state()
    {
        const uint4 *rounded = own_part(walk.slot().rounded(walk.head));
        const uint4 *low_bits = own_part(walk.slot().low_bits(walk.head));
#pragma unroll
        for (int step = 0; step < STEPS; step++) {
            plane[step] = walk.status.has_state ? rounded[step * WARP] : uint4{};
            uint4 low = ADVANCES && walk.status.has_state ? low_bits[step * WARP] : uint4{};
            const uint32_t pairs[] = {low.x, low.y, low.z, low.w};
            eight high = unpack_eight(plane[step]);
#pragma unroll
            for (int i = 0; i < 8; i++)
                state[step][i] = join_planes(high.values[i], pairs[i / 2] >> i % 2 * 16);
        }
    }

    __device__ void store_state() const
    {
        if (!ADVANCES || !walk.seq.slot || !walk.ends_a_chunk())
            return;
        uint4 *rounded = own_part(walk.slot().rounded(walk.head));
        uint4 *low_bits = own_part(walk.slot().low_bits(walk.head));
#pragma unroll
        for (int step = 0; step < STEPS; step++) {
            auto lows = [&](int i) {
                return __byte_perm(__float_as_uint(state[step][i]),
                                   __float_as_uint(state[step][i + 1]), 0x5410);
            };
            uint32_t highs[4];
            round_state(step, highs);
            rounded[step * WARP] = {highs[0], highs[1], highs[2], highs[3]};
            low_bits[step * WARP] = {lows(0), lows(2), lows(4), lows(6)};
        }
    }

    /* All of a chunk that does not need M. */
    __device__ void begin(int chunk, uint32_t stage, const factors &f, finisher &own)
    {
        own.load_x(stage + layout::X_OFFSET);
        read_state(stage + layout::C_OFFSET + offset_by_columns(ROW_BYTES), f, own.y);
        if (ADVANCES && walk.span(chunk).end == CHUNK)
            advance_state(stage + offset_by_rows(ROW_BYTES), f, own.x);
    }

    __device__ void read_state(uint32_t c_rows, const factors &f, float (&y)[2][8]) const
    {
#pragma unroll
        for (int i = 0; i < 16; i++)
            y[i / 8][i % 8] = 0;
#pragma unroll
        for (int i = 0; i < 2 * STEPS; i++) {
            /* A few tokens skip the half that they are not in. */
            int step = ADVANCES ? i / 2 : i % STEPS, half = ADVANCES ? i % 2 : i / STEPS;
            if (!ADVANCES && !walk.span(0).has_any(16 * half, 16))
                continue;
            uint32_t rounded[4], c[4];
            round_state(step, rounded);
            load_matrices(c, c_rows + 16 * half * ROW_BYTES + 32 * step);
            multiply_add(y[half], rounded, c[0], c[1]);
            multiply_add(y[half] + 4, rounded, c[2], c[3]);
        }
        /* Adding +0 leaves no -0, which the zeros of M could change. */
#pragma unroll
        for (int i = 0; i < 16; i++)
            y[i / 8][i % 8] = fmaf(y[i / 8][i % 8], f.keep[finisher::token_of(i / 8, i % 8)], 0.0F);
    }

    __device__ void advance_state(uint32_t b_rows, const factors &f, const uint32_t (&x)[2][4])
    {
        float keep = f.keep[CHUNK - 1];
#pragma unroll
        for (int i = 0; i < 8 * STEPS; i++)
            state[i / 8][i % 8] *= keep;
#pragma unroll
        for (int half = 0; half < 2; half++) {
            uint32_t weighted[4];
#pragma unroll
            for (int i = 0; i < 4; i++) {
                float2 pair = unpack_bf16(x[half][i]);
                const float *weights = f.weight + finisher::token_of(half, 2 * i);
                weighted[i] = pack_bf16(pair.x * weights[0], pair.y * weights[1]);
            }
#pragma unroll
            for (int step = 0; step < STEPS; step++) {
                uint32_t b[4];
                load_matrices_transposed(b, b_rows + 16 * half * ROW_BYTES + 32 * step);
                multiply_add(state[step], weighted, b[0], b[1]);
                multiply_add(state[step] + 4, weighted, b[2], b[3]);
            }
        }
#pragma unroll
        for (int i = 0; i < 8 * STEPS; i++)
            state[i / 8][i % 8] = make_odd(state[i / 8][i % 8]);
    }
};

#endif
