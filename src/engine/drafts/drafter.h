/* Runs a draft model beside an engine. It has a cache of its own, and reads a sequence's tokens
 * only when it is to draft for it, so it costs no time while it is not used.
 *
 * It draws with the sequence's own random numbers, which makes the two models agree far more often
 * than independent draws would. It knows nothing of penalties, bans or rules. */
#ifndef ISB_ENGINE_DRAFTS_DRAFTER_H
#define ISB_ENGINE_DRAFTS_DRAFTER_H

#include "base/error.h"

struct isb_sequence;
typedef struct isb_drafter isb_drafter;

/* What the draft model has cached of one sequence. */
typedef struct isb_shadow isb_shadow;

/* Takes an eighth of the memory that is free, or of max_cache_bytes, which it then lowers. */
isb_status isb_drafter_create(const isb_model *model, isb_engine_options *options,
                              isb_drafter **out, isb_error *err);
/* Release the shadows first. */
void isb_drafter_destroy(isb_drafter *drafter);

/* Accepts NULL. */
void isb_shadow_release(isb_shadow *shadow);

/* How many of `n_wanted` drafts it has room for. */
int32_t isb_drafter_reach(const isb_drafter *drafter, const struct isb_sequence *sequence,
                          int32_t n_wanted);
/* How many of the sequence's tokens it would have to catch up with first. */
int32_t isb_drafter_lag(const struct isb_sequence *sequence);

/* A round of drafting: add each sequence, and then run. `*n_drafts` is kept until the round ends.
 * It says how many are wanted, and falls to how many were written after the sequence's tokens. */
isb_status isb_drafter_add(isb_drafter *drafter, struct isb_sequence *sequence, int32_t *n_drafts,
                           isb_error *err);
isb_status isb_drafter_run(isb_drafter *drafter, isb_error *err);

#endif
