/* The product of group.h in vector registers. The even chains run first and the odd ones after, so
 * that each weight loaded serves twice the rows that it could with both in registers.
 *
 * The including file defines SUM_VECTORS, how many sums fit in registers; CHAIN_STEPS, in a block;
 * load_weights; and advance_chain. */
#ifndef ISB_BACKEND_CPU_KERNELS_CHAINS_H
#define ISB_BACKEND_CPU_KERNELS_CHAINS_H

#include "backend/cpu/kernels/group.h"

/* What is in registers at once. All three are constants wherever this is inlined. */
typedef struct tile {
    isb_packing packing;
    int n_rows;
    int n_halves;
} tile;

typedef struct prefetcher {
    const char *next;
    size_t stride;
} prefetcher;

KERNEL_INLINE void run_chains(tile shape, int parity, const char *inputs, const char *weights,
                              prefetcher *ahead, vec *chains)
{
    typedef float __attribute__((may_alias)) word;
    const size_t half_bytes = isb_block_bytes(shape.packing) / 2;
    const size_t step_lines = half_bytes / CHAIN_STEPS / ISB_LINE_BYTES;
#pragma GCC unroll WHOLLY
    for (int i = 0; i < shape.n_rows * shape.n_halves; i++)
        chains[i] = vec_set(0);
#pragma GCC unroll 2
    for (int step = 0; step < CHAIN_STEPS; step++) {
        vec loaded[2];
#pragma GCC unroll WHOLLY
        for (int half = 0; half < shape.n_halves; half++)
            loaded[half] = load_weights(shape.packing, weights + half * half_bytes, step, parity);
#pragma GCC unroll WHOLLY
        for (size_t line = 0; line < step_lines; line++) {
            prefetch(ahead->next);
            ahead->next += ahead->stride;
        }
#pragma GCC unroll WHOLLY
        for (ptrdiff_t row = 0; row < shape.n_rows; row++) {
            vec input =
                vec_set(((const word *)(inputs + row * INPUT_BLOCK_BYTES))[2 * step + parity]);
#pragma GCC unroll WHOLLY
            for (int half = 0; half < shape.n_halves; half++) {
                vec *chain = &chains[row * shape.n_halves + half];
                *chain = advance_chain(input, loaded[half], *chain);
            }
        }
    }
}

KERNEL_INLINE void multiply_tile(tile shape, const group_product *product, ptrdiff_t first_row,
                                 ptrdiff_t first_half)
{
    const size_t block_bytes = isb_block_bytes(shape.packing);
    const size_t inputs_stride = (size_t)product->n_rows * INPUT_BLOCK_BYTES;
    const char *inputs = product->inputs + first_row * INPUT_BLOCK_BYTES;
    const char *weights = product->weights + first_half * block_bytes / 2;
    float *sums = product->sums + first_row * ISB_STRIP + first_half * ISB_LANES;
    prefetcher ahead = {product->ahead, product->ahead_bytes / (block_bytes / ISB_LINE_BYTES)};

    if (!product->continues) {
#pragma GCC unroll WHOLLY
        for (ptrdiff_t i = 0; i < shape.n_rows * shape.n_halves; i++)
            vec_store(sums + i * (ISB_STRIP / shape.n_halves), vec_set(0));
    }
    for (int32_t left = product->n_blocks; left > 0; left--) {
        vec even[SUM_VECTORS];
        vec odd[SUM_VECTORS];
        run_chains(shape, 0, inputs, weights, &ahead, even);
        run_chains(shape, 1, inputs, weights, &ahead, odd);
#pragma GCC unroll WHOLLY
        for (ptrdiff_t i = 0; i < shape.n_rows * shape.n_halves; i++) {
            float *sum = sums + i * (ISB_STRIP / shape.n_halves);
            vec_store(sum, vec_add(vec_load(sum), vec_add(even[i], odd[i])));
        }
        inputs += inputs_stride;
        weights += block_bytes;
    }
}

/* Takes `n_rows` more of the group's rows, if so many are left. */
KERNEL_INLINE void take_rows(const group_product *product, isb_packing packing, int n_rows,
                             int32_t *n_done)
{
    if (n_rows > GROUP_ROWS || product->n_rows - *n_done < n_rows)
        return;
    int n_halves = 2 * n_rows <= SUM_VECTORS ? 2 : 1;
#pragma GCC unroll 1
    for (int half = 0; half < 2; half += n_halves)
        multiply_tile((tile){packing, n_rows, n_halves}, product, *n_done, half);
    *n_done += n_rows;
}

KERNEL_INLINE void multiply_by_chains(const group_product *product, isb_packing packing)
{
    int32_t n_done = 0;
    take_rows(product, packing, 12, &n_done);
    take_rows(product, packing, 8, &n_done);
    take_rows(product, packing, 6, &n_done);
    take_rows(product, packing, 4, &n_done);
    take_rows(product, packing, 3, &n_done);
    take_rows(product, packing, 2, &n_done);
    take_rows(product, packing, 1, &n_done);
}

#endif
