#include "grammar/numbers.h"

#include <float.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

enum {
    MAX_DIVISOR = 1024, /* without its trailing zeros */
};

static isb_term pattern(isb_compiler *compiler, const char *text)
{
    return isb_pattern(compiler, isb_string_of(text), (isb_pattern_use){0});
}

isb_term isb_any_number(isb_compiler *compiler, isb_number_kinds kinds)
{
    if (!kinds.fractional)
        return kinds.whole ? pattern(compiler, "0|-?[1-9][0-9]{0,29}") : ISB_NOTHING;
    /* With more digits, a double could round it to a whole number. */
    if (!kinds.whole)
        return pattern(compiler, "-?(0|[1-9][0-9]{0,6})\\.[0-9]{0,7}[1-9]");
    if (kinds.is_free)
        return pattern(compiler, "-?(0|[1-9][0-9]{0,29})(\\.[0-9]{1,30})?([eE][+-]?[0-9]{1,2})?");
    /* Likewise past a whole bound, if it had a fraction after more than 15 digits. */
    return pattern(compiler, "-?(0|[1-9][0-9]{0,14})(\\.[0-9]{1,30})?|-?[1-9][0-9]{15,29}");
}

long double isb_number_value(const json_t *number)
{
    double value = 0;
    (void)isb_json_number(number, &value);
    return json_is_integer(number) ? (long double)json_integer_value(number) : value;
}

isb_string isb_decimal(long double value, char room[ISB_DECIMAL_BYTES])
{
    int n_places = value == floorl(value) ? 0 : ISB_MAX(1, (int)-log10l(fabsl(value)));
    do
        (void)snprintf(room, ISB_DECIMAL_BYTES, "%.*Lf", n_places++, value + 0.0L);
    while (n_places > 1 && strtod(room, NULL) != (double)value);
    /* The locale chose the decimal point. */
    char *point = room + strspn(room, "-0123456789");
    if (*point) {
        const char *fraction = point + strcspn(point, "0123456789");
        *point = '.';
        memmove(point + 1, fraction, strlen(fraction) + 1);
    }
    return isb_string_of(room);
}

/* Unsigned numbers above `bound`, which is not negative, or also equal to it. It may match what is
 * no number, too. */
static isb_term above(isb_terms *terms, long double bound, bool or_equal)
{
    char room[ISB_DECIMAL_BYTES];
    isb_string text = isb_decimal(bound, room);
    size_t n_whole = strcspn(room, ".");
    isb_term digit = isb_byte_range(terms, '0', '9');
    isb_term digits = isb_star(terms, digit);
    isb_term any_fraction = isb_optional(terms, isb_concat(terms, isb_byte('.'), digits));

    /* What may follow when all so far equals the bound, from its last digit backwards. */
    isb_term rest = or_equal ? digits
                             : ISB_SEQUENCE(terms, isb_star(terms, isb_byte('0')),
                                            isb_byte_range(terms, '1', '9'), digits);
    for (size_t i = text.n_bytes; i-- > n_whole + 1;)
        rest = isb_either(terms, isb_concat(terms, isb_byte(room[i]), rest),
                          isb_concat(terms, isb_byte_range(terms, room[i] + 1, '9'), digits));
    rest = isb_concat(terms, isb_byte('.'), rest);
    if (or_equal && n_whole == text.n_bytes)
        rest = any_fraction;
    for (size_t i = n_whole; i-- > 0;) {
        uint32_t n_left = (uint32_t)(n_whole - 1 - i);
        rest = isb_either(terms, isb_concat(terms, isb_byte(room[i]), rest),
                          ISB_SEQUENCE(terms, isb_byte_range(terms, room[i] + 1, '9'),
                                       isb_repeat(terms, digit, n_left, n_left), any_fraction));
    }
    isb_term longer = isb_repeat(terms, digit, (uint32_t)n_whole + 1, ISB_UNBOUNDED);
    return isb_either(terms, rest, isb_concat(terms, longer, any_fraction));
}

/* `sign` is 1 for a lower bound and -1 for an upper one. */
static isb_term keep_inside(isb_terms *terms, isb_term numbers, const json_t *bound, bool exclusive,
                            int sign)
{
    long double value = sign * isb_number_value(bound);
    if (isinf(value))
        return value < 0 ? numbers : ISB_NOTHING;
    /* Rounding keeps order, so what reaches the next double stays apart from the bound. A bound
     * that was itself rounded moves inwards in the same way. */
    bool is_exact = json_is_number(bound);
    if (value != 0 && (exclusive || !is_exact)) {
        value = exclusive && json_is_integer(bound) && fabsl(value) > 0x1p53
                    ? value + 1
                    : nextafter((double)value, DBL_MAX);
        exclusive = false;
    }
    isb_term inward = sign > 0 ? ISB_EMPTY : isb_byte('-');
    isb_term outward = sign > 0 ? isb_byte('-') : ISB_EMPTY;
    if (value > 0 || exclusive)
        return isb_both(terms, numbers, isb_concat(terms, inward, above(terms, value, !exclusive)));
    return isb_except(terms, numbers, isb_concat(terms, outward, above(terms, -value, false)));
}

isb_term isb_numbers_from(isb_terms *terms, isb_term numbers, const json_t *bound, bool exclusive)
{
    return keep_inside(terms, numbers, bound, exclusive, 1);
}

isb_term isb_numbers_up_to(isb_terms *terms, isb_term numbers, const json_t *bound, bool exclusive)
{
    return keep_inside(terms, numbers, bound, exclusive, -1);
}

isb_term isb_multiples(isb_compiler *compiler, isb_term numbers, const json_t *divisor)
{
    isb_terms *terms = compiler->terms;
    long double value = isb_number_value(divisor);
    if (value == 0.5 || value == 0.25)
        return isb_both(terms, numbers,
                        pattern(compiler, value == 0.5 ? "-?[0-9]+(\\.[05]0?)?"
                                                       : "-?[0-9]+(\\.([05]0?|[27]5))?"));
    uint32_t n_zeros = 0;
    for (; value >= 10 && value < 0x1p53 && fmodl(value, 10) == 0; value /= 10)
        n_zeros++;
    /* Validators divide in floating point, and so find that 0.07 is no multiple of 0.01. */
    if (value < 1 || value > MAX_DIVISOR || value != floorl(value))
        return isb_refuse(compiler,
                          "multipleOf %g cannot be enforced: only 0.25, 0.5, and whole numbers up "
                          "to %d with any zeros after them",
                          (double)isb_number_value(divisor), MAX_DIVISOR);
    isb_term multiples = ISB_SEQUENCE(terms, isb_optional(terms, isb_byte('-')),
                                      isb_multiple(terms, (uint32_t)value, 0),
                                      isb_repeat(terms, isb_byte('0'), n_zeros, n_zeros));
    return isb_both(terms, numbers, isb_either(terms, isb_byte('0'), multiples));
}
