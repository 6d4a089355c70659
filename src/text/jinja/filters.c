/* Jinja's filters: what follows `|`. */
#include "text/jinja/builtins.h"

#include <stdlib.h>

static ISB_BUILTIN(fall_back)
{
    bool also_if_false = isb_value_truth(isb_argument(arguments, 1, "boolean"));
    if (self.kind != ISB_UNDEFINED && (!also_if_false || isb_value_truth(self)))
        return self;
    bool has_default = arguments->positional.n || arguments->named.n > 2 * (size_t)also_if_false;
    return has_default ? isb_argument(arguments, 0, "default_value") : isb_text((isb_chars){0});
}

static ISB_BUILTIN(length)
{
    if (self.subtype == ISB_GENERATOR && !isb_need_plain(jinja, "measure", self))
        return isb_undefined();
    size_t n = self.kind == ISB_STRING ? self.text.n
               : isb_is_list(self)     ? self.list->n
                                       : isb_value_iterate(jinja, self).n;
    return isb_integer((int64_t)n);
}

static ISB_BUILTIN(to_string)
{
    return isb_text(isb_value_print(jinja, self));
}

static ISB_BUILTIN(safe)
{
    return (isb_value){
        .kind = ISB_STRING, .subtype = ISB_MARKUP, .text = isb_value_print(jinja, self)};
}

static isb_value generator(isb_jinja *jinja, isb_list items)
{
    isb_value value = isb_collection(jinja, ISB_LIST, items);
    value.subtype = value.kind == ISB_LIST ? ISB_GENERATOR : ISB_PLAIN;
    return value;
}

static ISB_BUILTIN(to_list)
{
    return isb_collection(jinja, ISB_LIST, isb_value_iterate(jinja, self));
}

static ISB_BUILTIN(first)
{
    isb_list items = isb_value_iterate(jinja, self);
    if (items.n == 0)
        return isb_undefined();
    if (self.subtype == ISB_GENERATOR)
        *self.list = (isb_list){items.items + 1, items.n - 1, 0};
    return items.items[0];
}

static ISB_BUILTIN(last)
{
    return isb_get_item(jinja, to_list(jinja, self, arguments), isb_integer(-1));
}

static ISB_BUILTIN(reverse)
{
    isb_value bounds[3] = {isb_undefined(), isb_undefined(), isb_integer(-1)};
    if (self.kind == ISB_STRING)
        return isb_get_slice(jinja, self, bounds);
    isb_value reversed = isb_get_slice(jinja, to_list(jinja, self, arguments), bounds);
    if (reversed.kind == ISB_LIST && self.subtype != ISB_GENERATOR)
        reversed.subtype = ISB_GENERATOR;
    return reversed;
}

static ISB_BUILTIN(pairs)
{
    return generator(jinja, isb_value_iterate(jinja, isb_dict_items(jinja, self, arguments)));
}

/* Python would take these only as the result is walked. */
static isb_list take_lazily(isb_jinja *jinja, isb_value source)
{
    isb_list items = isb_value_truth(source) ? isb_value_iterate(jinja, source) : (isb_list){0};
    isb_value_abandon(source);
    return items;
}

/* Follows a path such as "function.name". Without one, gives the item itself. */
static isb_value follow(isb_jinja *jinja, isb_value item, isb_value path)
{
    if (path.kind != ISB_STRING)
        return isb_is_given(path) ? isb_get_item(jinja, item, path) : item;
    for (size_t start = 0, end = 0; start <= path.text.n; start = ++end) {
        while (end < path.text.n && isb_chars_at(path.text, end) != '.')
            end++;
        isb_chars part = isb_chars_part(path.text, start, end);
        isb_value index =
            isb_chars_at(part, 0) >= '0' ? isb_parse_number(jinja, part) : isb_undefined();
        item = isb_get_item(jinja, item, index.kind == ISB_INTEGER ? index : isb_text(part));
    }
    return item;
}

static ISB_BUILTIN(join)
{
    isb_chars separator = isb_value_print(jinja, isb_argument(arguments, 0, "d"));
    isb_value path = isb_argument(arguments, 1, "attribute");
    isb_list items = isb_value_iterate(jinja, self);
    isb_chars_builder out = {0};
    for (size_t i = 0; i < items.n && jinja->status == ISB_OK; i++) {
        if (i > 0)
            isb_chars_append(jinja, &out, separator);
        isb_chars_append(jinja, &out, isb_value_print(jinja, follow(jinja, items.items[i], path)));
    }
    return isb_text(isb_chars_built(&out));
}

static isb_arguments arguments_from(const isb_arguments *arguments, size_t position)
{
    isb_arguments rest = {.named = arguments->named};
    if (position < arguments->positional.n)
        rest.positional = (isb_list){arguments->positional.items + position,
                                     arguments->positional.n - position, 0};
    return rest;
}

