/* The rows on the left of a product. They lie in groups of GROUP_ROWS, the last perhaps fewer, and
 * a group is [block][row][32], so that its product reads one stream. */
#ifndef ISB_BACKEND_CPU_KERNELS_INPUTS_H
#define ISB_BACKEND_CPU_KERNELS_INPUTS_H

#include "backend/cpu/kernels/functions.h"
#include "backend/cpu/kernels/group.h"

KERNEL_INLINE int32_t rows_in_group(const isb_inputs *inputs, int32_t group)
{
    return ISB_MIN(inputs->n_rows - group * GROUP_ROWS, GROUP_ROWS);
}

KERNEL_INLINE char *locate_inputs(const isb_inputs *inputs, int32_t row, ptrdiff_t block)
{
    int32_t group = row / GROUP_ROWS;
    ptrdiff_t index = (ptrdiff_t)group * GROUP_ROWS * inputs->n_blocks +
                      block * rows_in_group(inputs, group) + row % GROUP_ROWS;
    return inputs->data + index * INPUT_BLOCK_BYTES;
}

/* Sets a row to `x`, normed if `norm` has a weight, as (x * inverse_rms) * weight. */
static void pack_row(isb_inputs inputs, int32_t row, const float *x, ptrdiff_t n, isb_norm norm)
{
    vec scale = vec_set(norm.weight ? inverse_rms(x, n, norm.epsilon) : 1);
    for (ptrdiff_t block = 0; block < inputs.n_blocks; block++) {
        vec halves[2];
#pragma GCC unroll WHOLLY
        for (ptrdiff_t half = 0; half < 2; half++) {
            ptrdiff_t k = ISB_MIN(block * ISB_BLOCK + half * ISB_LANES, n);
            vec values = vec_load_first(x + k, n - k, 0);
            if (norm.weight)
                values = vec_mul(vec_mul(values, scale), vec_load_first(norm.weight + k, n - k, 0));
            halves[half] = inputs.rounded ? vec_round_bf16(values) : values;
        }
        store_inputs(locate_inputs(&inputs, row, block), halves[0], halves[1]);
    }
}

/* Runs `product` for groups `first_group` to before `end_group`, from block `first_block` of the
 * inputs. Between them the groups prefetch as many weights as they read, from `product.ahead`. */
KERNEL_INLINE void multiply_groups(group_product product, const isb_inputs *inputs,
                                   int32_t first_group, int32_t end_group, int32_t first_block)
{
    uint32_t block_lines = (uint32_t)(isb_block_bytes(product.packing) / ISB_LINE_BYTES);
    uint32_t n_groups = (uint32_t)(end_group - first_group);
    product.ahead_bytes = (size_t)ISB_CEIL_DIV(block_lines, n_groups) * ISB_LINE_BYTES;
    for (int32_t group = first_group; group < end_group; group++) {
        product.inputs = locate_inputs(inputs, group * GROUP_ROWS, first_block);
        product.n_rows = rows_in_group(inputs, group);
        multiply_group(&product);
        product.sums += (ptrdiff_t)GROUP_ROWS * ISB_STRIP;
        product.ahead += product.ahead_bytes * (size_t)product.n_blocks;
    }
}

#endif
