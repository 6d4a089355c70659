/* Causal attention over pages.
 *
 * Order:   keys come in segments of 256, counted from position 0. In a segment, scores are the
 *          product of group.h times the scale; weights are exp(score - the segment's maximum);
 *          weighted values are the product of group.h again, a page being a block; and the weights
 *          are summed in lanes, lane i taking keys i, i + 16 and so on, then by vec_sum. Segments
 *          are merged in ascending order, by merge_partial.
 * Free:    which queries go together, and which thread does which segment.
 * Padding: a key that a query cannot see gets weight 0 by selection. Its value is replaced by zero,
 *          unless it is finite and another query of the span sees it. That can change only the sign
 *          of a zero, which the last step erases.
 * Test:    tests/same/attention.c */
#ifndef ISB_BACKEND_CPU_KERNELS_ATTENTION_H
#define ISB_BACKEND_CPU_KERNELS_ATTENTION_H

#include "backend/cpu/kernels/append.h"
#include "backend/cpu/kernels/inputs.h"

#include <float.h>

/* A span's queries that share a key/value head, [token][head], and a thread's memory for them. */
typedef struct query_set {
    const isb_attention_job *job;
    isb_query_span span;
    int32_t kv_head;
    int32_t n_sharing;
    int32_t last_page;
    size_t key_bytes, value_bytes; /* of a head in a page */
    int32_t n_strips;              /* of the values */
    size_t sums_stride;
    isb_inputs queries;
    float *scores; /* [page][query][32] */
    isb_inputs weights;
    float *weighted;   /* [strip][query][32] */
    char *last_values; /* stands in for the last page's values */
    char *partials;    /* [query] */
} query_set;

KERNEL_INLINE isb_partial *locate_partial(const isb_attention_job *job, char *partials,
                                          ptrdiff_t index)
{
    return (isb_partial *)(partials + index * isb_partial_bytes(job->attention->heads.width));
}

static void clear_partial(isb_partial *partial, int32_t n_strips)
{
    /* Not -inf, so that a difference of maxima is never NaN. */
    partial->maximum = -FLT_MAX;
    partial->weight = 0;
    for (ptrdiff_t i = 0; i < (ptrdiff_t)n_strips * ISB_STRIP; i += ISB_LANES)
        vec_store(partial->weighted + i, vec_set(0));
}

/* The side with the smaller maximum is scaled down: into = fma(next, its scale, into * its scale).
 * Merging with a cleared partial changes nothing. */
KERNEL_INLINE void merge_partial(isb_partial *into, float maximum, float weight,
                                 const float *weighted, size_t strip_stride, int32_t n_strips)
{
    bool rises = maximum > into->maximum;
    float shrink = vec_first(vec_exp(vec_set(-fabsf(maximum - into->maximum))));
    float old_scale = rises ? shrink : 1;
    float new_scale = rises ? 1 : shrink;
    into->maximum = rises ? maximum : into->maximum;
    into->weight = fmaf(weight, new_scale, into->weight * old_scale);
    for (ptrdiff_t half = 0; half < 2 * (ptrdiff_t)n_strips; half++) {
        float *sum = into->weighted + half * ISB_LANES;
        vec next = vec_load(weighted + half / 2 * strip_stride + half % 2 * ISB_LANES);
        vec old = vec_mul(vec_load(sum), vec_set(old_scale));
        vec_store(sum, vec_fma(next, vec_set(new_scale), old));
    }
}

static void write_output(const isb_attention *attention, ptrdiff_t row, ptrdiff_t head,
                         const isb_partial *partial)
{
    ptrdiff_t width = isb_value_width(&attention->heads);
    float *output = (float *)attention->output + (row * attention->heads.n_query + head) * width;
    vec scale = vec_set(1 / partial->weight);
    for (ptrdiff_t i = 0; i < width; i += ISB_LANES) {
        vec mean = vec_mul(vec_load(partial->weighted + i), scale);
        vec_store_first(output + i, width - i, vec_add(mean, vec_set(0)));
    }
}

/* Copies the last page's values, with zeros for the slots after the span. */
static void copy_last_values(const query_set *set)
{
    isb_packing packing = set->job->packing;
    size_t n_filled = (size_t)set->span.first_position % ISB_PAGE_TOKENS + set->span.n_tokens;
    size_t half_lines = isb_block_bytes(packing) / 2 / ISB_LINE_BYTES;
    uint32_t kept_bits[ISB_BLOCK] = {0};
    for (size_t slot = 0; slot < n_filled; slot++) {
        size_t index = isb_input_index(BF16_PACKING, slot);
        if (packing == ISB_PACK_F32)
            kept_bits[slot] = UINT32_MAX;
        else
            kept_bits[index / 2 / ISB_LANES] |= 0xFFFFU << index % 2 * 16;
    }

    const char *from =
        locate_keys(set->job, &set->span, set->last_page, set->kv_head) + set->key_bytes;
    char *to = set->last_values;
    for (const char *end = from + set->value_bytes; from < end;) {
        for (size_t line = 0; line < half_lines; line++) {
            uint32_t kept = kept_bits[line];
            vec_store(to, kept ? vec_and_bits(vec_load(from), kept) : vec_set(0));
            from += ISB_LINE_BYTES;
            to += ISB_LINE_BYTES;
        }
    }
}

