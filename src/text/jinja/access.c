/* Attributes, items and slices. As in Jinja, a.b tries methods first and a['b'] items first. */
#include "text/jinja/builtins.h"

static isb_value missing(isb_value key)
{
    return (isb_value){.kind = ISB_UNDEFINED,
                       .text = key.kind == ISB_STRING ? key.text : (isb_chars){0}};
}

static isb_value loop_attribute(isb_value loop, isb_chars name)
{
    int64_t index = (int64_t)loop.loop.index;
    int64_t length = (int64_t)loop.loop.over->n;
    const isb_value *items = loop.loop.over->items;
    const struct {
        const char *name;
        isb_value value;
    } attributes[] = {
        {"index0", isb_integer(index)},
        {"index", isb_integer(index + 1)},
        {"depth", isb_integer(1)},
        {"depth0", isb_integer(0)},
        {"first", isb_boolean(index == 0)},
        {"last", isb_boolean(index == length - 1)},
        {"length", isb_integer(length)},
        {"revindex0", isb_integer(length - index - 1)},
        {"revindex", isb_integer(length - index)},
        {"previtem", index > 0 ? items[index - 1] : isb_undefined()},
        {"nextitem", index + 1 < length ? items[index + 1] : isb_undefined()},
    };
    for (size_t i = 0; i < ISB_COUNT(attributes); i++)
        if (isb_chars_is(name, attributes[i].name))
            return attributes[i].value;
    return missing(isb_text(name));
}

isb_value isb_get_attribute(isb_jinja *jinja, isb_value value, isb_chars name)
{
    if (value.kind == ISB_UNDEFINED)
        return isb_value_refuse(jinja, "look inside", value);
    if (value.kind == ISB_LOOP)
        return loop_attribute(value, name);
    if (value.kind == ISB_STRING && !isb_need_plain(jinja, "call a method of", value))
        return missing(isb_text(name));
    bool is_list = value.kind == ISB_LIST && value.subtype == ISB_PLAIN;
    const isb_builtin *methods = value.kind == ISB_STRING ? isb_string_methods
                                 : value.kind == ISB_DICT ? isb_dict_methods
                                 : is_list                ? isb_list_methods
                                                          : NULL;
    isb_builtin_fn *method = methods ? isb_builtin_find(methods, name) : NULL;
    isb_value *self = method ? isb_jinja_allocate(jinja, sizeof *self) : NULL;
    if (self) {
        *self = value;
        return (isb_value){.kind = ISB_FUNCTION, .function = {method, self}};
    }
    bool has_keys = value.kind == ISB_DICT || value.kind == ISB_NAMESPACE;
    const isb_value *found = has_keys ? isb_dict_find(jinja, value.list, isb_text(name)) : NULL;
    return found ? *found : missing(isb_text(name));
}

static int64_t length_of(isb_value sequence)
{
    return (int64_t)(sequence.kind == ISB_STRING ? sequence.text.n : sequence.list->n);
}

isb_value isb_get_item(isb_jinja *jinja, isb_value value, isb_value key)
{
    if (value.kind == ISB_UNDEFINED)
        return isb_value_refuse(jinja, "look inside", value);
    const isb_value *found = value.kind == ISB_DICT ? isb_dict_find(jinja, value.list, key) : NULL;
    if (found)
        return *found;
    if (key.kind == ISB_STRING)
        return isb_get_attribute(jinja, value, key.text);
    if (value.subtype == ISB_GENERATOR || value.subtype == ISB_VIEW ||
        !isb_need_plain(jinja, "index", value) || !isb_is_integer(key) ||
        (value.kind != ISB_STRING && !isb_is_list(value)))
        return missing(key);
    int64_t index = key.integer < 0 ? key.integer + length_of(value) : key.integer;
    if (index < 0 || index >= length_of(value))
        return missing(key);
    if (value.kind == ISB_STRING)
        return isb_text(isb_chars_part(value.text, (size_t)index, (size_t)index + 1));
    return value.list->items[index];
}

static int64_t slice_bound(isb_jinja *jinja, isb_value bound, int64_t length, bool backwards,
                           int64_t if_not_given)
{
    if (!isb_is_given(bound))
        return if_not_given;
    int64_t index = isb_need_integer(jinja, bound, 0);
    return index < 0 ? ISB_MAX(index + length, -(int64_t)backwards)
                     : ISB_MIN(index, length - backwards);
}

isb_value isb_get_slice(isb_jinja *jinja, isb_value value, const isb_value bounds[3])
{
    if (value.kind != ISB_STRING && !isb_is_list(value))
        return isb_value_refuse(jinja, "slice", value);
    if (!isb_need_plain(jinja, "slice", value))
        return isb_undefined();
    int64_t length = length_of(value);
    int64_t step = isb_need_integer(jinja, bounds[2], 1);
    if (step == 0)
        isb_jinja_fail(jinja, ISB_INVALID, "a slice's step is zero");
    bool backwards = step < 0;
    step = ISB_MIN(step, length + 1);
    int64_t at = slice_bound(jinja, bounds[0], length, backwards, backwards ? length - 1 : 0);
    int64_t stop = slice_bound(jinja, bounds[1], length, backwards, backwards ? -1 : length);

    isb_chars_builder text = {0};
    isb_list items = {0};
    for (; (backwards ? at > stop : at < stop) && jinja->status == ISB_OK; at += step) {
        if (value.kind == ISB_STRING)
            isb_chars_put(jinja, &text, value.text.cells[at]);
        else
            isb_list_push(jinja, &items, value.list->items[at]);
    }
    return value.kind == ISB_STRING ? isb_text(isb_chars_built(&text))
                                    : isb_collection(jinja, value.kind, items);
}
