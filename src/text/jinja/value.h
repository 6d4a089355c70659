/* The values of a template, with Python's rules. Only a namespace or a list changes once it is
 * built. */
#ifndef ISB_JINJA_VALUE_H
#define ISB_JINJA_VALUE_H

#include "text/jinja/chars.h"
#include "json/json.h"

typedef enum isb_kind {
    ISB_UNDEFINED = 0,
    ISB_NONE,
    ISB_BOOLEAN,
    ISB_INTEGER,
    ISB_REAL,
    ISB_STRING,
    ISB_LIST,
    ISB_TUPLE,
    ISB_DICT,
    ISB_NAMESPACE,
    ISB_LOOP,
    ISB_MACRO,
    ISB_FUNCTION,
} isb_kind;

/* Python types that pass for a string or a list, until they are used in certain ways. */
typedef enum isb_subtype {
    ISB_PLAIN = 0,
    ISB_MARKUP,    /* a string from `safe`: it escapes for HTML whatever is added to it */
    ISB_GENERATOR, /* a list from a lazy filter: true even when empty, and emptied by a walk */
    ISB_VIEW,      /* a dict's keys, values or items: a list that has no indices */
} isb_subtype;

typedef struct isb_value isb_value;

/* A dict or a namespace alternates keys and values, in the order they came. */
typedef struct isb_list {
    isb_value *items;
    size_t n, capacity;
} isb_list;

typedef struct isb_arguments {
    isb_list positional, named;
} isb_arguments;

/* A filter, test, method or global function. `self` is what it is applied to. */
typedef isb_value isb_builtin_fn(isb_jinja *jinja, isb_value self, const isb_arguments *arguments);

struct isb_value {
    isb_kind kind;
    isb_subtype subtype;
    union {
        int64_t integer; /* also a boolean */
        struct {
            double real;
            const char *digits; /* NULL, or the integer beyond 64 bits that it is printed as */
        };
        isb_chars text; /* also the name of what is undefined */
        isb_list *list; /* list, tuple, dict or namespace */
        struct {
            const isb_list *over;
            size_t index;
        } loop;
        struct {
            const struct isb_node *node;
            struct isb_scope *scope;
        } macro;
        struct {
            isb_builtin_fn *call;
            const isb_value *self; /* NULL unless it is a method */
        } function;
    };
};

static inline isb_value isb_undefined(void)
{
    return (isb_value){.kind = ISB_UNDEFINED, .text = {0}};
}

static inline isb_value isb_boolean(bool truth)
{
    return (isb_value){.kind = ISB_BOOLEAN, .integer = truth};
}

static inline isb_value isb_integer(int64_t integer)
{
    return (isb_value){.kind = ISB_INTEGER, .integer = integer};
}

static inline isb_value isb_real(double real)
{
    return (isb_value){.kind = ISB_REAL, .real = real};
}

static inline isb_value isb_text(isb_chars text)
{
    return (isb_value){.kind = ISB_STRING, .text = text};
}

static inline bool isb_is_integer(isb_value value)
{
    return value.kind == ISB_BOOLEAN || value.kind == ISB_INTEGER;
}

static inline bool isb_is_number(isb_value value)
{
    return isb_is_integer(value) || value.kind == ISB_REAL;
}

static inline bool isb_is_list(isb_value value)
{
    return value.kind == ISB_LIST || value.kind == ISB_TUPLE;
}

static inline bool isb_is_given(isb_value value)
{
    return value.kind != ISB_UNDEFINED && value.kind != ISB_NONE;
}

static inline double isb_as_real(isb_value number)
{
    return number.kind == ISB_REAL ? number.real : (double)number.integer;
}

void isb_list_push(isb_jinja *jinja, isb_list *list, isb_value item);

/* A list, tuple, dict or namespace that holds `items`. */
isb_value isb_collection(isb_jinja *jinja, isb_kind kind, isb_list items);

/* NULL if the key is absent. */
isb_value *isb_dict_find(isb_jinja *jinja, const isb_list *dict, isb_value key);
void isb_dict_set(isb_jinja *jinja, isb_list *dict, isb_value key, isb_value value);

/* The argument at this position or of this name, or undefined. */
isb_value isb_argument(const isb_arguments *arguments, size_t position, const char *name);

/* Every string and key gets `mark`. */
isb_value isb_value_from_json(isb_jinja *jinja, json_t *json, uint32_t mark);

/* The number that `text` spells as JSON would, or else undefined. */
isb_value isb_value_from_digits(isb_jinja *jinja, const char *text);

bool isb_value_truth(isb_value value);
bool isb_value_equal(isb_jinja *jinja, isb_value left, isb_value right);

/* Negative, zero or positive. */
int isb_value_compare(isb_jinja *jinja, isb_value left, isb_value right);

/* What a for loop would walk. */
isb_list isb_value_iterate(isb_jinja *jinja, isb_value value);

/* Call this after a walk that Python would not have finished. Another walk of a generator then
 * fails. */
void isb_value_abandon(isb_value value);

/* Fails with "cannot <action> <kind>", or says which name is undefined. Gives undefined. */
isb_value isb_value_refuse(isb_jinja *jinja, const char *action, isb_value value);

/* For a use in which a subtype would behave in its own way. Fails, and gives false, if it is one.
 */
bool isb_need_plain(isb_jinja *jinja, const char *action, isb_value value);

/* These fail unless the value is of that kind. */
isb_chars isb_need_text(isb_jinja *jinja, isb_value value);
int64_t isb_need_integer(isb_jinja *jinja, isb_value value, int64_t if_not_given);

#endif
