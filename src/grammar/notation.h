/* How values are written: in JSON, or in a model's own notation for a tool's arguments. */
#ifndef ISB_GRAMMAR_NOTATION_H
#define ISB_GRAMMAR_NOTATION_H

#include "grammar/compiler.h"

enum {
    ISB_MAX_QUOTES = 4,
    ISB_MAX_NOTATIONS = 4, /* one inside another */
};

typedef struct isb_quote {
    isb_term mark;
    isb_spelling spelling;
    isb_term unwanted; /* texts that would end the string early */
} isb_quote;

typedef struct isb_notation {
    isb_term open, comma, close, before_key, after_key, after_value;
    isb_term yes, no, null;
    isb_term space; /* where JSON may have a line end */
    isb_quote quotes[ISB_MAX_QUOTES];
    size_t n_quotes;
    bool bare_keys, sorted;
    bool is_for_names; /* it has only strings, each in its one spelling */
    const struct isb_notation *nested;
} isb_notation;

/* Reads `description`, which may be NULL, and those nested in it. `out` has ISB_MAX_NOTATIONS. */
void isb_notation_read(isb_compiler *compiler, json_t *description, isb_notation *out);

#endif
