/* The threads behind the network's: readers, which parse and tokenize, and the stepper, which alone
 * touches the engine. None of them ever waits for a client. */
#ifndef ISB_APP_SERVER_WORKERS_H
#define ISB_APP_SERVER_WORKERS_H

#include "app/server/lanes.h"

enum {
    /* Two each for large bodies, for those with a rule to compile, and for the rest, which the
     * first two kinds therefore never hold up. */
    N_READERS = 6,
};

typedef struct engine_report {
    isb_engine_stats stats;
    bool device_failed; /* in the last step */
    bool is_paused, is_sleeping;
    char fingerprint[FINGERPRINT_BYTES];
} engine_report;

/* What the stepper needs to update the weights, and to make an engine after a sleep. */
typedef struct engine_source {
    isb_model *model, *draft_model;
    const isb_model_options *loading;
    const isb_engine_options *limits;
    int64_t share_bytes; /* 0, or what the model's weights and its cache may take together */
} engine_source;

typedef struct workers {
    engine_source source;
    pthread_rwlock_t model_lock; /* no reader may use the model during an update */

    /* The stepper's. */
    lanes calls;
    letters orders, held;
    bool is_paused, is_stopping, device_failed;

    letter last_call; /* tells the stepper that the server is shutting down */
    mailbox small_bodies, large_bodies, rule_bodies, to_stepper, to_network;
    pthread_t readers[N_READERS], stepper;
    size_t n_readers;
    bool has_stepper;
    pthread_mutex_t report_lock;
    engine_report report;
} workers;

/* Stop them whether or not this succeeds. */
bool start_workers(workers *team, engine_source source, uint64_t max_queue, isb_error *err);

/* Ends any pause, so that no call waits for an order that can no longer come. Call it once. */
void announce_stop(workers *team);

/* Waits until every call is in to_network. */
void stop_workers(workers *team);

/* Hands over a call that has its body. */
void post_call(workers *team, call *asked);

/* For the stepper. With `outgoing` NULL, the step's results are dropped. */
void step_engine(workers *team, letters *outgoing);

engine_report read_report(workers *team);

#endif
