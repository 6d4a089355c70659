/* Reading a panel's weights into registers: from the panel itself, or from a copy that has been
 * unpacked once for many rows.
 *
 * The including file defines what kernels/vec.h asks for, and look_up and load_bytes. */
#ifndef ISB_BACKEND_CPU_INTEGERS_WEIGHTS_H
#define ISB_BACKEND_CPU_INTEGERS_WEIGHTS_H

#include "backend/cpu/integers.h"
#include "backend/cpu/kernels/vec.h"

#ifndef EACH
#define EACH(index, count) \
    _Pragma("GCC unroll WHOLLY") for (ptrdiff_t index = 0; (index) < (count); (index)++)
#endif

typedef uint32_t loose_bits __attribute__((vector_size(sizeof(part)), aligned(1), may_alias));
typedef int32_t part_ints __attribute__((vector_size(sizeof(part))));
typedef uint16_t part_shorts __attribute__((vector_size(sizeof(part))));

typedef struct unpacked_block {
    part_bits codes[ISB_BLOCK_STEPS * CODE_PLANES][N_PARTS];
    part_bits starts[N_PARTS];
    part scales[2][N_PARTS];
    part offsets[2][N_PARTS];
} unpacked_block;

/* One block of a panel. The first two fields are constants wherever this is inlined. */
typedef struct weight_block {
    isb_encoding encoding;
    bool is_unpacked;
    const char *superblock;
    ptrdiff_t index; /* in it */
    const unpacked_block *unpacked;
} weight_block;

KERNEL_INLINE ptrdiff_t count_groups(isb_encoding encoding)
{
    return isb_describe_blocks(encoding).group_values == ISB_BLOCK / 2 ? 2 : 1;
}

/* Kernels multiply by a byte that is the level plus this. */
KERNEL_INLINE int32_t zero_of(isb_encoding encoding)
{
    if (encoding == ISB_ENCODING_MXFP4 || encoding == ISB_ENCODING_NVFP4_128 ||
        encoding == ISB_ENCODING_UINT4_128)
        return 16;
    return isb_is_wide(encoding) ? WIDE_ZERO : isb_describe_blocks(encoding).zero;
}

KERNEL_INLINE part_bits set_bits(int32_t value)
{
    return (part_bits){0} + (uint32_t)value;
}

KERNEL_INLINE part_bits load_field(const char *lines, int32_t first_bit, int32_t n_bits,
                                   ptrdiff_t step)
{
    isb_field field = isb_locate_field(first_bit, n_bits, (int32_t)step);
    part_bits bits = *(const loose_bits *)(lines + field.offset);
    bits = field.shift >= first_bit ? bits >> (field.shift - first_bit)
                                    : bits << (first_bit - field.shift);
    return bits & (((1U << n_bits) - 1) << first_bit) * 0x01010101U;
}

KERNEL_INLINE part_bits load_codes(weight_block block, ptrdiff_t step, ptrdiff_t i)
{
    if (block.is_unpacked)
        return block.unpacked->codes[step][i];
    const isb_panel_layout at = isb_lay_out_panel(block.encoding);
    const char *lines =
        block.superblock + at.codes + block.index * at.block_bytes + i * sizeof(part);
    part_bits codes = load_field(lines, 0, at.low_bits, step);
    if (at.high_bits)
        codes |= load_field(lines, at.low_bits, at.high_bits, step);
    if (block.encoding == ISB_ENCODING_UINT4_128) {
        part_bits zeros = load_bytes(block.superblock + at.scales + i * PART_LANES);
        return codes + ((uint32_t)zero_of(block.encoding) - zeros) * 0x01010101U;
    }
    const int8_t *levels = isb_describe_blocks(block.encoding).levels;
    if (levels)
        return look_up(levels, zero_of(block.encoding), codes);
    return at.low_bits == 8 && WIDE_ZERO == 0 ? codes ^ 0x80808080U : codes;
}

/* 512 times each e4m3 number. Denormals take no part, since they are read as zero. */
KERNEL_INLINE part widen_whole_e4m3(part_bits bytes)
{
    part_bits size = bytes & 0x7FU;
    part_bits normal = (size << 20) + ((127U + 9 - 7) << 23);
    part_bits small = (part_bits) __builtin_convertvector((part_ints)size, part);
    return (part)(part_select((part_bits)((part_ints)size > 7), normal, small) | (bytes & 0x80U)
                                                                                     << 24);
}

/* factor * scale, or with `of_mins` min_factor * min. */
KERNEL_INLINE part load_scales(weight_block block, bool of_mins, ptrdiff_t group, ptrdiff_t i)
{
    if (block.is_unpacked)
        return (of_mins ? block.unpacked->offsets : block.unpacked->scales)[group][i];
    const isb_panel_layout at = isb_lay_out_panel(block.encoding);
    if (block.encoding == ISB_ENCODING_MXFP4) {
        /* Exponents 0 and 1 give denormals, which count as zero. */
        part_bits exponents = load_bytes(block.superblock + i * PART_LANES) & 0xFFU;
        return (part)((exponents + (part_bits)(exponents != 0)) << 23);
    }
    const char *factors = block.superblock + (of_mins ? at.min_factors : 0);
    const bool is_nvfp4 = block.encoding == ISB_ENCODING_NVFP4_128;
    part factor = is_nvfp4 ? (part)((const loose_bits *)factors)[i]
                           : part_load_f16((const uint16_t *)factors + i * PART_LANES);
    if (at.n_blocks == 1 || block.encoding == ISB_ENCODING_UINT4_128)
        return factor;
    part_bits whole = load_bytes(block.superblock + (of_mins ? at.mins : at.scales) +
                                 (block.index * count_groups(block.encoding) + group) * ISB_LANES +
                                 i * PART_LANES);
    if (is_nvfp4)
        return factor * widen_whole_e4m3(whole);
    if (block.encoding == ISB_ENCODING_Q2_K)
        whole = (of_mins ? whole >> 4 : whole) & 15U;
    return factor * __builtin_convertvector((part_ints)whole, part);
}

/* Some rows of rounded inputs, at one block. */
typedef struct input_rows {
    ptrdiff_t count; /* a constant */
    const char *first;
    size_t row_bytes;
} input_rows;

KERNEL_INLINE const isb_narrow_inputs *narrow_row(input_rows rows, ptrdiff_t row)
{
    return (const isb_narrow_inputs *)(rows.first + row * rows.row_bytes);
}

KERNEL_INLINE const isb_wide_inputs *wide_row(input_rows rows, ptrdiff_t row)
{
    return (const isb_wide_inputs *)(rows.first + row * rows.row_bytes);
}

#endif
