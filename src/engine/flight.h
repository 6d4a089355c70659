/* One step on its way through the model: its pieces, the arrays that describe them, and the rows
 * that are sampled. It is planned, launched, collected and committed, in that order. */
#ifndef ISB_ENGINE_FLIGHT_H
#define ISB_ENGINE_FLIGHT_H

#include "engine/maskers.h"
#include "engine/sequence.h"
#include "model/forward.h"

/* Where a row of logits came from. */
typedef struct isb_row_owner {
    isb_piece *piece;
    int32_t position;
    uint64_t digest;
} isb_row_owner;

typedef struct isb_flight {
    isb_forward *forward;
    const struct isb_cache *cache;
    const isb_page_pool *pool;
    const isb_engine_options *options;
    int32_t vocab_size;

    /* The scheduler fills these in. There is room for max_batch. */
    isb_piece *pieces;
    int32_t n_pieces;

    isb_step step; /* points at the next six */
    isb_kept_rows *kept;
    int32_t *tokens, *cu_seqlens, *start_positions, *slots;
    const int32_t **page_tables, **window_tables;

    /* A batch of logits. Its rows are sampled in runs, and `sampling` is that from first_row on. */
    isb_row_owner *owners;
    int32_t *step_rows;
    int32_t n_rows, first_row;

    isb_sampling sampling; /* points at the next three, and owns its outcomes */
    isb_sample_row *sample_rows;
    isb_adjustment *adjustments;
    uint32_t *masks;
    isb_maskers *maskers;
    float *host_logits; /* one row, to hash */
} isb_flight;

/* Keeps all four pointers. Release it whether or not this succeeds. */
isb_status isb_flight_init(isb_flight *flight, isb_forward *forward, const struct isb_cache *cache,
                           const isb_page_pool *pool, const isb_engine_options *options,
                           int32_t vocab_size, isb_error *err);
void isb_flight_release(isb_flight *flight);

/* Starts the step and its sampling. Logits are made a few rows at a time, so that scoring a long
 * text never holds them all: all but the last such batch are collected and committed here. */
isb_status isb_flight_launch(isb_flight *flight, isb_error *err);

/* Waits for it. Where rows depend on the outcomes of others, it commits those and goes on. */
isb_status isb_flight_collect(isb_flight *flight, isb_error *err);

/* Hands each sequence its outcomes, which may finish it, and finds which drafts were wrong. */
void isb_flight_commit(isb_flight *flight);

#endif
