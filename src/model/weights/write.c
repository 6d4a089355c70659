/* Writing many weights, on as many threads as the device can take. Each weight has its own
 * memory and hash, so who writes which changes nothing. */
#include "base/memory.h"
#include "model/weights/load.h"

#include <pthread.h>
#include <signal.h>
#include <stdlib.h>

enum {
    MAX_WRITERS = 64,
    /* Neighbours that share a huge page would each clear one, so a writer takes several. */
    RUN_BYTES = 8 << 20,
};

typedef struct backlog {
    const isb_weights *weights;
    isb_sources sources;
    pthread_mutex_t lock;
    isb_weight *next; /* NULL once all are taken, or writing has failed */
    uint64_t n_taken_bytes, n_written_bytes;
    /* Of several failures, that of the earliest run is reported, as with one writer. */
    isb_error failure;
    uint64_t failed_at;
} backlog;

typedef struct run {
    isb_weight *first, *end;
    uint64_t first_byte, n_bytes;
} run;

static run take_run(backlog *work)
{
    pthread_mutex_lock(&work->lock);
    run taken = {work->next, work->next, work->n_taken_bytes, 0};
    for (; taken.end && taken.n_bytes < RUN_BYTES; taken.end = taken.end->next)
        taken.n_bytes += isb_weight_bytes(taken.end, work->weights->device);
    work->next = taken.end;
    work->n_taken_bytes += taken.n_bytes;
    pthread_mutex_unlock(&work->lock);
    return taken;
}

static void record_failure(backlog *work, const run *taken, const isb_error *failure)
{
    pthread_mutex_lock(&work->lock);
    if (work->failure.status == ISB_OK || taken->first_byte < work->failed_at) {
        work->failure = *failure;
        work->failed_at = taken->first_byte;
    }
    work->next = NULL;
    pthread_mutex_unlock(&work->lock);
}

static isb_status write_run(backlog *work, const run *taken, isb_loader *loader,
                            isb_progress progress, isb_error *err)
{
    for (isb_weight *weight = taken->first; weight != taken->end; weight = weight->next) {
        if (!work->sources.find && isb_weight_is_rounded_by_host(weight, loader->device))
            ISB_TRY(isb_loader_make(loader, weight, err));
        for (int32_t part = 0; work->sources.find && part < weight->n_parts; part++) {
            isb_source from = work->sources.find(work->sources.context, weight, part);
            if (from.tensor)
                ISB_TRY(isb_loader_write(loader, weight, part, from, err));
        }
        pthread_mutex_lock(&work->lock);
        uint64_t n_written = work->n_written_bytes += isb_weight_bytes(weight, loader->device);
        pthread_mutex_unlock(&work->lock);
        if (n_written < work->weights->n_bytes)
            ISB_TRY(isb_weights_report(work->weights, progress, n_written, err));
    }
    return ISB_OK;
}

static void write_runs(backlog *work, isb_progress progress)
{
    isb_loader loader = {.device = work->weights->device};
    isb_error failure;
    for (run taken; (taken = take_run(work)).first;)
        if (write_run(work, &taken, &loader, progress, &failure) != ISB_OK)
            record_failure(work, &taken, &failure);
    isb_host_buffer_release(&loader.piece, loader.device);
}

/* Only the caller's thread reports progress. */
static void *help(void *work)
{
    write_runs(work, (isb_progress){0});
    return NULL;
}

/* Returns how many started. The program's signals belong to its own threads. */
static size_t start_helpers(backlog *work, pthread_t helpers[MAX_WRITERS])
{
    size_t n_writers = ISB_MIN((size_t)work->weights->device->n_matrix_writers, MAX_WRITERS);
    n_writers = ISB_MIN(n_writers, work->sources.n_bytes / RUN_BYTES);
    sigset_t all;
    sigset_t callers;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &callers);
    size_t count = 0;
    while (count + 1 < n_writers && pthread_create(&helpers[count], NULL, help, work) == 0)
        count++;
    pthread_sigmask(SIG_SETMASK, &callers, NULL);
    return count;
}

isb_status isb_weights_write(isb_weights *weights, isb_sources sources, isb_progress progress,
                             isb_error *err)
{
    backlog work = {.weights = weights,
                    .sources = sources,
                    .lock = PTHREAD_MUTEX_INITIALIZER,
                    .next = weights->first};
    pthread_t helpers[MAX_WRITERS];
    size_t n_helpers = start_helpers(&work, helpers);
    write_runs(&work, progress);
    while (n_helpers > 0)
        pthread_join(helpers[--n_helpers], NULL);
    if (work.failure.status != ISB_OK)
        return isb_fail(err, work.failure.status, "%s", work.failure.message);
    return isb_weights_report(weights, progress, weights->n_bytes, err);
}
