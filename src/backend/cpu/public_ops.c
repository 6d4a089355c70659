/* The CPU's table for ops.h, and the tasks of its simpler kernels. */
#include "backend/public_ops.h"

#include "backend/cpu/attention_plan.h"
#include "backend/cpu/runner.h"

#include <stdlib.h>

typedef struct append_job {
    const isb_batch *batch;
    const isb_cache_append *append;
} append_job;

static void append_head(const void *context, int32_t head, int32_t thread)
{
    (void)thread;
    const append_job *job = context;
    const isb_cache_append *append = job->append;
    const isb_element element = append->element;
    for (isb_sequence_rows rows = {.seq = -1}; isb_batch_next(job->batch, &rows);) {
        const int32_t *pages = append->pages + append->page_indptr[rows.seq];
        int64_t position = append->positions[rows.seq];
        for (int32_t row = rows.first; row < rows.end; row++, position++) {
            int32_t page = pages[position / append->page_tokens];
            int64_t token = position % append->page_tokens;
            memcpy(isb_locate_head(&append->k_cache, element, page, token, head),
                   isb_locate_head(&append->k, element, 0, row, head),
                   (size_t)append->head_dim_qk * isb_element_bytes(element));
            memcpy(isb_locate_head(&append->v_cache, element, page, token, head),
                   isb_locate_head(&append->v, element, 0, row, head),
                   (size_t)append->head_dim_vo * isb_element_bytes(element));
        }
    }
}

static void append_tokens(isb_runner *base, const isb_batch *batch, const isb_cache_append *append)
{
    isb_cpu_runner *runner = (isb_cpu_runner *)base;
    isb_pool_run(runner->pool, append_head, &(append_job){batch, append}, append->n_kv_heads);
}

static void clear_padding(isb_runner *base, isb_rows rows, int32_t width)
{
    const isb_cpu_runner *runner = (const isb_cpu_runner *)base;
    for (int32_t next = 0, row = 0; next <= runner->n_sequences; next++) {
        const isb_extent *sequence = next < runner->n_sequences ? &runner->sequences[next] : NULL;
        for (; row < (sequence ? sequence->first_row : runner->step.n_rows); row++)
            memset(isb_locate_value(rows, row, 0), 0,
                   (size_t)width * isb_element_bytes(rows.element));
        row += sequence ? sequence->n_rows : 0;
    }
}

static int compare_with_extent(const void *key, const void *item)
{
    int32_t row = *(const int32_t *)key;
    const isb_extent *extent = item;
    return (row >= extent->first_row + extent->n_rows) - (row < extent->first_row);
}

typedef struct softmax_job {
    const isb_cpu_runner *runner;
    const isb_log_softmax *softmax;
} softmax_job;

static void log_softmax_task(const void *context, int32_t row, int32_t thread)
{
    (void)thread;
    const softmax_job *job = context;
    const isb_cpu_runner *runner = job->runner;
    if (bsearch(&row, runner->sequences, (size_t)runner->n_sequences, sizeof(isb_extent),
                compare_with_extent))
        isb_cpu_kernels(runner->base.device)->public_ops.log_softmax(job->softmax, row);
}

static void log_softmax(isb_runner *base, const isb_log_softmax *softmax)
{
    isb_cpu_runner *runner = (isb_cpu_runner *)base;
    isb_pool_run(runner->pool, log_softmax_task, &(softmax_job){runner, softmax}, runner->n_tokens);
    clear_padding(base, softmax->y, softmax->width);
}

const isb_public_ops isb_cpu_public_ops = {
    .plan_create = isb_cpu_plan_create,
    .plan_destroy = isb_cpu_plan_destroy,
    .attend = isb_cpu_attend_by_plan,
    .append = append_tokens,
    .log_softmax = log_softmax,
    .clear_padding = clear_padding,
};
