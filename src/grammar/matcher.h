/* Follows one sequence's tokens through a rule, and says which may come next.
 *
 * A matcher shares nothing that changes. So its masks, and even whether it runs into a limit,
 * depend on the rule and the tokens alone. */
#ifndef ISB_GRAMMAR_MATCHER_H
#define ISB_GRAMMAR_MATCHER_H

#include "grammar/rule.h"

typedef struct isb_matcher isb_matcher;

/* `rule` must outlive it. */
isb_status isb_matcher_create(const isb_rule *rule, isb_matcher **out, isb_error *err);
void isb_matcher_destroy(isb_matcher *matcher);

/* The first failure of any call below. Their results mean nothing from then on. */
isb_status isb_matcher_status(const isb_matcher *matcher, isb_error *err);

/* A bit for each token that keeps the text the start of one that satisfies the rule. The caller may
 * change it, and it lasts until the next mask. */
uint32_t *isb_matcher_mask(isb_matcher *matcher);

/* After a token that the mask left out, nothing is allowed. */
void isb_matcher_take(isb_matcher *matcher, int32_t token);

bool isb_matcher_is_satisfied(const isb_matcher *matcher);
bool isb_matcher_is_satisfied_after(isb_matcher *matcher, int32_t token);

/* It is satisfied, and nothing may follow. */
bool isb_matcher_is_complete(const isb_matcher *matcher);

/* How many bytes of the text's end can be cut off, at whichever character, and leave the rule
 * satisfied. SIZE_MAX if all can; 0 also if it is not satisfied now. */
size_t isb_matcher_spare_bytes(const isb_matcher *matcher);

#endif