static bool last_values_are_finite(const query_set *set)
{
    vec zeros = vec_set(0);
    for (size_t offset = 0; offset < set->value_bytes; offset += ISB_LINE_BYTES) {
        vec words = vec_load(set->last_values + offset);
        vec products = vec_mul(words, vec_set(0));
        if (set->job->packing != ISB_PACK_F32)
            products = vec_fma(vec_shift_bits(words, 16), vec_set(0), products);
        zeros = vec_add(zeros, products);
    }
    return vec_sum(zeros) == 0;
}

/* Turns a query's scores for a segment, of which it sees `n_seen`, into weights. */
KERNEL_INLINE void weigh_scores(const query_set *set, int32_t query, ptrdiff_t n_pages,
                                ptrdiff_t n_seen, float *maximum, float *weight)
{
    static const float lane_numbers[ISB_LANES] = {0, 1, 2,  3,  4,  5,  6,  7,
                                                  8, 9, 10, 11, 12, 13, 14, 15};
    const isb_inputs weights = set->weights;
    const vec scale = vec_set(set->job->attention->scale);
    const float *raw = set->scores + (ptrdiff_t)query * ISB_STRIP;
    vec scores[ISB_SEGMENT_PAGES][2];
    vec largest = vec_set(-FLT_MAX);
    for (ptrdiff_t page = 0; page < n_pages; page++, raw += set->sums_stride) {
#pragma GCC unroll WHOLLY
        for (ptrdiff_t half = 0; half < 2; half++) {
            vec score = vec_mul(vec_load(raw + half * ISB_LANES), scale);
            ptrdiff_t n_left = n_seen - page * ISB_PAGE_TOKENS - half * ISB_LANES;
            if (n_left < ISB_LANES)
                score = vec_if_less(vec_load(lane_numbers), vec_set((float)n_left), score,
                                    vec_set(-INFINITY));
            scores[page][half] = score;
            largest = vec_max(score, largest);
        }
    }
    *maximum = vec_largest(largest);

    const vec shift = vec_set(*maximum);
    vec sum = vec_set(0);
    for (ptrdiff_t page = 0; page < n_pages; page++) {
        vec low = vec_exp(vec_sub(scores[page][0], shift));
        vec high = vec_exp(vec_sub(scores[page][1], shift));
        if (weights.rounded) {
            low = vec_round_bf16(low);
            high = vec_round_bf16(high);
        }
        sum = vec_add(vec_add(sum, low), high);
        store_inputs(locate_inputs(&weights, query, page), low, high);
    }
    *weight = vec_sum(sum);
}

/* Each page's product prefetches the next page that is needed. */
static void attend_segment(const query_set *set, int32_t segment)
{
    const isb_attention_job *job = set->job;
    const int32_t first_page = segment * ISB_SEGMENT_PAGES;
    const int32_t n_pages = ISB_MIN(set->last_page + 1 - first_page, ISB_SEGMENT_PAGES);
    const int32_t n_queries = set->queries.n_rows;
    const int32_t n_groups = ISB_CEIL_DIV(n_queries, GROUP_ROWS);
    const int32_t n_strips = set->n_strips;

    const char *reads[2 * ISB_SEGMENT_PAGES + 1];
    for (int32_t page = 0; page < n_pages; page++) {
        reads[page] = locate_keys(job, &set->span, first_page + page, set->kv_head);
        reads[n_pages + page] =
            first_page + page == set->last_page ? set->last_values : reads[page] + set->key_bytes;
    }
    reads[n_pages + n_pages] =
        locate_keys(job, &set->span, ISB_MIN(first_page + n_pages, set->last_page), set->kv_head);

    for (int32_t page = 0; page < n_pages; page++) {
        group_product product = {
            .weights = reads[page],
            .packing = job->packing,
            .n_blocks = set->queries.n_blocks,
            .sums = set->scores + page * set->sums_stride,
            .ahead = reads[page + 1],
        };
        multiply_groups(product, &set->queries, 0, n_groups, 0);
    }

    /* A query's first two scores make room for its maximum and its weight. */
    for (int32_t query = 0; query < n_queries; query++) {
        float *totals = set->scores + (ptrdiff_t)query * ISB_STRIP;
        int32_t position = set->span.first_position + query / set->n_sharing;
        weigh_scores(set, query, n_pages, position + 1 - segment * ISB_SEGMENT_TOKENS, &totals[0],
                     &totals[1]);
    }

    for (int32_t page = 0; page < n_pages; page++) {
        for (int32_t strip = 0; strip < n_strips; strip++) {
            size_t offset = strip * isb_block_bytes(job->packing);
            group_product product = {
                .weights = reads[n_pages + page] + offset,
                .packing = job->packing,
                .n_blocks = 1,
                .sums = set->weighted + strip * set->sums_stride,
                .continues = page > 0,
                .ahead = reads[n_pages + page + 1] + offset,
            };
            multiply_groups(product, &set->weights, 0, n_groups, page);
        }
    }

    for (ptrdiff_t query = 0; query < n_queries; query++) {
        const float *totals = set->scores + query * ISB_STRIP;
        merge_partial(locate_partial(job, set->partials, query), totals[0], totals[1],
                      set->weighted + query * ISB_STRIP, set->sums_stride, n_strips);
    }
}

