#include "engine/sizing.h"

#include "base/memory.h"

#include <inttypes.h>

enum {
    MAX_THREADS = 1024,
    MAX_STEP_TOKENS = 1 << 20,
    MAX_CACHE_TOKENS = 1 << 30,
    /* Where memory is paid for as it is used, the prefix cache alone grows it by at most this. */
    IDLE_TOKENS = 4096,
};

static isb_status check_limit(const char *name, int64_t value, int64_t max, isb_error *err)
{
    if (value >= 0 && value <= max)
        return ISB_OK;
    return isb_fail(err, ISB_INVALID, "%s is %" PRId64 ", but must be from 1 to %" PRId64, name,
                    value, max);
}

isb_status isb_size_steps(isb_engine_options *options, const isb_device *device, isb_error *err)
{
    ISB_TRY(check_limit("threads", options->threads, MAX_THREADS, err));
    ISB_TRY(check_limit("max_batch", options->max_batch, MAX_STEP_TOKENS, err));
    ISB_TRY(check_limit("max_step_tokens", options->max_step_tokens, MAX_STEP_TOKENS, err));
    ISB_TRY(check_limit("pad_to", options->pad_to, MAX_STEP_TOKENS, err));
    ISB_TRY(check_limit("cache_tokens", options->cache_tokens, MAX_CACHE_TOKENS, err));
    if (options->max_batch == 0)
        options->max_batch = device->max_batch;
    if (options->max_step_tokens == 0)
        options->max_step_tokens = ISB_MAX(device->max_step_tokens, options->max_batch);
    options->max_batch = ISB_MIN(options->max_batch, options->max_step_tokens);
    options->pad_to = ISB_MAX(options->pad_to, 1);
    return ISB_OK;
}

isb_cache_size isb_size_cache(const isb_engine_options *options, const isb_model *model)
{
    const isb_device *device = model->device;
    int64_t page_tokens = device->page_tokens;
    if (options->cache_tokens > 0) {
        int32_t n_pages = (int32_t)ISB_CEIL_DIV(options->cache_tokens, page_tokens);
        return (isb_cache_size){n_pages, n_pages};
    }
    /* Main memory is shared with everything else that the user runs. */
    double share = device->commits_lazily ? 0.5 : 0.85;
    double affordable =
        share * (double)device->ops->free_bytes(device) / (double)model->info.cache_bytes_per_token;
    int64_t useful = options->max_batch * ISB_ROUND_UP(model->info.context_tokens, page_tokens);
    int64_t n_tokens = ISB_MIN(ISB_MIN((int64_t)affordable, useful), MAX_CACHE_TOKENS);
    int32_t n_pages = (int32_t)ISB_MAX(n_tokens / page_tokens, 1);
    return (isb_cache_size){n_pages,
                            device->commits_lazily ? IDLE_TOKENS / device->page_tokens : n_pages};
}
