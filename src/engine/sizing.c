#include "engine/sizing.h"

#include "base/memory.h"
#include "engine/windows.h"

enum {
    MAX_STEP_TOKENS = 1 << 20,
    MAX_CACHE_TOKENS = 1 << 30,
    /* Where memory is paid for as it is used, the prefix cache alone grows it by at most this. */
    IDLE_TOKENS = 4096,
    IDLE_SNAPSHOT_BYTES = 128 << 20,
    /* Of cache_tokens, each this many make room for one snapshot. */
    TOKENS_PER_SNAPSHOT = 256,
    MAX_SNAPSHOTS = 1024,
    /* For a model whose pages hold nothing, and only index its snapshots. */
    UNPAGED_CACHE_TOKENS = 1 << 24,
    UNPAGED_IDLE_TOKENS = 1 << 18,
};

isb_status isb_size_steps(isb_engine_options *options, isb_step_defaults defaults, isb_error *err)
{
    ISB_TRY(isb_check_count("threads", options->threads, 0, ISB_MAX_THREADS, err));
    ISB_TRY(isb_check_count("max_batch", options->max_batch, 0, MAX_STEP_TOKENS, err));
    ISB_TRY(isb_check_count("max_step_tokens", options->max_step_tokens, 0, MAX_STEP_TOKENS, err));
    ISB_TRY(isb_check_count("pad_to", options->pad_to, 0, MAX_STEP_TOKENS, err));
    ISB_TRY(isb_check_count("cache_tokens", options->cache_tokens, 0, MAX_CACHE_TOKENS, err));
    ISB_TRY(isb_check_count("max_cache_bytes", options->max_cache_bytes, 0, INT64_MAX, err));
    if (options->max_batch == 0)
        options->max_batch = defaults.max_batch;
    if (options->max_step_tokens == 0)
        options->max_step_tokens = ISB_MAX(defaults.max_step_tokens, options->max_batch);
    options->max_batch = ISB_MIN(options->max_batch, options->max_step_tokens);
    options->pad_to = ISB_MAX(options->pad_to, 1);
    return ISB_OK;
}

static int64_t count_snapshots(const isb_engine_options *options, const isb_model_info *info,
                               bool is_lazy)
{
    if (options->no_prefix_cache)
        return 0;
    if (options->cache_tokens > 0)
        return ISB_CEIL_DIV(options->cache_tokens, TOKENS_PER_SNAPSHOT);
    int64_t n_idle = IDLE_SNAPSHOT_BYTES / (int64_t)info->state_bytes_per_sequence;
    return ISB_MIN(is_lazy ? ISB_MAX(n_idle, 2) : INT32_MAX, options->max_batch);
}

/* Returns how much of `budget` the slots take. Where there are pages too, they get half. */
static double size_slots(const isb_engine_options *options, const isb_model_info *info,
                         bool is_lazy, double budget, isb_cache_size *size)
{
    double slot_bytes = (double)info->state_bytes_per_sequence;
    if (slot_bytes == 0)
        return 0;
    int64_t n_snapshots = ISB_MIN(count_snapshots(options, info, is_lazy), MAX_SNAPSHOTS);
    int64_t affordable = (int64_t)(budget / slot_bytes / (info->cache_bytes_per_token ? 2 : 1));
    size->n_slots = (int32_t)ISB_MAX(ISB_MIN(options->max_batch + n_snapshots, affordable), 1);
    size->max_snapshots = (int32_t)ISB_MIN(n_snapshots, size->n_slots - 1);
    return size->n_slots * slot_bytes;
}

/* The most that layers with a window can use at once, and as much again for the prefix cache. */
static int64_t count_useful_window_pages(const isb_engine_options *options,
                                         const isb_model_info *info, int32_t page_tokens)
{
    int64_t n_each =
        isb_window_pages(ISB_MIN(info->window_tokens, info->context_tokens), page_tokens) + 1;
    return (options->no_prefix_cache ? 1 : 2) * n_each * options->max_batch +
           options->max_step_tokens / page_tokens;
}

/* Returns how much of `budget` the windows take. Short sequences need as many of their pages as of
 * the others, and long ones far fewer. So they get at most half, but room for one sequence. */
static double size_windows(const isb_engine_options *options, const isb_model_info *info,
                           int32_t page_tokens, double budget, isb_cache_size *size)
{
    if (info->window_tokens == 0)
        return 0;
    double page_bytes = (double)info->window_bytes_per_token * page_tokens;
    double share = (double)info->window_bytes_per_token / (double)info->cache_bytes_per_token;
    double n_fair = budget * (share < 1 ? ISB_MIN(share, 0.5) : 1) / page_bytes;
    double n_for_one =
        ISB_MIN(budget * share / page_bytes, isb_window_pages(info->window_tokens, page_tokens));
    double n_most = (double)ISB_MIN(count_useful_window_pages(options, info, page_tokens),
                                    MAX_CACHE_TOKENS / page_tokens);
    size->n_window_pages = (int32_t)ISB_MAX(ISB_MIN(ISB_MAX(n_fair, n_for_one), n_most), 1);
    return size->n_window_pages * page_bytes;
}

isb_cache_size isb_size_cache(const isb_engine_options *options, const isb_model_info *info,
                              const isb_forward *forward)
{
    int32_t page_tokens = isb_forward_describe(forward).page_tokens;
    bool is_lazy = isb_forward_describe(forward).commits_lazily;
    /* Main memory is shared with everything else that the user runs. */
    double budget = (is_lazy ? 0.5 : 0.85) * (double)isb_forward_free_bytes(forward);
    if (options->max_cache_bytes > 0 && options->cache_tokens == 0)
        budget = ISB_MIN(budget, (double)options->max_cache_bytes);
    isb_cache_size size = {.max_idle_pages = INT32_MAX, .max_idle_window_pages = INT32_MAX};
    budget -= size_slots(options, info, is_lazy, budget, &size);

    if (options->cache_tokens > 0) {
        size.n_pages = (int32_t)ISB_CEIL_DIV(options->cache_tokens, page_tokens);
        if (info->window_tokens > 0)
            size.n_window_pages = (int32_t)ISB_MIN(
                count_useful_window_pages(options, info, page_tokens), size.n_pages);
        return size;
    }

    budget -= size_windows(options, info, page_tokens, budget, &size);
    uint64_t token_bytes = info->cache_bytes_per_token - info->window_bytes_per_token;
    if (token_bytes == 0) {
        size.n_pages = UNPAGED_CACHE_TOKENS / page_tokens;
        size.max_idle_pages = UNPAGED_IDLE_TOKENS / page_tokens;
    } else {
        int64_t affordable = (int64_t)(budget / (double)token_bytes);
        int64_t useful =
            (int64_t)options->max_batch * ISB_ROUND_UP(info->context_tokens, page_tokens);
        int64_t n_tokens = ISB_MIN(ISB_MIN(affordable, useful), MAX_CACHE_TOKENS);
        size.n_pages = (int32_t)ISB_MAX(n_tokens / page_tokens, 1);
        if (is_lazy)
            size.max_idle_pages = IDLE_TOKENS / page_tokens;
    }
    int32_t n_for_one = isb_window_pages(info->window_tokens, page_tokens);
    /* A sequence that its window cannot follow must be refused, and not wait for ever. */
    if (size.n_window_pages < n_for_one)
        size.n_pages = ISB_MIN(size.n_pages, size.n_window_pages);
    if (is_lazy)
        size.max_idle_window_pages = ISB_MAX(IDLE_TOKENS / page_tokens, n_for_one);
    return size;
}
