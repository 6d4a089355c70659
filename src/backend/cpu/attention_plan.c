/* Cuts planned attention into tasks. No cut crosses a sum, so none changes a bit. */
#include "backend/cpu/attention_plan.h"

#include "backend/cpu/runner.h"

#include <assert.h>
#include <math.h>
#include <stdlib.h>

enum {
    MAX_TILE_QUERIES = 128, /* enough to hide the cost of packing keys and values */
    /* A tile stays in L2. The runner of an isb_ops has more than this for each thread's scan. */
    MAX_TILE_BYTES = 576 << 10,
};

static isb_attention_offsets lay_out(const isb_attention_options *options, int32_t n_queries)
{
    return isb_lay_out_attention(n_queries, options->head_dim_qk, options->head_dim_vo,
                                 ISB_PACKED_BLOCKS);
}

static void list_sequences(isb_cpu_plan *plan, const isb_attention_options *options)
{
    int64_t n_sharing = options->n_qo_heads / options->n_kv_heads;
    const int32_t *key_starts = options->page_tokens ? options->page_indptr : options->kv_indptr;
    isb_planned_sequence *sequence = plan->sequences;
    sequence->first_query = options->qo_indptr[0];
    for (int32_t seq = 0; seq < options->n_seqs; seq++, sequence++) {
        sequence->n_queries = options->qo_indptr[seq + 1] - options->qo_indptr[seq];
        sequence->first_key = key_starts[seq];
        sequence->n_keys = options->kv_indptr[seq + 1] - options->kv_indptr[seq];
        int64_t n_pairs = (int64_t)sequence->n_queries * sequence->n_keys;
        sequence[1] = (isb_planned_sequence){
            .first_tile = sequence->first_tile +
                          ISB_CEIL_DIV(sequence->n_queries * n_sharing, plan->tile_queries),
            .first_mask_byte = sequence->first_mask_byte + ISB_CEIL_DIV(n_pairs, 8),
            .first_query = options->qo_indptr[seq + 1],
        };
    }
}

/* With a word to spare, since the mask is read a word at a time. */
static void *copy_array(const void *from, size_t n_bytes)
{
    void *copy = calloc(n_bytes + sizeof(uint64_t), 1);
    return copy && n_bytes > 0 ? memcpy(copy, from, n_bytes) : copy;
}

isb_status isb_cpu_plan_create(const isb_device *device, const isb_attention_options *options,
                               void **out, isb_error *err)
{
    *out = NULL;
    isb_cpu_plan *plan = calloc(1, sizeof *plan);
    if (!plan)
        return isb_fail_memory(err);
    size_t n_pages = options->page_tokens ? (size_t)options->page_indptr[options->n_seqs] : 0;
    isb_attention_options *kept = &plan->options;
    *kept = *options;
    kept->qo_indptr = kept->kv_indptr = kept->page_indptr = NULL;
    kept->pages = copy_array(options->pages, n_pages * sizeof *options->pages);
    kept->mask = options->mask ? copy_array(options->mask, (size_t)options->mask_bytes) : NULL;
    plan->sequences = calloc((size_t)options->n_seqs + 1, sizeof *plan->sequences);
    if (!plan->sequences || !kept->pages || (options->mask && !kept->mask)) {
        isb_cpu_plan_destroy(device, plan);
        return isb_fail_memory(err);
    }

    plan->tile_queries = MAX_TILE_QUERIES;
    while (plan->tile_queries > 1 && lay_out(options, plan->tile_queries).end > MAX_TILE_BYTES)
        plan->tile_queries /= 2;
    plan->offsets = lay_out(options, plan->tile_queries);
    list_sequences(plan, options);
    *out = plan;
    return ISB_OK;
}

void isb_cpu_plan_destroy(const isb_device *device, void *plan)
{
    (void)device;
    isb_cpu_plan *ours = plan;
    if (!ours)
        return;
    free((void *)ours->options.pages);
    free((void *)ours->options.mask);
    free(ours->sequences);
    free(ours);
}

static void clear_rows(const isb_attention_options *options, const isb_attention_buffers *buffers,
                       int64_t first_row, int64_t end_row)
{
    size_t head_bytes = (size_t)options->head_dim_vo * isb_element_bytes(buffers->element);
    for (int64_t row = first_row; row < end_row; row++) {
        for (int32_t head = 0; head < options->n_qo_heads; head++) {
            memset(isb_locate_head(&buffers->out, buffers->element, 0, row, head), 0, head_bytes);
            if (buffers->lse)
                buffers->lse[row * options->n_qo_heads + head] = -INFINITY;
        }
    }
}

void isb_cpu_attend_by_plan(isb_runner *base, const void *plan,
                            const isb_attention_buffers *buffers)
{
    isb_cpu_runner *runner = (isb_cpu_runner *)base;
    const isb_kernels *kernels = isb_cpu_kernels(base->device);
    if (buffers->element != ISB_BF16 && kernels->public_ops.for_floats)
        kernels = kernels->public_ops.for_floats;
    isb_plan_job job = {plan, buffers, 0, runner->thread_scratch};
    assert(job.plan->offsets.end <= job.scratch.bytes_each);

    const isb_attention_options *options = &job.plan->options;
    const isb_planned_sequence *ends = &job.plan->sequences[options->n_seqs];
    clear_rows(options, buffers, 0, job.plan->sequences[0].first_query);
    clear_rows(options, buffers, ends->first_query, buffers->n_queries);
    for (int64_t n_left = ends->first_tile; n_left > 0;) {
        int32_t n_tiles = (int32_t)ISB_MIN(n_left, INT32_MAX / options->n_kv_heads);
        job.last_tile = n_left - 1;
        isb_pool_run(runner->pool, kernels->public_ops.attend, &job, n_tiles * options->n_kv_heads);
        n_left -= n_tiles;
    }
}
