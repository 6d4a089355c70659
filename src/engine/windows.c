#include "engine/windows.h"

#include "base/memory.h"

isb_status isb_windows_init(isb_windows *windows, int32_t window, int32_t n_pages,
                            int32_t page_tokens, int32_t max_idle, isb_error *err)
{
    windows->window = window;
    ISB_TRY(isb_pages_init(&windows->pool, ISB_MAX(n_pages, 1), page_tokens, max_idle, err));
    windows->salt = isb_salts_hold(&windows->pool.salts, (isb_string){0});
    return windows->salt ? ISB_OK : isb_fail_memory(err);
}

void isb_windows_release(isb_windows *windows)
{
    isb_salts_drop(&windows->pool.salts, windows->salt);
    isb_pages_release(&windows->pool);
}

int32_t isb_windows_first_page(const isb_windows *windows, int32_t position)
{
    if (windows->window == 0)
        return 0;
    return ISB_MAX(position - windows->window + 1, 0) / windows->pool.page_tokens;
}

bool isb_windows_find(const isb_windows *windows, isb_window_table *table, int32_t index,
                      isb_prefix prefix, const int32_t *tokens)
{
    if (windows->window == 0)
        return true;
    table->pages[index] = isb_pages_find(&windows->pool, &prefix, tokens);
    return table->pages[index] != ISB_NO_PAGE;
}

void isb_windows_remember(isb_windows *windows, const isb_window_table *table, int32_t index,
                          isb_prefix prefix, const int32_t *tokens)
{
    if (windows->window > 0)
        isb_pages_remember(&windows->pool, table->pages[index], windows->salt, &prefix, tokens);
}

int32_t isb_windows_choose(const isb_windows *windows, isb_window_table *table, int32_t position,
                           int32_t n_tokens)
{
    if (windows->window == 0)
        return 0;
    int32_t page_tokens = windows->pool.page_tokens;
    table->first = isb_windows_first_page(windows, position);
    table->end = position / page_tokens;
    return ISB_MIN(ISB_CEIL_DIV(n_tokens, page_tokens) - table->first,
                   isb_window_pages(windows->window, page_tokens));
}

int32_t isb_windows_suppose(isb_windows *windows, const isb_window_table *table, int32_t change)
{
    if (table->first == table->end)
        return 0;
    return isb_pages_suppose(&windows->pool, table->pages + table->first, table->end - table->first,
                             change);
}

void isb_windows_start(isb_windows *windows, isb_window_table *table)
{
    for (int32_t index = 0; index < table->first; index++)
        table->pages[index] = ISB_NO_PAGE;
    for (int32_t index = table->first; index < table->end; index++)
        isb_pages_hold(&windows->pool, table->pages[index]);
}

void isb_windows_stop(isb_windows *windows, isb_window_table *table)
{
    while (table->end > table->first)
        isb_pages_drop(&windows->pool, table->pages[--table->end]);
}

/* With a page to spare, since a request often parts from another just before its end. */
static bool is_before_landmark(const isb_windows *windows, const isb_window_table *table,
                               int32_t index)
{
    for (size_t i = 0; i < ISB_COUNT(table->landmarks); i++) {
        int32_t position = (table->landmarks[i] - 1) * windows->pool.page_tokens;
        if (index >= isb_windows_first_page(windows, position) && index < table->landmarks[i])
            return true;
    }
    return false;
}

void isb_windows_slide(isb_windows *windows, isb_window_table *table, int32_t position)
{
    for (; table->first < isb_windows_first_page(windows, position); table->first++) {
        if (is_before_landmark(windows, table, table->first))
            isb_pages_drop(&windows->pool, table->pages[table->first]);
        else
            isb_pages_pass(&windows->pool, table->pages[table->first]);
        table->pages[table->first] = ISB_NO_PAGE;
    }
}

int32_t isb_windows_reach(isb_windows *windows, isb_window_table *table, int32_t n_tokens)
{
    if (windows->window == 0)
        return n_tokens;
    int32_t page_tokens = windows->pool.page_tokens;
    while (table->end * page_tokens < n_tokens && isb_pages_available(&windows->pool) > 0)
        table->pages[table->end++] = isb_pages_take(&windows->pool);
    return ISB_MIN(n_tokens, table->end * page_tokens);
}

void isb_windows_trim(isb_windows *windows, isb_window_table *table, int32_t n_tokens)
{
    while (table->end > ISB_CEIL_DIV(n_tokens, windows->pool.page_tokens))
        isb_pages_drop(&windows->pool, table->pages[--table->end]);
}
