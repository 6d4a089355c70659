/* The integer kernels for AVX-512 with VNNI. */
#include "backend/cpu/isa/avx512.h"

#define TILE_ROWS 8 /* as many as vpdpbusd's latency on two ports needs */
#define WIDE_ZERO 128

#include "backend/cpu/kernels/vec.h"

KERNEL_INLINE part_bits look_up(const int8_t *levels, int32_t zero, part_bits codes)
{
    __m128i table =
        _mm_add_epi8(_mm_loadu_si128((const __m128i *)levels), _mm_set1_epi8((char)zero));
    return (part_bits)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(table), (__m512i)codes);
}

KERNEL_INLINE part_bits load_bytes(const char *from)
{
    return (part_bits)_mm512_cvtepi8_epi32(_mm_loadu_si128((const __m128i *)from));
}

KERNEL_INLINE uint32_t largest_lane(part_bits a)
{
    return (uint32_t)_mm512_reduce_max_epi32((__m512i)a);
}

KERNEL_INLINE part_bits add_dots(part_bits sums, part_bits codes, part_bits inputs)
{
    return (part_bits)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)codes, (__m512i)inputs);
}

#include "backend/cpu/integers/dots.h"

#include "backend/cpu/integers/product.h"

const isb_integer_kernels isb_integers_vnni = {round_row, multiply, stream};
