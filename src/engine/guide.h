/* Keeps a sequence to its rule: which tokens may come next, and where it may end. */
#ifndef ISB_ENGINE_GUIDE_H
#define ISB_ENGINE_GUIDE_H

#include "grammar/matcher.h"

/* Zeroed, it guides nothing. */
typedef struct isb_guide {
    isb_rule *rule;
    isb_token_list end_tokens;
    bool shows_end_token;
    size_t longest_stop_bytes;

    isb_matcher *matcher; /* made at first use, so that a waiting sequence costs little */
    bool lacks_memory;
    size_t n_taken;
    const uint32_t *mask; /* NULL, or of the token after those taken */
} isb_guide;

/* Keeps `end_tokens`, and holds the request's rule if it has one. */
void isb_guide_init(isb_guide *guide, const isb_request *request, isb_token_list end_tokens);
void isb_guide_release(isb_guide *guide);

/* A failure of either call below. */
isb_status isb_guide_status(const isb_guide *guide, isb_error *err);

/* Catches up with the completion, which never gets shorter. */
void isb_guide_follow(isb_guide *guide, isb_token_list completion);

/* Also gives the tokens that may come next, or NULL after a failure. It lasts until the next call.
 */
const uint32_t *isb_guide_mask(isb_guide *guide, isb_token_list completion);

bool isb_guide_is_satisfied(const isb_guide *guide);

/* It is satisfied, and only an end token could follow. */
bool isb_guide_is_complete(const isb_guide *guide);

/* Whether the rule stays satisfied if a stop string that ends in the last token cuts the text. */
bool isb_guide_allows_stops(const isb_guide *guide, int32_t last_token);

#endif
