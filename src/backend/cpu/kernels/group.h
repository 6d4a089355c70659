/* The innermost product, which each instruction set supplies: a group of rows times some blocks of
 * one strip. Projections and both products of attention are made of it.
 *
 *     sums[m][n] = sum over k of inputs[m][k] * weights[n][k]
 *
 * Order:   k ascends in blocks of 32. Each block runs two FMA chains from zero, over its even k and
 *          over its odd k; then sum += even + odd. A short last block is filled with zeros.
 * Free:    tiling and threading over m and n, and pausing between blocks.
 * Padding: no row or output reaches another's sum.
 * Test:    tests/same/product.c
 *
 * An instruction set defines GROUP_ROWS, INPUT_BYTES, multiply_group, and store_inputs, which
 * writes one row's block in the form that multiply_group reads. */
#ifndef ISB_BACKEND_CPU_KERNELS_GROUP_H
#define ISB_BACKEND_CPU_KERNELS_GROUP_H

#include "backend/cpu/kernels.h"
#include "backend/cpu/kernels/vec.h"

#ifndef BF16_PACKING
#define BF16_PACKING ISB_PACK_BF16_PAIRS
#endif

/* So many rows read a matrix of floats in several streams, a block from each in turn. */
#ifndef STREAMED_ROWS
#define STREAMED_ROWS 0
#endif

/* For a 32 KiB L1 and an L2 of 512 KiB or more. */
#ifndef BAND_GROUPS
#define BAND_GROUPS (192 / GROUP_ROWS)
#define SLAB_STRIPS 8
#define SLICE_BLOCKS 8
#endif

enum {
    INPUT_BLOCK_BYTES = ISB_BLOCK * INPUT_BYTES
};

typedef struct group_product {
    const char *inputs; /* [block][row][32] */
    const char *weights;
    isb_packing packing;
    int32_t n_rows;
    int32_t n_blocks;
    float *sums;    /* [row][32] */
    bool continues; /* from the sums that are there, and not from zero */
    /* Weights that are needed next: `ahead_bytes` of them are prefetched along with each block. */
    const char *ahead;
    size_t ahead_bytes;
} group_product;

/* Whether such a group reads a block's two halves together. If not, it takes a pass over each. */
VEC_INLINE bool takes_one_pass(ptrdiff_t n_rows)
{
#ifdef HAS_TILES
    return n_rows <= GROUP_ROWS;
#else
    return 2 * n_rows <= SUM_VECTORS;
#endif
}

#ifndef HAS_TILES
KERNEL_INLINE void begin_products(void)
{
}

KERNEL_INLINE void end_products(void)
{
}
#endif

#endif
