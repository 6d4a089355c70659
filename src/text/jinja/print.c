/* Values as text: Python's str, repr and json.dumps. */
#include "text/jinja/builtins.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <utf8proc.h>

typedef struct printer {
    isb_jinja *jinja;
    isb_chars_builder out;
    bool json, ensure_ascii, sort_keys, indents;
    isb_chars indent, comma, colon;
} printer;

static void put(printer *to, const char *text)
{
    isb_chars_append_ascii(to->jinja, &to->out, text);
}

/* The fewest digits that read back, with the exponent of the first. Skips the locale's point. */
static int shortest_digits(double magnitude, char digits[32])
{
    char text[40];
    for (int precision = 0; precision < 17; precision++) {
        snprintf(text, sizeof text, "%.*e", precision, magnitude);
        if (strtod(text, NULL) == magnitude)
            break;
    }
    const char *at = text;
    for (; *at != 'e'; at++)
        if (*at >= '0' && *at <= '9')
            *digits++ = *at;
    *digits = '\0';
    return (int)strtol(at + 1, NULL, 10);
}

static void print_real(printer *to, double real)
{
    static const char zeros[] = "0000000000000000";
    if (signbit(real) && !isnan(real))
        put(to, "-");
    if (!isfinite(real)) {
        put(to, isnan(real) ? (to->json ? "NaN" : "nan") : (to->json ? "Infinity" : "inf"));
        return;
    }
    char digits[32] = "";
    char text[80];
    int exponent = shortest_digits(fabs(real), digits);
    int n_digits = (int)strlen(digits);
    if (exponent < -4 || exponent >= 16)
        snprintf(text, sizeof text, "%c%s%se%+03d", digits[0], n_digits > 1 ? "." : "", digits + 1,
                 exponent);
    else if (exponent < 0)
        snprintf(text, sizeof text, "0.%.*s%s", -exponent - 1, zeros, digits);
    else if (n_digits <= exponent + 1)
        snprintf(text, sizeof text, "%s%.*s.0", digits, exponent + 1 - n_digits, zeros);
    else
        snprintf(text, sizeof text, "%.*s.%s", exponent + 1, digits, digits + exponent + 1);
    put(to, text);
}

static bool needs_escape(const printer *to, int32_t character)
{
    if (to->json)
        return character < ' ' || (to->ensure_ascii && character > '~');
    utf8proc_category_t category = utf8proc_category(character);
    return character != ' ' &&
           (category == UTF8PROC_CATEGORY_CN || category >= UTF8PROC_CATEGORY_ZS);
}

static void print_escape(printer *to, uint32_t character)
{
    char text[24];
    if (character >= '\b' && character <= '\r' && character != '\v' &&
        (to->json || (character != '\b' && character != '\f')))
        snprintf(text, sizeof text, "\\%c", "btnvfr"[character - '\b']);
    else if (!to->json && character < 0x100)
        snprintf(text, sizeof text, "\\x%02x", character);
    else if (character < 0x10000)
        snprintf(text, sizeof text, "\\u%04x", character);
    else if (!to->json)
        snprintf(text, sizeof text, "\\U%08x", character);
    else
        snprintf(text, sizeof text, "\\u%04x\\u%04x", 0xD7C0 + (character >> 10),
                 0xDC00 + (character & 0x3FFU));
    put(to, text);
}

static bool has_character(isb_chars text, int32_t character)
{
    for (size_t i = 0; i < text.n; i++)
        if (isb_chars_at(text, i) == character)
            return true;
    return false;
}

static void print_quoted(printer *to, isb_chars text)
{
    bool doubled = to->json || (has_character(text, '\'') && !has_character(text, '"'));
    const char *quote = doubled ? "\"" : "'";
    put(to, quote);
    for (size_t i = 0; i < text.n && to->jinja->status == ISB_OK; i++) {
        int32_t character = isb_chars_at(text, i);
        if (character == '\\' || character == *quote)
            put(to, "\\");
        if (needs_escape(to, character))
            print_escape(to, (uint32_t)character);
        else
            isb_chars_put(to->jinja, &to->out, text.cells[i]);
    }
    put(to, quote);
}

static void break_line(printer *to, int level)
{
    if (!to->indents)
        return;
    put(to, "\n");
    for (int i = 0; i < level; i++)
        isb_chars_append(to->jinja, &to->out, to->indent);
}

static void print_nested(printer *to, isb_value value, int level);

