/* One request of OpenAI's API and the making of its answer, for the server and for batch files. */
#ifndef ISB_APP_OPENAI_EXCHANGE_H
#define ISB_APP_OPENAI_EXCHANGE_H

#include "answers/message.h"
#include "app/openai/openai.h"

enum {
    /* Log-probabilities, with those of the likeliest tokens, in one piece of an answer. */
    MAX_LOGPROBS = 500000,
    FINGERPRINT_BYTES = 64,
};

/* What all exchanges share, and none changes. */
typedef struct served_model {
    const char *name;
    int32_t vocab_size, context_tokens; /* copies, since an update rewrites the model's info */
    request_context requests;
} served_model;

typedef struct choice {
    struct exchange *exchange;
    const parsed_request *prompt;

    /* Of the thread that steps the engine. */
    uint64_t id; /* 0 when it is not in the engine */
    size_t n_sent_tokens, n_sent_bytes, n_logprobs;
    bool has_ended; /* its last update has been made */

    /* Of the thread that makes the answer. */
    bool has_begun;
    isb_finish finish;
    isb_answer_parser *parser; /* of a chat */
    answer_progress told;
    size_t n_characters;
    char unfinished[4]; /* the start of a character, for text_offset */
    size_t n_unfinished_bytes;
} choice;

typedef struct exchange {
    const served_model *model;
    endpoint endpoint;
    openai_request asked;
    refusal refusal;

    /* Set by prepare_exchange. There are no choices unless the endpoint generates. */
    parsed_request *prompts;
    choice *choices;
    size_t n_prompts, n_choices;

    /* For the answer. */
    char id[40];
    int64_t created;
    char fingerprint[FINGERPRINT_BYTES]; /* of the weights behind its updates */
    json_t *finished_choices;
    size_t n_completion_tokens, n_cached_tokens, n_events;
} exchange;

/* What a choice has gained. */
typedef struct update {
    choice *choice;
    isb_finish finish;
    size_t n_cached_tokens;
    size_t n_tokens, n_scored; /* the first n_scored tokens are the prompt's, from its second */
    int32_t n_top;
    int32_t stop_index, stop_token;
    const int32_t *token_ids;
    const float *logprobs;
    const isb_token_value *top;
    isb_string text;
} update;

served_model describe_served(const char *name, request_context requests);

/* Gives it an id of its endpoint's form. */
void name_exchange(exchange *asked, const uint32_t unique[3]);

/* Reads the prompts of what translate_openai has given, and makes their choices; or refuses. */
bool prepare_exchange(exchange *asked);
void release_exchange(exchange *done);

/* Whether its answer has the prompt's scores once, beside the choices. */
static inline bool scores_prompt_once(const exchange *asked)
{
    return asked->endpoint == CHAT || asked->endpoint == TOKENS_OF_TOKENS;
}

/* For the engine. Its `user` is the choice. */
isb_request request_of_choice(choice *one);

/* What such a request's result has gained since its last update. It points into the result. */
update next_update(const isb_result *result);

/* For a result that has failed. Gives false. */
bool refuse_result(isb_engine *engine, const isb_result *result, refusal *why);

#endif
