/* What the delta rule's warps share: a chunk in shared memory, and a head's part of a slot. */
#ifndef ISB_BACKEND_CUDA_RECURRENT_DELTA_CHUNK_CUH
#define ISB_BACKEND_CUDA_RECURRENT_DELTA_CHUNK_CUH

#include "backend/cuda/shared/batch.cuh"

constexpr int CHUNK = 16;  /* tokens. This fixes the order of the sums: changing it changes bits */
constexpr int WIDTH = 128; /* of a key and of a value */
constexpr int ROW_BYTES = WIDTH * sizeof(bf16);
constexpr int ROW_PIECES = ROW_BYTES / 16;
constexpr int LINE_PIECES = 8;
constexpr int STEPS = WIDTH / 16;
constexpr int KEEPERS = WIDTH / 16; /* warps, each with the state of 16 values */
constexpr int MIXING_WORDS = 12;    /* in a row, so that a warp's loads touch every bank once */

/* G is the running sum of g, D[i][j] = exp(G[i] - G[j]), and r is the factor of a row's L2 norm,
 * a query's times the scale. Rows beyond the sequence are zeros. */
struct alignas(128) chunk {
    uint4 q[CHUNK * ROW_PIECES], k[CHUNK * ROW_PIECES], v[CHUNK * ROW_PIECES]; /* swizzled */

    /* Pairs of bf16, [i][j]. With A[i][j] = beta[i] D[i][j] r r k[i].k[j] for j < i: */
    uint32_t solving[CHUNK * MIXING_WORDS]; /* (I + A)^-1 - I */
    uint32_t reading[CHUNK * MIXING_WORDS]; /* D[i][j] r r q[i].k[j], for j <= i */

    float betas[CHUNK];
    float recalls[CHUNK]; /* exp(G) r, for keys */
    float reads[CHUNK];   /* the same for queries */
    float carries[CHUNK]; /* D[last][j] r, for keys */
    float decay;          /* exp(G[last]) */

    /* Only for the warp that prepares the chunk. */
    alignas(16) float lower[CHUNK][CHUNK]; /* A */
    float gs[CHUNK], sums[CHUNK], key_factors[CHUNK], query_factors[CHUNK];
};

/* The state at the last chunk boundary, and the tokens since. Each fp32 of the state is split into
 * its bf16, which is all that a token within a chunk reads, and its low half. */
struct alignas(64) head_slot {
    uint4 rounded[KEEPERS][STEPS][WARP];
    uint4 low_halves[KEEPERS][STEPS][WARP];
    uint4 k[CHUNK * ROW_PIECES], v[CHUNK * ROW_PIECES];
    float gs[CHUNK], betas[CHUNK]; /* g is in units of ln 2 */
    int n_pending;
};

/* One head of one sequence. Its tokens are counted from the last boundary before this call. */
struct head_walk {
    head_slot *slot; /* or NULL */
    int head;
    bool resumes;
    int n_pending, n_tokens; /* padding has none */
    int first_row;           /* that token 0 would have */

    __device__ static head_walk of(const sequence &seq, int head)
    {
        head_slot *slot = seq.slot ? reinterpret_cast<head_slot *>(seq.slot) + head : nullptr;
        bool resumes = seq.resumes && seq.length > 0;
        int n_pending = resumes ? slot->n_pending & (CHUNK - 1) : 0;
        return {slot, head, resumes, n_pending, n_pending + seq.length, seq.start - n_pending};
    }

    __device__ bool is_new(int token) const
    {
        return token >= n_pending && token < n_tokens;
    }
};

/* Where a lane's element `index` of a 16x16 tile of sums lies. Its pairs, in order, are also the
 * tile as the first operand of a product. */
__device__ inline int row_in_tile(int index)
{
    return threadIdx.x % WARP / 4 + (index & 2) * 4;
}

__device__ inline int column_in_tile(int index)
{
    return threadIdx.x % 4 * 2 + (index & 4) * 2 + (index & 1);
}

#endif
