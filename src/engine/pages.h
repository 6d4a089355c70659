/* Which pages of the cache are free, shared or remembered. It knows page numbers and token ids, and
 * nothing of what a page holds.
 *
 * A full page is remembered under its tokens and the prefix before it. Both are compared exactly,
 * so no hash collision can hand a sequence another's page. */
#ifndef ISB_ENGINE_PAGES_H
#define ISB_ENGINE_PAGES_H

#include "base/error.h"

#define ISB_NO_PAGE (-1)

/* Names the tokens from a sequence's start to the end of a remembered page. Never reused. */
typedef uint64_t isb_prefix;
#define ISB_EMPTY_PREFIX 0

typedef struct isb_page isb_page;

typedef struct isb_page_pool {
    int32_t n_pages;
    int32_t page_tokens;
    /* With this many idle pages, one is forgotten rather than an untouched page taken. */
    int32_t max_idle;

    isb_page *pages;
    int32_t *tokens; /* [n_pages][page_tokens] */
    int32_t *buckets;
    uint32_t bucket_mask;
    isb_prefix last_prefix;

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
    return pool->n_pages - pool->n_held;
}

/* A page to write, held once. One must be available. */
int32_t isb_pages_take(isb_page_pool *pool);
void isb_pages_hold(isb_page_pool *pool, int32_t page);
void isb_pages_drop(isb_page_pool *pool, int32_t page);
bool isb_pages_is_held(const isb_page_pool *pool, int32_t page);

/* The page with these page_tokens tokens after `*prefix`, or ISB_NO_PAGE. A hit extends `*prefix`
 * over it. */
int32_t isb_pages_find(const isb_page_pool *pool, isb_prefix *prefix, const int32_t *tokens);

/* Remembers a held page, unless an equal one is known already, and extends `*prefix` over it. */
void isb_pages_remember(isb_page_pool *pool, int32_t page, isb_prefix *prefix,
                        const int32_t *tokens);

/* Forgets every page. None may be held. */
void isb_pages_forget_all(isb_page_pool *pool);

#endif
