/* A scan's slot: each head's state at the last chunk boundary, and the inputs since then.
 *
 * The fp32 state is kept as two planes: its value rounded to bf16, which is all that a token needs,
 * and its low 16 bits, which only the end of a chunk does. Decoding thus reads a quarter of what a
 * dense update moves. */
#ifndef ISB_BACKEND_CUDA_RECURRENT_SCAN_STATE_CUH
#define ISB_BACKEND_CUDA_RECURRENT_SCAN_STATE_CUH

#include "backend/cuda/shared/batch.cuh"

constexpr int CHUNK = ISB_CHUNK_TOKENS;

struct __align__(16) head_status
{
    int32_t n_pending; /* tokens since the boundary */
    int32_t has_state; /* 0: the state is zero, whatever the planes hold */
    /* Which of the group's two buffers holds its pending b. A call that ends a chunk moves to the
     * other, since the group's heads may not all have read this one yet. */
    int32_t buffer;
};

struct __align__(64) head_record
{
    head_status status;
    float steps[CHUNK];
    float decays[CHUNK]; /* a * step, in powers of two */
};

/* Each head is its record, its pending x and its planes. Then come the groups' pending b. */
struct scan_slot {
    char *base;
    const isb_scan &scan;

    __host__ __device__ int plane_values() const
    {
        return scan.head_width * scan.state_width;
    }
    __host__ __device__ size_t head_bytes() const
    {
        return sizeof(head_record) + sizeof(bf16) * (CHUNK * scan.head_width + 2 * plane_values());
    }
    __host__ __device__ size_t b_offset(int group, int buffer) const
    {
        return scan.n_heads * head_bytes() +
               sizeof(bf16) * (2 * group + buffer) * CHUNK * scan.state_width;
    }

    __device__ head_record *record(int head) const
    {
        return reinterpret_cast<head_record *>(base + head * head_bytes());
    }
    /* Reduced to what is safe to index with. */
    __device__ head_status status(int head) const
    {
        head_status stored = record(head)->status;
        return {stored.n_pending & (CHUNK - 1), stored.has_state, stored.buffer & 1};
    }
    __device__ bf16 *x(int head) const
    {
        return reinterpret_cast<bf16 *>(record(head) + 1);
    }
    __device__ bf16 *b(int group, int buffer) const
    {
        return reinterpret_cast<bf16 *>(base + b_offset(group, buffer));
    }
    /* In the order of the tensor cores' registers: [16 rows][16 columns][lane][8]. */
    __device__ bf16 *rounded(int head) const
    {
        return x(head) + CHUNK * scan.head_width;
    }
    __device__ uint16_t *low_bits(int head) const
    {
        return rounded(head) + plane_values();
    }
};

/* The planes give a value back only if rounding it was no tie. An odd one never is. */
__device__ inline float make_odd(float value)
{
    return __uint_as_float(__float_as_uint(value) | 1);
}

__device__ inline float join_planes(float rounded, uint16_t low_bits)
{
    return __uint_as_float(__float_as_uint(rounded) + int32_t(int16_t(low_bits)));
}

#endif
