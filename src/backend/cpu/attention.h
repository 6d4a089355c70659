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
} isb_query_span;

static inline int32_t isb_span_segments(const isb_query_span *span)
{
    return span->first_position / ISB_SEGMENT_TOKENS + 1;
}

/* A span against all its segments or, if it is split, against one. */
typedef struct isb_visit {
    int32_t span;
    int32_t segment;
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

/* Where things lie in a thread's scratch, in bytes. */
typedef struct isb_attention_offsets {
    size_t queries;
    size_t scores;
    size_t weights;
    size_t weighted;
    size_t last_values;
    size_t partials;
    size_t end;
} isb_attention_offsets;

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
