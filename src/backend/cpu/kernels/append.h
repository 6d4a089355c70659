/* The first part of attention: norms and rotates queries and keys in place, and writes keys and
 * values to their pages. */
#ifndef ISB_BACKEND_CPU_KERNELS_APPEND_H
#define ISB_BACKEND_CPU_KERNELS_APPEND_H

#include "backend/cpu/attention.h"
#include "backend/cpu/kernels/functions.h"
#include "backend/cpu/kernels/group.h"

/* `head` counts query heads, then key heads, then value heads. */
KERNEL_INLINE float *locate_head(const isb_attention *attention, ptrdiff_t row, ptrdiff_t head)
{
    const isb_heads *heads = &attention->heads;
    ptrdiff_t n_heads = heads->n_query + (heads->latent_width ? 0 : 2 * heads->n_kv);
    return (float *)attention->qkv + (row * n_heads + head) * heads->width;
}

/* The head's values follow its keys. */
KERNEL_INLINE char *locate_keys(const isb_attention_job *job, const isb_query_span *span,
                                int32_t page, int32_t kv_head)
{
    const isb_heads *heads = &job->attention->heads;
    return (char *)job->attention->pages +
           (size_t)span->page_table[page] * isb_page_bytes(job->packing, heads) +
           2 * (size_t)kv_head * isb_head_bytes(job->packing, heads->width);
}

static void norm_head(float *x, ptrdiff_t width, isb_norm norm)
{
    vec scale = vec_set(inverse_rms(x, width, norm.epsilon));
    for (ptrdiff_t i = 0; i < width; i += ISB_LANES) {
        vec scaled = vec_mul(vec_load_first(x + i, width - i, 0), scale);
        vec weight = vec_load_first(norm.weight + i, width - i, 0);
        vec_store_first(x + i, width - i, vec_mul(scaled, weight));
    }
}

/* Each product is rounded before the two are added. */
static void rotate_head(float *x, ptrdiff_t n_pairs, const float *table)
{
    for (ptrdiff_t i = 0; i < n_pairs; i += ISB_LANES) {
        ptrdiff_t n = n_pairs - i;
        vec cosine = vec_load_first(table + i, n, 0);
        vec sine = vec_load_first(table + n_pairs + i, n, 0);
        vec a = vec_load_first(x + i, n, 0);
        vec b = vec_load_first(x + n_pairs + i, n, 0);
        vec_store_first(x + i, n, vec_sub(vec_mul(a, cosine), vec_mul(b, sine)));
        vec_store_first(x + n_pairs + i, n, vec_add(vec_mul(b, cosine), vec_mul(a, sine)));
    }
}

static void prepare_head(const isb_attention *attention, ptrdiff_t row, ptrdiff_t head,
                         isb_norm norm)
{
    ptrdiff_t width = attention->heads.width;
    float *x = locate_head(attention, row, head);
    if (norm.weight)
        norm_head(x, width, norm);
    if (attention->rotary_table)
        rotate_head(x, width / 2, attention->rotary_table + row * width);
}

/* A block of a head, filled up with zeros, as the cache will hold it. */
KERNEL_INLINE void read_head_block(isb_packing packing, const float *x, ptrdiff_t first,
                                   ptrdiff_t width, float block[ISB_BLOCK])
{
#pragma GCC unroll WHOLLY
    for (ptrdiff_t lane = 0; lane < ISB_BLOCK; lane += ISB_LANES) {
        ptrdiff_t at = ISB_MIN(first + lane, width);
        vec values = vec_load_first(x + at, width - at, 0);
        vec_store(block + lane, packing == ISB_PACK_F32 ? values : vec_round_bf16(values));
    }
}

KERNEL_INLINE void write_cached(isb_packing packing, char *block, size_t index, const float *value)
{
    if (packing == ISB_PACK_F32)
        ((float *)block)[index] = *value;
    else
        ((uint16_t *)block)[index] = (uint16_t)(isb_float_bits(*value) >> 16);
}

