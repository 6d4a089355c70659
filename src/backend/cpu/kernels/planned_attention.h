/* Attention over a caller's buffers. Keys and values are packed as they are needed, a run at a
 * time.
 *
 * Order:   that of attention.h.
 * Padding: a value that is not finite is replaced by zeros, and the queries that see it are
 *          made NaN.
 * Test:    tests/same/planned_attention.c */
#ifndef ISB_BACKEND_CPU_KERNELS_PLANNED_ATTENTION_H
#define ISB_BACKEND_CPU_KERNELS_PLANNED_ATTENTION_H

#include "backend/cpu/attention_plan.h"
#include "backend/cpu/kernels/attention.h"
#include "backend/cpu/kernels/planned_packing.h"
#include "base/elementary.h"

/* One key head of one sequence. */
typedef struct buffer_source {
    const isb_attention_options *options;
    const isb_attention_buffers *buffers;
    const isb_planned_sequence *sequence;
    int32_t kv_head;
    /* The keys of each seen run, then their values. A key that no query sees is not read: its
     * entry points at a seen key of the same run. */
    const char *heads[2 * ISB_SEGMENT_PAGES][ISB_BLOCK];
} buffer_source;

static void locate_run(const buffer_source *from, int64_t first_key, uint32_t seen,
                       const char **keys, const char **values)
{
    const isb_attention_buffers *buffers = from->buffers;
    uint32_t page_tokens = (uint32_t)from->options->page_tokens;
    const int32_t *pages = from->options->pages + (page_tokens ? from->sequence->first_key : 0);
    for (int i = 0; i < ISB_BLOCK; i++) {
        uint32_t key = (uint32_t)first_key + (uint32_t)(seen >> i & 1U ? i : __builtin_ctz(seen));
        int64_t page = page_tokens ? pages[key / page_tokens] : 0;
        int64_t token = page_tokens ? key % page_tokens : from->sequence->first_key + (int64_t)key;
        keys[i] = isb_locate_head(&buffers->k, buffers->element, page, token, from->kv_head);
        values[i] = isb_locate_head(&buffers->v, buffers->element, page, token, from->kv_head);
    }
}

/* `index` is as in from->heads. */
KERNEL_INLINE head_slice slice_run(const buffer_source *from, const seen_runs *runs, int32_t index,
                                   int32_t first_block)
{
    int32_t width = index < runs->n_runs ? from->options->head_dim_qk : from->options->head_dim_vo;
    return (head_slice){from->heads[index],
                        from->heads[ISB_MIN(index + 1, 2 * runs->n_runs - 1)],
                        from->buffers->element,
                        first_block * ISB_BLOCK,
                        width,
                        ISB_MIN(isb_count_blocks(width) - first_block, ISB_PACKED_BLOCKS)};
}

static void multiply_packed(const buffer_source *from, group_product product,
                            const isb_inputs *inputs, int32_t first_block)
{
    product.packing = packing_of(from->buffers->element);
    product.ahead = product.weights;
    multiply_groups(product, inputs, 0, ISB_CEIL_DIV(inputs->n_rows, GROUP_ROWS), first_block);
}

static void score_buffers(void *source, const query_set *set, const seen_runs *runs)
{
    buffer_source *from = source;
    for (int32_t run = 0; run < runs->n_runs; run++) {
        int32_t number = runs->numbers[run];
        locate_run(from, runs->first_key + (int64_t)number * ISB_BLOCK, runs->by_any[number],
                   from->heads[run], from->heads[runs->n_runs + run]);
    }
    for (int32_t run = 0; run < runs->n_runs; run++) {
        for (int32_t block = 0; block < set->queries.n_blocks; block += ISB_PACKED_BLOCKS) {
            head_slice keys = slice_run(from, runs, run, block);
            pack_keys(keys, set->packed);
            group_product product = {.weights = set->packed,
                                     .n_blocks = keys.n_blocks,
                                     .sums = set->products + run * set->products_stride,
                                     .continues = block > 0};
            multiply_packed(from, product, &set->queries, block);
        }
    }
}

static void pack_finite_values(const query_set *set, head_slice values, int32_t run_number)
{
    if (pack_values(values, UINT32_MAX, set->packed))
        return;
    uint32_t finite = find_finite_heads(values);
    pack_values(values, finite, set->packed);
    for (int32_t query = 0; query < set->n_queries; query++)
        if (set->states[query].seen[run_number] & ~finite)
            partial_of(set, query)->weight = NAN;
}

static void sum_buffers(void *source, const query_set *set, const seen_runs *runs)
{
    const buffer_source *from = source;
    const size_t block_bytes = isb_block_bytes(packing_of(from->buffers->element));
    for (int32_t first = 0; first < set->n_strips; first += ISB_PACKED_BLOCKS) {
        int32_t n_strips = ISB_MIN(set->n_strips - first, ISB_PACKED_BLOCKS);
        for (int32_t run = 0; run < runs->n_runs; run++) {
            pack_finite_values(set, slice_run(from, runs, runs->n_runs + run, first),
                               runs->numbers[run]);
            for (int32_t strip = 0; strip < n_strips; strip++) {
                group_product product = {.weights = set->packed + strip * block_bytes,
                                         .n_blocks = 1,
                                         .sums = set->products + strip * set->products_stride,
                                         .continues = run > 0};
                multiply_packed(from, product, &set->weights, run);
            }
        }
        merge_strips(set, first, n_strips);
    }
}

