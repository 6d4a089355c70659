/* The warps that hold the state in registers, transposed: 16 values by all the keys. */
#ifndef ISB_BACKEND_CUDA_RECURRENT_DELTA_KEEPER_CUH
#define ISB_BACKEND_CUDA_RECURRENT_DELTA_KEEPER_CUH

#include "backend/cuda/recurrent/delta_chunk.cuh"

/* Setting the lowest bit rules out a tie, so the low half then tells which way the rounding went.
 */
__device__ inline uint32_t round_state(const float *pair)
{
    return pack_bf16(__uint_as_float(__float_as_uint(pair[0]) | 1),
                     __uint_as_float(__float_as_uint(pair[1]) | 1));
}

__device__ inline void join_halves(float *pair, uint32_t rounded, uint32_t low_halves)
{
    pair[0] = __uint_as_float((rounded << 16) + uint32_t(int32_t(int16_t(low_halves))));
    pair[1] = __uint_as_float((rounded & 0xFFFF0000U) + uint32_t(int32_t(low_halves) >> 16));
}

__device__ inline uint32_t low_halves_of(const float *pair)
{
    return (__float_as_uint(pair[0]) & 0xFFFFU) | __float_as_uint(pair[1]) << 16;
}

/* sums += x mixing^T. x is made finite first, since a later token's meets a zero. */
__device__ inline void mix_tokens(float (&sums)[8], const float (&x)[8], const uint32_t *mixing)
{
    uint32_t a[4];
#pragma unroll
    for (int i = 0; i < 4; i++)
        a[i] = make_finite(pack_bf16(x[2 * i], x[2 * i + 1]));
    const uint32_t *b = mixing + threadIdx.x % WARP / 4 * MIXING_WORDS + threadIdx.x % 4;
    multiply_add(sums, a, b[0], b[4]);
    multiply_add(sums + 4, a, b[8 * MIXING_WORDS], b[8 * MIXING_WORDS + 4]);
}

/* Four 8x8 matrices of a swizzled tile, transposed: the first 8 tokens' two, then the others'. */
__device__ inline void load_columns(uint32_t (&out)[4], const uint4 *tile, int step)
{
    int lane = threadIdx.x % WARP;
    uint32_t at = swizzled<ROW_BYTES>(lane % 8 + lane / 16 * 8, 2 * step + lane / 8 % 2);
    load_matrices_transposed(out, shared_address(tile) + at);
}

/* A line for each lane. */
__device__ inline void prefetch_state(const head_walk &walk)
{
    if (walk.resumes)
        prefetch_line(walk.slot->rounded[0][0] + threadIdx.x * LINE_PIECES);
    if (walk.resumes && walk.n_tokens >= CHUNK)
        prefetch_line(walk.slot->low_halves[0][0] + threadIdx.x * LINE_PIECES);
}

struct keeper {
    const isb_delta &delta;
    const head_walk &walk;
    int warp = threadIdx.x / WARP, lane = threadIdx.x % WARP;
    float state[STEPS][8];

    __device__ void load()
    {
#pragma unroll
        for (int step = 0; step < STEPS; step++) {
            uint4 rounded = {}, low = {};
            if (walk.resumes)
                rounded = walk.slot->rounded[warp][step][lane];
            if (walk.resumes && walk.n_tokens >= CHUNK)
                low = walk.slot->low_halves[warp][step][lane];
            join_halves(state[step], rounded.x, low.x);
            join_halves(state[step] + 2, rounded.y, low.y);
            join_halves(state[step] + 4, rounded.z, low.z);
            join_halves(state[step] + 6, rounded.w, low.w);
        }
    }

    __device__ void store() const
    {
        if (!walk.slot || (walk.resumes && walk.n_tokens < CHUNK))
            return;
#pragma unroll
        for (int step = 0; step < STEPS; step++) {
            const float *s = state[step];
            walk.slot->rounded[warp][step][lane] = {round_state(s), round_state(s + 2),
                                                    round_state(s + 4), round_state(s + 6)};
            walk.slot->low_halves[warp][step][lane] = {low_halves_of(s), low_halves_of(s + 2),
                                                       low_halves_of(s + 4), low_halves_of(s + 6)};
        }
    }

    /* What the state holds for each token's key, and for its query. */
    __device__ void recall(const chunk &c, float (&for_keys)[8], float (&for_queries)[8]) const
    {
#pragma unroll
        for (int step = 0; step < STEPS; step++) {
            const float *s = state[step];
            uint32_t a[4] = {round_state(s), round_state(s + 2), round_state(s + 4),
                             round_state(s + 6)};
            uint32_t k[4], q[4];
            load_operand_b<ROW_BYTES>(k, shared_address(c.k), 0, step);
            load_operand_b<ROW_BYTES>(q, shared_address(c.q), 0, step);
            multiply_add(for_keys, a, k[0], k[1]);
            multiply_add(for_keys + 4, a, k[2], k[3]);
            multiply_add(for_queries, a, q[0], q[1]);
            multiply_add(for_queries + 4, a, q[2], q[3]);
        }
    }

    __device__ void write_outputs(int first_token, const float (&y)[8]) const
    {
#pragma unroll
        for (int i = 0; i < 4; i++) {
            /* Adding zero erases the sign that a later token may have given to a zero. */
            uint32_t pair = transpose(pack_bf16(y[2 * i] + 0.0F, y[2 * i + 1] + 0.0F));
            int token = first_token + i / 2 * 8 + lane / 4;
            int column = walk.head * WIDTH + warp * 16 + i % 2 * 8 + lane % 4 * 2;
            if (walk.is_new(token))
                *reinterpret_cast<uint32_t *>(row_of(delta.y, walk.first_row + token) + column) =
                    pair;
        }
    }

    __device__ void cross_boundary(const chunk &c, const float (&u)[8])
    {
        uint32_t a[4];
#pragma unroll
        for (int i = 0; i < 4; i++)
            a[i] = pack_bf16(u[2 * i] * c.carries[column_in_tile(2 * i)],
                             u[2 * i + 1] * c.carries[column_in_tile(2 * i + 1)]);
        float decay = c.decay;
#pragma unroll
        for (int step = 0; step < STEPS; step++) {
            uint32_t k[4];
            load_columns(k, c.k, step);
#pragma unroll
            for (int e = 0; e < 8; e++)
                state[step][e] *= decay;
            multiply_add(state[step], a, k[0], k[2]);
            multiply_add(state[step] + 4, a, k[1], k[3]);
        }
    }

    __device__ void take(const chunk &c, int first_token)
    {
        float errors[8] = {}, u[8], y[8] = {};
        uint32_t v[4];
        load_columns(v, c.v, warp);
        recall(c, errors, y);
#pragma unroll
        for (int e = 0; e < 8; e++) {
            int token = column_in_tile(e);
            float2 values = unpack_bf16(v[e / 2]);
            u[e] = errors[e] =
                c.betas[token] * fmaf(-c.recalls[token], errors[e], e % 2 ? values.y : values.x);
        }
        mix_tokens(u, errors, c.solving);
        /* A u that is not finite must still spoil its own token's output. */
#pragma unroll
        for (int e = 0; e < 8; e++)
            y[e] = fmaf(u[e], 0.0F, y[e] * c.reads[column_in_tile(e)]);
        mix_tokens(y, u, c.reading);
        if (first_token + CHUNK <= walk.n_tokens)
            cross_boundary(c, u);
        write_outputs(first_token, y);
    }
};

#endif
