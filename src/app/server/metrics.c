#include "app/server/metrics.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <string.h>

static const double bucket_seconds[N_DURATION_BUCKETS] = {0.1, 0.25, 0.5, 1,   2.5,
                                                          5,   15,   60,  300, INFINITY};

void count_completion(metrics *counts, size_t n_prompt_tokens, double seconds)
{
    counts->n_prompt_tokens += n_prompt_tokens;
    counts->total_seconds += seconds;
    for (size_t i = 0; i < N_DURATION_BUCKETS; i++)
        counts->n_within[i] += seconds <= bucket_seconds[i];
}

static void declare(struct evbuffer *out, const char *name, const char *type, const char *help)
{
    evbuffer_add_printf(out, "# HELP isobatch_%s %s\n# TYPE isobatch_%s %s\n", name, help, name,
                        type);
}

static void write_durations(struct evbuffer *out, const metrics *counts)
{
    static const char name[] = "completion_seconds";
    declare(out, name, "histogram", "From a completion's request to the end of its answer.");
    for (size_t i = 0; i < N_DURATION_BUCKETS; i++) {
        char bound[16] = "+Inf";
        if (isfinite(bucket_seconds[i]))
            snprintf(bound, sizeof bound, "%g", bucket_seconds[i]);
        evbuffer_add_printf(out, "isobatch_%s_bucket{le=\"%s\"} %" PRIu64 "\n", name, bound,
                            counts->n_within[i]);
    }
    evbuffer_add_printf(out, "isobatch_%s_sum %f\nisobatch_%s_count %" PRIu64 "\n", name,
                        counts->total_seconds, name, counts->n_within[N_DURATION_BUCKETS - 1]);
}

void write_metrics(struct evbuffer *out, const metrics *counts, const isb_engine_stats *engine,
                   int32_t n_connections)
{
    const struct {
        const char *name;
        uint64_t value;
        const char *help;
    } figures[] = {
        {"connections", (uint64_t)n_connections, "Open connections."},
        {"sequences_running", engine->n_running, "Sequences in the batch."},
        {"sequences_waiting", engine->n_waiting, "Sequences in the queue."},
        {"cache_tokens", (uint64_t)engine->cache_tokens, "Room in the cache."},
        {"cache_tokens_held", engine->cache_tokens_held,
         "Of running sequences and cached prefixes."},
        {"abandoned_total", counts->n_abandoned, "Requests whose clients left or were dropped."},
        {"prompt_tokens_total", counts->n_prompt_tokens, "Prompt tokens of answered requests."},
        {"cached_tokens_total", engine->n_prefix_hit_tokens, "Tokens found in the prefix cache."},
        {"generated_tokens_total", engine->n_generated_tokens, "Tokens generated."},
        {"drafted_tokens_total", engine->n_drafted_tokens, "Guessed tokens that steps checked."},
        {"accepted_tokens_total", engine->n_accepted_tokens, "Guessed tokens that were right."},
        {"steps_total", engine->n_steps, "Runs of the model."},
        {"preemptions_total", engine->n_preemptions, "Sequences that gave up their cache."},
    };
    for (size_t i = 0; i < COUNT(figures); i++) {
        declare(out, figures[i].name, strstr(figures[i].name, "_total") ? "counter" : "gauge",
                figures[i].help);
        evbuffer_add_printf(out, "isobatch_%s %" PRIu64 "\n", figures[i].name, figures[i].value);
    }
    declare(out, "answers_total", "counter", "Answers by HTTP status.");
    for (int status = 0; status < MAX_STATUS; status++)
        if (counts->n_answers[status])
            evbuffer_add_printf(out, "isobatch_answers_total{status=\"%d\"} %" PRIu64 "\n", status,
                                counts->n_answers[status]);
    write_durations(out, counts);
}
