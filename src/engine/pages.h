/* Which pages of the cache are free, shared or remembered. It knows page numbers and token ids, and
 * nothing of what a page holds.
 *
 * A full page is remembered under its tokens and the prefix before it. Both are compared exactly,
 * so no hash collision can hand a sequence another's page. */
#ifndef ISB_ENGINE_PAGES_H
#define ISB_ENGINE_PAGES_H

#include "engine/salts.h"

#define ISB_NO_PAGE (-1)

typedef struct isb_page isb_page;

/* The start of a block from malloc that goes with one or more pages, and is freed with the last. */
typedef struct isb_page_notes {
    int32_t n_pages;
} isb_page_notes;

typedef struct isb_page_pool {
    int32_t n_pages;
    int32_t page_tokens;
    /* With this many idle pages, one is forgotten rather than an untouched page taken. */
    int32_t max_idle;
    /* How many may be touched, and how many for a sequence that runs alone. Both are n_pages unless
     * memory is short, and never below n_touched. */
    int32_t n_allowed, n_possible;

    isb_page *pages;
    int32_t *tokens; /* [n_pages][page_tokens] */
    int32_t *buckets;
    uint32_t bucket_mask;
    isb_salts salts;

    int32_t n_touched; /* pages from here on were never used */
    int32_t n_held;    /* by at least one sequence */
    int32_t n_idle;    /* remembered, and held by none */
    int32_t first_free, oldest_idle, newest_idle;
} isb_page_pool;

isb_status isb_pages_init(isb_page_pool *pool, int32_t n_pages, int32_t page_tokens,
                          int32_t max_idle, isb_error *err);
void isb_pages_release(isb_page_pool *pool);

static inline int32_t isb_pages_available(const isb_page_pool *pool)
{
    return pool->n_allowed - pool->n_held;
}

/* Allows `n_pages` in all, if that is possible. */
bool isb_pages_stretch(isb_page_pool *pool, int32_t n_pages);

/* A page to write, held once. One must be available. */
int32_t isb_pages_take(isb_page_pool *pool);
void isb_pages_hold(isb_page_pool *pool, int32_t page);
void isb_pages_drop(isb_page_pool *pool, int32_t page);
/* Drops a page that is unlikely to be wanted again. Unless another holder found it or dropped it,
 * it is the next to be evicted, and with a `max_idle` it goes before an untouched page is taken. */
void isb_pages_pass(isb_page_pool *pool, int32_t page);

bool isb_pages_is_held(const isb_page_pool *pool, int32_t page);

/* A page that has just been taken has none. */
isb_page_notes *isb_pages_notes(const isb_page_pool *pool, int32_t page);
void isb_pages_set_notes(isb_page_pool *pool, int32_t page, isb_page_notes *notes);

/* To try out a change of holders, 1 or -1 for each page: counts the pages that would gain their
 * first or lose their last. Undo it with the opposite change before any other call. */
int32_t isb_pages_suppose(isb_page_pool *pool, const int32_t *pages, int32_t n_pages,
                          int32_t change);

/* The page with these page_tokens tokens after `*prefix`, or ISB_NO_PAGE. A hit extends `*prefix`
 * over it. */
int32_t isb_pages_find(const isb_page_pool *pool, isb_prefix *prefix, const int32_t *tokens);

/* Remembers a held page, unless an equal one is known already, and extends `*prefix` over it.
 * Returns the page that is known now. */
int32_t isb_pages_remember(isb_page_pool *pool, int32_t page, isb_salt *salt, isb_prefix *prefix,
                           const int32_t *tokens);

/* Forgets all but the newest `n_kept` idle pages, and moves those in use to the lowest numbers. The
 * rest count as untouched. Holders must at once look up their pages with isb_pages_follow. */
void isb_pages_compact(isb_page_pool *pool, int32_t n_kept,
                       void (*copy)(void *user, int32_t to, int32_t from), void *user);
int32_t isb_pages_follow(const isb_page_pool *pool, int32_t page);

/* Forgets every page. None may be held. */
void isb_pages_forget_all(isb_page_pool *pool);

#endif
