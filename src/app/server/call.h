/* One request with a body. It goes by mail from the network's thread to a reader, to the stepper
 * and back; meanwhile the stepper mails its updates to the network's thread, which makes the
 * answer. */
#ifndef ISB_APP_SERVER_CALL_H
#define ISB_APP_SERVER_CALL_H

#include "app/openai/exchange.h"
#include "app/server/budget.h"
#include "app/server/mailbox.h"
#include "app/server/order.h"

#include <stdatomic.h>

typedef struct call {
    letter letter;
    /* Its endpoint is 0 for an order. The reader prepares it, the stepper sets its fingerprint, and
     * its refusal is not the network's thread's until the call is back. */
    exchange api;
    atomic_bool abandoned;

    struct {
        unsigned char owner[32];    /* see caller */
        unsigned char identity[32]; /* set by the reader */
    } salt;

    /* Set by the reader. */
    char *body, *query; /* only an order has a query */
    size_t body_bytes;
    order order;
    json_t *reply; /* if the engine is not needed */

    /* The stepper's. */
    struct call *next_in_lane;
    size_t first_choice, n_unsubmitted, n_in_engine, n_logprobs;
    bool has_mailed, has_started_over;

    /* The network's thread's. */
    struct connection *connection; /* NULL once abandoned */
    holding held;
    size_t answer_bytes; /* the part of that which is not for the body */
    bool is_streaming;
} call;

static inline call *call_of(const choice *one)
{
    return (call *)((char *)one->exchange - offsetof(call, api));
}

/* It is one block of memory, with all that `news` points to. */
typedef struct mailed_update {
    letter letter;
    bool starts_over; /* it holds nothing, and voids the earlier updates of all the choices */
    update news;
} mailed_update;

/* Turns the body into choices, an order, a reply or a refusal. */
void read_call(call *asked);

void destroy_call(call *done);

#endif
