/* Global functions, and the methods of a dict and a list. */
#include "text/jinja/builtins.h"

#include "base/utf8.h"

#include <locale.h>

isb_builtin_fn *isb_builtin_find(const isb_builtin *table, isb_chars name)
{
    while (table->name && !isb_chars_is(name, table->name))
        table++;
    return table->call;
}

ISB_BUILTIN(isb_dict_items)
{
    if (self.kind != ISB_DICT && self.kind != ISB_UNDEFINED)
        return isb_value_refuse(jinja, "take the items of", self);
    isb_list pairs = {0};
    for (size_t i = 0; self.kind == ISB_DICT && i < self.list->n; i += 2)
        isb_list_push(jinja, &pairs,
                      isb_collection(jinja, ISB_TUPLE, (isb_list){self.list->items + i, 2, 2}));
    return isb_collection(jinja, ISB_LIST, pairs);
}

static isb_value as_view(isb_value list)
{
    list.subtype = list.kind == ISB_LIST ? ISB_VIEW : ISB_PLAIN;
    return list;
}

static ISB_BUILTIN(pairs_view)
{
    return as_view(isb_dict_items(jinja, self, arguments));
}

static ISB_BUILTIN(keys)
{
    return as_view(isb_collection(jinja, ISB_LIST, isb_value_iterate(jinja, self)));
}

static ISB_BUILTIN(values)
{
    isb_list items = {0};
    for (size_t i = 1; i < self.list->n; i += 2)
        isb_list_push(jinja, &items, self.list->items[i]);
    return as_view(isb_collection(jinja, ISB_LIST, items));
}

static ISB_BUILTIN(get)
{
    const isb_value *found = isb_dict_find(jinja, self.list, isb_argument(arguments, 0, "key"));
    if (found)
        return *found;
    return arguments->positional.n > 1 ? arguments->positional.items[1]
                                       : (isb_value){.kind = ISB_NONE};
}

const isb_builtin isb_dict_methods[] = {
    {"get", get}, {"items", pairs_view}, {"keys", keys}, {"values", values}, {NULL, NULL},
};

static ISB_BUILTIN(append)
{
    if (arguments->positional.n != 1)
        isb_jinja_fail(jinja, ISB_INVALID, "append takes one argument");
    isb_list_push(jinja, self.list, isb_argument(arguments, 0, ""));
    return (isb_value){.kind = ISB_NONE};
}

/* Another list may share the items, so they are copied and not moved. */
static ISB_BUILTIN(pop)
{
    int64_t length = (int64_t)self.list->n;
    int64_t index = isb_need_integer(jinja, isb_argument(arguments, 0, ""), -1);
    if (index < -length || index >= length) {
        isb_jinja_fail(jinja, ISB_INVALID, "pop's index is out of range");
        return isb_undefined();
    }
    index += index < 0 ? length : 0;
    isb_value taken = self.list->items[index];
    isb_list rest = {0};
    for (int64_t i = 0; i < length && isb_jinja_spend(jinja, 1); i++)
        if (i != index)
            isb_list_push(jinja, &rest, self.list->items[i]);
    *self.list = rest;
    return taken;
}

const isb_builtin isb_list_methods[] = {{"append", append}, {"pop", pop}, {NULL, NULL}};

static isb_value gather(isb_jinja *jinja, isb_kind kind, const isb_arguments *arguments)
{
    isb_list pairs = {0};
    isb_value base = isb_argument(arguments, 0, "");
    if (base.kind != ISB_DICT && base.kind != ISB_UNDEFINED)
        return isb_value_refuse(jinja, "make a dict of", base);
    for (size_t i = 0; base.kind == ISB_DICT && i < base.list->n; i++)
        isb_list_push(jinja, &pairs, base.list->items[i]);
    for (size_t i = 0; i + 1 < arguments->named.n; i += 2)
        isb_dict_set(jinja, &pairs, arguments->named.items[i], arguments->named.items[i + 1]);
    return isb_collection(jinja, kind, pairs);
}

static ISB_BUILTIN(make_dict)
{
    return gather(jinja, ISB_DICT, arguments);
}

static ISB_BUILTIN(make_namespace)
{
    return gather(jinja, ISB_NAMESPACE, arguments);
}

static ISB_BUILTIN(range)
{
    size_t has_start = arguments->positional.n > 1;
    int64_t at = has_start ? isb_need_integer(jinja, isb_argument(arguments, 0, ""), 0) : 0;
    int64_t stop = isb_need_integer(jinja, isb_argument(arguments, has_start, ""), 0);
    int64_t step = isb_need_integer(jinja, isb_argument(arguments, 2, ""), 1);
    if (step == 0)
        isb_jinja_fail(jinja, ISB_INVALID, "range's step is zero");
    enum {
        MAX_RANGE = 100000 /* as in Jinja's sandbox */
    };
    isb_list items = {0};
    while ((step < 0 ? at > stop : at < stop) && isb_jinja_spend(jinja, 1)) {
        if (items.n == MAX_RANGE)
            isb_jinja_fail(jinja, ISB_INVALID, "a range has more than %d items", MAX_RANGE);
        isb_list_push(jinja, &items, isb_integer(at));
        if (__builtin_add_overflow(at, step, &at))
            break;
    }
    return isb_collection(jinja, ISB_LIST, items);
}

static ISB_BUILTIN(raise_exception)
{
    isb_chars message = isb_value_print(jinja, isb_argument(arguments, 0, "message"));
    isb_jinja_fail(jinja, ISB_INVALID, "%s", isb_chars_encode(jinja, message));
    return isb_undefined();
}

static ISB_BUILTIN(strftime_now)
{
    isb_chars format = isb_need_text(jinja, isb_argument(arguments, 0, "format"));
    /* The program's locale must not change a prompt. */
    locale_t english = newlocale(LC_TIME_MASK, "C", (locale_t)0);
    if (!english) {
        isb_jinja_fail(jinja, ISB_NO_MEMORY, "out of memory");
        return isb_undefined();
    }
    jinja->asked_for_date = true;
    char text[512];
    size_t n_bytes =
        strftime_l(text, sizeof text, isb_chars_encode(jinja, format), &jinja->now, english);
    freelocale(english);
    uint32_t mark = 0;
    for (size_t i = 0; i < format.n; i++)
        mark |= format.cells[i] & ISB_TYPED;
    return isb_text(isb_chars_decode(jinja, text, isb_utf8_valid_bytes(text, n_bytes), mark));
}

const isb_builtin isb_global_functions[] = {
    {"dict", make_dict}, {"namespace", make_namespace},  {"raise_exception", raise_exception},
    {"range", range},    {"strftime_now", strftime_now}, {NULL, NULL},
};
