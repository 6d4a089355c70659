/* The part of Python's pickle format that a dict of tensors uses. Nothing is imported or called: a
 * call is only written down, and a name that the caller does not list is refused. */
#ifndef ISB_FORMATS_PICKLE_H
#define ISB_FORMATS_PICKLE_H

#include "base/error.h"

typedef enum isb_pickle_kind {
    ISB_PICKLE_NONE,
    ISB_PICKLE_BOOL,
    ISB_PICKLE_INT,
    ISB_PICKLE_STR,
    ISB_PICKLE_TUPLE,
    ISB_PICKLE_DICT,       /* or an OrderedDict. Items: key, value, key, value... */
    ISB_PICKLE_GLOBAL,     /* text: "module.name" */
    ISB_PICKLE_CALL,       /* items: a global, and the tuple of its arguments */
    ISB_PICKLE_PERSISTENT, /* items: the id of something that is kept outside the pickle */
} isb_pickle_kind;

/* Values can be shared, and a dict can hold itself: never walk them without a bound. */
typedef struct isb_pickle_value {
    isb_pickle_kind kind;
    int64_t integer;
    char *text;
    struct isb_pickle_value **items;
    size_t n_items, capacity;
    struct isb_pickle_value *older; /* links all the values of a pickle */
} isb_pickle_value;

typedef struct isb_pickle {
    const isb_pickle_value *root;
    isb_pickle_value *newest;
} isb_pickle;

/* `is_known` is asked about every global but collections.OrderedDict. Release `out` either way. */
isb_status isb_pickle_parse(const char *bytes, size_t n_bytes, bool (*is_known)(const char *global),
                            isb_pickle *out, isb_error *err);
void isb_pickle_release(isb_pickle *pickle);

/* For messages: "an int", or the name of a global or of what is called. */
const char *isb_pickle_describe(const isb_pickle_value *subject);

#endif
