/* Turning a lane's part of a slab into bf16. Each weight is its exact value in fp32, rounded once,
 * so a product has the bits that it has with the widened matrix. pack.cu places the codes' bits. */
#ifndef ISB_BACKEND_CUDA_SLABS_WIDEN_CUH
#define ISB_BACKEND_CUDA_SLABS_WIDEN_CUH

#include "backend/cuda/slabs/layout.cuh"
#include "base/blocks.h"

/* Four of the curved levels, each plus 128. */
__host__ __device__ constexpr uint32_t four_levels(int first)
{
    constexpr int levels[] = ISB_CURVED_LEVELS;
    uint32_t word = 0;
    for (int i = 0; i < 4; i++)
        word |= uint32_t(levels[first + i] + 128) << 8 * i;
    return word;
}

/* The low four nibbles choose a level each. */
__device__ inline uint32_t look_up_levels(uint32_t nibbles)
{
    constexpr uint32_t table[] = {four_levels(0), four_levels(4), four_levels(8), four_levels(12)};
    return __byte_perm(__byte_perm(table[0], table[1], nibbles),
                       __byte_perm(table[2], table[3], nibbles), 0x3210 | (nibbles >> 1 & 0x4444));
}

/* A pair of bf16 that each hold the value's leading bits. */
__device__ inline uint32_t both_truncated(float value)
{
    return __byte_perm(__float_as_uint(value), 0, 0x3232);
}

/* One of a word's four codes, over 256. */
__device__ inline float widen_e4m3(uint32_t word, int index)
{
    uint32_t halves =
        index < 2 ? word & 0xBF80BF80 : (word << 7 & 0x3F803F80) | (word << 1 & 0x80008000);
    return widen_half(halves, index % 2);
}

/* One of a word's four pairs of codes, as bf16 that are 2^126 times too small. */
__device__ inline uint32_t widen_e2m1(uint32_t word, int pair)
{
    if (pair < 3)
        return word << 3 * pair & 0x81C081C0;
    return (word >> 4 & 0x00C000C0) | (word >> 5 & 0x01000100) | (word << 1 & 0x80008000);
}

/* What is made from this is not moved out of an outer loop, where the addresses for every encoding
 * and every epilogue would each hold a register. */
__device__ inline int fresh_thread_index()
{
    int index;
    asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
    return index;
}

template <int N> __device__ inline void load_words(uint32_t *words, const char *from)
{
    if constexpr (N == 4) {
        uint4 four = *reinterpret_cast<const uint4 *>(from);
        words[0] = four.x, words[1] = four.y, words[2] = four.z, words[3] = four.w;
    } else if constexpr (N == 2) {
        uint2 two = *reinterpret_cast<const uint2 *>(from);
        words[0] = two.x, words[1] = two.y;
    } else if constexpr (N > 0) {
#pragma unroll
        for (int i = 0; i < N; i++)
            words[i] = reinterpret_cast<const uint32_t *>(from)[i];
    }
}

