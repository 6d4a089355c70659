/* What one model's rules share: the index of its tokens, and the rules that were last compiled. */
#ifndef ISB_GRAMMAR_RULEBOOK_H
#define ISB_GRAMMAR_RULEBOOK_H

#include "base/error.h"

typedef struct isb_rulebook isb_rulebook;

/* Keeps `tokenizer`, which may be NULL, and does no work yet. NULL if memory runs out. */
isb_rulebook *isb_rulebook_create(const isb_tokenizer *tokenizer, int32_t vocab_size);
void isb_rulebook_destroy(isb_rulebook *book);

/* Any number of threads may call it, and none waits for another's rule. */
isb_status isb_rulebook_compile(isb_rulebook *book, isb_string json, isb_rule **out,
                                isb_error *err);

bool isb_rulebook_made(isb_rulebook *book, const isb_rule *rule);

#endif
