/* Speculative decoding. A step may run guesses at a sequence's next tokens, its drafts, after the
 * last real one. Each row is sampled as it would be in a step of its own, and counts only if every
 * draft before it was the token that was drawn. So no drafts, however bad, can change a result.
 *
 * Drafts come from lookup.h or from drafter.h. choice.h picks those that costs.h says will pay. */
#ifndef ISB_ENGINE_DRAFTS_SPECULATION_H
#define ISB_ENGINE_DRAFTS_SPECULATION_H

#include "engine/drafts/choice.h"
#include "engine/flight.h"

typedef struct isb_speculation {
    isb_speculate mode;
    isb_jobs *jobs;
    isb_engine_stats *stats;
    isb_costs costs;
    isb_offer *looked_up, *modelled; /* [max_offers] */
    int32_t max_offers;
    isb_drafter *drafter; /* or NULL */
    isb_average drafter_odds;

    /* Of the step in flight. */
    bool is_timed, is_modelled;
    bool wants_next; /* drafts are likely to pay in the next step, so that must not run ahead */
    float cost;
    /* Where steps overlap, each one's time runs from the end of the last. */
    double start_seconds;
    uint64_t n_unreplayed;
} isb_speculation;

/* Call it before the engine's cache is sized. Keeps `jobs` and `stats`. Release it whether or not
 * this succeeds, and after the sequences. */
isb_status isb_speculation_init(isb_speculation *own, const isb_model *model,
                                isb_engine_options *options, const isb_forward *forward,
                                isb_jobs *jobs, isb_engine_stats *stats, isb_error *err);
void isb_speculation_release(isb_speculation *own);

/* For a sequence that has just joined its group. */
void isb_speculation_admit(const isb_speculation *own, isb_sequence *sequence);

/* Adds drafts to a step that has been planned. */
isb_status isb_speculation_draft(isb_speculation *own, isb_flight *flight, isb_error *err);

/* In its place, for a step that was launched ahead and so has none. */
void isb_speculation_review(isb_speculation *own, const isb_flight *flight);

/* Once the step is committed: keeps what the right drafts computed, and drops the rest. */
void isb_speculation_settle(isb_speculation *own, const isb_flight *flight);
/* In its place, if the step failed. */
void isb_speculation_abandon(isb_speculation *own, const isb_flight *flight);

#endif
