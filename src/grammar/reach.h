/* How much plain text a term is sure to take next: see token_index.h. */
#ifndef ISB_GRAMMAR_REACH_H
#define ISB_GRAMMAR_REACH_H

#include "grammar/terms.h"

typedef struct isb_reach {
    uint32_t n_characters; /* any plain text up to this long may come; or ISB_UNBOUNDED */
    bool is_exact;         /* and none that is longer */
} isb_reach;

/* `plain` matches one plain character. */
isb_reach isb_reach_of(isb_terms *terms, isb_term term, isb_term plain);

#endif
