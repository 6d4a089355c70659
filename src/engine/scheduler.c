#include "engine/scheduler.h"

#include "base/memory.h"

/* A snapshot costs a copy and a cut in the prompt, so it must save at least this many tokens. */
enum {
    MIN_SNAPSHOT_GAIN = 64
};

static bool has_slots(const isb_scheduler *scheduler)
{
    return scheduler->slots.n_slots > 0;
}

void isb_scheduler_init(isb_scheduler *scheduler, bool prefix_cache, isb_engine_stats *stats)
{
    scheduler->prefix_cache = prefix_cache;
    scheduler->stats = stats;
    TAILQ_INIT(&scheduler->running);
    TAILQ_INIT(&scheduler->waiting);
}

void isb_scheduler_add(isb_scheduler *scheduler, isb_job *job)
{
    TAILQ_INSERT_TAIL(&scheduler->waiting, job, link);
    scheduler->stats->n_waiting++;
}

void isb_scheduler_remove(isb_scheduler *scheduler, isb_job *job)
{
    struct isb_job_queue *queue = job->running ? &scheduler->running : &scheduler->waiting;
    TAILQ_REMOVE(queue, job, link);
    --*(job->running ? &scheduler->stats->n_running : &scheduler->stats->n_waiting);
    if (job->running && has_slots(scheduler))
        isb_slots_drop(&scheduler->slots, job->slot);
    job->running = false;
    /* Last page first, so that a prefix outlives what follows it. */
    while (job->n_pages > 0)
        isb_pages_drop(&scheduler->pool, job->pages[--job->n_pages]);
}

static int32_t pages_needed(const isb_scheduler *scheduler, const isb_job *job)
{
    return ISB_CEIL_DIV(job->n_tokens, scheduler->pool.page_tokens);
}

static void take_pages(isb_scheduler *scheduler, isb_job *job)
{
    while (job->n_pages < pages_needed(scheduler, job))
        job->pages[job->n_pages++] = isb_pages_take(&scheduler->pool);
}

/* Preempts from the youngest on until `job` has its pages, or has been preempted itself. */
static void grow(isb_scheduler *scheduler, isb_job *job)
{
    while (pages_needed(scheduler, job) - job->n_pages > isb_pages_available(&scheduler->pool)) {
        isb_job *youngest = TAILQ_LAST(&scheduler->running, isb_job_queue);
        isb_scheduler_remove(scheduler, youngest);
        TAILQ_INSERT_HEAD(&scheduler->waiting, youngest, link);
        scheduler->stats->n_waiting++;
        scheduler->stats->n_preemptions++;
        if (youngest == job)
            return;
    }
    take_pages(scheduler, job);
}

/* How much of a waiting job the prefix cache knows, in pages. */
typedef struct match {
    int32_t n_known;
    int32_t n_usable;
    isb_prefix prefix; /* of the usable ones */
    int32_t snapshot;
} match;

/* The cache holds no logits, so positions whose logits are wanted are computed. */
static int32_t cacheable_pages(const isb_scheduler *scheduler, const isb_job *job)
{
    return scheduler->prefix_cache ? job->first_logit / scheduler->pool.page_tokens : 0;
}

/* Lists the known pages in job->pages, without holding them. */
static match match_prefix(isb_scheduler *scheduler, isb_job *job)
{
    const isb_page_pool *pool = &scheduler->pool;
    match found = {.snapshot = ISB_NO_SLOT};
    for (isb_prefix prefix = ISB_EMPTY_PREFIX; found.n_known < cacheable_pages(scheduler, job);) {
        int32_t page = isb_pages_find(pool, &prefix,
                                      job->tokens + (ptrdiff_t)found.n_known * pool->page_tokens);
        if (page == ISB_NO_PAGE)
            break;
        job->pages[found.n_known++] = page;
        int32_t snapshot = isb_slots_find(&scheduler->slots, prefix);
        if (snapshot != ISB_NO_SLOT || !has_slots(scheduler))
            found = (match){found.n_known, found.n_known, prefix, snapshot};
    }
    return found;
}

static void plan_snapshots(const isb_scheduler *scheduler, isb_job *job, int32_t n_known_pages)
{
    const int32_t n_pages[] = {n_known_pages, cacheable_pages(scheduler, job)};
    int32_t last = job->n_computed;
    for (size_t i = 0; i < ISB_COUNT(n_pages); i++) {
        int32_t position = n_pages[i] * scheduler->pool.page_tokens;
        bool pays = scheduler->slots.max_snapshots > 0 && position - last >= MIN_SNAPSHOT_GAIN;
        job->snapshot_at[i] = pays ? position : 0;
        last = pays ? position : last;
    }
}