KERNEL_INLINE void write_slot(isb_packing packing, char *keys, size_t slot, const float *key,
                              const float *value, const isb_heads *heads)
{
    int32_t width = heads->width;
    int32_t value_width = isb_value_width(heads);
    char *values = keys + isb_head_bytes(packing, width);
    size_t key_slot = isb_output_index(packing, slot);
    size_t value_slot = isb_input_index(packing, slot);
    for (ptrdiff_t first = 0; first < width; first += ISB_BLOCK) {
        float block[ISB_BLOCK];
        read_head_block(packing, key, first, width, block);
#pragma GCC unroll WHOLLY
        for (size_t i = 0; i < ISB_BLOCK; i++)
            write_cached(packing, keys, key_slot + isb_input_index(packing, i), &block[i]);
        keys += isb_block_bytes(packing);
    }
    for (ptrdiff_t first = 0; first < value_width; first += ISB_BLOCK) {
        float block[ISB_BLOCK];
        read_head_block(packing, value, first, value_width, block);
#pragma GCC unroll WHOLLY
        for (size_t i = 0; i < ISB_STRIP; i++)
            write_cached(packing, values, value_slot + isb_output_index(packing, i), &block[i]);
        values += isb_block_bytes(packing);
    }
}

/* As rotate_head, but from one place to another, and for either pairing. */
static void rotate_part(float *to, const float *from, const isb_latent_attention *latent,
                        ptrdiff_t row)
{
    const isb_heads *heads = &latent->attention.heads;
    ptrdiff_t n_pairs = (heads->width - heads->latent_width) / 2;
    const float *table = latent->attention.rotary_table + row * 2 * n_pairs;
    ptrdiff_t step = latent->adjacent_pairs ? 2 : 1;
    ptrdiff_t gap = latent->adjacent_pairs ? 1 : n_pairs;
    for (ptrdiff_t i = 0; i < n_pairs; i++) {
        float a = from[i * step];
        float b = from[i * step + gap];
        to[i * step] = a * table[i] - b * table[n_pairs + i];
        to[i * step + gap] = b * table[i] + a * table[n_pairs + i];
    }
}

/* Returns the row's key, which begins with its value. */
static const float *prepare_latent(const isb_latent_attention *latent, ptrdiff_t row)
{
    const isb_attention *attention = &latent->attention;
    ptrdiff_t rank = attention->heads.latent_width;
    for (ptrdiff_t head = 0; head < attention->heads.n_query; head++)
        rotate_part(locate_head(attention, row, head) + rank,
                    isb_locate_place(latent->unrotated, row, head), latent, row);
    float *key = isb_locate_place(latent->key, row, 0);
    norm_head(key, rank, attention->key_norm);
    rotate_part(key + rank, key + rank, latent, row);
    return key;
}

/* Returns the key. */
static const float *prepare_heads(const isb_attention *attention, ptrdiff_t row, int32_t kv_head)
{
    const isb_heads *heads = &attention->heads;
    int32_t n_sharing = heads->n_query / heads->n_kv;
    for (int32_t i = 0; i < n_sharing; i++)
        prepare_head(attention, row, kv_head * n_sharing + i, attention->query_norm);
    prepare_head(attention, row, heads->n_query + kv_head, attention->key_norm);
    return locate_head(attention, row, heads->n_query + kv_head);
}

static void append_task(const void *context, int32_t task, int32_t thread)
{
    (void)thread;
    const isb_attention_job *job = context;
    const isb_attention *attention = job->attention;
    const isb_heads *heads = &attention->heads;
    const isb_query_span *span = &job->spans[task / heads->n_kv];
    int32_t kv_head = task % heads->n_kv;
    char *keys = locate_keys(job, span, span->first_position / ISB_PAGE_TOKENS, kv_head);

    for (int32_t token = 0; token < span->n_tokens; token++) {
        int32_t row = span->first_row + token;
        const float *key =
            job->latent ? prepare_latent(job->latent, row) : prepare_heads(attention, row, kv_head);
        const float *value = job->latent ? key : key + (ptrdiff_t)heads->n_kv * heads->width;
        size_t slot = (size_t)(span->first_position + token) % ISB_PAGE_TOKENS;
        if (job->packing == ISB_PACK_F32)
            write_slot(ISB_PACK_F32, keys, slot, key, value, heads);
        else
            write_slot(BF16_PACKING, keys, slot, key, value, heads);
    }
}

#endif
