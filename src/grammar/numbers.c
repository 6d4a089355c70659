#include "grammar/numbers.h"

#include <float.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

enum {
    MAX_DIVISOR = 1024, /* without its point and its trailing zeros */
    MAX_DIVISOR_PLACES = 10,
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

/* Unsigned multiples of `digits` / 10^n_places, with no more places than that and one more zero. */
static isb_term fractional_multiples(isb_terms *terms, uint32_t digits, uint32_t n_places)
{
    isb_term digit = isb_byte_range(terms, '0', '9');
    isb_term multiples = ISB_NOTHING;
    for (uint32_t n_written = n_places + 1; n_written-- > 0;) {
        isb_term fraction =
            isb_concat(terms, isb_byte('.'), isb_repeat(terms, digit, n_written, n_written));
        isb_term shape =
            isb_concat(terms, isb_star(terms, digit), n_written ? fraction : ISB_EMPTY);
        isb_term zero = isb_repeat(terms, isb_byte('0'), 0, n_written == n_places);
        multiples = isb_either(
            terms, multiples,
            isb_concat(terms, isb_both(terms, shape, isb_multiple(terms, digits, 0)), zero));
        /* A place that is left out is a zero, which supplies a factor of 10. */
        digits /= (digits % 2 ? 1 : 2) * (digits % 5 ? 1 : 5);
    }
    return multiples;
}

static isb_term whole_multiples(isb_terms *terms, uint32_t digits, uint32_t n_zeros)
{
    isb_term whole = isb_star(terms, isb_byte_range(terms, '0', '9'));
    return isb_either(terms, isb_byte('0'),
                      isb_concat(terms, isb_both(terms, whole, isb_multiple(terms, digits, 0)),
                                 isb_repeat(terms, isb_byte('0'), n_zeros, n_zeros)));
}

isb_term isb_multiples(isb_compiler *compiler, isb_term numbers, const json_t *divisor)
{
    isb_terms *terms = compiler->terms;
    long double value = isb_number_value(divisor);
    char room[ISB_DECIMAL_BYTES];
    isb_string text = isb_decimal(value > 0 && value < 0x1p53 ? value : 0, room);
    size_t n_whole = strcspn(room, ".");
    uint32_t n_places = (uint32_t)(text.n_bytes - ISB_MIN(n_whole + 1, text.n_bytes));
    uint32_t n_zeros = 0;
    while (n_zeros + 1 < text.n_bytes && room[text.n_bytes - 1 - n_zeros] == '0')
        n_zeros++;
    uint32_t digits = 0;
    for (size_t i = 0; i < text.n_bytes - n_zeros && digits <= MAX_DIVISOR; i++)
        digits = i == n_whole ? digits : 10 * digits + (uint32_t)(room[i] - '0');
    if (digits < 1 || digits > MAX_DIVISOR || n_places > MAX_DIVISOR_PLACES)
        return isb_refuse(compiler,
                          "multipleOf %g cannot be enforced: its digits, without the zeros around "
                          "them, may be at most %d, and its decimal places %d",
                          (double)value, MAX_DIVISOR, MAX_DIVISOR_PLACES);
    isb_term multiples = n_places ? fractional_multiples(terms, digits, n_places)
                                  : whole_multiples(terms, digits, n_zeros);
    return isb_both(terms, numbers,
                    isb_concat(terms, isb_optional(terms, isb_byte('-')), multiples));
}
