/* The command line. */
#ifndef ISB_APP_CLI_OPTIONS_H
#define ISB_APP_CLI_OPTIONS_H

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

typedef struct serving_options {
    const char *host, *name;
    word_list api_keys, origins, hosts;
    uint16_t port;
    int32_t max_connections, max_queue, max_body_bytes, idle_seconds;
    int64_t max_held_bytes;
} serving_options;

/* Strings point into argv. */
typedef struct options {
    command command;
    bool help, version;
    const char *model, *tokenizer, *input, *output, *date, *generation_config;
    word_list prompts, config;
    bool chat, json, digest, overwrite, resume, quiet;
    isb_model_options loading;
    isb_engine_options engine;
    json_t *defaults; /* of the requests' keys */
    int32_t sequences, prompt_tokens, new_tokens, repeats;
    serving_options serving;
} options;

/* A failure is wrong usage. Release `out` either way. */
bool parse_options(int n_words, char **words, options *out, isb_error *err);
void release_options(options *parsed);

/* Whether the results are plain text, and not JSON Lines. */
bool writes_text(const options *given);

/* For one command, or for all if it is 0. */
void print_help(command chosen);

#endif
