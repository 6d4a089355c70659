/* The filters int and float, which read text as Python does. */
#include "text/jinja/builtins.h"

#include <math.h>
#include <utf8proc.h>

static bool is_digit(int32_t character)
{
    return character >= '0' && character <= '9';
}

/* Moves `*at` past digits, between which Python allows single underscores. Returns their number. */
static size_t copy_digits(isb_jinja *jinja, isb_chars text, size_t *at, isb_chars_builder *out)
{
    size_t n_digits = 0;
    for (; is_digit(isb_chars_at(text, *at)); n_digits++) {
        isb_chars_put(jinja, out, text.cells[(*at)++]);
        *at += isb_chars_at(text, *at) == '_' && is_digit(isb_chars_at(text, *at + 1));
    }
    return n_digits;
}

static void copy_sign(isb_jinja *jinja, isb_chars text, size_t *at, isb_chars_builder *out)
{
    if (isb_chars_at(text, *at) == '-')
        isb_chars_put(jinja, out, '-');
    *at += isb_chars_at(text, *at) == '-' || isb_chars_at(text, *at) == '+';
}

/* It is respelled as JSON. */
isb_value isb_parse_number(isb_jinja *jinja, isb_chars text)
{
    isb_chars_builder out = {0};
    size_t at = 0;
    copy_sign(jinja, text, &at, &out);
    size_t n_digits = 0;
    for (; isb_chars_at(text, at) == '0'; n_digits++)
        at += 1 + (isb_chars_at(text, at + 1) == '_' && is_digit(isb_chars_at(text, at + 2)));
    if (!is_digit(isb_chars_at(text, at)))
        isb_chars_put(jinja, &out, '0');
    n_digits += copy_digits(jinja, text, &at, &out);
    if (isb_chars_at(text, at) == '.') {
        isb_chars_put(jinja, &out, text.cells[at++]);
        n_digits += copy_digits(jinja, text, &at, &out);
        isb_chars_put(jinja, &out, '0');
    }
    if (isb_chars_at(text, at) == 'e') {
        isb_chars_put(jinja, &out, text.cells[at++]);
        copy_sign(jinja, text, &at, &out);
        copy_digits(jinja, text, &at, &out);
    }
    if (n_digits == 0 || at < text.n)
        return isb_undefined();
    return isb_value_from_digits(jinja, isb_chars_encode(jinja, isb_chars_built(&out)));
}

static isb_value read_number(isb_jinja *jinja, isb_value value)
{
    if (value.kind == ISB_UNDEFINED)
        return isb_value_refuse(jinja, "take as a number", value);
    if (value.kind != ISB_STRING)
        return value;
    const isb_arguments none = {0};
    isb_chars text = isb_string_lower(jinja, isb_string_strip(jinja, value, &none), &none).text;
    int32_t start = isb_chars_at(text, 0);
    isb_chars word = isb_chars_part(text, start == '+' || start == '-', text.n);
    bool is_unusual =
        isb_chars_is(word, "inf") || isb_chars_is(word, "infinity") || isb_chars_is(word, "nan");
    for (size_t i = 0; i < text.n; i++)
        is_unusual |= isb_chars_at(text, i) > 0x7F &&
                      utf8proc_category(isb_chars_at(text, i)) == UTF8PROC_CATEGORY_ND;
    if (is_unusual)
        isb_jinja_fail(jinja, ISB_UNSUPPORTED,
                       "only finite numbers in ASCII digits are read from text");
    return isb_parse_number(jinja, text);
}

ISB_BUILTIN(isb_to_integer)
{
    isb_value number = read_number(jinja, self);
    if (isb_need_integer(jinja, isb_argument(arguments, 1, "base"), 10) != 10)
        isb_jinja_fail(jinja, ISB_UNSUPPORTED, "int: only base 10 is supported");
    if (isb_is_integer(number))
        return isb_integer(number.integer);
    if (number.kind == ISB_REAL && number.digits)
        return number;
    if (number.kind == ISB_REAL && fabs(number.real) < 0x1p63)
        return isb_integer((int64_t)number.real);
    if (number.kind == ISB_REAL)
        isb_jinja_fail(jinja, ISB_INVALID, "an integer overflows 64 bits");
    isb_value fallback = isb_argument(arguments, 0, "default");
    return fallback.kind == ISB_UNDEFINED ? isb_integer(0) : fallback;
}

ISB_BUILTIN(isb_to_real)
{
    isb_value number = read_number(jinja, self);
    if (isb_is_number(number))
        return isb_real(isb_as_real(number));
    isb_value fallback = isb_argument(arguments, 0, "default");
    return fallback.kind == ISB_UNDEFINED ? isb_real(0) : fallback;
}
