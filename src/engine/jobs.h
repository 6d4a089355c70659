/* The jobs that the scheduler knows, by id and by group, and what each holds. */
#ifndef ISB_ENGINE_JOBS_H
#define ISB_ENGINE_JOBS_H

#include "engine/slots.h"
#include "engine/windows.h"

#include <sys/queue.h>

/* How a job shares scores with others: see scores.h. */
typedef struct isb_job_scoring {
    /* The owner's. From first_logit up to raw_end, positions only score the next token, raw. */
    int32_t raw_end;
    int32_t n_top;
    bool wants_digests;

    int32_t next_inherited, inherited_end;   /* positions */
    int32_t first_kept_page, kept_pages_end; /* among the job's pages */
} isb_job_scoring;

typedef struct isb_job {
    /* Kept up to date by the owner, between steps. */
    const int32_t *tokens;
    int32_t n_tokens;    /* to be run through the model; at most what the whole cache holds */
    int32_t first_logit; /* the first position whose logits are still wanted; below n_tokens */
    int32_t *pages;      /* room for all its tokens */

    /* 0, or while a step is planned ahead: what stands for its last token, which is still being
     * drawn. See isb_step_token. */
    int32_t awaited_token;

    isb_window_table window; /* the owner gives it `pages` */
    isb_job_scoring scoring;

    /* The scheduler's. */
    TAILQ_ENTRY(isb_job) link;
    uint64_t id; /* rises with the order of arrival */
    struct isb_group_queue *group;
    isb_salt *salt;
    bool running; /* holds pages, though a full batch may leave it out of a step */
    bool started; /* has run before */
    bool was_preempted;
    int32_t n_pages;
    int32_t n_computed; /* counts the planned step too */
    int32_t n_cached;   /* tokens that the prefix cache gave it at its first start */
    int32_t n_prefix_pages;
    isb_prefix prefix; /* of those pages */
    int32_t slot;
    int32_t snapshot_at[2];         /* positions, ascending; 0: none */
    uint64_t start_step, last_step; /* of its latest start, and of its latest piece */
    int64_t turn_end;               /* with this much computed, its latest start has paid off */
    struct isb_job *next_victim;
} isb_job;

TAILQ_HEAD(isb_job_queue, isb_job);

typedef struct isb_group_queue {
    uint64_t id;
    TAILQ_ENTRY(isb_group_queue) link;
    struct isb_job_queue running, waiting; /* oldest first; the running are the older */
    int32_t n_running;
    int64_t n_pages;        /* of its jobs, however many share them */
    uint64_t waiting_since; /* the step at which it arrived, or a job of it last stopped */

    /* While a step is planned. */
    STAILQ_ENTRY(isb_group_queue) round_link;
    isb_job *next_job;      /* its first running job that has no piece yet */
    struct isb_piece *cut;  /* its piece that ran out of tokens, or NULL */
    int32_t n_spare_tokens; /* of its share */
} isb_group_queue;

TAILQ_HEAD(isb_group_list, isb_group_queue);

typedef struct isb_jobs {
    isb_page_pool pool;
    isb_windows windows;
    isb_slot_pool slots;
    struct isb_group_list groups; /* the one that was served longest ago is first */
    void *groups_by_id, *jobs_by_id;
    size_t n_groups, n_jobs;
    int32_t n_running;
    uint64_t n_preemptions;
} isb_jobs;

static inline int32_t isb_pages_for(const isb_jobs *jobs, int32_t n_tokens)
{
    return (n_tokens + jobs->pool.page_tokens - 1) / jobs->pool.page_tokens;
}

/* Queues a job, whose id is set. False if memory runs out. */
bool isb_jobs_add(isb_jobs *jobs, isb_job *job, uint64_t group_id, isb_string salt);
void isb_jobs_remove(isb_jobs *jobs, isb_job *job);

/* Empties the prefix cache. No job may be running. */
void isb_jobs_forget_prefixes(isb_jobs *jobs);

/* NULL if there is none. */
isb_job *isb_jobs_find(const isb_jobs *jobs, uint64_t id);
isb_job *isb_jobs_first(const isb_jobs *jobs);

/* Starts a group's first waiting job, which has its slot, lists `n_shared` pages to hold and has
 * chosen its window's. */
void isb_jobs_start(isb_jobs *jobs, isb_job *job, int32_t n_shared);
/* Gives a running job pages for `n_tokens`, and no more. They must be available. */
void isb_jobs_fit_pages(isb_jobs *jobs, isb_job *job, int32_t n_tokens);
/* Takes all that a group's youngest running job holds. It waits to be computed again. */
void isb_jobs_preempt(isb_jobs *jobs, isb_job *job);

#endif
