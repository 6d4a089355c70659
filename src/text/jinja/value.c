#include "text/jinja/value.h"

#include <string.h>

void isb_list_push(isb_jinja *jinja, isb_list *list, isb_value item)
{
    if (list->n >= list->capacity) {
        size_t capacity = 2 * list->n + 4;
        isb_value *items = isb_jinja_allocate(jinja, capacity * sizeof *items);
        if (!items)
            return;
        if (list->n)
            memcpy(items, list->items, list->n * sizeof *items);
        list->items = items;
        list->capacity = capacity;
    }
    list->items[list->n++] = item;
}

isb_value isb_collection(isb_jinja *jinja, isb_kind kind, isb_list items)
{
    isb_list *list = isb_jinja_allocate(jinja, sizeof *list);
    if (!list)
        return isb_undefined();
    *list = (isb_list){items.items, items.n, items.n};
    return (isb_value){.kind = kind, .list = list};
}

isb_value *isb_dict_find(isb_jinja *jinja, const isb_list *dict, isb_value key)
{
    isb_jinja_spend(jinja, dict->n / 16);
    for (size_t i = 0; i + 1 < dict->n; i += 2)
        if (isb_value_equal(jinja, dict->items[i], key))
            return &dict->items[i + 1];
    return NULL;
}

void isb_dict_set(isb_jinja *jinja, isb_list *dict, isb_value key, isb_value value)
{
    isb_value *slot = isb_dict_find(jinja, dict, key);
    if (slot) {
        *slot = value;
        return;
    }
    isb_list_push(jinja, dict, key);
    isb_list_push(jinja, dict, value);
}

isb_value isb_argument(const isb_arguments *arguments, size_t position, const char *name)
{
    if (position < arguments->positional.n)
        return arguments->positional.items[position];
    const isb_list *named = &arguments->named;
    for (size_t i = 0; i + 1 < named->n; i += 2)
        if (isb_chars_is(named->items[i].text, name))
            return named->items[i + 1];
    return isb_undefined();
}

static isb_value from_verbatim(isb_jinja *jinja, const json_t *json)
{
    isb_value number = isb_real(0);
    isb_string text = isb_json_verbatim_text(json);
    if (!isb_json_number(json, &number.real)) {
        isb_jinja_fail(jinja, ISB_INVALID, "a string holds half of a surrogate pair");
    } else if (!strpbrk(text.text, ".eE")) {
        char *digits = isb_jinja_allocate(jinja, text.n_bytes + 1);
        number.digits = digits ? memcpy(digits, text.text, text.n_bytes) : NULL;
    }
    return number;
}

static isb_value from_key(isb_jinja *jinja, const char *key, uint32_t mark)
{
    isb_chars_builder text = {0};
    for (const char *nul; (nul = strstr(key, ISB_JSON_NUL_IN_KEY)); key = nul + 2) {
        isb_chars_append(jinja, &text, isb_chars_decode(jinja, key, (size_t)(nul - key), mark));
        isb_chars_put(jinja, &text, mark);
    }
    isb_chars rest = isb_chars_decode(jinja, key, strlen(key), mark);
    return isb_text(text.n ? isb_chars_concat(jinja, isb_chars_built(&text), rest) : rest);
}

isb_value isb_value_from_json(isb_jinja *jinja, json_t *json, uint32_t mark)
{
    if (isb_json_verbatim_text(json).text)
        return from_verbatim(jinja, json);
    if (json_is_string(json))
        return isb_text(
            isb_chars_decode(jinja, json_string_value(json), json_string_length(json), mark));
    if (json_is_integer(json))
        return isb_integer(json_integer_value(json));
    if (json_is_real(json))
        return isb_real(json_real_value(json));
    if (json_is_boolean(json))
        return isb_boolean(json_is_true(json));
    if (json_is_null(json) || !isb_jinja_enter(jinja))
        return (isb_value){.kind = ISB_NONE};

    isb_list items = {0};
    for (size_t i = 0; i < json_array_size(json); i++)
        isb_list_push(jinja, &items, isb_value_from_json(jinja, json_array_get(json, i), mark));
    for (void *item = json_object_iter(json); item; item = json_object_iter_next(json, item)) {
        isb_list_push(jinja, &items, from_key(jinja, json_object_iter_key(item), mark));
        isb_list_push(jinja, &items,
                      isb_value_from_json(jinja, json_object_iter_value(item), mark));
    }
    isb_jinja_leave(jinja);
    return isb_collection(jinja, json_is_array(json) ? ISB_LIST : ISB_DICT, items);
}

