/* A compiled rule for structured output. It never changes, so any number of threads may share it.
 */
#ifndef ISB_GRAMMAR_RULE_H
#define ISB_GRAMMAR_RULE_H

#include "grammar/token_index.h"

#include <stdatomic.h>

struct isb_rule {
    atomic_size_t n_holders;
    const isb_token_index *index;
    isb_terms terms;
    isb_term start;
    isb_term plain; /* one plain character */
};

/* `json` is a format of docs/structured.md. The rule keeps `index`. */
isb_status isb_rule_create(const isb_token_index *index, isb_string json, isb_rule **out,
                           isb_error *err);

/* Each hold needs an isb_rule_destroy. */
isb_rule *isb_rule_hold(const isb_rule *rule);

#endif
