#include "engine/maskers.h"

#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <unistd.h>

enum {
    MAX_THREADS = 4,
    MASKS_A_THREAD = 8,
};

typedef struct task {
    isb_guide *guide;
    isb_token_list completion;
} task;

struct isb_maskers {
    pthread_t threads[MAX_THREADS];
    size_t n_threads;
    pid_t process; /* a forked child has none of the threads */
    size_t n_added;

    pthread_mutex_t lock; /* of the rest */
    pthread_cond_t has_work, is_done;
    size_t n_started, n_begun, n_done;
    bool is_closing;
    task tasks[];
};

/* Called with the lock. */
static void make_masks(isb_maskers *maskers)
{
    while (maskers->n_begun < maskers->n_started) {
        task next = maskers->tasks[maskers->n_begun++];
        pthread_mutex_unlock(&maskers->lock);
        isb_guide_mask(next.guide, next.completion);
        pthread_mutex_lock(&maskers->lock);
        if (++maskers->n_done == maskers->n_started)
            pthread_cond_signal(&maskers->is_done);
    }
}

static void *run_thread(void *argument)
{
    isb_maskers *maskers = argument;
    pthread_mutex_lock(&maskers->lock);
    for (make_masks(maskers); !maskers->is_closing; make_masks(maskers))
        pthread_cond_wait(&maskers->has_work, &maskers->lock);
    pthread_mutex_unlock(&maskers->lock);
    return NULL;
}

isb_maskers *isb_maskers_create(int32_t max_masks)
{
    isb_maskers *maskers = calloc(1, sizeof *maskers + (size_t)max_masks * sizeof(task));
    if (maskers)
        *maskers = (isb_maskers){.process = getpid(),
                                 .lock = PTHREAD_MUTEX_INITIALIZER,
                                 .has_work = PTHREAD_COND_INITIALIZER,
                                 .is_done = PTHREAD_COND_INITIALIZER};
    return maskers;
}

void isb_maskers_destroy(isb_maskers *maskers)
{
    if (maskers && maskers->process == getpid()) {
        pthread_mutex_lock(&maskers->lock);
        maskers->is_closing = true;
        pthread_cond_broadcast(&maskers->has_work);
        pthread_mutex_unlock(&maskers->lock);
        for (size_t i = 0; i < maskers->n_threads; i++)
            pthread_join(maskers->threads[i], NULL);
    }
    free(maskers);
}

void isb_maskers_add(isb_maskers *maskers, isb_guide *guide, isb_token_list completion)
{
    maskers->tasks[maskers->n_added++] = (task){guide, completion};
}

/* Signals stay with the program's own threads. */
static void add_threads(isb_maskers *maskers, size_t n_wanted)
{
    sigset_t all;
    sigset_t callers;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &callers);
    while (maskers->n_threads < n_wanted &&
           pthread_create(&maskers->threads[maskers->n_threads], NULL, run_thread, maskers) == 0)
        maskers->n_threads++;
    pthread_sigmask(SIG_SETMASK, &callers, NULL);
}

void isb_maskers_start(isb_maskers *maskers)
{
    size_t n_wanted = ISB_MIN(ISB_CEIL_DIV(maskers->n_added, MASKS_A_THREAD), MAX_THREADS);
    if (n_wanted == 0 || maskers->process != getpid())
        return;
    if (maskers->n_threads < n_wanted)
        add_threads(maskers, n_wanted);
    pthread_mutex_lock(&maskers->lock);
    maskers->n_started = maskers->n_added;
    pthread_mutex_unlock(&maskers->lock);
    for (size_t i = 0; i < n_wanted; i++)
        pthread_cond_signal(&maskers->has_work);
}

void isb_maskers_finish(isb_maskers *maskers)
{
    maskers->n_added = 0;
    if (maskers->n_started == 0)
        return;
    pthread_mutex_lock(&maskers->lock);
    make_masks(maskers);
    while (maskers->n_done < maskers->n_started)
        pthread_cond_wait(&maskers->is_done, &maskers->lock);
    maskers->n_started = maskers->n_begun = maskers->n_done = 0;
    pthread_mutex_unlock(&maskers->lock);
}