isb_value isb_value_from_digits(isb_jinja *jinja, const char *text)
{
    json_t *json = NULL;
    double unused = 0;
    isb_json_rules rules = {.from_user = true};
    if (isb_json_load(isb_string_of(text), rules, &json, NULL) == ISB_NO_MEMORY)
        isb_jinja_fail(jinja, ISB_NO_MEMORY, "out of memory");
    isb_value number =
        isb_json_number(json, &unused) ? isb_value_from_json(jinja, json, 0) : isb_undefined();
    json_decref(json);
    return number;
}

bool isb_need_plain(isb_jinja *jinja, const char *action, isb_value value)
{
    if (value.subtype == ISB_MARKUP)
        isb_jinja_fail(jinja, ISB_UNSUPPORTED, "to %s the result of 'safe' is not supported",
                       action);
    else if (value.subtype == ISB_GENERATOR)
        isb_jinja_fail(jinja, ISB_INVALID, "cannot %s a generator: add '| list'", action);
    else if (value.subtype == ISB_VIEW)
        isb_jinja_fail(jinja, ISB_INVALID, "cannot %s a view of a dict: add '| list'", action);
    return value.subtype == ISB_PLAIN;
}

bool isb_value_truth(isb_value value)
{
    if (value.subtype == ISB_GENERATOR)
        return true;
    if (isb_is_number(value))
        return isb_as_real(value) != 0;
    if (value.kind == ISB_STRING)
        return value.text.n > 0;
    if (isb_is_list(value) || value.kind == ISB_DICT)
        return value.list->n > 0;
    return isb_is_given(value);
}

static bool collections_equal(isb_jinja *jinja, const isb_list *left, const isb_list *right,
                              bool by_key)
{
    if (left->n != right->n || !isb_jinja_enter(jinja))
        return false;
    bool equal = true;
    for (size_t i = by_key; equal && i < left->n; i += 1 + by_key) {
        const isb_value *other =
            by_key ? isb_dict_find(jinja, right, left->items[i - 1]) : &right->items[i];
        equal =
            other && isb_jinja_spend(jinja, 1) && isb_value_equal(jinja, left->items[i], *other);
    }
    isb_jinja_leave(jinja);
    return equal;
}

bool isb_value_equal(isb_jinja *jinja, isb_value left, isb_value right)
{
    if (isb_is_number(left) && isb_is_number(right))
        return isb_value_compare(jinja, left, right) == 0;
    if (left.kind != right.kind)
        return false;
    if (left.kind == ISB_STRING)
        return left.text.n == right.text.n && isb_chars_compare(jinja, left.text, right.text) == 0;
    if (left.subtype == ISB_GENERATOR || right.subtype == ISB_GENERATOR)
        return left.list == right.list;
    if (left.subtype == ISB_VIEW || right.subtype == ISB_VIEW)
        return left.subtype == right.subtype && isb_need_plain(jinja, "compare", left);
    if (isb_is_list(left) || left.kind == ISB_DICT)
        return collections_equal(jinja, left.list, right.list, left.kind == ISB_DICT);
    return !isb_is_given(left) || (left.kind == ISB_NAMESPACE && left.list == right.list);
}

