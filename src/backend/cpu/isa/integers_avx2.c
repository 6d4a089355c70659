/* The integer kernels for AVX2, which multiplies bytes into sums of 16 bits, and those into 32. */
#include "backend/cpu/isa/avx2.h"

#define TILE_ROWS 4
#define WIDE_ZERO 128
#define CODE_PLANES 2

#include "backend/cpu/kernels/vec.h"

KERNEL_INLINE part_bits look_up(const int8_t *levels, int32_t zero, part_bits codes)
{
    __m128i table =
        _mm_add_epi8(_mm_loadu_si128((const __m128i *)levels), _mm_set1_epi8((char)zero));
    return (part_bits)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(table), (__m256i)codes);
}

KERNEL_INLINE part_bits load_bytes(const char *from)
{
    return (part_bits)_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i *)from));
}

KERNEL_INLINE uint32_t largest_lane(part_bits a)
{
    __m128i best =
        _mm_max_epi32(_mm256_castsi256_si128((__m256i)a), _mm256_extracti128_si256((__m256i)a, 1));
    best = _mm_max_epi32(best, _mm_shuffle_epi32(best, 0x4E));
    return (uint32_t)_mm_cvtsi128_si32(_mm_max_epi32(best, _mm_shuffle_epi32(best, 0xB1)));
}

#include "backend/cpu/integers/weights.h"

KERNEL_INLINE part_bits add_shorts(part_bits a, part_bits b)
{
    return (part_bits)((part_shorts)a + (part_shorts)b);
}

KERNEL_INLINE part_bits multiply_shorts(part_bits a, part_bits b)
{
    return (part_bits)_mm256_madd_epi16((__m256i)a, (__m256i)b);
}

/* Integer sums may be reordered, and GCC does so until they spill. */
KERNEL_INLINE part_bits pin(part_bits a)
{
    __asm__ volatile("" : "+x"(a));
    return a;
}

/* 16 values as shorts, in the order 0-3, 8-11, 4-7, 12-15. */
KERNEL_INLINE __m256i pack_shorts(const int32_t *values)
{
    return _mm256_packs_epi32((__m256i)((const loose_bits *)values)[0],
                              (__m256i)((const loose_bits *)values)[1]);
}

/* ---- Inputs of 8 bits --------------------------------------------------------------------------
 * A lane keeps two sums of 16 bits, for the first and the last two inputs of each step. They may
 * wrap on the way, but from their starts they end within 16 * 16 * 127 or 8 * 32 * 127 of zero. */