template <isb_encoding ENCODING> struct lane_weights {
    uint32_t low[form_of(ENCODING).low_bits];
    uint32_t high[2];
    uint32_t scales[form_of(ENCODING).scale_words];

    __device__ void load(const char *slab, int lane)
    {
        constexpr slab_form form = form_of(ENCODING);
#pragma unroll
        for (int word = 0; word < form.low_bits; word += 4)
            load_words<ISB_MIN(form.low_bits, 4)>(low + word, slab + form.low_at(lane, word));
        load_words<form.high_bits>(high, slab + form.high_at(lane));
        load_words<form.scale_words>(scales,
                                     slab + form.scales_at() + lane / 4 * 4 * form.scale_words);
    }

    /* A step's four codes, or their levels, a byte each. */
    __device__ uint32_t four_codes(int step) const
    {
        constexpr slab_form form = form_of(ENCODING);
        if constexpr (form.codes == CURVED)
            return look_up_levels(low[step / 2] >> step % 2 * 16);
        auto field = [&](const uint32_t *words, int bits, int first_bit) {
            int shift = step * bits % 8 - first_bit;
            uint32_t word = words[step * bits / 8];
            return (shift < 0 ? word << -shift : word >> shift) & 0x01010101U * ((1 << bits) - 1)
                                                                      << first_bit;
        };
        return field(low, form.low_bits, 0) | field(high, form.high_bits, form.low_bits);
    }

    __device__ uint32_t scale_byte(int index) const
    {
        return scales[index / 4] >> index % 4 * 8 & 0xFF;
    }

    /* A weight is x times its code, plus y. `unit` makes up for where the code lies in a float. */
    __device__ float2 line_of(int group, float unit) const
    {
        constexpr slab_form form = form_of(ENCODING);
        constexpr float shrink = -two_to_the(-SHRINKING);
        if constexpr (form.scales == HALVES) {
            float scale = widen_half(scales[group / 2], group % 2);
            if constexpr (form.has_mins)
                return {scale * unit, widen_half(scales[2 + group / 2], group % 2) * shrink};
            else
                return {scale * unit, scale * (form.zero * shrink)};
        } else {
            float factor = widen_half(scales[0], 0);
            uint32_t byte = scale_byte(4 + group);
            if constexpr (!form.has_mins) {
                float multiple = int8_t(byte);
                return {factor * unit * multiple, factor * (form.zero * shrink) * multiple};
            } else {
                constexpr bool shares_byte = form.group_values == 16;
                float multiple = shares_byte ? byte & 15 : byte;
                float min = shares_byte ? byte >> 4 : scale_byte(8 + group % 4);
                return {factor * unit * multiple, widen_half(scales[0], 1) * shrink * min};
            }
        }
    }

    __device__ float4 widen_levels(int step, int group) const
    {
        constexpr slab_form form = form_of(ENCODING);
        constexpr float unit = two_to_the(149 - SHRINKING);
        int shift = form.is_nibbles() ? step / 2 * 4 : 0;
        float2 line = line_of(group, __uint_as_float(__float_as_uint(unit) - (shift << 23)));
        auto value = [&](int i) {
            uint32_t code = __byte_perm(four_codes(step), 0, 0x4440 + i);
            if constexpr (form_of(ENCODING).is_nibbles())
                code = low[step % 2 * 2 + i / 2] >> i % 2 * 16 & 15 << shift;
            return fmaf(__uint_as_float(code), line.x, line.y);
        };
        return {value(0), value(1), value(2), value(3)};
    }

    __device__ uint2 widen_fours(int step, int group) const
    {
        uint2 pairs = {widen_e2m1(low[step / 2], step % 2 * 2),
                       widen_e2m1(low[step / 2], step % 2 * 2 + 1)};
        if constexpr (form_of(ENCODING).scales == EXPONENTS) {
            uint32_t scale = scale_byte(group) * 0x00800080;
            return {multiply_pairs(pairs.x, scale), multiply_pairs(pairs.y, scale)};
        } else {
            /* The factor is for levels that are doubled, and for 512 times the e4m3. */
            constexpr float unit = two_to_the(126 + 1 + 9 + 8 - SHRINKING);
            float scale =
                __uint_as_float(scales[0]) * unit * widen_e4m3(scales[1 + group / 4], group % 4);
            float2 first = unpack_bf16(pairs.x), second = unpack_bf16(pairs.y);
            return pack_bf16(
                {first.x * scale, first.y * scale, second.x * scale, second.y * scale});
        }
    }

    /* Two weights at once, and still rounded once: a level has so few bits that its product with
     * what bf16 drops of the scale is exact. */
    __device__ uint2 widen_in_pairs(int step) const
    {
        constexpr slab_form form = form_of(ENCODING);
        constexpr float shrink = two_to_the(-SHRINKING), unit = two_to_the(133 - SHRINKING);
        int group = step / 2;
        float scale = widen_half(scales[0], 0), zero = widen_half(scales[0], 1);
        if constexpr (form.scales == HALVES)
            scale = widen_half(scales[group / 2], group % 2), zero = form.zero;
        uint32_t leading = both_truncated(scale);
        uint32_t rest = both_truncated(scale - unpack_bf16(__float_as_uint(scale)).y);
        auto pair = [&](uint32_t word) {
            uint32_t codes = word >> group / 2 * 8 & 0x000F000F << group % 2 * 4;
            uint32_t levels = fuse_pairs(codes, both_truncated(group % 2 ? unit / 16 : unit),
                                         both_truncated(-zero * shrink));
            return fuse_pairs(levels, leading, multiply_pairs(levels, rest));
        };
        return {pair(low[step % 2 * 2]), pair(low[step % 2 * 2 + 1])};
    }

    /* The lane's two pairs of a step. Steps that share a group share its arithmetic once inlined.
     */
    __device__ __forceinline__ uint2 widen(int step) const
    {
        constexpr slab_form form = form_of(ENCODING);
        if constexpr (form.codes == E2M1) {
            return widen_fours(step, step * 16 / form.group_values);
        } else if constexpr (form.codes == E4M3) {
            float scale = __uint_as_float(scales[0]) * 256;
            auto value = [&](int i) { return widen_e4m3(low[step], i) * scale; };
            return pack_bf16({value(0), value(1), value(2), value(3)});
        } else if constexpr (form.is_nibbles() && !form.has_mins) {
            return widen_in_pairs(step);
        } else {
            return pack_bf16(widen_levels(step, step * 16 / form.group_values));
        }
    }
};

/* The block's threads call `visit(input, pair)` for each pair of weights in a row. */
template <typename Visit>
__device__ void visit_slab_row(const isb_matrix &matrix, int row, Visit visit)
{
    int place = place_row(matrix.shape, row);
    float factor = restoring_factor(matrix.shape.encoding);
    for (int at = threadIdx.x; at < 4 * count_chunks(matrix.shape); at += blockDim.x) {
        uint2 steps[CHUNK_STEPS];
        choose_encoding(matrix.shape.encoding, [&](auto chosen) {
            constexpr int slab_bytes = form_of(chosen.value).bytes();
            lane_weights<chosen.value> own;
            own.load(find_slab(matrix, slab_bytes, place, at / 4), place % SLAB_ROWS * 4 + at % 4);
#pragma unroll
            for (int step = 0; step < CHUNK_STEPS; step++)
                steps[step] = own.widen(step);
        });
#pragma unroll
        for (int i = 0; i < 2 * CHUNK_STEPS; i++) {
            int input = at / 4 * CHUNK_INPUTS + 8 * i + at % 4 * 2;
            float2 pair = unpack_bf16(i % 2 ? steps[i / 2].y : steps[i / 2].x);
            if (input < matrix.shape.n_inputs)
                visit(input, float2{pair.x * factor, pair.y * factor});
        }
    }
}

#endif