static int compare_lists(isb_jinja *jinja, const isb_list *left, const isb_list *right)
{
    size_t at = 0;
    while (at < left->n && at < right->n && isb_jinja_spend(jinja, 1) &&
           isb_value_equal(jinja, left->items[at], right->items[at]))
        at++;
    if (at == left->n || at == right->n || !isb_jinja_enter(jinja))
        return (left->n > right->n) - (left->n < right->n);
    int order = isb_value_compare(jinja, left->items[at], right->items[at]);
    isb_jinja_leave(jinja);
    return order;
}

int isb_value_compare(isb_jinja *jinja, isb_value left, isb_value right)
{
    if (isb_is_integer(left) && isb_is_integer(right))
        return (left.integer > right.integer) - (left.integer < right.integer);
    if (isb_is_number(left) && isb_is_number(right))
        return (isb_as_real(left) > isb_as_real(right)) - (isb_as_real(left) < isb_as_real(right));
    if (left.kind == ISB_STRING && right.kind == ISB_STRING)
        return isb_chars_compare(jinja, left.text, right.text);
    if (isb_is_list(left) && left.kind == right.kind)
        return compare_lists(jinja, left.list, right.list);
    isb_value_refuse(jinja, "compare with", isb_is_given(left) ? right : left);
    return 0;
}

#define ABANDONED SIZE_MAX

void isb_value_abandon(isb_value value)
{
    if (value.subtype == ISB_GENERATOR)
        value.list->capacity = ABANDONED;
}

isb_list isb_value_iterate(isb_jinja *jinja, isb_value value)
{
    isb_list items = {0};
    if (value.subtype == ISB_GENERATOR) {
        if (value.list->capacity == ABANDONED)
            isb_jinja_fail(jinja, ISB_UNSUPPORTED,
                           "cannot go on with a generator that is partly used: add '| list'");
        items = *value.list;
        *value.list = (isb_list){0};
    } else if (isb_is_list(value)) {
        items = *value.list;
    } else if (value.kind == ISB_DICT) {
        for (size_t i = 0; i < value.list->n; i += 2)
            isb_list_push(jinja, &items, value.list->items[i]);
    } else if (value.kind == ISB_STRING) {
        for (size_t i = 0; i < value.text.n; i++)
            isb_list_push(jinja, &items, isb_text(isb_chars_part(value.text, i, i + 1)));
    } else if (value.kind != ISB_UNDEFINED) {
        isb_value_refuse(jinja, "loop over", value);
    }
    return isb_jinja_spend(jinja, items.n) ? items : (isb_list){0};
}

isb_value isb_value_refuse(isb_jinja *jinja, const char *action, isb_value value)
{
    static const char *const kinds[] = {
        [ISB_UNDEFINED] = "an undefined value",
        [ISB_NONE] = "none",
        [ISB_BOOLEAN] = "a boolean",
        [ISB_INTEGER] = "an integer",
        [ISB_REAL] = "a float",
        [ISB_STRING] = "a string",
        [ISB_LIST] = "a list",
        [ISB_TUPLE] = "a tuple",
        [ISB_DICT] = "a dict",
        [ISB_NAMESPACE] = "a namespace",
        [ISB_LOOP] = "a loop",
        [ISB_MACRO] = "a macro",
        [ISB_FUNCTION] = "a function",
    };
    if (value.kind == ISB_UNDEFINED && value.text.n)
        isb_jinja_fail(jinja, ISB_INVALID, "'%s' is undefined",
                       isb_chars_encode(jinja, value.text));
    else
        isb_jinja_fail(jinja, ISB_INVALID, "cannot %s %s", action, kinds[value.kind]);
    return isb_undefined();
}

isb_chars isb_need_text(isb_jinja *jinja, isb_value value)
{
    if (value.kind == ISB_STRING)
        return value.text;
    isb_value_refuse(jinja, "take as a string", value);
    return (isb_chars){0};
}

int64_t isb_need_integer(isb_jinja *jinja, isb_value value, int64_t if_not_given)
{
    if (isb_is_integer(value))
        return value.integer;
    if (isb_is_given(value))
        isb_value_refuse(jinja, "take as an integer", value);
    return if_not_given;
}
