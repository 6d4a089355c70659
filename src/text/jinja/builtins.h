/* What a template can do with values. */
#ifndef ISB_JINJA_BUILTINS_H
#define ISB_JINJA_BUILTINS_H

#include "text/jinja/value.h"

/* Begins the definition of an isb_builtin_fn, many of which need only some of the parameters. */
#define ISB_BUILTIN(name)                                    \
    isb_value name(__attribute__((unused)) isb_jinja *jinja, \
                   __attribute__((unused)) isb_value self,   \
                   __attribute__((unused)) const isb_arguments *arguments)

/* A table of these ends in a NULL name. */
typedef struct isb_builtin {
    const char *name;
    isb_builtin_fn *call;
} isb_builtin;

/* NULL if there is none. */
isb_builtin_fn *isb_builtin_find(const isb_builtin *table, isb_chars name);

/* filters.c and predicates.c. An unknown name fails with ISB_UNSUPPORTED. */
isb_value isb_apply_filter(isb_jinja *jinja, isb_chars name, isb_value self,
                           const isb_arguments *arguments);
bool isb_apply_test(isb_jinja *jinja, isb_chars name, isb_value self,
                    const isb_arguments *arguments);

/* functions.c */
extern const isb_builtin isb_global_functions[];
extern const isb_builtin isb_dict_methods[], isb_list_methods[];
isb_builtin_fn isb_dict_items;

/* string_methods.c */
extern const isb_builtin isb_string_methods[];
isb_builtin_fn isb_string_strip, isb_string_replace;

/* letter_case.c */
isb_builtin_fn isb_string_lower, isb_string_upper, isb_string_capitalize, isb_string_title;

/* numbers.c. Text that spells no number, in lower case, gives undefined. */
isb_value isb_parse_number(isb_jinja *jinja, isb_chars text);
isb_builtin_fn isb_to_integer, isb_to_real;

/* operators.c. `symbol` is as in a template, such as "//" or "in". */
isb_value isb_apply_operator(isb_jinja *jinja, const char *symbol, isb_value left, isb_value right);

/* access.c: value.name, value[key] and value[start:stop:step]. */
isb_value isb_get_attribute(isb_jinja *jinja, isb_value value, isb_chars name);
isb_value isb_get_item(isb_jinja *jinja, isb_value value, isb_value key);
isb_value isb_get_slice(isb_jinja *jinja, isb_value value, const isb_value bounds[3]);

/* print.c: Python's str, and transformers' tojson, which is Python's json.dumps. */
isb_chars isb_value_print(isb_jinja *jinja, isb_value value);
isb_builtin_fn isb_value_to_json;

/* filters.c: a stable sort of `items` by `keys`, which is as long. */
isb_list isb_list_sorted(isb_jinja *jinja, isb_list items, isb_list keys, bool descending);

#endif