static ISB_BUILTIN(map)
{
    isb_list items = take_lazily(jinja, self);
    isb_arguments rest = arguments_from(arguments, 1);
    isb_list results = {0};
    for (size_t i = 0; i < items.n && isb_jinja_enter(jinja); i++) {
        isb_value result;
        if (arguments->positional.n) {
            isb_chars name = isb_need_text(jinja, arguments->positional.items[0]);
            result = isb_apply_filter(jinja, name, items.items[i], &rest);
        } else {
            result = follow(jinja, items.items[i], isb_argument(arguments, 0, "attribute"));
            if (result.kind == ISB_UNDEFINED)
                result = isb_argument(arguments, 0, "default");
        }
        isb_list_push(jinja, &results, result);
        isb_jinja_leave(jinja);
    }
    return generator(jinja, results);
}

static isb_value sieve(isb_jinja *jinja, isb_value self, const isb_arguments *arguments,
                       bool by_attribute, bool wanted)
{
    isb_list items = take_lazily(jinja, self);
    isb_value path = by_attribute ? isb_argument(arguments, 0, "") : isb_undefined();
    isb_value test = isb_argument(arguments, by_attribute, "");
    isb_arguments rest = arguments_from(arguments, 1 + (size_t)by_attribute);
    isb_list kept = {0};
    for (size_t i = 0; i < items.n && jinja->status == ISB_OK; i++) {
        isb_value tested = follow(jinja, items.items[i], path);
        bool passes = isb_is_given(test)
                          ? isb_apply_test(jinja, isb_need_text(jinja, test), tested, &rest)
                          : isb_value_truth(tested);
        if (passes == wanted)
            isb_list_push(jinja, &kept, items.items[i]);
    }
    return generator(jinja, kept);
}

static ISB_BUILTIN(select_items)
{
    return sieve(jinja, self, arguments, false, true);
}

static ISB_BUILTIN(reject_items)
{
    return sieve(jinja, self, arguments, false, false);
}

static ISB_BUILTIN(select_by_attribute)
{
    return sieve(jinja, self, arguments, true, true);
}

static ISB_BUILTIN(reject_by_attribute)
{
    return sieve(jinja, self, arguments, true, false);
}

typedef struct sort_order {
    isb_jinja *jinja;
    const isb_value *keys;
    bool descending;
} sort_order;

static int compare_positions(const void *left, const void *right, void *user)
{
    const sort_order *order = user;
    size_t a = *(const size_t *)left;
    size_t b = *(const size_t *)right;
    int result = isb_jinja_spend(order->jinja, 1)
                     ? isb_value_compare(order->jinja, order->keys[a], order->keys[b])
                     : 0;
    return result == 0 ? (a > b) - (a < b) : order->descending ? -result : result;
}

isb_list isb_list_sorted(isb_jinja *jinja, isb_list items, isb_list keys, bool descending)
{
    isb_list sorted = {0};
    size_t *positions = isb_jinja_allocate(jinja, items.n * sizeof *positions);
    if (!positions)
        return sorted;
    for (size_t i = 0; i < items.n; i++)
        positions[i] = i;
    qsort_r(positions, items.n, sizeof *positions, compare_positions,
            &(sort_order){jinja, keys.items, descending});
    for (size_t i = 0; i < items.n; i++)
        isb_list_push(jinja, &sorted, items.items[positions[i]]);
    return sorted;
}

static isb_list sort_keys(isb_jinja *jinja, isb_list items, isb_value path, isb_value keeps_case)
{
    isb_list keys = {0};
    for (size_t i = 0; i < items.n && jinja->status == ISB_OK; i++) {
        isb_value key = follow(jinja, items.items[i], path);
        if (key.kind == ISB_STRING && !isb_value_truth(keeps_case))
            key = isb_string_lower(jinja, key, NULL);
        isb_list_push(jinja, &keys, key);
    }
    return keys;
}

static isb_value sort_by(isb_jinja *jinja, isb_value self, isb_value path, isb_value keeps_case,
                         isb_value descending)
{
    isb_list items = isb_value_iterate(jinja, self);
    isb_list keys = sort_keys(jinja, items, path, keeps_case);
    return isb_collection(jinja, ISB_LIST,
                          isb_list_sorted(jinja, items, keys, isb_value_truth(descending)));
}

static ISB_BUILTIN(sort)
{
    return sort_by(jinja, self, isb_argument(arguments, 2, "attribute"),
                   isb_argument(arguments, 1, "case_sensitive"),
                   isb_argument(arguments, 0, "reverse"));
}

static ISB_BUILTIN(dictsort)
{
    isb_chars by = isb_value_print(jinja, isb_argument(arguments, 1, "by"));
    return sort_by(
        jinja, isb_dict_items(jinja, self, arguments), isb_integer(isb_chars_is(by, "value")),
        isb_argument(arguments, 0, "case_sensitive"), isb_argument(arguments, 2, "reverse"));
}