static query_set gather_queries(const isb_attention_job *job, isb_query_span span, int32_t kv_head,
                                int32_t thread)
{
    const isb_heads *heads = &job->attention->heads;
    char *scratch = isb_scratch_piece(&job->scratch, thread);
    int32_t n_sharing = heads->n_query / heads->n_kv;
    int32_t n_queries = span.n_tokens * n_sharing;
    bool rounded = job->packing != ISB_PACK_F32;
    query_set set = {
        .job = job,
        .span = span,
        .kv_head = kv_head,
        .n_sharing = n_sharing,
        .last_page = span.first_position / ISB_PAGE_TOKENS,
        .key_bytes = isb_head_bytes(job->packing, heads->width),
        .value_bytes = isb_head_bytes(job->packing, isb_value_width(heads)),
        .n_strips = isb_count_blocks(isb_value_width(heads)),
        .sums_stride = isb_sums_stride(n_queries),
        .queries = {scratch + job->offsets.queries, n_queries, isb_count_blocks(heads->width),
                    rounded},
        .scores = (float *)(scratch + job->offsets.scores),
        .weights = {scratch + job->offsets.weights, n_queries, ISB_SEGMENT_PAGES, rounded},
        .weighted = (float *)(scratch + job->offsets.weighted),
        .last_values = scratch + job->offsets.last_values,
        .partials = scratch + job->offsets.partials,
    };
    for (int32_t query = 0; query < n_queries; query++) {
        const float *x = locate_head(job->attention, span.first_row + query / n_sharing,
                                     kv_head * n_sharing + query % n_sharing);
        pack_row(set.queries, query, x, heads->width, (isb_norm){NULL, 0});
    }
    return set;
}

static void attend_segments(const query_set *set, int32_t first_segment, int32_t end_segment)
{
    for (int32_t query = 0; query < set->queries.n_rows; query++)
        clear_partial(locate_partial(set->job, set->partials, query), set->n_strips);
    for (int32_t segment = first_segment; segment < end_segment; segment++)
        attend_segment(set, segment);
}

/* Declines a span in which an infinite or NaN value would reach an earlier token as 0 * value. */
static bool attend_span(const isb_attention_job *job, isb_query_span span, int32_t kv_head,
                        int32_t thread)
{
    query_set set = gather_queries(job, span, kv_head, thread);
    copy_last_values(&set);
    if (span.n_tokens > 1 && !last_values_are_finite(&set))
        return false;
    attend_segments(&set, 0, isb_span_segments(&span));
    for (int32_t query = 0; query < set.queries.n_rows; query++)
        write_output(job->attention, span.first_row + query / set.n_sharing,
                     kv_head * set.n_sharing + query % set.n_sharing,
                     locate_partial(job, set.partials, query));
    return true;
}

static isb_partial *locate_shared_partial(const isb_attention_job *job, const isb_query_span *span,
                                          ptrdiff_t segment, ptrdiff_t head)
{
    return locate_partial(job, job->partials,
                          (span->first_partial + segment) * job->attention->heads.n_query + head);
}

static void attend_task(const void *context, int32_t task, int32_t thread)
{
    const isb_attention_job *job = context;
    isb_visit visit = job->visits[task / job->attention->heads.n_kv];
    int32_t kv_head = task % job->attention->heads.n_kv;
    isb_query_span span = job->spans[visit.span];

    begin_products();
    if (span.first_partial >= 0) {
        query_set set = gather_queries(job, span, kv_head, thread);
        set.partials = (char *)locate_shared_partial(job, &span, visit.segment,
                                                     (ptrdiff_t)kv_head * set.n_sharing);
        if (visit.segment + 1 == isb_span_segments(&span))
            copy_last_values(&set);
        attend_segments(&set, visit.segment, visit.segment + 1);
    } else if (!attend_span(job, span, kv_head, thread)) {
        for (int32_t i = 0; i < span.n_tokens; i++) {
            isb_query_span token = {span.page_table, span.first_row + i, span.first_position + i, 1,
                                    -1};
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
    int32_t first_head = task % heads->n_kv * n_sharing;
    for (int32_t head = first_head; head < first_head + n_sharing; head++) {
        isb_partial *whole = locate_shared_partial(job, span, 0, head);
        for (int32_t segment = 1; segment < isb_span_segments(span); segment++) {
            const isb_partial *next = locate_shared_partial(job, span, segment, head);
            merge_partial(whole, next->maximum, next->weight, next->weighted, ISB_STRIP,
                          isb_count_blocks(isb_value_width(heads)));
        }
        write_output(job->attention, span->first_row, head, whole);
    }
}

#endif
