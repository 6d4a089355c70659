/* The command line. */
#ifndef ISB_APP_CLI_OPTIONS_H
#define ISB_APP_CLI_OPTIONS_H

#include "app/jobs/options.h"

typedef struct serving_options {
    const char *host;
    word_list api_keys, origins, hosts;
    bool serves_trainer;
    uint16_t port;
    int32_t max_connections, max_queue, max_body_bytes, idle_seconds;
    int64_t max_held_bytes;
} serving_options;

/* Strings point into argv. */
typedef struct options {
    job_options job;
    bool help, version, quiet;
    const char *generation_config, *input_format, *output_format, *revision, *hf_overrides;
    const char *speculate;
    json_t *texts; /* the strings that are not in argv */
    word_list config;
    int32_t sequences, prompt_tokens, new_tokens, repeats;
    serving_options serving;
} options;

/* A failure is wrong usage. Release `out` either way. */
bool parse_options(int n_words, char **words, options *out, isb_error *err);
void release_options(options *parsed);

/* The last step of parse_options. */
bool settle_options(options *out, isb_error *err);

/* For one command, or for all if it is 0. */
void print_help(command chosen);

#endif