KERNEL_INLINE void store_narrow(isb_narrow_inputs *to, const int32_t values[ISB_BLOCK],
                                ptrdiff_t n_groups, int32_t zero, int32_t sums[2])
{
    __m256i bytes = _mm256_permutevar8x32_epi32(
        _mm256_packs_epi16(pack_shorts(values), pack_shorts(values + 16)),
        _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
    _mm256_storeu_si256((__m256i *)to->values, bytes);
    __m256i pairs = _mm256_maddubs_epi16(_mm256_set1_epi8(1), bytes);
    pairs = _mm256_add_epi16(pairs, _mm256_shuffle_epi32(pairs, 0x4E));
    pairs = _mm256_add_epi16(pairs, _mm256_shuffle_epi32(pairs, 0xB1));
    __m128i first = _mm256_castsi256_si128(pairs);
    __m128i second = _mm256_extracti128_si256(pairs, 1);
    __m128i groups =
        n_groups == 2 ? _mm_unpacklo_epi32(first, second) : _mm_add_epi16(first, second);
    _mm_storel_epi64((__m128i *)to->starts, _mm_mullo_epi16(groups, _mm_set1_epi16((short)-zero)));
    _mm_storel_epi64((__m128i *)sums, _mm_madd_epi16(groups, _mm_set1_epi16(1)));
}

KERNEL_INLINE void sum_steps(weight_block block, input_rows rows, ptrdiff_t first_step,
                             ptrdiff_t n_steps, part_bits sums[][N_PARTS])
{
    EACH (turn, n_steps) {
        part_bits codes[N_PARTS];
        EACH (i, N_PARTS)
            codes[i] = pin(load_codes(block, first_step + turn, i));
        EACH (row, rows.count) {
            const isb_narrow_inputs *inputs = narrow_row(rows, row);
            part_bits values = pin(set_bits(inputs->values[first_step + turn]));
            EACH (i, N_PARTS) {
                part_bits sum = (part_bits)_mm256_maddubs_epi16((__m256i)codes[i], (__m256i)values);
                if (turn > 0)
                    sum = add_shorts(sums[row][i], sum);
                else if (zero_of(block.encoding))
                    sum = add_shorts(set_bits(inputs->starts[first_step > 0]), sum);
                sums[row][i] = pin(sum);
            }
        }
    }
    EACH (row, rows.count)
        EACH (i, N_PARTS)
            sums[row][i] = multiply_shorts(sums[row][i], set_bits(0x00010001));
}

KERNEL_INLINE void sum_narrow(weight_block block, input_rows rows, ptrdiff_t group,
                              part_bits sums[][N_PARTS])
{
    const isb_block_form form = isb_describe_blocks(block.encoding);
    const ptrdiff_t n_steps = form.group_values / ISB_STEP_INPUTS;
    if (form.code_bits != 5 || form.zero) {
        sum_steps(block, rows, group * n_steps, n_steps, sums);
        return;
    }
    /* 16 * 31 * 127 would not fit. */
    part_bits earlier[TILE_ROWS][N_PARTS];
    sum_steps(block, rows, 0, n_steps / 2, earlier);
    sum_steps(block, rows, n_steps / 2, n_steps / 2, sums);
    EACH (row, rows.count)
        EACH (i, N_PARTS)
            sums[row][i] += earlier[row][i];
}

/* ---- Inputs of 16 bits -------------------------------------------------------------------------
 * A step's inputs are two words, the even ones and the odd ones. Multiplying is the bottleneck, so
 * several rows use Winograd's inner product, which needs half of it:
 *
 *     w0 x0 + w1 x1 = (w0 + x1) (w1 + x0) - w0 w1 - x0 x1
 *
 * The last two terms are found once, and join the starts. Sums may wrap on the way. */

KERNEL_INLINE int32_t add_lanes(part_bits a)
{
    __m128i sum =
        _mm_add_epi32(_mm256_castsi256_si128((__m256i)a), _mm256_extracti128_si256((__m256i)a, 1));
    sum = _mm_add_epi32(sum, _mm_shuffle_epi32(sum, 0x4E));
    return _mm_cvtsi128_si32(_mm_add_epi32(sum, _mm_shuffle_epi32(sum, 0xB1)));
}

KERNEL_INLINE void store_wide(isb_wide_inputs *to, const int32_t values[ISB_BLOCK])
{
    part_bits starts = {0};
    part_bits crosses = {0};
    EACH (half, 2) {
        __m256i shorts = _mm256_permute4x64_epi64(pack_shorts(values + 16 * half), 0xD8);
        shorts = _mm256_shufflehi_epi16(_mm256_shufflelo_epi16(shorts, 0xD8), 0xD8);
        _mm256_storeu_si256((__m256i *)to->values + half, shorts);
        starts += (part_bits)_mm256_madd_epi16(shorts, _mm256_set1_epi16(-WIDE_ZERO));
        crosses += (part_bits)_mm256_madd_epi16(shorts, _mm256_srli_epi64(shorts, 32));
    }
    to->starts[0] = add_lanes(starts);
    to->starts[1] = add_lanes(starts - crosses);
}

KERNEL_INLINE part_bits take_bytes(part_bits codes, ptrdiff_t parity)
{
    return parity ? (part_bits)((part_shorts)codes >> 8) : codes & 0x00FF00FFU;
}

KERNEL_INLINE void unpack_codes(weight_block block, unpacked_block *to)
{
    EACH (i, N_PARTS) {
        part_bits starts = {0};
        EACH (step, ISB_BLOCK_STEPS) {
            part_bits codes = load_codes(block, step, i);
            if (isb_is_wide(block.encoding)) {
                EACH (parity, 2)
                    to->codes[2 * step + parity][i] = take_bytes(codes, parity);
                starts = pin(starts - multiply_shorts(take_bytes(codes, 0), take_bytes(codes, 1)));
            } else {
                to->codes[step][i] = codes;
            }
        }
        if (isb_is_wide(block.encoding))
            to->starts[i] = starts;
    }
}

KERNEL_INLINE void sum_one_wide(weight_block block, const isb_wide_inputs *inputs,
                                part_bits sums[N_PARTS])
{
    EACH (i, N_PARTS)
        sums[i] = set_bits(inputs->starts[0]);
    EACH (word, 2 * ISB_BLOCK_STEPS)
        EACH (i, N_PARTS)
            sums[i] =
                pin(sums[i] + multiply_shorts(take_bytes(load_codes(block, word / 2, i), word % 2),
                                              set_bits(inputs->values[word])));
}

KERNEL_INLINE void sum_wide(weight_block block, input_rows rows, part_bits sums[][N_PARTS])
{
    if (!block.is_unpacked) {
        sum_one_wide(block, wide_row(rows, 0), sums[0]);
        return;
    }
    const unpacked_block *weights = block.unpacked;
    EACH (row, rows.count)
        EACH (i, N_PARTS)
            sums[row][i] = pin(weights->starts[i] + set_bits(wide_row(rows, row)->starts[1]));
    EACH (step, ISB_BLOCK_STEPS) {
        part_bits codes[2][N_PARTS];
        EACH (parity, 2)
            EACH (i, N_PARTS)
                codes[parity][i] = pin(weights->codes[2 * step + parity][i]);
        EACH (row, rows.count) {
            part_bits even = pin(set_bits(wide_row(rows, row)->values[2 * step]));
            part_bits odd = pin(set_bits(wide_row(rows, row)->values[2 * step + 1]));
            EACH (i, N_PARTS)
                sums[row][i] = pin(sums[row][i] + multiply_shorts(add_shorts(codes[0][i], odd),
                                                                  add_shorts(codes[1][i], even)));
        }
    }
}

#include "backend/cpu/integers/product.h"

const isb_integer_kernels isb_integers_avx2 = INTEGER_TABLE;
