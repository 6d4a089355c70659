/* Drafts from text that is already there (prompt lookup): where a sequence's last tokens came
 * before, what followed them may follow again.
 *
 * The samples of one request share a corpus, which holds their prompt and all their completions.
 * Nothing else is ever searched. If memory runs out, there are no more drafts. */
#ifndef ISB_ENGINE_DRAFTS_LOOKUP_H
#define ISB_ENGINE_DRAFTS_LOOKUP_H

#include <isobatch/isobatch.h>

/* With the token before them, they fill a step of 16 rows. */
#define ISB_MAX_DRAFTS 15

typedef struct isb_drafts {
    int32_t n_tokens;
    int32_t tokens[ISB_MAX_DRAFTS];
    float chances[ISB_MAX_DRAFTS]; /* that this one and all before it are right */
} isb_drafts;

/* One sequence's place in its corpus. Zeroed, it finds nothing. */
typedef struct isb_lookup {
    struct isb_corpus *corpus;
    int32_t n_taken;   /* of the sequence's tokens */
    int32_t last;      /* the entry of the last of them */
    int32_t source;    /* an earlier entry whose text ends in the same way */
    int32_t n_matched; /* in so many tokens; 0 if there is none */
} isb_lookup;

/* `sibling` is NULL, or of a sequence with the same prompt. */
void isb_lookup_init(isb_lookup *lookup, const isb_lookup *sibling);
void isb_lookup_release(isb_lookup *lookup);

/* Catches up with the sequence, and learns from each new token how often its drafts are right. */
void isb_lookup_follow(isb_lookup *lookup, isb_token_list text, int32_t n_prompt_tokens);

/* Gives up to `n_most` drafts, each with at least that chance. */
void isb_lookup_draft(const isb_lookup *lookup, int32_t n_most, float least_chance,
                      isb_drafts *out);

#endif
