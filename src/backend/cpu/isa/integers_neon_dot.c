/* The integer kernels for NEON with its dot products, of which both sides are signed. */
#include "backend/cpu/isa/neon.h"

#define TILE_ROWS 4 /* their sums take 16 of the 32 registers */
#define WIDE_ZERO 0

#include "backend/cpu/kernels/vec.h"

KERNEL_INLINE part_bits look_up(const int8_t *levels, int32_t zero, part_bits codes)
{
    return (part_bits)vqtbl1q_s8(vaddq_s8(vld1q_s8(levels), vdupq_n_s8((int8_t)zero)),
                                 (uint8x16_t)codes);
}

KERNEL_INLINE part_bits load_bytes(const char *from)
{
    int32_t bytes;
    memcpy(&bytes, from, sizeof bytes);
    return (part_bits)vmovl_s16(vget_low_s16(vmovl_s8((int8x8_t)vdup_n_s32(bytes))));
}

KERNEL_INLINE uint32_t largest_lane(part_bits a)
{
    return vmaxvq_u32((uint32x4_t)a);
}

KERNEL_INLINE part_bits add_dots(part_bits sums, part_bits codes, part_bits inputs)
{
    return (part_bits)vdotq_s32((int32x4_t)sums, (int8x16_t)codes, (int8x16_t)inputs);
}

#include "backend/cpu/integers/dots.h"

#include "backend/cpu/integers/product.h"

const isb_integer_kernels isb_integers_neon_dot = INTEGER_TABLE;
