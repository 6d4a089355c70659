/* Requests, from --prompt flags or from JSON Lines. */
#ifndef ISB_CLI_INPUT_H
#define ISB_CLI_INPUT_H

#include "options.h"

typedef struct input {
    const options *flags;
    int descriptor; /* -1 when the requests are --prompt flags */
    /* Read but not yet taken: from `start` to `end`, with no newline before `scanned`. */
    char *bytes;
    size_t start, scanned, end, capacity;
    bool ended;
    bool looks_ahead; /* keeps what was taken */
    uint64_t n_lines, n_requests;
} input;

typedef enum input_event {
    INPUT_REQUEST,
    INPUT_NOT_YET, /* a pipe has no whole line for now */
    INPUT_END,
    INPUT_BROKEN, /* see `err`: nothing more can be read */
} input_event;

typedef struct input_request {
    json_t *object; /* NULL if the line is no JSON: see `err` */
    json_t *id;
    char place[32]; /* such as "line 7" */
} input_request;

/* Close `source` whether or not this succeeds. */
bool open_input(input *source, const options *flags, isb_error *err);
void close_input(input *source);

/* With `waits`, gives a slow pipe a moment. The caller releases the request's two values. */
input_event next_request(input *source, bool waits, input_request *out, isb_error *err);

/* Whether any request needs a tokenizer, as far as can be seen before taking the first: in a pipe,
 * only that one is waited for. */
bool foresee_text(input *source);

#endif
