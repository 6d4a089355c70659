/* Checks a call that appends to a paged cache. */
#include "backend/measure.h"
#include "backend/public_ops.h"
#include "base/memory.h"
#include "ops/heads.h"

#include <inttypes.h>

typedef struct call {
    isb_runner *runner;
    isb_batch batch;
    isb_cache_append append;
} call;

static void append_tokens(void *context)
{
    call *c = context;
    c->runner->device->ops->public_ops->append(c->runner, &c->batch, &c->append);
}

static isb_status check_sizes(const isb_ops *ops, const isb_cache_append *append, isb_error *err)
{
    ISB_TRY(isb_check_count("n_kv_heads", append->n_kv_heads, 1, ISB_MAX_HEADS, err));
    ISB_TRY(isb_check_count("head_dim_qk", append->head_dim_qk, 1, ISB_MAX_OPS_HEAD_WIDTH, err));
    ISB_TRY(isb_check_count("head_dim_vo", append->head_dim_vo, 1, ISB_MAX_OPS_HEAD_WIDTH, err));
    ISB_TRY(isb_check_count("page_tokens", append->page_tokens, 1, ISB_MAX_PAGE_TOKENS, err));
    ISB_TRY(isb_check_count("n_pages", append->n_pages, 1, INT32_MAX, err));
    ISB_TRY(isb_check_count("n_listed", append->n_listed, 0, INT32_MAX, err));
    ISB_TRY(isb_measure_width(ops->device, "head_dim_qk", append->head_dim_qk, err));
    return isb_measure_width(ops->device, "head_dim_vo", append->head_dim_vo, err);
}

static isb_status check_buffers(const isb_ops *ops, const isb_batch *batch,
                                isb_cache_append *append, isb_error *err)
{
    int flags = ISB_ANY_LAYOUT | isb_rows_flags(batch);
    ISB_TRY(isb_check_address(ops, "positions", append->positions, sizeof(int32_t), flags, err));
    ISB_TRY(
        isb_check_address(ops, "page_indptr", append->page_indptr, sizeof(int32_t), flags, err));
    flags |= append->n_listed == 0 ? ISB_OPTIONAL : 0;
    ISB_TRY(isb_check_address(ops, "pages", append->pages, sizeof(int32_t), flags, err));

    isb_head_shape tokens = isb_shape_heads(append->element, batch->n_tokens, 0, append->n_kv_heads,
                                            append->head_dim_qk);
    isb_head_shape cache = isb_shape_heads(append->element, append->n_pages, append->page_tokens,
                                           append->n_kv_heads, append->head_dim_qk);
    ISB_TRY(isb_check_heads(ops, "k", &append->k, tokens, err));
    ISB_TRY(isb_check_heads(ops, "k_cache", &append->k_cache, cache, err));
    tokens.width = cache.width = append->head_dim_vo;
    ISB_TRY(isb_check_heads(ops, "v", &append->v, tokens, err));
    return isb_check_heads(ops, "v_cache", &append->v_cache, cache, err);
}

static isb_status check_pages(const isb_cache_append *append, isb_sequence_rows rows,
                              isb_error *err)
{
    int32_t first = append->page_indptr[rows.seq];
    int32_t end = append->page_indptr[rows.seq + 1];
    int32_t position = append->positions[rows.seq];
    if (first < 0 || first > end || end > append->n_listed)
        return isb_fail(err, ISB_INVALID, "page_indptr[%d] is %d and the next %d; n_listed is %d",
                        rows.seq, first, end, append->n_listed);
    if (position < 0)
        return isb_fail(err, ISB_INVALID, "positions[%d] is %d", rows.seq, position);
    int64_t length = (int64_t)position + (rows.end - rows.first);
    int64_t n_needed = ISB_CEIL_DIV(length, append->page_tokens);
    if (n_needed > end - first)
        return isb_fail(err, ISB_INVALID,
                        "sequence %d has %d pages, and its %" PRId64 " keys need %" PRId64,
                        rows.seq, end - first, length, n_needed);
    for (int32_t i = first + position / append->page_tokens; i < first + n_needed; i++)
        if (append->pages[i] < 0 || append->pages[i] >= append->n_pages)
            return isb_fail(err, ISB_INVALID, "pages[%d] is %d, and the cache has %d pages", i,
                            append->pages[i], append->n_pages);
    return ISB_OK;
}

isb_status isb_cache_append_run(isb_ops *ops, const isb_batch *batch,
                                const isb_cache_append *append, isb_error *err)
{
    call c = {.runner = ops->runner};
    ISB_TRY(isb_read_arguments(&c.append, sizeof c.append, append, "isb_cache_append", err));
    ISB_TRY(check_sizes(ops, &c.append, err));
    ISB_TRY(isb_read_batch(ops, batch, true, NULL, &c.batch, err));
    ISB_TRY(check_buffers(ops, &c.batch, &c.append, err));
    isb_sequence_rows rows = {.seq = -1};
    while (ops->device->on_host && isb_batch_next(&c.batch, &rows))
        ISB_TRY(check_pages(&c.append, rows, err));
    return isb_ops_run(ops, &c.batch, true, append_tokens, &c, err);
}
