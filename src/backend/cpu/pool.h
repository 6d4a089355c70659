/* Threads that share out numbered tasks. Whoever is free takes the next one, so a thread that the
 * system has set aside holds up the others only if it is in the middle of a task. */
#ifndef ISB_BACKEND_CPU_POOL_H
#define ISB_BACKEND_CPU_POOL_H

#include "base/error.h"

typedef struct isb_pool isb_pool;

/* `thread` is below the pool's size, and no two tasks run with the same one at once. */
typedef void isb_task_fn(const void *job, int32_t task, int32_t thread);

/* The caller of isb_pool_run counts as one of the threads. */
isb_status isb_pool_create(int32_t n_threads, isb_pool **out, isb_error *err);
void isb_pool_destroy(isb_pool *pool);

/* Threads do not survive fork: in a child, this starts new ones. Call it before a run of work. */
void isb_pool_revive(isb_pool *pool);

/* Starts the tasks in order, in the mode of float_mode.h, and returns when all have ended. */
void isb_pool_run(isb_pool *pool, isb_task_fn *run, const void *job, int32_t n_tasks);

/* Where share `index` begins when `n_items` are cut into `n_shares` as evenly as can be. */
static inline int32_t isb_share_start(int32_t n_items, int32_t n_shares, int32_t index)
{
    return (int32_t)((int64_t)n_items * index / n_shares);
}

#endif
