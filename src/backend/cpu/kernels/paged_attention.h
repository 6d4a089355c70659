/* Causal attention over the KV cache. A page is a run of keys, and is read where it lies.
 *
 * Order:   that of attention.h.
 * Padding: the values after a span's last token are replaced by zeros. If a value that is not
 *          finite could reach a token only because of the span's others, each token goes alone.
 * Test:    tests/same/attention.c, tests/same/sharing.c */
#ifndef ISB_BACKEND_CPU_KERNELS_PAGED_ATTENTION_H
#define ISB_BACKEND_CPU_KERNELS_PAGED_ATTENTION_H

#include "backend/cpu/kernels/append.h"
#include "backend/cpu/kernels/attention.h"

/* One key head of the sequence that a span belongs to. */
typedef struct page_source {
    const isb_attention_job *job;
    isb_query_span span;
    int32_t kv_head;
    int32_t last_page;
    size_t key_bytes, value_bytes; /* of a head in a page */
    /* The keys of each seen page, then their values, then what the next segment reads first. */
    const char *reads[2 * ISB_SEGMENT_PAGES + 1];
} page_source;

KERNEL_INLINE const char *keys_of_page(const page_source *from, int64_t page)
{
    return locate_keys(from->job, &from->span, (int32_t)page, from->kv_head);
}

static void write_output(const isb_attention *attention, ptrdiff_t row, ptrdiff_t head,
                         const isb_partial *partial)
{
    ptrdiff_t width = isb_value_width(&attention->heads);
    float *output = (float *)attention->output + (row * attention->heads.n_query + head) * width;
    float total = partial->weight;
    if (attention->sinks) {
        vec lead = vec_set(attention->sinks[head] - partial->maximum);
        total += vec_first(vec_exp(vec_at_most(lead, EXP_INFINITE)));
    }
    vec scale = vec_set(1 / total);
    for (ptrdiff_t i = 0; i < width; i += ISB_LANES) {
        vec mean = vec_mul(vec_load(partial->weighted + i), scale);
        vec_store_first(output + i, width - i, vec_add(mean, vec_set(0)));
    }
}

/* Copies the last page's values, with zeros for the slots after the span. */
static void copy_last_values(const page_source *from, char *to)
{
    isb_packing packing = from->job->packing;
    size_t n_filled = (size_t)from->span.first_position % ISB_PAGE_TOKENS + from->span.n_tokens;
    size_t half_lines = isb_block_bytes(packing) / 2 / ISB_LINE_BYTES;
    uint32_t kept_bits[ISB_BLOCK] = {0};
    for (size_t slot = 0; slot < n_filled; slot++) {
        size_t index = isb_input_index(BF16_PACKING, slot);
        if (packing == ISB_PACK_F32)
            kept_bits[slot] = UINT32_MAX;
        else
            kept_bits[index / 2 / ISB_LANES] |= 0xFFFFU << index % 2 * 16;
    }

    const char *values = keys_of_page(from, from->last_page) + from->key_bytes;
    for (const char *end = values + from->value_bytes; values < end;) {
        for (size_t line = 0; line < half_lines; line++) {
            uint32_t kept = kept_bits[line];
            vec_store(to, kept ? vec_and_bits(vec_load(values), kept) : vec_set(0));
            values += ISB_LINE_BYTES;
            to += ISB_LINE_BYTES;
        }
    }
}

static bool are_finite(const page_source *from, const char *values)
{
    vec zeros = vec_set(0);
    for (size_t offset = 0; offset < from->value_bytes; offset += ISB_LINE_BYTES) {
        vec words = vec_load(values + offset);
        vec products = vec_mul(words, vec_set(0));
        if (from->job->packing != ISB_PACK_F32)
            products = vec_fma(vec_shift_bits(words, 16), vec_set(0), products);
        zeros = vec_add(zeros, products);
    }
    return vec_sum(zeros) == 0;
}

