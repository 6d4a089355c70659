/* What a model is run on. */
#ifndef ISB_BACKEND_STEP_H
#define ISB_BACKEND_STEP_H

#include <isobatch/isobatch.h>

#define ISB_MAX_THREADS 1024

/* A run of a step's rows whose activations a trainer keeps. */
typedef struct isb_kept_rows {
    const isb_layer_record *records;
    size_t first_record_row;
    int32_t first_row, n_rows;
} isb_kept_rows;

/* Layers with a sliding window have page tables of their own. */
typedef enum isb_page_kind {
    ISB_FULL_PAGES,
    ISB_WINDOW_PAGES,
    ISB_PAGE_KINDS,
} isb_page_kind;

static inline isb_page_kind isb_page_kind_of(int32_t window)
{
    return window > 0 ? ISB_WINDOW_PAGES : ISB_FULL_PAGES;
}

/* One flat run of tokens. All of it is host memory, and lasts until the runner's next step. */
typedef struct isb_step {
    int32_t n_rows; /* cu_seqlens[n_seqs] tokens, then padding */
    int32_t n_seqs;
    const int32_t *tokens;          /* [cu_seqlens[n_seqs]] */
    const int32_t *cu_seqlens;      /* [n_seqs + 1]; no sequence is empty */
    const int32_t *start_positions; /* [n_seqs]: of each sequence's first token in this step */
    /* [n_seqs]: position p of sequence s is in page page_tables[s][p / page_tokens]. */
    const int32_t *const *page_tables;
    /* [n_seqs], or NULL if no operation has a state. A sequence at position 0 starts afresh. */
    const int32_t *slots;
    /* The model copies these out, to other places in each step: such a step cannot be replayed. */
    const isb_kept_rows *kept;
    int32_t n_kept;
    /* As page_tables, for attention with a window; NULL: the same. A page that no token of the step
     * sees may be -1. */
    const int32_t *const *window_tables;
    bool has_sampled_tokens; /* some of its tokens are as isb_step_token takes them */
} isb_step;

static inline const int32_t *isb_page_table(const isb_step *step, isb_page_kind kind, int32_t seq)
{
    return (kind == ISB_WINDOW_PAGES && step->window_tables ? step->window_tables
                                                            : step->page_tables)[seq];
}

#endif
