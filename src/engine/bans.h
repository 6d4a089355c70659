/* The tokens that a sequence may not choose next: by allowed_token_ids, bad_words or min_tokens. */
#ifndef ISB_ENGINE_BANS_H
#define ISB_ENGINE_BANS_H

#include "backend/sampling.h"
#include "base/error.h"

typedef struct isb_ban isb_ban;

typedef struct isb_bans {
    int32_t vocab_size;
    int32_t *allowed; /* sorted, or NULL if all are */
    size_t n_allowed;
    isb_ban *rules; /* sorted by token */
    size_t n_rules;
    int32_t *word_tokens; /* what the rules point to */
} isb_bans;

/* `end_tokens` are the model's own. Release it whether or not this succeeds. */
isb_status isb_bans_init(isb_bans *bans, const isb_request *request, const int32_t *end_tokens,
                         size_t n_end_tokens, int32_t vocab_size, isb_error *err);
void isb_bans_release(isb_bans *bans);

/* The most that isb_bans_apply makes of `n_listed` adjustments. */
int32_t isb_bans_room(const isb_bans *bans, int32_t n_listed);

/* Adds the bans that hold after `completion` to a list of adjustments, which is sorted by token.
 * Returns the list's new length. With `allowed`, the sampler must ban what it does not list. */
int32_t isb_bans_apply(const isb_bans *bans, const int32_t *completion, int32_t n_generated,
                       isb_adjustment *list, int32_t n_listed);

#endif
