#include "backend/cpu/pool.h"

#include "backend/cpu/float_mode.h"
#include "backend/cpu/system.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdalign.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
    APART_BYTES = 128
};

/* A waiting thread spins, offers its core to others, and spins again. In the end it sleeps. */
typedef struct patience {
    int32_t n_spins;
    int32_t n_yields;
} patience;

/* A millisecond or two, which outlasts the gap between steps. */
static const patience idle_worker = {256, 100};
/* Everything waits for the caller, and a yield could cost it another process's whole time slice. */
static const patience waiting_caller = {8192, 0};
/* With more threads than cores, the one that is waited for may need this very core. */
static const patience crowded_thread = {1, 100};

/* A number that threads can wait on. */
typedef struct counter {
    alignas(APART_BYTES) atomic_int value;
    atomic_int n_sleepers;
    pthread_mutex_t lock;
    pthread_cond_t became_positive;
} counter;

typedef struct worker {
    isb_pool *pool;
    pthread_t thread;
} worker;

struct isb_pool {
    counter unclaimed; /* tasks that nobody has taken; zero or less when there are none */
    counter finished;  /* starts at 1 - n_tasks, so that the last task makes it positive */

    /* Only the holder of an unfinished task may read these. A NULL `run` ends its thread. */
    alignas(APART_BYTES) isb_task_fn *run;
    const void *job;
    int32_t n_tasks;

    alignas(APART_BYTES) bool crowded;
    int32_t n_threads;
    int32_t n_workers;
    pid_t process;
    worker workers[];
};

static void relax(void)
{
#ifdef __x86_64__
    __builtin_ia32_pause();
#else
    __asm__ volatile("isb");
#endif
}

static void await_positive(counter *count, patience limits)
{
    for (int32_t round = 0; round <= limits.n_yields; round++) {
        if (round > 0)
            sched_yield();
        for (int32_t spin = 0; spin < limits.n_spins; spin++) {
            if (atomic_load(&count->value) > 0)
                return;
            relax();
        }
    }
    pthread_mutex_lock(&count->lock);
    atomic_fetch_add(&count->n_sleepers, 1);
    while (atomic_load(&count->value) <= 0)
        pthread_cond_wait(&count->became_positive, &count->lock);
    atomic_fetch_sub(&count->n_sleepers, 1);
    pthread_mutex_unlock(&count->lock);
}

static void wake_sleepers(counter *count)
{
    if (atomic_load(&count->n_sleepers) == 0)
        return;
    pthread_mutex_lock(&count->lock);
    pthread_cond_broadcast(&count->became_positive);
    pthread_mutex_unlock(&count->lock);
}

/* Runs tasks until none is left. Returns false if told to end. */
static bool take_tasks(isb_pool *pool, int32_t thread)
{
    for (int left; (left = atomic_fetch_sub(&pool->unclaimed.value, 1)) > 0;) {
        if (!pool->run)
            return false;
        pool->run(pool->job, pool->n_tasks - left, thread);
        if (atomic_fetch_add(&pool->finished.value, 1) == 0)
            wake_sleepers(&pool->finished);
    }
    return true;
}

static void *work(void *argument)
{
    worker *self = argument;
    isb_pool *pool = self->pool;
    isb_float_mode_swap(ISB_FLUSHING_MODE);
    do
        await_positive(&pool->unclaimed, pool->crowded ? crowded_thread : idle_worker);
    while (take_tasks(pool, (int32_t)(self - pool->workers) + 1));
    return NULL;
}

static void publish(isb_pool *pool, isb_task_fn *run, const void *job, int32_t n_tasks)
{
    pool->run = run;
    pool->job = job;
    pool->n_tasks = n_tasks;
    atomic_store_explicit(&pool->finished.value, 1 - n_tasks, memory_order_relaxed);
    atomic_store(&pool->unclaimed.value, n_tasks);
    wake_sleepers(&pool->unclaimed);
}

/* Returns 0 or an errno. The pool works with however many threads did start. */
static int start_workers(isb_pool *pool)
{
    pool->unclaimed = pool->finished =
        (counter){.lock = PTHREAD_MUTEX_INITIALIZER, .became_positive = PTHREAD_COND_INITIALIZER};
    pool->process = getpid();
    pool->n_workers = 0;

    /* The program's signals belong to its own threads. */
    sigset_t all;
    sigset_t callers;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &callers);
    int failure = 0;
    while (!failure && pool->n_workers < pool->n_threads - 1) {
        worker *next = &pool->workers[pool->n_workers];
        next->pool = pool;
        failure = pthread_create(&next->thread, NULL, work, next);
        pool->n_workers += !failure;
    }
    pthread_sigmask(SIG_SETMASK, &callers, NULL);
    return failure;
}

isb_status isb_pool_create(int32_t n_threads, isb_pool **out, isb_error *err)
{
    *out = NULL;
    void *memory;
    if (posix_memalign(&memory, APART_BYTES, sizeof(isb_pool) + (size_t)n_threads * sizeof(worker)))
        return isb_fail_memory(err);
    isb_pool *pool = memory;
    pool->n_threads = n_threads;
    pool->crowded = n_threads > isb_system_cores("");
    int failure = start_workers(pool);
    if (failure) {
        isb_pool_destroy(pool);
        return isb_fail(err, ISB_NO_MEMORY, "cannot start %d threads: %s", n_threads,
                        strerror(failure));
    }
    *out = pool;
    return ISB_OK;
}

void isb_pool_destroy(isb_pool *pool)
{
    if (pool && pool->process == getpid()) {
        publish(pool, NULL, NULL, pool->n_workers);
        for (int32_t i = 0; i < pool->n_workers; i++)
            pthread_join(pool->workers[i].thread, NULL);
    }
    free(pool);
}

void isb_pool_revive(isb_pool *pool)
{
    if (pool->process != getpid())
        start_workers(pool);
}

void isb_pool_run(isb_pool *pool, isb_task_fn *run, const void *job, int32_t n_tasks)
{
    isb_float_mode callers = isb_float_mode_swap(ISB_FLUSHING_MODE);
    if (n_tasks > 1 && pool->n_workers > 0) {
        publish(pool, run, job, n_tasks);
        take_tasks(pool, 0);
        await_positive(&pool->finished, pool->crowded ? crowded_thread : waiting_caller);
    } else {
        for (int32_t task = 0; task < n_tasks; task++)
            run(job, task, 0);
    }
    isb_float_mode_swap(callers);
}
