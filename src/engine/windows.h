/* The pages of layers with a sliding window. They have a pool and a page table of their own, so
 * that a job can give up those that its window has left behind. The table is still indexed by
 * position.
 *
 * A full one is remembered under the prefix that ends with it. So a remembered prefix is of use
 * only where the pages of the window before it are still known. Pages that a window has passed are
 * evicted first, but for those that later requests are likely to start from: before the end of a
 * prompt, and before the place where it parts from a remembered one.
 *
 * For a model without windows these calls do nothing. */
#ifndef ISB_ENGINE_WINDOWS_H
#define ISB_ENGINE_WINDOWS_H

#include "engine/pages.h"

typedef struct isb_windows {
    int32_t window; /* the widest, in tokens; 0: none */
    isb_page_pool pool;
    isb_salt *salt; /* one for all pages: their prefixes already tell salts apart */
} isb_windows;

/* What one job holds. */
typedef struct isb_window_table {
    int32_t *pages;       /* room for all its tokens; ISB_NO_PAGE before `first` */
    int32_t first, end;   /* indices into `pages` */
    int32_t landmarks[2]; /* likewise: likely starts of other jobs */
} isb_window_table;

/* Release them whether or not this succeeds. */
isb_status isb_windows_init(isb_windows *windows, int32_t window, int32_t n_pages,
                            int32_t page_tokens, int32_t max_idle, isb_error *err);
void isb_windows_release(isb_windows *windows);

/* The most pages that one token sees. */
static inline int32_t isb_window_pages(int32_t window, int32_t page_tokens)
{
    return window ? (window + page_tokens - 2) / page_tokens + 1 : 0;
}

/* The index of the first page that a token at `position` sees. */
int32_t isb_windows_first_page(const isb_windows *windows, int32_t position);

/* Lists, without holding it, the page at `index` whose `tokens` end `prefix`. False if it is not
 * known. */
bool isb_windows_find(const isb_windows *windows, isb_window_table *table, int32_t index,
                      isb_prefix prefix, const int32_t *tokens);
void isb_windows_remember(isb_windows *windows, const isb_window_table *table, int32_t index,
                          isb_prefix prefix, const int32_t *tokens);

/* Chooses the listed pages that a job needs to start at `position`, which begins a page. Returns
 * how many pages it should have room for, those included. */
int32_t isb_windows_choose(const isb_windows *windows, isb_window_table *table, int32_t position,
                           int32_t n_tokens);
/* isb_pages_suppose, for the pages that are chosen or held. */
int32_t isb_windows_suppose(isb_windows *windows, const isb_window_table *table, int32_t change);
/* Holds the chosen pages. */
void isb_windows_start(isb_windows *windows, isb_window_table *table);
void isb_windows_stop(isb_windows *windows, isb_window_table *table);

/* Gives up the pages that no token from `position` on sees. Only between steps. */
void isb_windows_slide(isb_windows *windows, isb_window_table *table, int32_t position);
/* Takes pages for up to `n_tokens`, while there are any. Returns how many tokens have pages. */
int32_t isb_windows_reach(isb_windows *windows, isb_window_table *table, int32_t n_tokens);
/* Gives up the pages beyond `n_tokens`. */
void isb_windows_trim(isb_windows *windows, isb_window_table *table, int32_t n_tokens);

#endif