static const isb_planned_sequence *find_sequence(const isb_cpu_plan *plan, int64_t tile_number)
{
    int32_t low = 0;
    for (int32_t high = plan->options.n_seqs - 1; low < high;) {
        int32_t middle = low + (high - low) / 2;
        if (plan->sequences[middle + 1].first_tile <= tile_number)
            low = middle + 1;
        else
            high = middle;
    }
    return &plan->sequences[low];
}

static query_set open_tile(const isb_plan_job *job, const isb_planned_sequence *sequence,
                           int64_t tile_number, int32_t thread)
{
    const isb_cpu_plan *plan = job->plan;
    const isb_attention_options *options = &plan->options;
    int32_t n_sharing = options->n_qo_heads / options->n_kv_heads;
    int64_t first = (tile_number - sequence->first_tile) * plan->tile_queries;
    query_set set = {
        .sees = {(int64_t)sequence->n_keys - sequence->n_queries, sequence->n_keys, options->window,
                 options->causal, options->mask ? options->mask + sequence->first_mask_byte : NULL},
        .first_query = first,
        .n_queries =
            (int32_t)ISB_MIN((int64_t)sequence->n_queries * n_sharing - first, plan->tile_queries),
        .n_sharing = n_sharing,
        .n_strips = isb_count_blocks(options->head_dim_vo),
        .scale = options->scale,
        .soft_cap = options->soft_cap,
    };
    lend_memory(&set, isb_scratch_piece(&job->scratch, thread), &plan->offsets,
                options->head_dim_qk, job->buffers->element == ISB_BF16);
    return set;
}

typedef struct head_place {
    int64_t row, head;
} head_place;

KERNEL_INLINE head_place place_of_query(const buffer_source *from, const query_set *set,
                                        int32_t query)
{
    int64_t number = set->first_query + query;
    return (head_place){from->sequence->first_query + number / set->n_sharing,
                        (int64_t)from->kv_head * set->n_sharing + number % set->n_sharing};
}

static void end_query(const buffer_source *from, const query_set *set, int32_t query)
{
    const isb_attention_buffers *buffers = from->buffers;
    const isb_partial *partial = partial_of(set, query);
    head_place at = place_of_query(from, set, query);
    isb_rows out = {isb_locate_head(&buffers->out, buffers->element, 0, at.row, at.head),
                    buffers->element, 0};
    const ptrdiff_t width = from->options->head_dim_vo;
    vec scale = vec_set(partial->weight == 0 ? 0 : 1 / partial->weight);
    for (ptrdiff_t first = 0; first < width; first += ISB_STRIP) {
        float columns[ISB_STRIP];
#pragma GCC unroll WHOLLY
        for (size_t i = 0; i < ISB_STRIP; i++)
            columns[i] = partial->weighted[first + output_of_column(out.element, i)];
        for (ptrdiff_t i = first; i < ISB_MIN(first + ISB_STRIP, width); i += ISB_LANES)
            store_values(out, 0, i, width - i,
                         vec_add(vec_mul(vec_load(columns + i - first), scale), vec_set(0)));
    }
    if (buffers->lse)
        buffers->lse[at.row * from->options->n_qo_heads + at.head] =
            partial->weight > 0 ? (float)((partial->maximum + isb_log(partial->weight)) / ISB_LN2)
            : partial->weight == 0 ? -INFINITY
                                   : NAN;
}

static void attend_tile_task(const void *context, int32_t task, int32_t thread)
{
    const isb_plan_job *job = context;
    const isb_attention_options *options = &job->plan->options;
    int64_t tile_number = job->last_tile - task / options->n_kv_heads;
    buffer_source from;
    from.options = options;
    from.buffers = job->buffers;
    from.sequence = find_sequence(job->plan, tile_number);
    from.kv_head = task % options->n_kv_heads;
    const query_set set = open_tile(job, from.sequence, tile_number, thread);

    isb_element element = job->buffers->element;
    for (int32_t query = 0; query < set.n_queries; query++) {
        head_place at = place_of_query(&from, &set, query);
        pack_query(&set.queries, query, element,
                   isb_locate_head(&job->buffers->q, element, 0, at.row, at.head),
                   options->head_dim_qk);
    }
    begin_products();
    clear_partials(&set);
    walk_segments(&set, range_of_set(&set), (key_source){score_buffers, sum_buffers}, &from);
    end_products();
    for (int32_t query = 0; query < set.n_queries; query++)
        end_query(&from, &set, query);
}

#endif
