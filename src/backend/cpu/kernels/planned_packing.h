/* Packs a caller's heads into the operands of group.h. bf16 stays bf16, and the other types become
 * fp32. No bit of a value changes. */
#ifndef ISB_BACKEND_CPU_KERNELS_PLANNED_PACKING_H
#define ISB_BACKEND_CPU_KERNELS_PLANNED_PACKING_H

#include "backend/cpu/attention_plan.h"
#include "backend/cpu/kernels/inputs.h"
#include "backend/cpu/kernels/rows.h"

/* The same columns of 32 heads. */
typedef struct head_slice {
    const char *const *heads;
    const char *const *next_heads; /* only to prefetch */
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

/* vec_load, from an address that is only even. */
VEC_INLINE vec vec_load_words(const void *from)
{
    typedef uint32_t loose_words __attribute__((vector_size(sizeof(part)), aligned(2), may_alias));
    RETURN_PARTS(((const loose_words *)from)[i]);
}

/* A block of bf16 as 16 words, each holding an even column low and the next one high. */
KERNEL_INLINE vec load_pairs(const char *head, ptrdiff_t at, ptrdiff_t width)
{
    const char *from = head + at * sizeof(uint16_t);
    if (__builtin_expect(width - at >= ISB_BLOCK, 1))
        return vec_load_words(from);
    uint16_t columns[ISB_BLOCK] = {0};
    memcpy(columns, from, (size_t)(width - at) * sizeof(uint16_t));
    return vec_load_words(columns);
}

/* A block of a head, as 16 words of two bf16 or as 32 floats. Heads lie far apart, where the
 * processor does not look ahead, so this fetches the like block of the next slice. */
KERNEL_INLINE void load_block(isb_element element, const head_slice *from, ptrdiff_t head,
                              ptrdiff_t block, vec words[2])
{
    ptrdiff_t at = from->first_column + block * ISB_BLOCK;
    uintptr_t next = (uintptr_t)from->next_heads[head] + (size_t)at * isb_element_bytes(element);
    for (size_t i = 0; i < ISB_BLOCK * isb_element_bytes(element); i += ISB_LINE_BYTES)
        prefetch((const void *)(next + i)); /* NOLINT(performance-no-int-to-ptr) */
    if (element == ISB_BF16) {
        words[0] = load_pairs(from->heads[head], at, from->width);
    } else {
        words[0] = load_columns(element, from->heads[head], at, from->width);
        words[1] = load_columns(element, from->heads[head], at + ISB_LANES, from->width);
    }
}

/* ---- Keys: an output for each head ----------------------------------------------------------- */

typedef uint32_t four_words __attribute__((vector_size(16), aligned(4), may_alias));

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
    const size_t block_bytes = isb_block_bytes(packing);
    const ptrdiff_t n_lines = (ptrdiff_t)block_bytes / 2 / ISB_LINE_BYTES;
    for (ptrdiff_t half = 0; half < 2; half++) {
        vec staged[ISB_PACKED_BLOCKS][ISB_LANES][2];
        for (ptrdiff_t lane = 0; lane < ISB_LANES; lane++)
            for (ptrdiff_t block = 0; block < from.n_blocks; block++)
                load_block(element, &from, half * ISB_LANES + lane, block, staged[block][lane]);
        for (ptrdiff_t block = 0; block < from.n_blocks; block++) {
            char *lines = to + block * block_bytes + half * block_bytes / 2;
            for (ptrdiff_t line = 0; line < n_lines; line += 4) {
#pragma GCC unroll WHOLLY
                for (ptrdiff_t lane = 0; lane < ISB_LANES; lane += 4)
                    transpose_words(packing, (const float *)staged[block][lane] + line,
                                    lines + line * ISB_LINE_BYTES + lane * sizeof(float));
            }
        }
    }
}

/* One strip of from.n_blocks. */
static void pack_keys(head_slice from, char *to)
{
    if (packing_of(from.element) != ISB_PACK_F32)
        pack_keys_of(ISB_BF16, from, to);
    else if (from.element == ISB_F16)
        pack_keys_of(ISB_F16, from, to);
    else
        pack_keys_of(ISB_F32, from, to);
}

/* ---- Values: an input for each head ---------------------------------------------------------- */

/* Where a column is among the outputs of packed values. In bf16 a strip has its even columns first
 * and its odd ones after, which spares packing any move across lanes. */
