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
    CONVERSE = 64,
} command;

typedef enum file_format {
    JSON_FILE, /* or plain text */
    CSV_FILE,
    TSV_FILE,
    OPENAI_FILE, /* only for results */
} file_format;

static const char *const format_names[] = {"jsonl", "csv", "tsv", "openai"};

static inline bool is_table(file_format format)
{
    return format == CSV_FILE || format == TSV_FILE;
}

typedef struct word_list {
    const char **items; /* and then NULL */
    size_t n;
} word_list;

/* It borrows all that it points to. */
typedef struct job_options {
    command command;
    const char *model, *tokenizer, *adapter, *draft_model, *input, *output, *date, *prompt_key;
    const char *served_name; /* of the model, in answers of OpenAI's form */
    file_format input_format, output_format;
    word_list prompts;
    bool chat, json, digest, overwrite, resume;
    isb_model_options loading;
    isb_engine_options engine;
    double gpu_share; /* of its memory, for the weights and the cache; 0: no limit */
    json_t *defaults; /* of the requests' keys */
} job_options;

/* Whether the results are plain text, and not JSON Lines. */
static inline bool writes_text(const job_options *given)
{
    return given->command == GENERATE && !given->input && !given->json && !given->digest &&
           given->output_format == JSON_FILE;
}

#endif
