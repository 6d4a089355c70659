/* JSON's numbers, within bounds. They stay within them when a reader rounds them to doubles. */
#ifndef ISB_GRAMMAR_NUMBERS_H
#define ISB_GRAMMAR_NUMBERS_H

#include "grammar/compiler.h"

typedef struct isb_number_kinds {
    bool whole, fractional;
    bool is_free; /* nothing else will be asked of it, so it may have an exponent */
} isb_number_kinds;

isb_term isb_any_number(isb_compiler *compiler, isb_number_kinds kinds);

/* These keep those of `numbers`, which are not free, that meet a condition. */
isb_term isb_numbers_from(isb_terms *terms, isb_term numbers, const json_t *bound, bool exclusive);
isb_term isb_numbers_up_to(isb_terms *terms, isb_term numbers, const json_t *bound, bool exclusive);
isb_term isb_multiples(isb_compiler *compiler, isb_term numbers, const json_t *divisor);

enum {
    ISB_DECIMAL_BYTES = 400, /* holds any double */
};

/* The shortest digits that read back as this number, with no exponent. */
isb_string isb_decimal(long double value, char room[ISB_DECIMAL_BYTES]);

/* Exact for 64-bit integers. */
long double isb_number_value(const json_t *number);

#endif
