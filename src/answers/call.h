/* Reads one tool call, from after its opening mark to its end. */
#ifndef ISB_ANSWERS_CALL_H
#define ISB_ANSWERS_CALL_H

#include "answers/arguments.h"

typedef enum call_step {
    AT_NAME,
    AFTER_NAME,
    BEFORE_OBJECT, /* this and the next three: a call that is a JSON object */
    BEFORE_FIELD,
    IN_FIELD_KEY,
    IN_FIELD_VALUE,
    IN_ARGUMENTS,
    AT_CLOSE,
    AFTER_CALL,
} call_step;

typedef struct call_reader {
    const call_syntax *syntax;
    const json_t *tools; /* each name's parameters */
    bool is_unmarked;    /* no tag announced it, so it must name one of the tools */
    call_step step;
    char name[MAX_WORD_BYTES + 1]; /* empty until it is known */
    argument_reader arguments;

    size_t n_fields;
    bool has_other_fields;
    literal_reader literal;
    isb_buffer key, value;
    isb_buffer postponed; /* arguments that came before the name, or inside a string */
} call_reader;

/* `reader` is zeroed, or has read a call before. */
void start_call(call_reader *reader, const call_syntax *syntax, const json_t *tools,
                bool is_unmarked);

/* For a call whose name came apart from it. False if that is no name. */
bool name_call(call_reader *reader, isb_string name);

/* Goes as far as it can. After UNDECIDED, call it again with more text. */
sighting read_tool_call(call_reader *reader, scanner *text);

bool call_lacks_memory(const call_reader *reader);
void release_call(call_reader *reader);

#endif
