/* The memory, limits and first failure of one parse or one rendering of a template.
 *
 * After a failure every function here still returns something harmless, such as an empty string,
 * so callers check only where they loop or use fresh memory. */
#ifndef ISB_JINJA_CONTEXT_H
#define ISB_JINJA_CONTEXT_H

#include "base/memory.h"

#include <time.h>

enum {
    ISB_JINJA_MAX_DEPTH = 256,
    ISB_JINJA_MAX_STEPS = 20 * 1000 * 1000,
    ISB_JINJA_MAX_CHARS = 16 << 20, /* of any string, and so of the output */
    ISB_JINJA_MAX_MEMORY_BYTES = 1 << 30,
};

typedef struct isb_jinja {
    isb_status status;
    isb_error *err;
    int line;      /* of the template, for messages */
    struct tm now; /* for strftime_now */
    bool asked_for_date;
    int depth;
    size_t n_steps;
    struct isb_jinja_block *blocks;
    size_t memory_bytes;
} isb_jinja;

/* Frees all that was allocated through `jinja`. */
void isb_jinja_release(isb_jinja *jinja);

/* Zeroed memory, or NULL. */
void *isb_jinja_allocate(isb_jinja *jinja, size_t n_bytes);

/* Keeps only the first failure. */
ISB_PRINTF(3) void isb_jinja_fail(isb_jinja *jinja, isb_status status, const char *format, ...);

/* Counts work. Like the next, returns false once anything has failed. */
bool isb_jinja_spend(isb_jinja *jinja, size_t n_steps);

/* Goes one level deeper. If it returns true, call isb_jinja_leave. */
bool isb_jinja_enter(isb_jinja *jinja);
void isb_jinja_leave(isb_jinja *jinja);

#endif
