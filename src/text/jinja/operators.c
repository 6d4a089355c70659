/* Arithmetic, comparison and `in`. */
#include "text/jinja/builtins.h"

#include <math.h>
#include <string.h>

static bool contains(isb_jinja *jinja, isb_value container, isb_value item)
{
    if (container.kind == ISB_STRING)
        return isb_chars_find(jinja, container.text, isb_need_text(jinja, item), 0) != SIZE_MAX;
    if (container.kind == ISB_DICT)
        return isb_dict_find(jinja, container.list, item) != NULL;
    isb_list items = isb_value_iterate(jinja, container);
    for (size_t i = 0; i < items.n && jinja->status == ISB_OK; i++)
        if (isb_value_equal(jinja, items.items[i], item)) {
            isb_value_abandon(container);
            return true;
        }
    return false;
}

/* Division rounds down, and a remainder has the divisor's sign. */
static isb_value integer_arithmetic(isb_jinja *jinja, char symbol, int64_t left, int64_t right)
{
    int64_t result = 0;
    bool overflows = symbol == '+'   ? __builtin_add_overflow(left, right, &result)
                     : symbol == '-' ? __builtin_sub_overflow(left, right, &result)
                     : symbol == '*' ? __builtin_mul_overflow(left, right, &result)
                                     : right == 0 || (left == INT64_MIN && right == -1);
    if (overflows) {
        isb_jinja_fail(jinja, ISB_INVALID, "an integer overflows 64 bits");
    } else if (symbol == '/' || symbol == '%') {
        bool rounded_up = left % right != 0 && (left < 0) != (right < 0);
        result = symbol == '/' ? left / right - rounded_up : left % right + rounded_up * right;
    }
    return isb_integer(result);
}

static isb_value arithmetic(isb_jinja *jinja, const char *symbol, isb_value left, isb_value right)
{
    double a = isb_as_real(left);
    double b = isb_as_real(right);
    if (b == 0 && (symbol[0] == '/' || symbol[0] == '%')) {
        isb_jinja_fail(jinja, ISB_INVALID, "division by zero");
        return isb_undefined();
    }
    if (strcmp(symbol, "/") == 0)
        return isb_real(a / b);
    if (isb_is_integer(left) && isb_is_integer(right))
        return integer_arithmetic(jinja, symbol[0], left.integer, right.integer);
    switch (symbol[0]) {
    case '+':
        return isb_real(a + b);
    case '-':
        return isb_real(a - b);
    case '*':
        return isb_real(a * b);
    case '/':
        return isb_real(floor(a / b));
    default:
        return isb_real(a - b * floor(a / b));
    }
}

static void push_all(isb_jinja *jinja, isb_list *list, const isb_list *more)
{
    for (size_t i = 0; i < more->n; i++)
        isb_list_push(jinja, list, more->items[i]);
}

static isb_value repeat(isb_jinja *jinja, isb_value sequence, int64_t n_times)
{
    isb_chars_builder text = {0};
    isb_list items = {0};
    for (int64_t i = 0; i < n_times && isb_jinja_spend(jinja, 1); i++) {
        if (sequence.kind == ISB_STRING)
            isb_chars_append(jinja, &text, sequence.text);
        else
            push_all(jinja, &items, sequence.list);
    }
    return sequence.kind == ISB_STRING ? isb_text(isb_chars_built(&text))
                                       : isb_collection(jinja, sequence.kind, items);
}

static isb_chars as_markup(isb_jinja *jinja, isb_value string)
{
    static const char *const entities[] = {
        ['"'] = "&#34;", ['&'] = "&amp;", ['\''] = "&#39;", ['<'] = "&lt;", ['>'] = "&gt;"};
    if (string.subtype == ISB_MARKUP)
        return string.text;
    isb_chars_builder out = {0};
    for (size_t i = 0; i < string.text.n && jinja->status == ISB_OK; i++) {
        size_t character = (size_t)isb_chars_at(string.text, i);
        uint32_t cell = string.text.cells[i];
        const char *entity = character < ISB_COUNT(entities) ? entities[character] : NULL;
        if (!entity)
            isb_chars_put(jinja, &out, cell);
        for (; entity && *entity; entity++)
            isb_chars_put(jinja, &out, (uint32_t)*entity | (cell & ISB_TYPED));
    }
    return isb_chars_built(&out);
}

static isb_value add_strings(isb_jinja *jinja, isb_value left, isb_value right)
{
    if (left.subtype == ISB_PLAIN && right.subtype == ISB_PLAIN)
        return isb_text(isb_chars_concat(jinja, left.text, right.text));
    isb_chars sum = isb_chars_concat(jinja, as_markup(jinja, left), as_markup(jinja, right));
    return (isb_value){.kind = ISB_STRING, .subtype = ISB_MARKUP, .text = sum};
}

static isb_value add_sequences(isb_jinja *jinja, isb_value left, isb_value right)
{
    if (left.kind == ISB_STRING && right.kind == ISB_STRING)
        return add_strings(jinja, left, right);
    if (left.kind == ISB_STRING)
        return isb_value_refuse(jinja, "add a string and", right);
    if (!isb_is_list(left) || left.kind != right.kind)
        return isb_value_refuse(jinja, "add", isb_is_list(left) ? right : left);
    if (!isb_need_plain(jinja, "add", left) || !isb_need_plain(jinja, "add", right))
        return isb_undefined();
    isb_list items = {0};
    push_all(jinja, &items, left.list);
    push_all(jinja, &items, right.list);
    return isb_collection(jinja, left.kind, items);
}

isb_value isb_apply_operator(isb_jinja *jinja, const char *symbol, isb_value left, isb_value right)
{
    char first = symbol[0];
    if (strcmp(symbol, "in") == 0 || strcmp(symbol, "not in") == 0)
        return isb_boolean(contains(jinja, right, left) == (first == 'i'));
    if (first == '=' || first == '!')
        return isb_boolean(isb_value_equal(jinja, left, right) == (first == '='));
    if (first == '<' || first == '>') {
        int order = isb_value_compare(jinja, left, right);
        return isb_boolean(order == 0 ? symbol[1] == '=' : (order < 0) == (first == '<'));
    }
    if (first == '~')
        return add_sequences(jinja, isb_text(isb_value_print(jinja, left)),
                             isb_text(isb_value_print(jinja, right)));
    if (isb_is_number(left) && isb_is_number(right))
        return arithmetic(jinja, symbol, left, right);
    if (first == '+')
        return add_sequences(jinja, left, right);

    isb_value sequence = isb_is_number(left) ? right : left;
    isb_value count = isb_is_number(left) ? left : right;
    if (first == '*' && isb_is_integer(count) &&
        (sequence.kind == ISB_STRING || isb_is_list(sequence)))
        return isb_need_plain(jinja, "repeat", sequence) ? repeat(jinja, sequence, count.integer)
                                                         : isb_undefined();
    if (first == '%' && left.kind == ISB_STRING)
        isb_jinja_fail(jinja, ISB_UNSUPPORTED, "formatting with %% is not supported");
    return isb_value_refuse(jinja, "do arithmetic on", sequence);
}
