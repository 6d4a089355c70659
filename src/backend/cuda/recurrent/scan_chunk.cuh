/* One head of one sequence, walked in chunks of 32 tokens counted from the sequence's start. With
 * L[t] the running sum of a * step inside the chunk, and S the state before it:
 *
 *     y[t] = e^L[t] S c[t] + sum over s <= t of M[t][s] x[s] + d x[t]
 *     M[t][s] = (c[t] . b[s]) e^(L[t] - L[s]) step[s]
 *     S' = e^L[31] S + sum over s of (e^(L[31] - L[s]) step[s] x[s]) b[s]^T
 *
 * A call that starts or ends inside a chunk computes its own rows of the same formula, from the
 * chunk's earlier inputs, which the slot keeps. A feeder loads a chunk and finds M; a keeper holds
 * a band of 16 rows of S in each warp's registers; a finisher adds the rest of a band's y.
 *
 * Order:   L is a doubling scan over the lanes; the products are chains of tensor-core steps of 16.
 * Rounds:  S, M and the weighted x as they enter a product; y, and again after a gate z.
 * Padding: a chunk's other tokens are never loaded, and may hold anything. M is masked by selection
 *          and x is made finite before it meets M, so no token is spoiled by a later one.
 * Test:    tests/same/test_recurrent.py */
#ifndef ISB_BACKEND_CUDA_RECURRENT_SCAN_CHUNK_CUH
#define ISB_BACKEND_CUDA_RECURRENT_SCAN_CHUNK_CUH

#include "backend/cuda/recurrent/scan_state.cuh"
#include "backend/cuda/shared/eight.cuh"

/* Rows in shared memory are 16 bytes longer than their data, to spread them over the banks. */
__host__ __device__ constexpr int padded_bytes(int n_values)
{
    return 2 * n_values + 16;
}

/* A stage is a chunk's b, c and x. */
__host__ __device__ inline int stage_bytes(const isb_scan &scan)
{
    return CHUNK * (2 * padded_bytes(scan.state_width) + padded_bytes(scan.head_width));
}

template <int STATE_WIDTH> struct stage_layout {
    static constexpr int ROW_BYTES = padded_bytes(STATE_WIDTH);
    static constexpr int C_OFFSET = CHUNK * ROW_BYTES;
    static constexpr int X_OFFSET = 2 * C_OFFSET;
};

constexpr int M_ROW_BYTES = padded_bytes(CHUNK);

struct __align__(16) m_tile
{
    char bytes[CHUNK * M_ROW_BYTES];
};

/* One value for each token of a chunk. */
struct __align__(16) factors
{
    float step[CHUNK];
    float level[CHUNK]; /* L, in powers of two */
    float keep[CHUNK];  /* e^L */
    float weight[CHUNK];
};

/* Tokens `first` to below `end` of a chunk are this call's, and token 0 is or would be at `row`. */
struct chunk_span {
    int row, first, end;

    __device__ bool has(int token) const
    {
        return token >= first && token < end;
    }
    __device__ bool has_any(int token, int n_tokens) const
    {
        return token + n_tokens > first && token < end;
    }
};

struct head_walk {
    const isb_scan &scan;
    sequence seq;
    int head;
    head_status status;

    __device__ scan_slot slot() const
    {
        return {seq.slot, scan};
    }
    __device__ int n_tokens() const
    {
        return status.n_pending + seq.length;
    }
    __device__ bool ends_a_chunk() const
    {
        return n_tokens() >= CHUNK;
    }
    __device__ chunk_span span(int chunk) const
    {
        int before = chunk * CHUNK - status.n_pending;
        return {seq.start + before, max(-before, 0), min(seq.length - before, CHUNK)};
    }
};

/* Where in a tile a lane points ldmatrix, for 16 rows by 16 values: to get them as an operand a, or
 * transposed as an operand b; and to get them as an operand b, or transposed as an operand a. */
__device__ inline int offset_by_rows(int row_bytes)
{
    return threadIdx.x % 16 * row_bytes + (threadIdx.x & 16);
}

__device__ inline int offset_by_columns(int row_bytes)
{
    return (threadIdx.x % 8 + (threadIdx.x & 16) / 2) * row_bytes + (threadIdx.x & 8) * 2;
}

#endif
