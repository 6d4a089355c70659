/* The product of group.h in vector registers. For many rows the even chains run first and the odd
 * ones after, so that each weight loaded serves twice the rows that it could with both in
 * registers.
 *
 * The including file defines SUM_VECTORS, how many sums fit in registers; CHAIN_STEPS, in a block;
 * load_weights; and advance_chain. */
#ifndef ISB_BACKEND_CPU_KERNELS_CHAINS_H
#define ISB_BACKEND_CPU_KERNELS_CHAINS_H

#include "backend/cpu/kernels/group.h"

/* What is in registers at once. All three are constants wherever this is inlined. */
typedef struct tile {
    isb_packing packing;
    ptrdiff_t n_rows;
    ptrdiff_t n_halves;
} tile;

typedef struct prefetcher {
    const char *next;
    size_t stride;
} prefetcher;

VEC_INLINE void run_step(tile shape, ptrdiff_t step, int parity, const char *inputs,
                         const char *weights, prefetcher *ahead, vec *chains)
{
    typedef float __attribute__((may_alias)) word;
    const size_t half_bytes = isb_block_bytes(shape.packing) / 2;
    const size_t step_lines = half_bytes / CHAIN_STEPS / ISB_LINE_BYTES;
    vec loaded[2];
#pragma GCC unroll 32
    for (ptrdiff_t half = 0; half < shape.n_halves; half++)
        loaded[half] = load_weights(shape.packing, weights + half * half_bytes, step, parity);
#pragma GCC unroll 32
    for (size_t line = 0; line < step_lines; line++) {
        prefetch(ahead->next);
        ahead->next += ahead->stride;
        /* Many rows' inputs push some weights out of L1, so the next block's are called back. For
         * few rows that would only take buffers from the stream. */
        if (shape.n_halves == 2 && shape.n_rows > 6)
            __builtin_prefetch(weights + (2 + parity) * half_bytes +
                               (step * step_lines + line) * ISB_LINE_BYTES);
    }
#pragma GCC unroll 32
    for (ptrdiff_t row = 0; row < shape.n_rows; row++) {
        vec input = vec_set(((const word *)(inputs + row * INPUT_BLOCK_BYTES))[2 * step + parity]);
#pragma GCC unroll 32
        for (ptrdiff_t half = 0; half < shape.n_halves; half++) {
            vec *chain = &chains[row * shape.n_halves + half];
            *chain = advance_chain(input, loaded[half], *chain);
        }
    }
}

VEC_INLINE void run_chains(tile shape, int parity, const char *inputs, const char *weights,
                           prefetcher *ahead, vec *chains)
{
#pragma GCC unroll 32
    for (ptrdiff_t i = 0; i < shape.n_rows * shape.n_halves; i++)
        chains[i] = vec_set(0);
        /* Unrolled, this loop is slower: GCC 12 spills sums, and it outgrows the micro-op cache. */
#pragma GCC unroll 1
    for (ptrdiff_t step = 0; step < CHAIN_STEPS; step++)
        run_step(shape, step, parity, inputs, weights, ahead, chains);
}

/* Few rows leave room for both chains. Weights from memory are then read once, at an even pace. */
VEC_INLINE void run_both_chains(tile shape, const char *inputs, const char *weights,
                                prefetcher *ahead, vec *even, vec *odd)
{
#pragma GCC unroll 32
    for (ptrdiff_t i = 0; i < shape.n_rows * shape.n_halves; i++)
        even[i] = odd[i] = vec_set(0);
#pragma GCC unroll 1
    for (ptrdiff_t step = 0; step < CHAIN_STEPS; step++) {
        run_step(shape, step, 0, inputs, weights, ahead, even);
        run_step(shape, step, 1, inputs, weights, ahead, odd);
    }
}

VEC_INLINE void multiply_tile(tile shape, const group_product *product, ptrdiff_t first_half)
{
    const size_t block_bytes = isb_block_bytes(shape.packing);
    const ptrdiff_t n_sums = shape.n_rows * shape.n_halves;
    const ptrdiff_t sums_apart = ISB_STRIP / shape.n_halves;
    const char *inputs = product->inputs;
    const char *weights = product->weights + first_half * block_bytes / 2;
    float *sums = product->sums + first_half * ISB_LANES;
    /* Two passes share the prefetching, so that memory is busy during both. */
    const size_t ahead_bytes = product->ahead_bytes * (size_t)shape.n_halves / 2;
    prefetcher ahead = {product->ahead + first_half * ahead_bytes * (size_t)product->n_blocks,
                        ahead_bytes / (block_bytes / ISB_LINE_BYTES)};

    if (!product->continues) {
#pragma GCC unroll 32
        for (ptrdiff_t i = 0; i < n_sums; i++)
            vec_store(sums + i * sums_apart, vec_set(0));
    }
    for (int32_t left = product->n_blocks; left > 0; left--) {
        vec chains[SUM_VECTORS];
        vec even[SUM_VECTORS];
        if (2 * n_sums <= SUM_VECTORS) {
            run_both_chains(shape, inputs, weights, &ahead, even, chains);
        } else {
            run_chains(shape, 0, inputs, weights, &ahead, chains);
#pragma GCC unroll 32
            for (ptrdiff_t i = 0; i < n_sums; i++)
                even[i] = chains[i];
            /* Left to itself, GCC moves them to memory and back more than once. */
            __asm__("" : "+m"(even));
            run_chains(shape, 1, inputs, weights, &ahead, chains);
        }
#pragma GCC unroll 32
        for (ptrdiff_t i = 0; i < n_sums; i++) {
            float *sum = sums + i * sums_apart;
            vec_store(sum, vec_add(vec_load(sum), vec_add(even[i], chains[i])));
        }
        inputs += shape.n_rows * INPUT_BLOCK_BYTES;
        weights += block_bytes;
    }
}

VEC_INLINE void multiply_rows(const group_product *product, isb_packing packing, ptrdiff_t n_rows)
{
    if (n_rows > GROUP_ROWS)
        __builtin_unreachable();
    ptrdiff_t n_halves = takes_one_pass(n_rows) ? 2 : 1;
#pragma GCC unroll 1
    for (ptrdiff_t half = 0; half < 2; half += n_halves)
        multiply_tile((tile){packing, n_rows, n_halves}, product, half);
}

/* Turns the row count into a constant. Sanitizers would spend most of their time below this, so the
 * caller is UNCHECKED, and the operands are checked whole. */
VEC_INLINE void multiply_by_chains(const group_product *product, isb_packing packing)
{
    _Static_assert(GROUP_ROWS <= 12, "a case is missing");
    check_bytes(product->inputs, (size_t)product->n_blocks * product->n_rows * INPUT_BLOCK_BYTES);
    check_bytes(product->weights, product->n_blocks * isb_block_bytes(packing));
    check_bytes(product->sums, sizeof(float) * product->n_rows * ISB_STRIP);
#define ROWS_CASE(n_rows)                        \
    case n_rows:                                 \
        multiply_rows(product, packing, n_rows); \
        break
    switch (product->n_rows) {
        ROWS_CASE(1);
        ROWS_CASE(2);
        ROWS_CASE(3);
        ROWS_CASE(4);
        ROWS_CASE(5);
        ROWS_CASE(6);
        ROWS_CASE(7);
        ROWS_CASE(8);
        ROWS_CASE(9);
        ROWS_CASE(10);
        ROWS_CASE(11);
        ROWS_CASE(12);
    default:
        __builtin_unreachable();
    }
#undef ROWS_CASE
}

#endif
