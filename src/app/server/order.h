/* What a trainer asks of the server, by vLLM's routes. */
#ifndef ISB_APP_SERVER_ORDER_H
#define ISB_APP_SERVER_ORDER_H

#include "app/openai/refusal.h"

typedef enum order_kind {
    NO_ORDER,
    PAUSE,
    RESUME,
    SLEEP,
    WAKE,
    RESET_CACHE,
    UPDATE_WEIGHTS,
    CALL_METHOD, /* an update, as /collective_rpc spells it */
} order_kind;

/* What becomes of the requests in flight. */
typedef enum pause_mode {
    ABORT,
    WAIT,
    KEEP,
} pause_mode;

typedef struct order {
    order_kind kind;
    pause_mode mode;
    bool clears_cache, resets_running, discards_weights, wakes_cache;
    json_t *folder; /* a string, or NULL */
} order;

/* Fills an order that has its kind. `query` is the URL's, and `body` an object or NULL. */
bool read_order(order *given, const char *query, json_t *body, refusal *why);

#endif
