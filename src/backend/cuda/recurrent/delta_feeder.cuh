/* The warps that load a chunk and work out all of it that does not depend on the state. */
#ifndef ISB_BACKEND_CUDA_RECURRENT_DELTA_FEEDER_CUH
#define ISB_BACKEND_CUDA_RECURRENT_DELTA_FEEDER_CUH

#include "backend/cuda/recurrent/delta_chunk.cuh"

/* exp of this is already 0, and an infinite g would make differences of G NaN. */
constexpr float LEAST_G = -160;

__device__ inline float read_gate(const isb_rows &rows, int64_t row, int head)
{
    return isb_element_read(rows.element, rows.data, row * rows.stride + head);
}

__device__ inline void load_rows(const isb_delta &delta, const head_walk &walk, int first_token,
                                 chunk &to)
{
    int piece = threadIdx.x % ROW_PIECES;
    int key_column = walk.head / (delta.n_value_heads / delta.n_key_heads) * WIDTH + 8 * piece;
    int value_column = walk.head * WIDTH + 8 * piece;
#pragma unroll
    for (int pair = 0; pair < CHUNK; pair += 2) {
        int i = pair + threadIdx.x % WARP / ROW_PIECES;
        int token = first_token + i;
        bool is_new = walk.is_new(token);
        int row = walk.first_row + (is_new ? token : walk.n_pending);
        const void *k = row_of(delta.k, row) + key_column;
        const void *v = row_of(delta.v, row) + value_column;
        if (token < walk.n_pending) {
            k = &walk.slot->k[i * ROW_PIECES + piece];
            v = &walk.slot->v[i * ROW_PIECES + piece];
        }
        uint32_t at = swizzled<ROW_BYTES>(i, piece);
        copy_async(shared_address(to.q) + at, row_of(delta.q, row) + key_column, is_new);
        copy_async(shared_address(to.k) + at, k, token < walk.n_tokens);
        copy_async(shared_address(to.v) + at, v, token < walk.n_tokens);
    }
    commit_copies();
}

/* Both halves of the warp compute the same. */
__device__ inline void load_gates(const isb_delta &delta, const head_walk &walk, int first_token,
                                  chunk &to)
{
    int i = threadIdx.x % CHUNK;
    int token = first_token + i;
    float g = 0, beta = 0;
    if (token < walk.n_pending) {
        g = walk.slot->gs[i];
        beta = walk.slot->betas[i];
    } else if (token < walk.n_tokens) {
        g = read_gate(delta.g, walk.first_row + token, walk.head);
        beta = read_gate(delta.beta, walk.first_row + token, walk.head);
        g = delta.dt_bias ? g + delta.dt_bias[walk.head] : g;
        g = (delta.a ? delta.a[walk.head] * softplus(g) : g) * LOG2_E;
        g = g < LEAST_G ? LEAST_G : g;
        beta = delta.beta_sigmoid ? reciprocal(1.0F + power_of_two(-LOG2_E * beta)) : beta;
    }
    float sum = g;
#pragma unroll
    for (int stride = 1; stride < CHUNK; stride *= 2) {
        float earlier = __shfl_up_sync(ALL_LANES, sum, stride, CHUNK);
        sum = i >= stride ? sum + earlier : sum;
    }
    if (threadIdx.x % WARP < CHUNK)
        to.gs[i] = g, to.betas[i] = beta, to.sums[i] = sum;
}

/* sums += left right^T, for two 16x16 tiles that were both loaded as first operands. */
__device__ inline void multiply_rows(float (&sums)[8], const uint32_t (&left)[4],
                                     const uint32_t (&right)[4])
{
    multiply_add(sums, left, right[0], right[2]);
    multiply_add(sums + 4, left, right[1], right[3]);
}

