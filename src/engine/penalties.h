/* The tokens whose logits a sequence changes before it samples: by bias or by penalty. */
#ifndef ISB_ENGINE_PENALTIES_H
#define ISB_ENGINE_PENALTIES_H

#include "backend/sampling.h"
#include "base/error.h"

typedef struct isb_tally isb_tally;

typedef struct isb_penalties {
    float repetition, presence, frequency;
    isb_tally *tallies; /* sorted by token */
    int32_t n_tallies;  /* at most the vocabulary's size */
} isb_penalties;

/* Takes in the request's biases and the first `n_given` tokens of its prompt, and makes room for
 * `max_tokens` in all. Ids from `first_banned` on are never chosen. */
isb_status isb_penalties_init(isb_penalties *penalties, const isb_request *request, int32_t n_given,
                              int32_t max_tokens, int32_t first_banned, int32_t vocab_size,
                              isb_error *err);
void isb_penalties_release(isb_penalties *penalties);

/* Whether the tokens that are generated change any adjustment. */
bool isb_penalties_are_on(const isb_penalties *penalties);
void isb_penalties_count(isb_penalties *penalties, int32_t generated_token);

/* Writes n_tallies adjustments. */
void isb_penalties_write(const isb_penalties *penalties, isb_adjustment *out);

#endif
