#include "engine/pages.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

struct isb_page {
    isb_salt *salt; /* NULL: not remembered */
    isb_page_notes *notes;
    isb_prefix before, through;
    int32_t n_holders;
    bool is_wanted; /* see isb_pages_pass */
    int32_t next_in_bucket;
    int32_t older, newer; /* among idle pages; `older` also links the free, and the moved */
};

isb_page_notes *isb_pages_notes(const isb_page_pool *pool, int32_t page)
{
    return pool->pages[page].notes;
}

void isb_pages_set_notes(isb_page_pool *pool, int32_t page, isb_page_notes *notes)
{
    isb_page_notes *earlier = pool->pages[page].notes;
    pool->pages[page].notes = notes;
    if (notes)
        notes->n_pages++;
    if (earlier && --earlier->n_pages == 0)
        free(earlier);
}

static void drop_salts_and_notes(isb_page_pool *pool)
{
    for (int32_t page = 0; page < pool->n_touched; page++) {
        isb_salts_drop(&pool->salts, pool->pages[page].salt);
        isb_pages_set_notes(pool, page, NULL);
    }
}

void isb_pages_forget_all(isb_page_pool *pool)
{
    assert(pool->n_held == 0);
    drop_salts_and_notes(pool);
    memset(pool->buckets, 0xFF, ((size_t)pool->bucket_mask + 1) * sizeof *pool->buckets);
    pool->n_idle = 0;
    pool->first_free = pool->oldest_idle = pool->newest_idle = ISB_NO_PAGE;
    for (int32_t page = pool->n_touched - 1; page >= 0; page--) {
        pool->pages[page] = (isb_page){.older = pool->first_free};
        pool->first_free = page;
    }
}

isb_status isb_pages_init(isb_page_pool *pool, int32_t n_pages, int32_t page_tokens,
                          int32_t max_idle, isb_error *err)
{
    uint32_t n_buckets = 1;
    while (n_buckets < (uint32_t)n_pages)
        n_buckets *= 2;
    *pool = (isb_page_pool){
        .n_pages = n_pages,
        .page_tokens = page_tokens,
        .max_idle = max_idle,
        .n_allowed = n_pages,
        .n_possible = n_pages,
        .pages = calloc((size_t)n_pages, sizeof *pool->pages),
        .tokens = calloc((size_t)n_pages * (size_t)page_tokens, sizeof *pool->tokens),
        .buckets = calloc(n_buckets, sizeof *pool->buckets),
        .bucket_mask = n_buckets - 1,
    };
    if (!pool->pages || !pool->tokens || !pool->buckets)
        return isb_fail_memory(err);
    isb_pages_forget_all(pool);
    return ISB_OK;
}

void isb_pages_release(isb_page_pool *pool)
{
    drop_salts_and_notes(pool);
    free(pool->pages);
    free(pool->tokens);
    free(pool->buckets);
}

static size_t token_bytes(const isb_page_pool *pool)
{
    return (size_t)pool->page_tokens * sizeof *pool->tokens;
}

static int32_t *tokens_of(const isb_page_pool *pool, int32_t page)
{
    return pool->tokens + (size_t)page * (size_t)pool->page_tokens;
}

static int32_t *bucket_of(const isb_page_pool *pool, isb_prefix before, const int32_t *tokens)
{
    uint64_t hash = XXH3_64bits_withSeed(tokens, token_bytes(pool), before);
    return &pool->buckets[hash & pool->bucket_mask];
}

static void leave_idle(isb_page_pool *pool, int32_t page)
{
    int32_t older = pool->pages[page].older;
    int32_t newer = pool->pages[page].newer;
    *(older == ISB_NO_PAGE ? &pool->oldest_idle : &pool->pages[older].newer) = newer;
    *(newer == ISB_NO_PAGE ? &pool->newest_idle : &pool->pages[newer].older) = older;
    pool->n_idle--;
}

static int32_t *link_to(const isb_page_pool *pool, int32_t page)
{
    int32_t *link = bucket_of(pool, pool->pages[page].before, tokens_of(pool, page));
    while (*link != page)
        link = &pool->pages[*link].next_in_bucket;
    return link;
}

static int32_t evict_oldest(isb_page_pool *pool)
{
    int32_t page = pool->oldest_idle;
    leave_idle(pool, page);
    *link_to(pool, page) = pool->pages[page].next_in_bucket;
    isb_salts_drop(&pool->salts, pool->pages[page].salt);
    pool->pages[page].salt = NULL;
    isb_pages_set_notes(pool, page, NULL);
    return page;
}

bool isb_pages_stretch(isb_page_pool *pool, int32_t n_pages)
{
    if (n_pages > pool->n_allowed && n_pages <= pool->n_possible)
        pool->n_allowed = n_pages;
    return n_pages <= pool->n_allowed;
}

static bool prefers_evicting(const isb_page_pool *pool)
{
    if (pool->n_idle >= pool->max_idle)
        return true;
    return pool->max_idle < INT32_MAX && pool->n_idle > 0 &&
           !pool->pages[pool->oldest_idle].is_wanted;
}

