#include "engine/footprint.h"

#include "base/memory.h"
#include "model/cache.h"

#include <time.h>

enum {
    /* Asking the system reads several files, which takes longer than a small model's step. */
    LOOK_INTERVAL_MS = 100,
    RESERVE_SHARE = 8, /* of what was free at the start */
    KEPT_SHARE = 8,    /* of what is free now, with the cache's own memory */
};

void isb_footprint_init(isb_footprint *footprint, isb_forward *forward, const isb_cache *cache,
                        isb_jobs *jobs, int32_t context_tokens)
{
    *footprint =
        (isb_footprint){forward, cache, jobs, context_tokens,
                        .reserve_bytes = isb_forward_writable_bytes(forward) / RESERVE_SHARE};
}

/* The system does not yet count the pages that prompts have taken and not reached. */
static uint64_t count_unwritten_pages(const isb_jobs *jobs)
{
    uint64_t n_pages = 0;
    for (const isb_group_queue *group = TAILQ_FIRST(&jobs->groups); group;
         group = TAILQ_NEXT(group, link))
        for (const isb_job *job = TAILQ_FIRST(&group->running); job; job = TAILQ_NEXT(job, link))
            n_pages += (uint64_t)(job->n_pages - isb_pages_for(jobs, job->n_computed));
    return n_pages;
}

static int32_t grown(int32_t n_now, uint64_t n_more, int32_t n_most)
{
    return (int32_t)ISB_MIN((uint64_t)n_now + n_more, (uint64_t)n_most);
}

static isb_page_pool *pool_of(const isb_footprint *footprint, isb_page_kind kind)
{
    return kind == ISB_FULL_PAGES ? &footprint->jobs->pool : &footprint->jobs->windows.pool;
}

static void limit_pages(isb_footprint *footprint, isb_page_kind kind, uint64_t spare,
                        uint64_t writable)
{
    isb_page_pool *pool = pool_of(footprint, kind);
    uint64_t each_page = footprint->cache->pools[kind].page_bytes;
    if (each_page == 0)
        return;
    pool->n_allowed = grown(pool->n_touched, spare / each_page, pool->n_pages);
    pool->n_possible = grown(pool->n_touched, writable / each_page, pool->n_pages);
    /* A whole context is kept, so that a conversation's next turn finds its earlier ones. */
    int32_t n_useful = pool->max_idle;
    if (kind == ISB_FULL_PAGES)
        n_useful = ISB_MAX(isb_pages_for(footprint->jobs, footprint->context_tokens), n_useful);
    footprint->n_kept_pages[kind] =
        grown(0, ((uint64_t)pool->n_touched + writable / each_page) / KEPT_SHARE, n_useful);
}

void isb_footprint_limit(isb_footprint *footprint)
{
    struct timespec now;
    if (!footprint->forward || clock_gettime(CLOCK_MONOTONIC, &now) != 0)
        return;
    int64_t now_ms = (int64_t)now.tv_sec * 1000 + now.tv_nsec / 1000000;
    if (now_ms < footprint->next_look_ms)
        return;
    footprint->next_look_ms = now_ms + LOOK_INTERVAL_MS;

    isb_slot_pool *slots = &footprint->jobs->slots;
    const isb_cache *cache = footprint->cache;
    uint64_t each_page = cache->pools[ISB_FULL_PAGES].page_bytes;
    uint64_t each_window_page = cache->pools[ISB_WINDOW_PAGES].page_bytes;
    uint64_t writable = isb_forward_writable_bytes(footprint->forward);
    uint64_t unwritten = count_unwritten_pages(footprint->jobs) * each_page;
    writable -= ISB_MIN(writable, unwritten);
    /* Only a part: other processes may be growing into the same memory. */
    uint64_t n_takers = (each_page > 0) + (each_window_page > 0) + (slots->n_slots > 0);
    uint64_t spare =
        (writable - ISB_MIN(writable, footprint->reserve_bytes)) / (2 * ISB_MAX(n_takers, 1));
    if (slots->n_slots > 0) {
        int32_t n_slots = grown(slots->n_touched, spare / cache->slot_bytes, slots->n_slots);
        slots->n_allowed = ISB_MAX(n_slots, 1);
    }
    limit_pages(footprint, ISB_FULL_PAGES, spare, writable);
    limit_pages(footprint, ISB_WINDOW_PAGES, spare, writable);
}

typedef struct page_mover {
    const isb_cache *cache;
    isb_page_kind kind;
} page_mover;

static void copy_page(void *user, int32_t to, int32_t from)
{
    const page_mover *mover = user;
    isb_cache_copy_page(mover->cache, mover->kind, to, from);
}

static void follow_pages(const isb_page_pool *pool, isb_page_kind kind, isb_job *job)
{
    bool is_full = kind == ISB_FULL_PAGES;
    int32_t *pages = is_full ? job->pages : job->window.pages;
    for (int32_t i = is_full ? 0 : job->window.first;
         i < (is_full ? job->n_pages : job->window.end); i++)
        pages[i] = isb_pages_follow(pool, pages[i]);
}

/* The pages in use move to the front, since the system takes back huge pages only whole. */
static void trim_pages(isb_footprint *footprint, isb_page_kind kind)
{
    isb_page_pool *pool = pool_of(footprint, kind);
    int32_t n_kept = footprint->n_kept_pages[kind];
    if (footprint->cache->pools[kind].page_bytes == 0 ||
        pool->n_touched <= 2 * (int64_t)pool->n_held + n_kept)
        return;
    isb_pages_compact(pool, n_kept, copy_page, &(page_mover){footprint->cache, kind});
    for (const isb_group_queue *group = TAILQ_FIRST(&footprint->jobs->groups); group;
         group = TAILQ_NEXT(group, link))
        for (isb_job *job = TAILQ_FIRST(&group->running); job; job = TAILQ_NEXT(job, link))
            follow_pages(pool, kind, job);
    isb_cache_discard_pages(footprint->cache, kind, pool->n_touched);
}

void isb_footprint_trim(isb_footprint *footprint)
{
    isb_jobs *jobs = footprint->jobs;
    if (!footprint->forward || jobs->n_jobs > (size_t)jobs->n_running)
        return;
    trim_pages(footprint, ISB_FULL_PAGES);
    trim_pages(footprint, ISB_WINDOW_PAGES);
    for (int32_t slot; (slot = isb_slots_shed(&jobs->slots, jobs->n_running + 1)) != ISB_NO_SLOT;)
        isb_cache_discard_slot(footprint->cache, slot);
}