/* Fills in `lower`, `reading` and each token's factors. */
__device__ inline void relate_tokens(const isb_delta &delta, chunk &c)
{
    int lane = threadIdx.x % WARP;
    float kk[8] = {}, qk[8] = {}, qq[8] = {};
#pragma unroll
    for (int step = 0; step < STEPS; step++) {
        uint32_t q[4], k[4];
        uint32_t at = swizzled<ROW_BYTES>(lane % CHUNK, 2 * step + lane / CHUNK);
        load_matrices(q, shared_address(c.q) + at);
        load_matrices(k, shared_address(c.k) + at);
        multiply_rows(kk, k, k);
        multiply_rows(qk, q, k);
        multiply_rows(qq, q, q);
    }
#pragma unroll
    for (int e = 0; e < 8; e++)
        if (row_in_tile(e) == column_in_tile(e))
            c.key_factors[row_in_tile(e)] = kk[e], c.query_factors[row_in_tile(e)] = qq[e];
    __syncwarp();

    /* One half of the warp takes the keys, and the other the queries. */
    int token = lane % CHUNK;
    bool of_keys = lane < CHUNK;
    float &factor = of_keys ? c.key_factors[token] : c.query_factors[token];
    float r = of_keys ? 1.0F : delta.scale;
    factor = r = delta.l2_norm ? r / sqrtf(factor + ISB_DELTA_EPSILON) : r;
    float kept = power_of_two(c.sums[token]);
    (of_keys ? c.recalls : c.reads)[token] = kept * r;
    if (of_keys)
        c.carries[token] = power_of_two(c.sums[CHUNK - 1] - c.sums[token]) * r;
    if (lane == CHUNK - 1)
        c.decay = kept;
    __syncwarp();

#pragma unroll
    for (int e = 0; e < 8; e++) {
        int i = row_in_tile(e), j = column_in_tile(e);
        float weight = power_of_two(c.sums[i] - c.sums[j]) * c.key_factors[j];
        c.lower[i][j] = kk[e] * weight * c.key_factors[i] * c.betas[i];
        qk[e] = j <= i ? qk[e] * weight * c.query_factors[i] : 0;
    }
#pragma unroll
    for (int e = 0; e < 8; e += 2)
        c.reading[row_in_tile(e) * MIXING_WORDS + column_in_tile(e) / 2] =
            pack_bf16(qk[e], qk[e + 1]);
    __syncwarp();
}

/* By forward substitution, a lane for each column. It reads only what is below A's diagonal. */
__device__ inline void invert(chunk &c)
{
    int column = threadIdx.x % CHUNK;
    bf16 *out = reinterpret_cast<bf16 *>(c.solving) + column;
    float inverse[CHUNK];
#pragma unroll
    for (int i = 0; i < CHUNK; i++) {
        float sum = 0;
#pragma unroll
        for (int j = 0; j < i; j++)
            sum = fmaf(-c.lower[i][j], inverse[j], sum);
        sum = i > column ? sum : 0;
        inverse[i] = i == column ? 1 : sum;
        if (threadIdx.x % WARP < CHUNK)
            out[i * 2 * MIXING_WORDS] = bf16(pack_bf16(sum, 0));
    }
}

__device__ inline void prepare_chunk(const isb_delta &delta, const head_walk &walk, int first_token,
                                     chunk &to)
{
    load_rows(delta, walk, first_token, to);
    load_gates(delta, walk, first_token, to);
    wait_for_copies<0>();
    __syncwarp();
    relate_tokens(delta, to);
    invert(to);
}

/* The slot has left the L2 cache since the last step. */
__device__ inline void prefetch_pending(const isb_delta &delta, const head_walk &walk)
{
    int line = threadIdx.x % WARP * LINE_PIECES;
    if (line < walk.n_pending * ROW_PIECES) {
        prefetch_line(walk.slot->k + line);
        prefetch_line(walk.slot->v + line);
    }
    if (line == 0 && walk.resumes)
        prefetch_line(walk.slot->gs);
    if (line == 0 && delta.a)
        prefetch_line(delta.a + walk.head);
    if (line == 0 && delta.dt_bias)
        prefetch_line(delta.dt_bias + walk.head);
}

/* Leaves the new tokens of the last chunk in the slot, unless it is full. */
__device__ inline void keep_pending(const head_walk &walk, const chunk &last)
{
    int lane = threadIdx.x % WARP;
    int first = walk.n_tokens < CHUNK ? walk.n_pending : 0;
    int end = walk.n_tokens % CHUNK;
    for (int at = first * ROW_PIECES + lane; at < end * ROW_PIECES; at += WARP) {
        uint32_t from = swizzled<ROW_BYTES>(at / ROW_PIECES, at % ROW_PIECES) / 16;
        walk.slot->k[at] = last.k[from];
        walk.slot->v[at] = last.v[from];
    }
    if (lane >= first && lane < end) {
        walk.slot->gs[lane] = last.gs[lane];
        walk.slot->betas[lane] = last.betas[lane];
    }
    if (lane == 0)
        walk.slot->n_pending = end;
}

#endif
