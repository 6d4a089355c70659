/* One request with a body. It goes by mail from the network's thread to a reader, to the stepper
 * and back; meanwhile the stepper mails its updates to the network's thread, which makes the
 * answer. */
#ifndef ISB_APP_SERVER_CALL_H
#define ISB_APP_SERVER_CALL_H

#include "answers/message.h"
#include "app/openai/openai.h"
#include "app/server/budget.h"
#include "app/server/mailbox.h"
#include "app/server/order.h"
#include "requests/request.h"

#include <stdatomic.h>

enum {
    /* Log-probabilities, with those of the likeliest tokens, in one piece of an answer. */
    MAX_LOGPROBS = 500000,
    FINGERPRINT_BYTES = 64,
};

/* What all calls share, and none changes. */
typedef struct served_model {
    const char *name;
    int32_t vocab_size, context_tokens; /* copies, since an update rewrites the model's info */
    request_context requests;
} served_model;

typedef struct choice {
    struct call *call;
    const parsed_request *prompt;

    /* The stepper's. */
    uint64_t id; /* 0 when it is not in the engine */
    size_t n_sent_tokens, n_sent_bytes, n_logprobs;
    bool has_ended; /* its last update has been mailed */

    /* The network's thread's. */
    bool has_begun;
    isb_finish finish;
    isb_answer_parser *parser; /* of a chat */
    answer_progress told;
    size_t n_characters;
    char unfinished[4]; /* the start of a character, for text_offset */
    size_t n_unfinished_bytes;
} choice;

typedef struct call {
    letter letter;
    const served_model *model;
    endpoint endpoint; /* 0 for an order */
    atomic_bool abandoned;
    refusal refusal; /* not the network's thread's until the call is back */

    struct {
        unsigned char owner[32];    /* see caller */
        unsigned char identity[32]; /* set by the reader */
    } salt;

    /* Set by the reader. */
    char *body, *query; /* only an order has a query */
    size_t body_bytes;
    openai_request asked;
    order order;
    parsed_request *prompts;
    choice *choices;
    size_t n_prompts, n_choices;
    json_t *reply; /* if the engine is not needed */

    /* The stepper's. */
    struct call *next_in_lane;
    size_t first_choice, n_unsubmitted, n_in_engine, n_logprobs;
    bool has_mailed, has_started_over;
    char fingerprint[FINGERPRINT_BYTES]; /* of the weights behind its updates */

    /* The network's thread's. */
    struct connection *connection; /* NULL once abandoned */
    holding held;
    size_t answer_bytes; /* the part of that which is not for the body */
    bool is_streaming;
    char id[40];
    int64_t created;
    json_t *finished_choices;
    size_t n_completion_tokens, n_cached_tokens, n_events;
} call;

/* What a choice has gained. It is one block of memory. */
typedef struct update {
    letter letter;
    choice *choice;
    bool starts_over; /* it holds nothing, and voids the earlier updates of all the choices */
    isb_finish finish;
    size_t n_cached_tokens;
    size_t n_tokens, n_scored; /* the first n_scored tokens are the prompt's, from its second */
    int32_t n_top;
    int32_t stop_index, stop_token;
    int32_t *token_ids;
    float *logprobs;
    isb_token_value *top;
    isb_string text;
} update;

served_model describe_served(const char *name, request_context requests);

/* Turns the body into choices, an order, a reply or a refusal. */
void read_call(call *asked);

/* Whether its answer has the prompt's scores once, beside the choices. */
static inline bool scores_prompt_once(const call *asked)
{
    return asked->endpoint == CHAT || asked->endpoint == TOKENS_OF_TOKENS;
}

void destroy_call(call *done);

#endif