KERNEL_INLINE size_t output_of_column(isb_element element, size_t column)
{
    size_t in_strip = column % ISB_STRIP;
    return element == ISB_BF16 ? column - in_strip + in_strip % 2 * ISB_LANES + in_strip / 2
                               : column;
}

/* The even or the odd columns of two heads, as the low and the high halves of words. */
VEC_INLINE vec join_columns(vec low, vec high, bool odd)
{
    RETURN_PARTS(odd ? (part_bits)low.parts[i] >> 16 | ((part_bits)high.parts[i] & 0xFFFF0000U)
                     : ((part_bits)low.parts[i] & 0xFFFFU) | (part_bits)high.parts[i] << 16);
}

/* Adding 1 to an exponent of all ones carries into its sign bit, which stays set in `carries`. */
VEC_INLINE vec note_not_finite(isb_element element, vec carries, vec words)
{
    uint32_t exponents = element == ISB_BF16 ? 0x7F807F80U : 0x7F800000U;
    uint32_t ones = element == ISB_BF16 ? 0x00800080U : 0x00800000U;
    RETURN_PARTS((part_bits)carries.parts[i] | (((part_bits)words.parts[i] & exponents) + ones));
}

KERNEL_INLINE bool all_were_finite(vec carries)
{
    uint32_t lanes[ISB_LANES];
    uint32_t any = 0;
    vec_store(lanes, carries);
    for (int i = 0; i < ISB_LANES; i++)
        any |= lanes[i];
    return (any & 0x80008000U) == 0;
}

KERNEL_INLINE bool pack_values_of(isb_element element, head_slice from, uint32_t kept, char *to)
{
    const isb_packing packing = packing_of(element);
    const size_t block_bytes = isb_block_bytes(packing);
    vec carries = vec_set(0);
    for (ptrdiff_t pair = 0; pair < ISB_BLOCK / 2; pair++) {
        /* In bf16 these two share words: see layout.h. */
        bool skips = packing == ISB_PACK_BF16_SKIPS;
        ptrdiff_t low = skips ? pair / 2 * 4 + pair % 2 + 2 : 2 * pair;
        ptrdiff_t high = skips ? low - 2 : low + 1;
        for (ptrdiff_t strip = 0; strip < from.n_blocks; strip++) {
            vec x[2];
            vec y[2];
            load_block(element, &from, low, strip, x);
            load_block(element, &from, high, strip, y);
#pragma GCC unroll WHOLLY
            for (ptrdiff_t half = 0; half < 2; half++) {
                char *lines = to + strip * block_bytes + half * block_bytes / 2;
                ptrdiff_t i = element == ISB_BF16 ? 0 : half;
                vec a = vec_and_bits(x[i], -(kept >> low & 1U));
                vec b = vec_and_bits(y[i], -(kept >> high & 1U));
                carries = note_not_finite(element, note_not_finite(element, carries, a), b);
                if (element == ISB_BF16) {
                    vec_store(lines + pair * ISB_LINE_BYTES, join_columns(a, b, half));
                } else {
                    vec_store(lines + low * ISB_LINE_BYTES, a);
                    vec_store(lines + high * ISB_LINE_BYTES, b);
                }
            }
        }
    }
    return all_were_finite(carries);
}

/* from.n_blocks strips of one block, with zeros for the heads whose bit in `kept` is clear. Returns
 * whether all that it wrote is finite. */
static bool pack_values(head_slice from, uint32_t kept, char *to)
{
    if (packing_of(from.element) != ISB_PACK_F32)
        return pack_values_of(ISB_BF16, from, kept, to);
    return from.element == ISB_F16 ? pack_values_of(ISB_F16, from, kept, to)
                                   : pack_values_of(ISB_F32, from, kept, to);
}

/* A bit for each head that holds only finite values. */
static uint32_t find_finite_heads(head_slice from)
{
    uint32_t finite = 0;
    for (int head = 0; head < ISB_BLOCK; head++) {
        vec carries = vec_set(0);
        for (ptrdiff_t at = 0; at < from.width; at += ISB_LANES)
            carries = note_not_finite(ISB_F32, carries,
                                      load_columns(from.element, from.heads[head], at, from.width));
        finite |= (uint32_t)all_were_finite(carries) << head;
    }
    return finite;
}

#endif
