#include "engine/scheduler.h"

#include "base/memory.h"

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

/* Starts a waiting job if there are pages for all the tokens it has now. */
static bool admit(isb_scheduler *scheduler, isb_job *job)
{
    isb_page_pool *pool = &scheduler->pool;
    /* The cache holds no logits, so positions whose logits are wanted are computed. */
    int32_t max_hits = scheduler->prefix_cache ? job->first_logit / pool->page_tokens : 0;
    int32_t n_hits = 0;
    int32_t n_to_claim = pages_needed(scheduler, job);
    isb_prefix prefix = ISB_EMPTY_PREFIX;
    for (; n_hits < max_hits; n_hits++) {
        int32_t page =
            isb_pages_find(pool, &prefix, job->tokens + (ptrdiff_t)n_hits * pool->page_tokens);
        if (page == ISB_NO_PAGE)
            break;
        job->pages[n_hits] = page;
        n_to_claim -= isb_pages_is_held(pool, page);
    }
    if (n_to_claim > isb_pages_available(pool))
        return false;

    isb_scheduler_remove(scheduler, job);
    TAILQ_INSERT_TAIL(&scheduler->running, job, link);
    scheduler->stats->n_running++;
    for (; job->n_pages < n_hits; job->n_pages++)
        isb_pages_hold(pool, job->pages[job->n_pages]);
    take_pages(scheduler, job);
    job->prefix = prefix;
    job->n_prefix_pages = n_hits;
    job->n_computed = n_hits * pool->page_tokens;
    if (!job->started)
        job->n_cached = job->n_computed;
    job->running = job->started = true;
    scheduler->stats->n_prefix_hit_tokens += (uint64_t)job->n_computed;
    return true;
}

static isb_piece advance(isb_scheduler *scheduler, isb_job *job, int32_t *budget)
{
    int32_t page_tokens = scheduler->pool.page_tokens;
    isb_piece piece = {job, job->n_computed, ISB_MIN(job->n_tokens - job->n_computed, *budget)};
    *budget -= piece.n_tokens;
    job->n_computed += piece.n_tokens;

    /* Remembered at once, so that requests of one step share their common start. */
    for (; scheduler->prefix_cache && job->n_prefix_pages < job->n_computed / page_tokens;
         job->n_prefix_pages++)
        isb_pages_remember(&scheduler->pool, job->pages[job->n_prefix_pages], &job->prefix,
                           job->tokens + (ptrdiff_t)job->n_prefix_pages * page_tokens);

    isb_engine_stats *stats = scheduler->stats;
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
    /* Only the youngest can be amid its prompt, so decoding jobs come first. */
    for (isb_job *job = TAILQ_FIRST(&scheduler->running); job && budget > 0;
         job = TAILQ_NEXT(job, link)) {
        grow(scheduler, job);
        if (!job->running)
            break;
        pieces[n_pieces++] = advance(scheduler, job, &budget);
    }
    while (budget > 0 && n_pieces < scheduler->stats->max_batch) {
        isb_job *job = TAILQ_FIRST(&scheduler->waiting);
        if (!job || !admit(scheduler, job))
            break;
        pieces[n_pieces++] = advance(scheduler, job, &budget);
    }
    return n_pieces;
}
