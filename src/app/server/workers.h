/* The threads behind the network's: readers, which parse and tokenize, and the stepper, which alone
 * touches the engine. None of them ever waits for a client. */
#ifndef ISB_APP_SERVER_WORKERS_H
#define ISB_APP_SERVER_WORKERS_H

#include "app/server/lanes.h"

enum {
    /* Half of them take only small bodies, which large ones therefore never hold up. */
    N_READERS = 4,
};

typedef struct engine_report {
    isb_engine_stats stats;
    bool device_failed; /* in the last step */
} engine_report;

typedef struct workers {
    isb_engine *engine;
    lanes calls;
    mailbox small_bodies, large_bodies, to_stepper, to_network;
    pthread_t readers[N_READERS], stepper;
    size_t n_readers;
    bool has_stepper;
    pthread_mutex_t report_lock;
    engine_report report;
} workers;

/* Stop them whether or not this succeeds. */
bool start_workers(workers *team, isb_engine *engine, uint64_t max_queue, isb_error *err);

/* Waits until every call is in to_network. */
void stop_workers(workers *team);

/* Hands over a call that has its body. */
void post_call(workers *team, call *asked);

engine_report read_report(workers *team);

#endif
