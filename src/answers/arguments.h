/* Turns a call's arguments, in any syntax, into a JSON object's text while they arrive. */
#ifndef ISB_ANSWERS_ARGUMENTS_H
#define ISB_ANSWERS_ARGUMENTS_H

#include "answers/literal.h"
#include "answers/syntax.h"
#include "answers/types.h"

typedef enum argument_step {
    BEFORE_ARGUMENTS,
    BEFORE_ARGUMENT, /* or their end */
    IN_KEY,
    AFTER_KEY,
    AT_VALUE,
    IN_LITERAL,
    IN_RAW_VALUE,
    AFTER_ARGUMENTS,
} argument_step;

/* Starts zeroed, but for the first two. The owner frees `json`. */
typedef struct argument_reader {
    const call_syntax *syntax;
    const json_t *parameters; /* the tool's schema, or NULL */
    isb_buffer json;          /* without the closing brace */
    argument_step step;
    size_t n_arguments, key_start;
    argument_value value;
    literal_reader literal;
} argument_reader;

/* Goes as far as it can. After UNDECIDED, call it again with more text. */
sighting read_arguments(argument_reader *reader, scanner *text);

/* How much of `json` will not change. */
size_t count_settled_bytes(const argument_reader *reader);

#endif
