/* The integer kernels for AVX-512 with VNNI. */
#include "backend/cpu/isa/integers_avx512.h"

#define TILE_ROWS 8 /* as many as vpdpbusd's latency on two ports needs */
#define WIDE_ZERO 128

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

const isb_integer_kernels isb_integers_vnni = INTEGER_TABLE;
