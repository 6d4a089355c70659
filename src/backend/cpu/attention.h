/* The jobs of attention, and the memory that they work in. */
#ifndef ISB_BACKEND_CPU_ATTENTION_H
#define ISB_BACKEND_CPU_ATTENTION_H

#include "backend/cpu/kernels.h"

enum {
    ISB_SEGMENT_PAGES = 8,
    ISB_SEGMENT_TOKENS = ISB_SEGMENT_PAGES * ISB_PAGE_TOKENS
};

/* Consecutive tokens of a sequence, within one page. */
typedef struct isb_query_span {
    const int32_t *page_table;
    int32_t first_row;
    int32_t first_position;
    int32_t n_tokens;
    /* -1, or the span is one token whose segments are attended to apart. Then this is where their
     * results start in `partials`. */
    int32_t first_partial;
    /* Single tokens whose first segments are the same pages attend to those together. The first of
     * them has their number here, and those that follow it have 0. Any other span has 1. */
    int32_t n_members;
    int32_t n_shared_segments;
} isb_query_span;

/* How many segments its first token sees. */
static inline int32_t isb_span_segments(const isb_query_span *span, int32_t window)
{
    int32_t first_key = window ? ISB_MAX(span->first_position - window + 1, 0) : 0;
    return span->first_position / ISB_SEGMENT_TOKENS - first_key / ISB_SEGMENT_TOKENS + 1;
}

/* A span against all its segments or, if it is split, against one. */
typedef struct isb_visit {
    int32_t span;
    int32_t segment; /* counted from the first that it sees */
} isb_visit;

/* A query head's softmax over some of its keys. */
typedef struct isb_partial {
    float maximum;
    float weight;                              /* the sum of exp(score - maximum) */
    _Alignas(ISB_LINE_BYTES) float weighted[]; /* the same sum, over the values */
} isb_partial;

static inline size_t isb_partial_bytes(int32_t width)
{
    return sizeof(isb_partial) + (size_t)isb_count_blocks(width) * ISB_BLOCK * sizeof(float);
}

/* The factors of a partial's weighted values and of the next segment's, when they are added. */
typedef struct isb_merge_scales {
    float old, next;
} isb_merge_scales;

/* A query head within one segment. */
typedef struct isb_segment_state {
    uint32_t seen[ISB_SEGMENT_PAGES]; /* a bit for each key */
    float maximum, weight;
    isb_merge_scales scales;
} isb_segment_state;

/* Where things lie in a thread's scratch, in bytes. */
typedef struct isb_attention_offsets {
    size_t packed, queries, products, weights, partials, states, end;
} isb_attention_offsets;

/* For a source that multiplies by `n_strips` strips of values at a time. */
static inline isb_attention_offsets isb_lay_out_attention(int32_t n_queries, int32_t key_width,
                                                          int32_t value_width, int32_t n_strips)
{
    size_t sums_bytes = isb_sums_stride(n_queries) * sizeof(float);
    isb_attention_offsets at = {.packed = 0};
    at.queries = at.packed + (size_t)n_strips * isb_block_bytes(ISB_PACK_F32);
    at.products = at.queries + isb_inputs_bytes(n_queries, isb_count_blocks(key_width));
    at.weights = at.products + (size_t)ISB_MAX(n_strips, ISB_SEGMENT_PAGES) * sums_bytes;
    at.partials = at.weights + isb_inputs_bytes(n_queries, ISB_SEGMENT_PAGES);
    at.states = at.partials + (size_t)n_queries * isb_partial_bytes(value_width);
    at.end = at.states + (size_t)n_queries * sizeof(isb_segment_state);
    return at;
}

/* A task is one key/value head of one span or visit. */
typedef struct isb_attention_job {
    const isb_attention *attention;
    const isb_latent_attention *latent; /* NULL, or what `attention` is part of */
    isb_packing packing;
    const isb_query_span *spans;
    const isb_visit *visits;
    const int32_t *split_spans;
    char *partials; /* [partial][query head] */
    isb_scratch scratch;
    isb_attention_offsets offsets;
} isb_attention_job;

#endif
