/* What a job is to do. */
#ifndef ISB_APP_JOBS_OPTIONS_H
#define ISB_APP_JOBS_OPTIONS_H

#include "requests/request.h"

typedef enum command {
    GENERATE = 1,
    SCORE = 2,
    TOKENIZE = 4,
    VERIFY = 8,
    BENCH = 16,
    SERVE = 32,
} command;

typedef struct word_list {
    const char **items; /* and then NULL */
    size_t n;
} word_list;

/* It borrows all that it points to. */
typedef struct job_options {
    command command;
    const char *model, *tokenizer, *adapter, *input, *output, *date;
    word_list prompts;
    bool chat, json, digest, overwrite, resume;
    isb_model_options loading;
    isb_engine_options engine;
    json_t *defaults; /* of the requests' keys */
} job_options;

/* Whether the results are plain text, and not JSON Lines. */
static inline bool writes_text(const job_options *given)
{
    return given->command == GENERATE && !given->input && !given->json && !given->digest;
}

#endif