/* Each page's product prefetches the next page that is needed. */
static void score_pages(void *source, const query_set *set, const seen_runs *runs)
{
    page_source *from = source;
    const int32_t n_pages = runs->n_runs;
    int64_t page = runs->first_key / ISB_PAGE_TOKENS + runs->numbers[0];
    for (int32_t run = 0; run < n_pages; run++, page++) {
        from->reads[run] = keys_of_page(from, page);
        from->reads[n_pages + run] =
            page == from->last_page ? set->packed : from->reads[run] + from->key_bytes;
    }
    from->reads[n_pages + n_pages] = keys_of_page(from, ISB_MIN(page, from->last_page));

    for (int32_t run = 0; run < n_pages; run++) {
        group_product product = {
            .weights = from->reads[run],
            .packing = from->job->packing,
            .n_blocks = set->queries.n_blocks,
            .sums = set->products + run * set->products_stride,
            .ahead = from->reads[run + 1],
        };
        multiply_groups(product, &set->queries, 0, ISB_CEIL_DIV(set->n_queries, GROUP_ROWS), 0);
    }
}

static void sum_pages(void *source, const query_set *set, const seen_runs *runs)
{
    const page_source *from = source;
    const char *const *values = from->reads + runs->n_runs;
    const int32_t n_groups = ISB_CEIL_DIV(set->n_queries, GROUP_ROWS);
    for (int32_t run = 0; run < runs->n_runs; run++) {
        for (int32_t strip = 0; strip < set->n_strips; strip++) {
            size_t offset = strip * isb_block_bytes(from->job->packing);
            group_product product = {
                .weights = values[run] + offset,
                .packing = from->job->packing,
                .n_blocks = 1,
                .sums = set->products + strip * set->products_stride,
                .continues = run > 0,
                .ahead = values[run + 1] + offset,
            };
            multiply_groups(product, &set->weights, 0, n_groups, run);
        }
    }
    merge_strips(set, 0, set->n_strips);
}

static page_source open_pages(const isb_attention_job *job, isb_query_span span, int32_t kv_head)
{
    const isb_heads *heads = &job->attention->heads;
    return (page_source){
        .job = job,
        .span = span,
        .kv_head = kv_head,
        .last_page = span.first_position / ISB_PAGE_TOKENS,
        .key_bytes = isb_head_bytes(job->packing, heads->width),
        .value_bytes = isb_head_bytes(job->packing, isb_value_width(heads)),
    };
}

/* Of one span, or of several single tokens. Those count as the tokens from the first's position on,
 * which is as good for the keys that they all see. */
static query_set gather_queries(const isb_attention_job *job, const isb_query_span *spans,
                                int32_t n_spans, int32_t kv_head, int32_t thread)
{
    const isb_attention *attention = job->attention;
    const isb_heads *heads = &attention->heads;
    int32_t n_sharing = heads->n_query / heads->n_kv;
    query_set set = {
        .sees = {spans->first_position, .window = n_spans > 1 ? 0 : attention->window,
                 .causal = true},
        .n_queries = n_spans * spans->n_tokens * n_sharing,
        .n_sharing = n_sharing,
        .n_strips = isb_count_blocks(isb_value_width(heads)),
        .scale = attention->scale,
        .soft_cap = attention->soft_cap,
    };
    lend_memory(&set, isb_scratch_piece(&job->scratch, thread), &job->offsets, heads->width,
                job->packing != ISB_PACK_F32);
    for (int32_t query = 0; query < set.n_queries; query++) {
        int32_t token = query / n_sharing;
        int32_t row = n_spans > 1 ? spans[token].first_row : spans->first_row + token;
        const float *x = locate_head(attention, row, kv_head * n_sharing + query % n_sharing);
        pack_row(set.queries, query, x, heads->width, (isb_norm){NULL, 0});
    }
    return set;
}

static void walk_pages(page_source *from, const query_set *set, key_range keys)
{
    walk_segments(set, keys, (key_source){score_pages, sum_pages}, from);
}

static void finish_span(page_source *from, const query_set *set, key_range keys)
{
    walk_pages(from, set, keys);
    for (int32_t query = 0; query < set->n_queries; query++)
        write_output(from->job->attention, from->span.first_row + query / set->n_sharing,
                     from->kv_head * set->n_sharing + query % set->n_sharing,
                     partial_of(set, query));
}

/* Returns false, with nothing written, if a span of several tokens has a value that is not finite
 * in its last page, or in the page where its window begins. Some tokens may not see that value,
 * and a weight of 0 times it would give them NaN. */
