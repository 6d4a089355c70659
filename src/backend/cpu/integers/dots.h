/* The integer sums of product.h, where an instruction adds four products of bytes to each lane.
 * The including file defines it as add_dots. An input of 16 bits is two bytes: 256 * high + low. */
#ifndef ISB_BACKEND_CPU_INTEGERS_DOTS_H
#define ISB_BACKEND_CPU_INTEGERS_DOTS_H

#define CODE_PLANES 1

#include "backend/cpu/integers/weights.h"

KERNEL_INLINE int32_t add_up(const int32_t *values, ptrdiff_t n)
{
    int32_t sum = 0;
    for (ptrdiff_t k = 0; k < n; k++)
        sum += values[k];
    return sum;
}

KERNEL_INLINE void store_narrow(isb_narrow_inputs *to, const int32_t values[ISB_BLOCK],
                                ptrdiff_t n_groups, int32_t zero, int32_t sums[2])
{
    for (ptrdiff_t k = 0; k < ISB_BLOCK; k++)
        ((int8_t *)to->values)[k] = (int8_t)values[k];
    EACH (group, n_groups) {
        sums[group] = add_up(values + group * ISB_BLOCK / 2, ISB_BLOCK / n_groups);
        to->starts[group] = -zero * sums[group];
    }
}

KERNEL_INLINE void store_wide(isb_wide_inputs *to, const int32_t values[ISB_BLOCK])
{
    int8_t *bytes = (int8_t *)to->values;
    for (ptrdiff_t k = 0; k < ISB_BLOCK; k++) {
        bytes[k] = (int8_t)((values[k] + 128) >> 8);
        bytes[ISB_BLOCK + k] = (int8_t)values[k];
    }
    to->starts[0] = -WIDE_ZERO * add_up(values, ISB_BLOCK);
}

KERNEL_INLINE void unpack_codes(weight_block block, unpacked_block *to)
{
    EACH (step, ISB_BLOCK_STEPS)
        EACH (i, N_PARTS)
            to->codes[step][i] = load_codes(block, step, i);
}

KERNEL_INLINE void sum_narrow(weight_block block, input_rows rows, ptrdiff_t group,
                              part_bits sums[][N_PARTS])
{
    const ptrdiff_t n_steps = ISB_BLOCK_STEPS / count_groups(block.encoding);
    EACH (row, rows.count)
        EACH (i, N_PARTS)
            sums[row][i] =
                set_bits(zero_of(block.encoding) ? narrow_row(rows, row)->starts[group] : 0);
    EACH (turn, n_steps) {
        ptrdiff_t step = group * n_steps + turn;
        EACH (i, N_PARTS) {
            part_bits codes = load_codes(block, step, i);
            EACH (row, rows.count)
                sums[row][i] =
                    add_dots(sums[row][i], codes, set_bits(narrow_row(rows, row)->values[step]));
        }
    }
}

KERNEL_INLINE void add_bytes(weight_block block, input_rows rows, ptrdiff_t first_value,
                             part_bits sums[][N_PARTS])
{
    EACH (step, ISB_BLOCK_STEPS) {
        EACH (i, N_PARTS) {
            part_bits codes = load_codes(block, step, i);
            EACH (row, rows.count)
                sums[row][i] = add_dots(sums[row][i], codes,
                                        set_bits(wide_row(rows, row)->values[first_value + step]));
        }
    }
}

KERNEL_INLINE void sum_wide(weight_block block, input_rows rows, part_bits sums[][N_PARTS])
{
    EACH (row, rows.count)
        EACH (i, N_PARTS)
            sums[row][i] = set_bits(0);
    add_bytes(block, rows, 0, sums);
    EACH (row, rows.count)
        EACH (i, N_PARTS)
            sums[row][i] =
                (sums[row][i] << 8) + set_bits(WIDE_ZERO ? wide_row(rows, row)->starts[0] : 0);
    add_bytes(block, rows, ISB_BLOCK_STEPS, sums);
}

#endif
