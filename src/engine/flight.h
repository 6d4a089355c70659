/* One step on its way through the model: its pieces, the arrays that describe them, and the rows
 * that are sampled. It is planned, launched, sampled, collected and committed, in that order.
 * The next one may be planned and launched before it is collected. */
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
    bool is_ahead; /* it was launched before the last one was committed */

    isb_step step; /* points at the next six */
    isb_kept_rows *kept;
    int32_t *tokens, *cu_seqlens, *start_positions, *slots;
    const int32_t **page_tables, **window_tables;

    /* A batch of logits. Its rows are sampled in runs, and `sampling` is that from first_row on. */
    isb_row_owner *owners;
    int32_t *step_rows;
    int32_t n_rows, first_row;
    bool is_first_batch;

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

/* Starts the run through the layers. */
isb_status isb_flight_launch(isb_flight *flight, isb_error *err);

/* Forgets the piece of a job that leaves between launching and sampling, if it has one. */
void isb_flight_drop(isb_flight *flight, const isb_job *job);

/* Starts the sampling. Logits are made a few rows at a time, so that scoring a long
 * text never holds them all: all but the last such batch are collected and committed here. */
isb_status isb_flight_sample(isb_flight *flight, isb_error *err);

/* Whether the sampling that has been started gives all of its outcomes, and they are some. */
bool isb_flight_is_sampled_at_once(const isb_flight *flight);

/* To plan and launch another flight in between: the first gives each job the token that is being
 * drawn for it, as awaited, and the second takes those back. Each row must draw, with no drafts. */
void isb_flight_await_tokens(const isb_flight *flight);
void isb_flight_stop_awaiting(const isb_flight *flight);

/* Waits for it. Where rows depend on the outcomes of others, it commits those and goes on. */
isb_status isb_flight_collect(isb_flight *flight, isb_error *err);

/* Hands each sequence its outcomes, which may finish it, and finds which drafts were wrong. */
void isb_flight_commit(isb_flight *flight);

#endif
