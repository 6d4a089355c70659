/* A request inside the engine: its tokens, what it reports and when it ends. */
#ifndef ISB_ENGINE_SEQUENCE_H
#define ISB_ENGINE_SEQUENCE_H

#include "engine/bans.h"
#include "engine/drafts/average.h"
#include "engine/drafts/drafter.h"
#include "engine/drafts/lookup.h"
#include "engine/guide.h"
#include "engine/penalties.h"
#include "engine/scheduler.h"
#include "engine/scores.h"
#include "text/stream.h"

typedef struct isb_sequence {
    isb_job job; /* first, so that a job's address is its sequence's */
    struct isb_sequence *next_news;
    int32_t n_new_tokens; /* from the step being run */
    bool final_only;
    bool scores_prompt;   /* it reports on positions of its prompt, or fills the caller's memory */
    isb_finish leaves_as; /* how the next step will end it, if it left the scheduler early */
    isb_result result;    /* points at the arrays below */
    isb_error error;

    int32_t max_length; /* prompt and completion */
    int32_t cache_tokens;
    int32_t *tokens; /* during a step, its drafts follow them */
    float *logprobs;
    uint64_t *digests;
    isb_token_value *top;
    float *prompt_logits;            /* the caller's, or NULL. With it nothing else is reported */
    const isb_layer_record *records; /* the caller's, or NULL */
    size_t first_record_row;

    isb_sample_row sampler;
    isb_penalties penalties;
    isb_bans bans;
    isb_guide guide;
    int32_t completion_from; /* the first token that counts as generated */
    int32_t n_counted;       /* tokens that the penalties know */
    int32_t sample_index;
    uint64_t history; /* a hash of all its tokens */

    int32_t *end_tokens;
    size_t n_end_tokens;
    int32_t usual_end_token; /* which is no stop reason; -1 if there is none */
    int32_t min_tokens;
    bool shows_end_token;
    isb_text_stream *text; /* NULL without a tokenizer */

    /* For drafts/speculation.h. */
    isb_lookup lookup;
    isb_shadow *shadow; /* or NULL */
    isb_average drafter_odds;
    float patience;
    int32_t *given_drafts; /* the request's, or NULL */
    int32_t n_given_drafts;
} isb_sequence;

/* `request` has been checked. Allocates all that the sequence will need, but for its text. If
 * it asks for nothing, its job has no logits to compute and must not be scheduled. */
isb_status isb_sequence_create(const isb_request *request, const isb_model *model,
                               const isb_page_pool *pool, isb_sequence **out, isb_error *err);
void isb_sequence_destroy(isb_sequence *sequence);

/* The generated tokens up to and including the one at `position`. */
isb_token_list isb_sequence_completion(const isb_sequence *sequence, int32_t position);

/* Whether it will need another step after its next token, unless that is a stop. */
bool isb_sequence_may_go_on(const isb_sequence *sequence);

/* The random number behind the token after `position`, which is its last token's or a draft's. */
uint64_t isb_sequence_random(const isb_sequence *sequence, int32_t position);

/* Penalties and rules cannot step back. With them, a draft's row can be described only once the
 * draft has been accepted. */
bool isb_sequence_can_sample(const isb_sequence *sequence, int32_t position);

/* How to sample or score the token after `position`, which falls between calls only after a
 * draft's. The row's n_adjustments is the room that the next function needs, and its mask lasts
 * until the next call. */
isb_sample_row isb_sequence_sample_row(isb_sequence *sequence, int32_t position);

/* Writes the adjustments of the latest row, and returns how many they are. */
int32_t isb_sequence_adjust(const isb_sequence *sequence, int32_t position, isb_adjustment *out);

/* Takes the outcome for the position job.first_logit. This may finish the sequence. */
void isb_sequence_accept(isb_sequence *sequence, isb_outcome outcome);

void isb_sequence_finish(isb_sequence *sequence, isb_finish finish);
void isb_sequence_fail(isb_sequence *sequence, const isb_error *cause);

#endif
