/* Readies a token for attention: norms and rotates each query and key head, and writes keys and
 * values to their pages. A page is [key head][keys, then values][position][width].
 *
 * Order:   a head's squares: each of its width / 16 lanes chains its 8 pairs; then a butterfly.
 * Rounds:  queries and keys, once, after rotating.
 * Padding: attention gives a later token of the same page the weight 0, and 0 x NaN is NaN. So a
 *          value that is not finite is stored as zeros, and its key as NaN: keys are masked by
 *          selection, and only the rows that may see the token are spoiled.
 * Test:    tests/same/attention.c */
#ifndef ISB_BACKEND_CUDA_ATTENTION_APPEND_CUH
#define ISB_BACKEND_CUDA_ATTENTION_APPEND_CUH

#include "backend/cuda/kernels.h"
#include "backend/cuda/shared/eight.cuh"

/* A lane's share of a head: 8 values of its first half, and the 8 that they rotate with. */
template <int WIDTH> struct share {
    static constexpr int LANES = WIDTH / 16;
    static constexpr int HALF = WIDTH / 2;
    uint4 low, high;

    __device__ static int first()
    {
        return threadIdx.x % LANES * 8;
    }
    __device__ static share load(const bf16 *head)
    {
        return {*reinterpret_cast<const uint4 *>(head + first()),
                *reinterpret_cast<const uint4 *>(head + HALF + first())};
    }
    __device__ void store(bf16 *head) const
    {
        *reinterpret_cast<uint4 *>(head + first()) = low;
        *reinterpret_cast<uint4 *>(head + HALF + first()) = high;
    }

    /* All the lanes of a warp call this together. */
    __device__ share transformed(isb_norm norm, const eight (&gains)[2],
                                 const float *rotation) const
    {
        eight x = unpack_eight(low), y = unpack_eight(high);
        eight cosines = rotation ? load_eight(rotation + first()) : eight{};
        eight sines = rotation ? load_eight(rotation + HALF + first()) : eight{};
        float squares = 0;
#pragma unroll
        for (int i = 0; i < 8; i++)
            squares = fmaf(y.values[i], y.values[i], fmaf(x.values[i], x.values[i], squares));
        squares = sum_lanes<LANES>(squares);
        if (norm.weight) {
            float scale = 1.0F / sqrtf(squares / WIDTH + norm.epsilon);
#pragma unroll
            for (int i = 0; i < 8; i++) {
                x.values[i] = x.values[i] * scale * gains[0].values[i];
                y.values[i] = y.values[i] * scale * gains[1].values[i];
            }
        }
        if (rotation) {
#pragma unroll
            for (int i = 0; i < 8; i++) {
                float turned =
                    fmaf(x.values[i], cosines.values[i], -(y.values[i] * sines.values[i]));
                y.values[i] = fmaf(y.values[i], cosines.values[i], x.values[i] * sines.values[i]);
                x.values[i] = turned;
            }
        }
        return {pack_eight(x), pack_eight(y)};
    }
};

/* A query head, or a key head with its values. They are counted as they lie in a row of `qkv`. */
template <int WIDTH> struct new_head {
    using part = share<WIDTH>;

    const isb_attention &attention;
    int index;
    bool is_query = index < attention.heads.n_query;
    isb_norm norm = is_query ? attention.query_norm : attention.key_norm;
    eight gains[2] = {};
    part rotated, value;

    /* Reads only weights. */
    __device__ new_head(const isb_attention &attention, int index)
        : attention(attention), index(index)
    {
        if (norm.weight) {
            gains[0] = load_eight(norm.weight + part::first());
            gains[1] = load_eight(norm.weight + part::HALF + part::first());
        }
    }

    __device__ bf16 *source(int64_t row) const
    {
        const isb_heads &heads = attention.heads;
        return static_cast<bf16 *>(attention.qkv) +
               (row * (heads.n_query + 2 * heads.n_kv) + index) * WIDTH;
    }

    /* All the lanes of a warp call this together. */
    __device__ void read(int64_t row)
    {
        value = is_query ? part{} : part::load(source(row) + attention.heads.n_kv * WIDTH);
        const float *table = attention.rotary_table;
        rotated =
            part::load(source(row)).transformed(norm, gains, table ? table + row * WIDTH : nullptr);
        if (sum_lanes<part::LANES>(int(!all_finite(value.low) || !all_finite(value.high)))) {
            value = {};
            rotated.low.x = 0xFFFFFFFF;
        }
    }

    __device__ void append(int64_t page, int position) const
    {
        int64_t block = page * attention.heads.n_kv + index - attention.heads.n_query;
        bf16 *key = static_cast<bf16 *>(attention.pages) +
                    (block * 2 * ISB_PAGE_TOKENS + position % ISB_PAGE_TOKENS) * WIDTH;
        rotated.store(key);
        value.store(key + ISB_PAGE_TOKENS * WIDTH);
    }
};

#endif
