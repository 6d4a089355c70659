/* Turns one value, as JSON, Python or Gemma spells it, into JSON text while it arrives. Numbers and
 * escapes keep their spelling, which a trip through JSON values would lose. */
#ifndef ISB_ANSWERS_LITERAL_H
#define ISB_ANSWERS_LITERAL_H

#include "answers/scan.h"

enum {
    MAX_LITERAL_DEPTH = 62, /* so that a call, which adds two levels, can be sent back */
};

typedef enum literal_step {
    BEFORE_VALUE,
    BEFORE_ITEM, /* or the end of a list or an object */
    BEFORE_KEY,
    BEFORE_COLON,
    AFTER_VALUE,
} literal_step;

/* Starts zeroed, but for the first two. */
typedef struct literal_reader {
    bool is_loose;         /* takes more than JSON */
    const char *raw_quote; /* see argument_syntax */
    literal_step step;
    const char *quote; /* of the string that is being read */
    bool follows_comma;
    int depth;
    char closers[MAX_LITERAL_DEPTH];
} literal_reader;

/* Goes as far as it can, appending to `out`. After UNDECIDED, call it again with more text. */
sighting read_literal(literal_reader *reader, scanner *text, isb_buffer *out);

#endif
