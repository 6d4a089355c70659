/* Packs a caller's heads into the operands of group.h. bf16 stays bf16, and the other types become
 * fp32. No bit of a value changes. */
#ifndef ISB_BACKEND_CPU_KERNELS_TENSOR_PACKING_H
#define ISB_BACKEND_CPU_KERNELS_TENSOR_PACKING_H

#include "backend/cpu/kernels/inputs.h"
#include "backend/cpu/kernels/rows.h"

/* The same columns of 32 heads. */
typedef struct head_slice {
    const char *const *heads;
    isb_element element;
    ptrdiff_t first_column;
    ptrdiff_t width; /* of a whole head; columns beyond it are packed as zeros */
    int32_t n_blocks;
} head_slice;

KERNEL_INLINE isb_packing packing_of(isb_element element)
{
    return element == ISB_BF16 || INPUT_BYTES == 2 ? BF16_PACKING : ISB_PACK_F32;
}

KERNEL_INLINE vec load_columns(isb_element element, const char *head, ptrdiff_t at, ptrdiff_t width)
{
    const char *from = head + (size_t)ISB_MIN(at, width) * isb_element_bytes(element);
    if (__builtin_expect(width - at >= ISB_LANES, 1))
        return element == ISB_BF16  ? vec_load_bf16(from)
               : element == ISB_F16 ? vec_load_f16(from)
                                    : vec_load(from);
    float lanes[ISB_LANES];
    widen_lanes(lanes, element, from, width - at);
    return vec_load(lanes);
}

static void pack_query(const isb_inputs *queries, int32_t query, isb_element element,
                       const char *head, ptrdiff_t width)
{
    for (ptrdiff_t block = 0; block < queries->n_blocks; block++)
        store_inputs(locate_inputs(queries, query, block),
                     load_columns(element, head, block * ISB_BLOCK, width),
                     load_columns(element, head, block * ISB_BLOCK + ISB_LANES, width));
}

/* ---- Keys: an output for each head ----------------------------------------------------------- */

typedef uint32_t four_words __attribute__((vector_size(16), aligned(4), may_alias));

/* A block of a head, as 16 words of two bf16 or as 32 floats. */
KERNEL_INLINE void stage_block(isb_element element, const char *head, ptrdiff_t at, ptrdiff_t width,
                               float words[ISB_BLOCK])
{
    if (element != ISB_BF16) {
        vec_store(words, load_columns(element, head, at, width));
        vec_store(words + ISB_LANES, load_columns(element, head, at + ISB_LANES, width));
    } else if (width - at >= ISB_BLOCK) {
        vec_store(words, vec_load(head + at * sizeof(uint16_t)));
    } else {
        vec_store(words, vec_set(0));
        memcpy(words, head + at * sizeof(uint16_t), (size_t)(width - at) * sizeof(uint16_t));
    }
}

/* Four words of four staged heads become four lanes of four lines. */
KERNEL_INLINE void transpose_words(isb_packing packing, const float *staged, char *lines)
{
    four_words a = *(const four_words *)staged;
    four_words b = *(const four_words *)(staged + ISB_BLOCK);
    four_words c = *(const four_words *)(staged + 2 * ISB_BLOCK);
    four_words d = *(const four_words *)(staged + 3 * ISB_BLOCK);
    four_words pairs[] = {{a[0], b[0], a[1], b[1]},
                          {c[0], d[0], c[1], d[1]},
                          {a[2], b[2], a[3], b[3]},
                          {c[2], d[2], c[3], d[3]}};
#pragma GCC unroll WHOLLY
    for (ptrdiff_t line = 0; line < 4; line += 2) {
        four_words ab = pairs[line];
        four_words cd = pairs[line + 1];
        four_words even = {ab[0], ab[1], cd[0], cd[1]};
        four_words odd = {ab[2], ab[3], cd[2], cd[3]};
        if (packing == ISB_PACK_BF16_SKIPS) {
            four_words low_halves = even << 16 | (odd & 0xFFFFU);
            odd = (even & 0xFFFF0000U) | odd >> 16;
            even = low_halves;
        }
        *(four_words *)(lines + line * ISB_LINE_BYTES) = even;
        *(four_words *)(lines + (line + 1) * ISB_LINE_BYTES) = odd;
    }
}