static bool attend_span(const isb_attention_job *job, isb_query_span span, int32_t kv_head,
                        int32_t thread)
{
    page_source from = open_pages(job, span, kv_head);
    query_set set = gather_queries(job, &span, 1, kv_head, thread);
    key_range keys = range_of_set(&set);
    int64_t first_page = keys.first / ISB_PAGE_TOKENS;
    copy_last_values(&from, set.packed);
    if (span.n_tokens > 1 && !are_finite(&from, set.packed))
        return false;
    if (span.n_tokens > 1 && set.sees.window && first_page < from.last_page &&
        !are_finite(&from, keys_of_page(&from, first_page) + from.key_bytes))
        return false;
    clear_partials(&set);
    finish_span(&from, &set, keys);
    return true;
}

/* All the members meet the shared segments, and then each goes on to its own. */
static void attend_jointly(const isb_attention_job *job, const isb_query_span *members,
                           int32_t kv_head, int32_t thread)
{
    int64_t n_shared = (int64_t)members->n_shared_segments * ISB_SEGMENT_TOKENS;
    page_source from = open_pages(job, *members, kv_head);
    query_set all = gather_queries(job, members, members->n_members, kv_head, thread);
    clear_partials(&all);
    walk_pages(&from, &all, (key_range){0, n_shared});
    for (ptrdiff_t i = 0; i < members->n_members; i++) {
        from = open_pages(job, members[i], kv_head);
        query_set own = gather_queries(job, &members[i], 1, kv_head, thread);
        own.partials = (char *)partial_of(&all, i * all.n_sharing);
        copy_last_values(&from, own.packed);
        finish_span(&from, &own, (key_range){n_shared, range_of_set(&own).end});
    }
}

/* `index` counts from the first segment that the span sees. */
static isb_partial *locate_shared_partial(const isb_attention_job *job, const isb_query_span *span,
                                          ptrdiff_t index, ptrdiff_t head)
{
    const isb_heads *heads = &job->attention->heads;
    return (isb_partial *)(job->partials + ((span->first_partial + index) * heads->n_query + head) *
                                               isb_partial_bytes(isb_value_width(heads)));
}

static void attend_task(const void *context, int32_t task, int32_t thread)
{
    const isb_attention_job *job = context;
    isb_visit visit = job->visits[task / job->attention->heads.n_kv];
    int32_t kv_head = task % job->attention->heads.n_kv;
    isb_query_span span = job->spans[visit.span];

    begin_products();
    if (span.first_partial >= 0) {
        page_source from = open_pages(job, span, kv_head);
        query_set set = gather_queries(job, &span, 1, kv_head, thread);
        set.partials = (char *)locate_shared_partial(job, &span, visit.segment,
                                                     (ptrdiff_t)kv_head * set.n_sharing);
        if (visit.segment + 1 == isb_span_segments(&span, set.sees.window))
            copy_last_values(&from, set.packed);
        int64_t key = range_of_set(&set).first + (int64_t)visit.segment * ISB_SEGMENT_TOKENS;
        clear_partials(&set);
        walk_pages(&from, &set, (key_range){key, key + 1});
    } else if (span.n_members > 1) {
        attend_jointly(job, &job->spans[visit.span], kv_head, thread);
    } else if (!attend_span(job, span, kv_head, thread)) {
        for (int32_t i = 0; i < span.n_tokens; i++) {
            isb_query_span token = {
                span.page_table, span.first_row + i, span.first_position + i, 1, -1, 1, 0};
            attend_span(job, token, kv_head, thread);
        }
    }
    end_products();
}

static void merge_task(const void *context, int32_t task, int32_t thread)
{
    (void)thread;
    const isb_attention_job *job = context;
    const isb_heads *heads = &job->attention->heads;
    const isb_query_span *span = &job->spans[job->split_spans[task / heads->n_kv]];
    int32_t n_sharing = heads->n_query / heads->n_kv;
    int32_t n_segments = isb_span_segments(span, job->attention->window);
    int32_t first_head = task % heads->n_kv * n_sharing;
    for (int32_t head = first_head; head < first_head + n_sharing; head++) {
        isb_partial *whole = locate_shared_partial(job, span, 0, head);
        for (int32_t segment = 1; segment < n_segments; segment++) {
            const isb_partial *next = locate_shared_partial(job, span, segment, head);
            merge_values(whole->weighted, merge_weight(whole, next->maximum, next->weight),
                         next->weighted, ISB_STRIP, isb_count_blocks(isb_value_width(heads)));
        }
        write_output(job->attention, span->first_row, head, whole);
    }
}

#endif