int32_t isb_pages_take(isb_page_pool *pool)
{
    assert(isb_pages_available(pool) > 0);
    int32_t page = pool->first_free;
    if (page != ISB_NO_PAGE)
        pool->first_free = pool->pages[page].older;
    else if (pool->n_touched < pool->n_allowed && !prefers_evicting(pool))
        page = pool->n_touched++;
    else
        page = evict_oldest(pool);
    pool->pages[page] = (isb_page){.n_holders = 1};
    pool->n_held++;
    return page;
}

void isb_pages_hold(isb_page_pool *pool, int32_t page)
{
    pool->pages[page].is_wanted = true;
    if (pool->pages[page].n_holders++ > 0)
        return;
    leave_idle(pool, page);
    pool->n_held++;
}

/* Points an idle page's neighbours at it. */
static void link_idle(isb_page_pool *pool, int32_t page)
{
    int32_t older = pool->pages[page].older;
    int32_t newer = pool->pages[page].newer;
    *(older == ISB_NO_PAGE ? &pool->oldest_idle : &pool->pages[older].newer) = page;
    *(newer == ISB_NO_PAGE ? &pool->newest_idle : &pool->pages[newer].older) = page;
}

void isb_pages_drop(isb_page_pool *pool, int32_t page)
{
    pool->pages[page].is_wanted = true;
    isb_pages_pass(pool, page);
}

void isb_pages_pass(isb_page_pool *pool, int32_t page)
{
    isb_page *entry = &pool->pages[page];
    if (--entry->n_holders > 0)
        return;
    pool->n_held--;
    if (!entry->salt) {
        isb_pages_set_notes(pool, page, NULL);
        entry->older = pool->first_free;
        pool->first_free = page;
        return;
    }
    entry->older = entry->is_wanted ? pool->newest_idle : ISB_NO_PAGE;
    entry->newer = entry->is_wanted ? ISB_NO_PAGE : pool->oldest_idle;
    link_idle(pool, page);
    pool->n_idle++;
}

bool isb_pages_is_held(const isb_page_pool *pool, int32_t page)
{
    return pool->pages[page].n_holders > 0;
}

int32_t isb_pages_suppose(isb_page_pool *pool, const int32_t *pages, int32_t n_pages,
                          int32_t change)
{
    int32_t n_changed = 0;
    for (int32_t i = 0; i < n_pages; i++) {
        int32_t *n_holders = &pool->pages[pages[i]].n_holders;
        n_changed += *n_holders == 0 || *n_holders + change == 0;
        *n_holders += change;
    }
    return n_changed;
}

int32_t isb_pages_find(const isb_page_pool *pool, isb_prefix *prefix, const int32_t *tokens)
{
    int32_t page = *bucket_of(pool, *prefix, tokens);
    while (page != ISB_NO_PAGE && (pool->pages[page].before != *prefix ||
                                   memcmp(tokens_of(pool, page), tokens, token_bytes(pool)) != 0))
        page = pool->pages[page].next_in_bucket;
    if (page != ISB_NO_PAGE)
        *prefix = pool->pages[page].through;
    return page;
}

int32_t isb_pages_remember(isb_page_pool *pool, int32_t page, isb_salt *salt, isb_prefix *prefix,
                           const int32_t *tokens)
{
    int32_t known = isb_pages_find(pool, prefix, tokens);
    if (known != ISB_NO_PAGE)
        return known;
    isb_page *entry = &pool->pages[page];
    int32_t *bucket = bucket_of(pool, *prefix, tokens);
    memcpy(tokens_of(pool, page), tokens, token_bytes(pool));
    entry->salt = salt;
    salt->n_holders++;
    entry->before = *prefix;
    entry->through = *prefix = ++pool->salts.last_prefix;
    entry->next_in_bucket = *bucket;
    *bucket = page;
    return page;
}

static bool is_in_use(const isb_page_pool *pool, int32_t page)
{
    return pool->pages[page].n_holders > 0 || pool->pages[page].salt;
}

static void move_entry(isb_page_pool *pool, int32_t to, int32_t from)
{
    isb_page entry = pool->pages[to] = pool->pages[from];
    if (entry.salt) {
        *link_to(pool, from) = to;
        memcpy(tokens_of(pool, to), tokens_of(pool, from), token_bytes(pool));
    }
    if (entry.n_holders == 0)
        link_idle(pool, to);
    pool->pages[from].older = to;
}

void isb_pages_compact(isb_page_pool *pool, int32_t n_kept,
                       void (*copy)(void *user, int32_t to, int32_t from), void *user)
{
    while (pool->n_idle > n_kept)
        evict_oldest(pool);
    int32_t n_in_use = pool->n_held + pool->n_idle;
    for (int32_t to = 0, from = n_in_use; from < pool->n_touched; from++) {
        if (!is_in_use(pool, from))
            continue;
        while (is_in_use(pool, to))
            to++;
        move_entry(pool, to, from);
        copy(user, to, from);
    }
    pool->n_touched = n_in_use;
    pool->first_free = ISB_NO_PAGE;
}

int32_t isb_pages_follow(const isb_page_pool *pool, int32_t page)
{
    return page < pool->n_touched ? page : pool->pages[page].older;
}