static isb_value extreme(isb_jinja *jinja, isb_value self, const isb_arguments *arguments,
                         bool largest)
{
    isb_value sorted = sort_by(jinja, self, isb_argument(arguments, 1, "attribute"),
                               isb_argument(arguments, 0, "case_sensitive"), isb_boolean(largest));
    return first(jinja, sorted, arguments);
}

static ISB_BUILTIN(minimum)
{
    return extreme(jinja, self, arguments, false);
}

static ISB_BUILTIN(maximum)
{
    return extreme(jinja, self, arguments, true);
}

static ISB_BUILTIN(unique)
{
    isb_list items = take_lazily(jinja, self);
    isb_list keys = sort_keys(jinja, items, isb_argument(arguments, 1, "attribute"),
                              isb_argument(arguments, 0, "case_sensitive"));
    isb_list seen = {0};
    isb_list kept = {0};
    for (size_t i = 0; i < keys.n && jinja->status == ISB_OK; i++) {
        if (isb_dict_find(jinja, &seen, keys.items[i]))
            continue;
        isb_dict_set(jinja, &seen, keys.items[i], isb_undefined());
        isb_list_push(jinja, &kept, items.items[i]);
    }
    return generator(jinja, kept);
}

/* As for Python's splitlines. */
static bool ends_line(int32_t character)
{
    return (character >= '\n' && character <= '\r') || (character >= 0x1C && character <= 0x1E) ||
           character == 0x85 || character == 0x2028 || character == 0x2029;
}

static ISB_BUILTIN(indent)
{
    isb_chars text = isb_need_text(jinja, self);
    isb_value width = isb_argument(arguments, 0, "width");
    if (width.kind != ISB_STRING)
        width = isb_apply_operator(jinja, "*", isb_text(isb_chars_of(jinja, " ")),
                                   isb_integer(isb_need_integer(jinja, width, 4)));
    isb_chars margin = isb_value_print(jinja, width);
    bool indents_blank = isb_value_truth(isb_argument(arguments, 2, "blank"));
    isb_chars_builder out = {0};
    if (isb_value_truth(isb_argument(arguments, 1, "first")))
        isb_chars_append(jinja, &out, margin);
    for (size_t i = 0; i < text.n && jinja->status == ISB_OK; i++) {
        if (!ends_line(isb_chars_at(text, i))) {
            isb_chars_put(jinja, &out, text.cells[i]);
            continue;
        }
        /* Jinja adds a line feed first, which a last carriage return takes as its own. */
        if (isb_chars_at(text, i) == '\r' && i + 1 == text.n)
            break;
        isb_chars_put(jinja, &out, '\n' | (text.cells[i] & ISB_TYPED));
        i += isb_chars_has_ascii_at(text, i, "\r\n");
        if (indents_blank || (i + 1 < text.n && !ends_line(isb_chars_at(text, i + 1))))
            isb_chars_append(jinja, &out, margin);
    }
    return isb_text(isb_chars_built(&out));
}

static const isb_builtin filters[] = {
    {"capitalize", isb_string_capitalize},
    {"count", length},
    {"d", fall_back},
    {"default", fall_back},
    {"dictsort", dictsort},
    {"first", first},
    {"float", isb_to_real},
    {"indent", indent},
    {"int", isb_to_integer},
    {"items", pairs},
    {"join", join},
    {"last", last},
    {"length", length},
    {"list", to_list},
    {"lower", isb_string_lower},
    {"map", map},
    {"max", maximum},
    {"min", minimum},
    {"reject", reject_items},
    {"rejectattr", reject_by_attribute},
    {"replace", isb_string_replace},
    {"reverse", reverse},
    {"safe", safe},
    {"select", select_items},
    {"selectattr", select_by_attribute},
    {"sort", sort},
    {"string", to_string},
    {"tojson", isb_value_to_json},
    {"trim", isb_string_strip},
    {"unique", unique},
    {"upper", isb_string_upper},
    {NULL, NULL},
};

static bool keeps_markup(isb_builtin_fn *filter)
{
    return filter == to_string || filter == isb_string_strip || filter == isb_string_lower ||
           filter == isb_string_upper || filter == isb_string_capitalize || filter == indent ||
           filter == last;
}

isb_value isb_apply_filter(isb_jinja *jinja, isb_chars name, isb_value self,
                           const isb_arguments *arguments)
{
    isb_builtin_fn *filter = isb_builtin_find(filters, name);
    if (filter) {
        isb_value result = filter(jinja, self, arguments);
        if (self.subtype == ISB_MARKUP && result.kind == ISB_STRING && keeps_markup(filter))
            result.subtype = ISB_MARKUP;
        return result;
    }
    isb_jinja_fail(jinja, ISB_UNSUPPORTED, "the filter '%s' is not supported",
                   isb_chars_encode(jinja, name));
    return isb_undefined();
}
