/* From the body of an OpenAI request to requests in the command line's form. */
#ifndef ISB_APP_OPENAI_OPENAI_H
#define ISB_APP_OPENAI_OPENAI_H

#include "app/openai/refusal.h"
#include "requests/request.h"

enum {
    MAX_CHOICES = 1024, /* prompts times n */
};

typedef enum endpoint {
    CHAT = 1,
    COMPLETIONS = 2,
    TOKENS_OF_TEXT = 4,
    TEXT_OF_TOKENS = 8,
    TOKENS_OF_TOKENS = 16, /* vLLM's /inference/v1/generate */
    RESPONSES = 32,
} endpoint;

typedef struct openai_request {
    json_t *requests;   /* one for each prompt; the first holds the settings of all */
    json_t *model;      /* NULL, or the string that names it */
    json_t *request_id; /* NULL, or what TOKENS_OF_TOKENS is to answer with */
    json_t *echoed;     /* NULL, or the parameters that RESPONSES repeats */
    bool stream, include_usage, echo, logprobs, return_token_ids, has_tools;
    bool only_scores; /* max_tokens is 0, which the requests cannot say */
    /* Of user, safety_identifier, prompt_cache_key and cache_salt: equal only if all four are. */
    unsigned char identity_hash[32];
} openai_request;

/* Release `out` whether or not this succeeds. */
bool translate_openai(endpoint to, json_t *body, openai_request *out, refusal *why);

/* What translate_openai does for two endpoints whose bodies have shapes of their own. */
bool translate_token_request(json_t *body, openai_request *out, refusal *why);
bool translate_responses(json_t *body, openai_request *out, refusal *why);

/* Adds to a request what its JSON cannot say: that it only scores, or that a chat or
 * TOKENS_OF_TOKENS for which nobody has set max_tokens may run to the end of the context. `model`
 * may be NULL. */
void complete_openai(endpoint to, const openai_request *asked, const isb_model *model,
                     parsed_request *parsed);
void release_openai(openai_request *translated);

#endif
