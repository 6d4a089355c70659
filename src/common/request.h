/* From a request's JSON object to an isb_request. Prints nothing. */
#ifndef ISB_COMMON_REQUEST_H
#define ISB_COMMON_REQUEST_H

#include "failure.h"

#include <jansson.h>

typedef enum key_kind {
    KEY_INTEGER,
    KEY_NUMBER,
    KEY_BOOLEAN,
    KEY_STRINGS,  /* one, or a list */
    KEY_INTEGERS, /* a list */
    KEY_MODE,
    KEY_OBJECT,
} key_kind;

/* A key that a flag can give a default. */
typedef struct request_key {
    const char *name;
    key_kind kind;
    double least, most;
    const char *help;
} request_key;

/* Ends in a NULL name. */
extern const request_key request_keys[];

/* NULL if there is none. */
const request_key *find_key(const char *name);
bool check_setting(const request_key *key, json_t *value, isb_error *err);

typedef struct request_context {
    const isb_model *model;         /* NULL when only tokenizing */
    const isb_tokenizer *tokenizer; /* NULL if the model has none */
    const json_t *defaults;         /* checked settings, for the keys that a request leaves out */
    const char *date;
    bool chat; /* a `prompt` is a user's message */
    bool takes_completion;
    bool digests;
} request_context;

/* Whether a request cannot be served without a tokenizer. */
bool holds_text(const json_t *object);

typedef struct parsed_request {
    isb_request request; /* its prompt includes any completion; its seed is never negative */
    size_t n_prompt_tokens;
    int32_t n_samples;
    char date[sizeof "YYYY-MM-DD"]; /* the day that the chat template was given, if it asked */

    /* What `request` points to. */
    json_t *settings;
    int32_t *token_ids, *stop_token_ids;
    isb_string *stop;
    isb_token_value *logit_bias;
} parsed_request;

/* Release `out` whether or not this succeeds. */
bool parse_request(const request_context *context, json_t *object, parsed_request *out,
                   isb_error *err);
void release_request(parsed_request *parsed);

#endif