static void print_pair(printer *to, const isb_value *pair, int level)
{
    bool adds_quotes = to->json && pair[0].kind != ISB_STRING;
    put(to, adds_quotes ? "\"" : "");
    print_nested(to, pair[0], level);
    put(to, adds_quotes ? "\"" : "");
    isb_chars_append(to->jinja, &to->out, to->colon);
    print_nested(to, pair[1], level);
}

static void print_collection(printer *to, isb_value value, int level)
{
    bool is_dict = value.kind == ISB_DICT;
    bool is_tuple = value.kind == ISB_TUPLE && !to->json;
    isb_list items = isb_value_iterate(
        to->jinja, is_dict ? isb_dict_items(to->jinja, value, &(isb_arguments){0}) : value);
    if (is_dict && to->sort_keys)
        items = isb_list_sorted(to->jinja, items, items, false);

    put(to, is_dict ? "{" : is_tuple ? "(" : "[");
    for (size_t i = 0; i < items.n && to->jinja->status == ISB_OK; i++) {
        if (i > 0)
            isb_chars_append(to->jinja, &to->out, to->comma);
        break_line(to, level + 1);
        if (is_dict)
            print_pair(to, items.items[i].list->items, level + 1);
        else
            print_nested(to, items.items[i], level + 1);
    }
    if (items.n)
        break_line(to, level);
    put(to, is_dict ? "}" : !is_tuple ? "]" : items.n == 1 ? ",)" : ")");
}

static void print_nested(printer *to, isb_value value, int level)
{
    static const char *const words[2][3] = {{"False", "True", "None"}, {"false", "true", "null"}};
    bool prints_plainly = to->json && value.subtype == ISB_MARKUP;
    if (!(prints_plainly || isb_need_plain(to->jinja, "print", value)) ||
        !isb_jinja_enter(to->jinja))
        return;
    char digits[24];
    if (value.kind == ISB_NONE || value.kind == ISB_BOOLEAN) {
        put(to, words[to->json][value.kind == ISB_NONE ? 2 : value.integer]);
    } else if (value.kind == ISB_INTEGER) {
        snprintf(digits, sizeof digits, "%" PRId64, value.integer);
        put(to, digits);
    } else if (value.kind == ISB_REAL && value.digits) {
        put(to, value.digits);
    } else if (value.kind == ISB_REAL) {
        print_real(to, value.real);
    } else if (value.kind == ISB_STRING) {
        print_quoted(to, value.text);
    } else if (isb_is_list(value) || value.kind == ISB_DICT) {
        print_collection(to, value, level);
    } else if (value.kind == ISB_UNDEFINED && !to->json) {
        put(to, "Undefined");
    } else {
        isb_value_refuse(to->jinja, "print", value);
    }
    isb_jinja_leave(to->jinja);
}

static printer plain_printer(isb_jinja *jinja)
{
    static const uint32_t comma[] = {',', ' '};
    static const uint32_t colon[] = {':', ' '};
    return (printer){.jinja = jinja, .comma = {comma, 2, NULL}, .colon = {colon, 2, NULL}};
}

isb_chars isb_value_print(isb_jinja *jinja, isb_value value)
{
    if (value.kind == ISB_STRING)
        return value.text;
    printer to = plain_printer(jinja);
    if (value.kind != ISB_UNDEFINED)
        print_nested(&to, value, 0);
    return isb_chars_built(&to.out);
}

ISB_BUILTIN(isb_value_to_json)
{
    printer to = plain_printer(jinja);
    to.json = true;
    to.ensure_ascii = isb_value_truth(isb_argument(arguments, 0, "ensure_ascii"));
    to.sort_keys = isb_value_truth(isb_argument(arguments, 3, "sort_keys"));
    isb_value indent = isb_argument(arguments, 1, "indent");
    to.indents = isb_is_given(indent);
    if (isb_is_integer(indent))
        indent = isb_apply_operator(jinja, "*", isb_text(isb_chars_of(jinja, " ")), indent);
    if (to.indents) {
        to.indent = isb_need_text(jinja, indent);
        to.comma.n = 1;
    }
    isb_value separators = isb_argument(arguments, 2, "separators");
    if (isb_is_given(separators)) {
        to.comma = isb_need_text(jinja, isb_get_item(jinja, separators, isb_integer(0)));
        to.colon = isb_need_text(jinja, isb_get_item(jinja, separators, isb_integer(1)));
    }
    print_nested(&to, self, 0);
    return isb_text(isb_chars_built(&to.out));
}
