/* The server's figures, in Prometheus's text format. */
#ifndef ISB_APP_SERVER_METRICS_H
#define ISB_APP_SERVER_METRICS_H

#include "requests/failure.h"

#include <event2/buffer.h>

enum {
    MAX_STATUS = 600,
    N_DURATION_BUCKETS = 10,
};

typedef struct metrics {
    uint64_t n_answers[MAX_STATUS];
    uint64_t n_abandoned, n_prompt_tokens;
    uint64_t n_within[N_DURATION_BUCKETS];
    double total_seconds;
} metrics;

void count_completion(metrics *counts, size_t n_prompt_tokens, double seconds);
void write_metrics(struct evbuffer *out, const metrics *counts, const isb_engine_stats *engine,
                   int32_t n_connections);

#endif
