/* Decides which tokens run in each step. It deals in counts and page numbers, and needs no model.
 *
 * Jobs are served in the order they came. When pages run out, the youngest running job gives up
 * its pages and waits to be computed again. The oldest therefore always gets on.
 *
 * With recurrent layers a running job also holds a slot, and a remembered prefix is of use only up
 * to a snapshot of its state. One is taken where a prompt's last whole page ends, and where a
 * prompt parts from a remembered one. Pages are counted even if no layer fills them. */
#ifndef ISB_ENGINE_SCHEDULER_H
#define ISB_ENGINE_SCHEDULER_H

#include "engine/slots.h"

#include <sys/queue.h>

typedef struct isb_job {
    /* Kept up to date by the owner, between steps. */
    const int32_t *tokens;
    int32_t n_tokens;    /* to be run through the model; at most what the whole cache holds */
    int32_t first_logit; /* the first position whose logits are still wanted; below n_tokens */
    int32_t *pages;      /* room for all its tokens */

    /* The scheduler's. */
    TAILQ_ENTRY(isb_job) link;
    bool running;
    bool started; /* has run before */
    int32_t n_pages;
    int32_t n_computed; /* counts the planned step too */
    int32_t n_cached;   /* tokens that the prefix cache gave it at its first start */
    int32_t n_prefix_pages;
    isb_prefix prefix; /* of those pages */
    int32_t slot;
    int32_t snapshot_at[2]; /* positions, ascending; 0: none */
} isb_job;

TAILQ_HEAD(isb_job_queue, isb_job);

/* Tokens `start` to `start + n_tokens` of a job. */
typedef struct isb_piece {
    isb_job *job;
    int32_t start;
    int32_t n_tokens;
    /* Slots to copy the job's state from before the step, in the pieces' order, and to after it. */
    int32_t restore_from, save_to;
} isb_piece;

typedef struct isb_scheduler {
    isb_page_pool pool;
    isb_slot_pool slots;
    bool prefix_cache;
    isb_engine_stats *stats; /* gives max_batch and max_step_tokens, and takes the counts */
    struct isb_job_queue running, waiting;
} isb_scheduler;

/* The pools are set up by the caller. The scheduler must not move afterwards. */
void isb_scheduler_init(isb_scheduler *scheduler, bool prefix_cache, isb_engine_stats *stats);

void isb_scheduler_add(isb_scheduler *scheduler, isb_job *job);
void isb_scheduler_remove(isb_scheduler *scheduler, isb_job *job);

/* Plans a step into `pieces`, which has room for max_batch, and returns how many there are: at
 * least one if there is any job. The step counts as done, and its full pages as remembered. */
int32_t isb_scheduler_plan(isb_scheduler *scheduler, isb_piece *pieces);

#endif
