/* From the body of an OpenAI request to requests in the command line's form. */
#ifndef ISB_SERVER_OPENAI_H
#define ISB_SERVER_OPENAI_H

#include "refusal.h"

enum {
    MAX_CHOICES = 1024, /* prompts times n */
};

typedef enum endpoint {
    CHAT = 1,
    COMPLETIONS = 2,
    TOKENS_OF_TEXT = 4,
    TEXT_OF_TOKENS = 8,
} endpoint;

typedef struct openai_request {
    json_t *requests; /* one for each prompt */
    json_t *model;    /* NULL, or the string that names it */
    bool stream, include_usage, echo, logprobs, return_token_ids, has_tools;
    bool only_scores; /* max_tokens is 0, which the requests cannot say */
    bool adds_no_special_tokens;
    /* Of user, safety_identifier, prompt_cache_key and cache_salt: equal only if all four are. */
    unsigned char identity_hash[32];
} openai_request;

/* `defaults` are the command line's. Release `out` whether or not this succeeds. */
bool translate_openai(endpoint to, json_t *body, const json_t *defaults, openai_request *out,
                      refusal *why);
void release_openai(openai_request *translated);

#endif
