/* Sets of Unicode characters, and the terms that match their bytes. */
#ifndef ISB_GRAMMAR_CHARACTERS_H
#define ISB_GRAMMAR_CHARACTERS_H

#include "grammar/terms.h"

enum {
    ISB_LAST_CHARACTER = 0x10FFFF,
};

typedef struct isb_range {
    int32_t first, last;
} isb_range;

/* How a string's characters are written. Zeroed, it is plain UTF-8. */
typedef struct isb_spelling {
    bool escapes; /* backslashes, control characters and the quote are escaped, as in JSON */
    char quote;
} isb_spelling;

/* One character of the sorted ranges. Each has one spelling, so that differences are exact. */
isb_term isb_one_of(isb_terms *terms, const isb_range *ranges, size_t n_ranges,
                    isb_spelling spelling);
isb_term isb_any_character(isb_terms *terms, isb_spelling spelling);
isb_term isb_spelled(isb_terms *terms, isb_string text, isb_spelling spelling);

/* One character in any spelling that JSON allows, but for half of a surrogate pair. */
isb_term isb_any_spelling(isb_terms *terms, isb_spelling spelling);

bool isb_ranges_hold(const isb_range *ranges, size_t n_ranges, int32_t character);

/* Reads the character at `*at` of UTF-8 text, and moves past it. */
int32_t isb_next_character(isb_string text, size_t *at);

#endif
