/* From a request's JSON object to an isb_request: the one reader behind every door. */
#ifndef ISB_REQUESTS_REQUEST_H
#define ISB_REQUESTS_REQUEST_H

#include "answers/parser.h"
#include "requests/settings.h"

typedef struct request_context {
    const isb_model *model;         /* NULL when only tokenizing */
    const isb_tokenizer *tokenizer; /* NULL if the model has none */
    const json_t *defaults;         /* NULL, or checked settings for what a request leaves out */
    const char *date;
    bool chat; /* a `prompt` is a user's message */
    bool takes_completion;
    bool digests;
} request_context;

/* Whether a request cannot be served without a tokenizer. */
bool holds_text(const json_t *object);

typedef struct parsed_request {
    isb_request request; /* its prompt includes any completion */
    size_t n_prompt_tokens;
    int32_t n_samples;
    int32_t n_completion_top, n_prompt_top; /* as in isb_parsed_request */
    char date[ISB_DATE_BYTES]; /* the day that the chat template was given, if it asked */
    chat_format answers;

    /* What `request` points to. */
    json_t *settings;
    int32_t *token_ids, *stop_token_ids, *allowed_token_ids, *shown_token_ids;
    isb_token_list *bad_words;
    isb_string *stop;
    isb_token_value *logit_bias;
    isb_rule *rule;
    char *rule_json; /* from which it was compiled */
} parsed_request;

/* Release `out` whether or not these three succeed. This one leaves an absent seed negative. */
bool read_request(const request_context *context, json_t *object, parsed_request *out,
                  isb_error *err);

/* The same with a fresh seed where there is none, since all n samples must share it. */
bool parse_request(const request_context *context, json_t *object, parsed_request *out,
                   isb_error *err);

/* Reads only the prompt of `object`, and borrows the rest from `first`. A seed that nobody gave is
 * drawn anew: with one seed, similar prompts would get similar samples. */
bool parse_sibling(const request_context *context, const parsed_request *first, json_t *object,
                   parsed_request *out, isb_error *err);

void release_request(parsed_request *parsed);

#endif