/* Starts a waiting job if there is a slot, and pages for all the tokens it has now. */
static bool admit(isb_scheduler *scheduler, isb_job *job, int32_t *snapshot)
{
    isb_page_pool *pool = &scheduler->pool;
    match found = match_prefix(scheduler, job);
    int32_t n_to_claim = pages_needed(scheduler, job);
    for (int32_t i = 0; i < found.n_usable; i++)
        n_to_claim -= isb_pages_is_held(pool, job->pages[i]);
    /* A snapshot that this step takes is worth waiting for. */
    if (n_to_claim > isb_pages_available(pool) ||
        (found.snapshot != ISB_NO_SLOT && isb_slots_is_pending(&scheduler->slots, found.snapshot)))
        return false;
    job->slot = isb_slots_take(&scheduler->slots);
    if (job->slot == ISB_NO_SLOT && has_slots(scheduler))
        return false;

    isb_scheduler_remove(scheduler, job);
    TAILQ_INSERT_TAIL(&scheduler->running, job, link);
    scheduler->stats->n_running++;
    for (; job->n_pages < found.n_usable; job->n_pages++)
        isb_pages_hold(pool, job->pages[job->n_pages]);
    take_pages(scheduler, job);
    job->prefix = found.prefix;
    job->n_prefix_pages = found.n_usable;
    job->n_computed = found.n_usable * pool->page_tokens;
    if (!job->started)
        job->n_cached = job->n_computed;
    job->running = job->started = true;
    scheduler->stats->n_prefix_hit_tokens += (uint64_t)job->n_computed;
    plan_snapshots(scheduler, job, found.n_known);
    *snapshot = found.snapshot;
    return true;
}

/* The next position at which the job's state is to be kept, or 0. */
static int32_t next_snapshot(const isb_job *job)
{
    for (size_t i = 0; i < ISB_COUNT(job->snapshot_at); i++)
        if (job->snapshot_at[i] > job->n_computed)
            return job->snapshot_at[i];
    return 0;
}

static isb_piece advance(isb_scheduler *scheduler, isb_job *job, int32_t restore_from,
                         int32_t *budget)
{
    int32_t page_tokens = scheduler->pool.page_tokens;
    int32_t snapshot_at = next_snapshot(job);
    int32_t n_left = (snapshot_at ? snapshot_at : job->n_tokens) - job->n_computed;
    isb_piece piece = {job, job->n_computed, ISB_MIN(n_left, *budget), restore_from, ISB_NO_SLOT};
    *budget -= piece.n_tokens;
    job->n_computed += piece.n_tokens;

    /* Remembered at once, so that requests of one step share their common start. */
    for (; scheduler->prefix_cache && job->n_prefix_pages < job->n_computed / page_tokens;
         job->n_prefix_pages++)
        isb_pages_remember(&scheduler->pool, job->pages[job->n_prefix_pages], &job->prefix,
                           job->tokens + (ptrdiff_t)job->n_prefix_pages * page_tokens);

    if (job->n_computed == snapshot_at &&
        isb_slots_find(&scheduler->slots, job->prefix) == ISB_NO_SLOT)
        piece.save_to = isb_slots_reserve_snapshot(&scheduler->slots, job->prefix);

    isb_engine_stats *stats = scheduler->stats;
    stats->n_snapshots_taken += piece.save_to != ISB_NO_SLOT;
    stats->n_computed_tokens += (uint64_t)piece.n_tokens;
    stats->n_prompt_cuts += job->n_computed < job->n_tokens;
    stats->n_page_crossings +=
        (uint64_t)((job->n_computed - 1) / page_tokens - ISB_MAX(piece.start - 1, 0) / page_tokens);
    return piece;
}

int32_t isb_scheduler_plan(isb_scheduler *scheduler, isb_piece *pieces)
{
    int32_t budget = scheduler->stats->max_step_tokens;
    int32_t n_pieces = 0;
    scheduler->slots.step++;
    for (isb_job *job = TAILQ_FIRST(&scheduler->running); job && budget > 0;
         job = TAILQ_NEXT(job, link)) {
        grow(scheduler, job);
        if (!job->running)
            break;
        pieces[n_pieces++] = advance(scheduler, job, ISB_NO_SLOT, &budget);
    }
    while (budget > 0 && n_pieces < scheduler->stats->max_batch) {
        isb_job *job = TAILQ_FIRST(&scheduler->waiting);
        int32_t snapshot = ISB_NO_SLOT;
        if (!job || !admit(scheduler, job, &snapshot))
            break;
        pieces[n_pieces++] = advance(scheduler, job, snapshot, &budget);
    }
    return n_pieces;
}
