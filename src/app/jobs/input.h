/* Requests, from --prompt flags or from a file. */
#ifndef ISB_APP_JOBS_INPUT_H
#define ISB_APP_JOBS_INPUT_H

#include "app/jobs/options.h"
#include "app/jobs/table_reader.h"

#define ADVICE_ON_ARRAYS \
    "an array of requests must begin the file, with no comment or Markdown fence before it"

typedef struct input {
    const job_options *flags;
    reader file; /* unless the requests are --prompt flags */
    record_cutter cutter;
    table_reader table;
    bool is_table, has_looked; /* a file of JSON may be named as a table */
    uint64_t n_requests;
    bool has_shown_json; /* so it is no file of plain prompts */
} input;

typedef struct input_request {
    json_t *object; /* NULL if it could not be read: see `err` */
    json_t *id;     /* NULL only if memory ran out */
    json_t *row;    /* with --prompt-key, all that was given; or NULL */
    char place[32]; /* such as "line 7" */
} input_request;

/* Close `source` whether or not this succeeds. */
bool open_input(input *source, const job_options *flags, isb_error *err);
void close_input(input *source);

/* With `waits`, gives a slow pipe a moment. Release `out` whatever this gives. */
input_event next_request(input *source, bool waits, input_request *out, isb_error *err);

void release_input_request(input_request *request);

/* If the input is a table, these wait for its header. The second does not take it. */
bool find_columns(input *source, isb_error *err);
bool foresee_columns(input *source, isb_error *err);

/* Whether any request needs a tokenizer, as far as can be seen before taking the first: in a pipe,
 * only that one is waited for. */
bool foresee_text(input *source);

/* Waits until a request can be read, without taking it. Fails with the cause if none can. */
bool foresee_request(input *source, isb_error *err);

#endif
