/* Giving an argument the type that its schema declares. */
#ifndef ISB_ANSWERS_TYPES_H
#define ISB_ANSWERS_TYPES_H

#include "base/buffer.h"
#include "json/json.h"

enum {
    TYPE_STRING = 1,
    TYPE_NULL = 2,
    TYPE_BOOLEAN = 4,
    TYPE_NUMBER = 8,
    TYPE_ARRAY = 16,
    TYPE_OBJECT = 32,
    ANY_TYPE = 63,
};

/* The types that a tool's schema may allow for one of its arguments. */
unsigned types_of_argument(const json_t *parameters, const char *key);

/* `is_bare` says that the model had no way to mark a string as one. */
typedef struct argument_value {
    size_t start; /* its JSON text runs from here to the end of the buffer */
    unsigned types;
    bool is_bare;
} argument_value;

/* Whether `retype` could yet change what there is of the value. Once false, it stays so. */
bool may_retype(const isb_buffer *arguments, argument_value value);
void retype(isb_buffer *arguments, argument_value value);

#endif