KERNEL_INLINE void pack_keys_of(isb_element element, head_slice from, char *to)
{
    const isb_packing packing = packing_of(element);
    const ptrdiff_t n_lines = (ptrdiff_t)isb_block_bytes(packing) / 2 / ISB_LINE_BYTES;
    for (ptrdiff_t half = 0; half < 2 * (ptrdiff_t)from.n_blocks; half++) {
        float staged[ISB_LANES][ISB_BLOCK];
        for (ptrdiff_t lane = 0; lane < ISB_LANES; lane++)
            stage_block(element, from.heads[half % 2 * ISB_LANES + lane],
                        from.first_column + half / 2 * ISB_BLOCK, from.width, staged[lane]);
        for (ptrdiff_t line = 0; line < n_lines; line += 4) {
#pragma GCC unroll WHOLLY
            for (ptrdiff_t lane = 0; lane < ISB_LANES; lane += 4)
                transpose_words(packing, &staged[0][0] + lane * ISB_BLOCK + line,
                                to + (half * n_lines + line) * ISB_LINE_BYTES +
                                    lane * sizeof(float));
        }
    }
}

/* One strip of from.n_blocks. */
static void pack_keys(head_slice from, char *to)
{
    if (packing_of(from.element) == ISB_PACK_F32)
        pack_keys_of(from.element == ISB_F16 ? ISB_F16 : ISB_F32, from, to);
    else
        pack_keys_of(ISB_BF16, from, to);
}

/* ---- Values: an input for each head ---------------------------------------------------------- */

/* Of two vectors of widened bf16. */
VEC_INLINE vec vec_join_bf16(vec low, vec high)
{
    RETURN_PARTS((part_bits)low.parts[i] >> 16 | (part_bits)high.parts[i]);
}

/* Inputs `first` to `first` + 3 of a block's half. */
KERNEL_INLINE void store_four_inputs(isb_packing packing, char *half, ptrdiff_t first,
                                     const vec x[4])
{
    if (packing == ISB_PACK_F32) {
#pragma GCC unroll WHOLLY
        for (ptrdiff_t i = 0; i < 4; i++)
            vec_store(half + (first + i) * ISB_LINE_BYTES, x[i]);
        return;
    }
    bool skips = packing == ISB_PACK_BF16_SKIPS;
    char *lines = half + first / 2 * ISB_LINE_BYTES;
    vec_store(lines, skips ? vec_join_bf16(x[2], x[0]) : vec_join_bf16(x[0], x[1]));
    vec_store(lines + ISB_LINE_BYTES,
              skips ? vec_join_bf16(x[3], x[1]) : vec_join_bf16(x[2], x[3]));
}

KERNEL_INLINE bool pack_values_of(isb_element element, head_slice from, uint32_t kept, char *to)
{
    const isb_packing packing = packing_of(element);
    vec zeros = vec_set(0);
    for (ptrdiff_t first = 0; first < ISB_BLOCK; first += 4) {
        for (ptrdiff_t half = 0; half < 2 * (ptrdiff_t)from.n_blocks; half++) {
            vec x[4];
            vec products = vec_set(0);
#pragma GCC unroll WHOLLY
            for (ptrdiff_t i = 0; i < 4; i++) {
                x[i] = vec_and_bits(load_columns(element, from.heads[first + i],
                                                 from.first_column + half * ISB_LANES, from.width),
                                    -(kept >> (first + i) & 1U));
                products = vec_fma(x[i], vec_set(0), products);
            }
            zeros = vec_add(zeros, products);
            store_four_inputs(packing, to + half * isb_block_bytes(packing) / 2, first, x);
        }
    }
    return vec_sum(zeros) == 0;
}

/* from.n_blocks strips of one block, with zeros for the heads whose bit in `kept` is clear. Returns
 * whether all that it wrote is finite. */
static bool pack_values(head_slice from, uint32_t kept, char *to)
{
    if (packing_of(from.element) == ISB_PACK_F32)
        return pack_values_of(from.element == ISB_F16 ? ISB_F16 : ISB_F32, from, kept, to);
    return pack_values_of(ISB_BF16, from, kept, to);
}

/* A bit for each head that holds only finite values. */
static uint32_t find_finite_heads(head_slice from)
{
    uint32_t finite = 0;
    for (int head = 0; head < ISB_BLOCK; head++) {
        vec zeros = vec_set(0);
        for (ptrdiff_t at = 0; at < from.width; at += ISB_LANES)
            zeros = vec_fma(load_columns(from.element, from.heads[head], at, from.width),
                            vec_set(0), zeros);
        finite |= (uint32_t)(vec_sum(zeros) == 0) << head;
    }
    return finite;
}

#endif
