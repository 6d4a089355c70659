/* Cuts attention into tasks. Segments are fixed by position and always merged in order, so it
 * changes no bit whether one thread walks a token's segments or several share them. */
#include "backend/cpu/runner.h"

#include <assert.h>

enum {
    SPAN_QUERIES = 128,   /* so that a span's scores for a segment stay in L2 */
    TASKS_PER_THREAD = 8, /* a token with more than such a task's share of the work is split */
    JOINT_TASKS_PER_THREAD = 3, /* at least, however many sequences share their pages */
};

/* A power of two, so that spans tile a page. */
static int32_t span_tokens(const isb_heads *heads)
{
    int32_t n_tokens = ISB_PAGE_TOKENS;
    while (n_tokens > 1 && n_tokens * (heads->n_query / heads->n_kv) > SPAN_QUERIES)
        n_tokens /= 2;
    return n_tokens;
}

static isb_attention_offsets lay_out(const isb_heads *heads)
{
    int32_t n_queries = span_tokens(heads) * (heads->n_query / heads->n_kv);
    int32_t value_width = isb_value_width(heads);
    return isb_lay_out_attention(n_queries, heads->width, value_width,
                                 isb_count_blocks(value_width));
}

size_t isb_cpu_attend_bytes(const isb_runner_limits *limits)
{
    size_t n_bytes = 0;
    for (int32_t i = 0; i < limits->n_views; i++)
        n_bytes = ISB_MAX(n_bytes, lay_out(&limits->views[i].heads).end);
    return n_bytes;
}

size_t isb_cpu_partials_bytes(const isb_runner_limits *limits)
{
    size_t n_bytes = 0;
    for (const isb_view *view = limits->views; view < limits->views + limits->n_views; view++)
        n_bytes = ISB_MAX(n_bytes, (size_t)view->heads.n_query *
                                       isb_partial_bytes(isb_value_width(&view->heads)));
    return n_bytes;
}

static int32_t cut_spans(isb_cpu_runner *runner, int32_t max_tokens, isb_page_kind kind)
{
    const isb_step *step = &runner->step;
    int32_t n_spans = 0;
    for (int32_t seq = 0; seq < step->n_seqs; seq++) {
        int32_t end = step->cu_seqlens[seq + 1];
        for (int32_t row = step->cu_seqlens[seq]; row < end;) {
            int32_t position = runner->positions[row];
            int32_t n_tokens = ISB_MIN(end - row, max_tokens - position % max_tokens);
            runner->spans[n_spans++] = (isb_query_span){
                isb_page_table(step, kind, seq), row, position, n_tokens, -1, 1, 0};
            row += n_tokens;
        }
    }
    return n_spans;
}

/* The whole segments before a single token, if it sees them all. */
static int32_t count_sharable(const isb_query_span *span, int32_t window)
{
    bool sees_all = window == 0 || span->first_position < window;
    return span->n_tokens == 1 && sees_all ? span->first_position / ISB_SEGMENT_TOKENS : 0;
}

static int compare_segments(const isb_query_span *a, const isb_query_span *b, ptrdiff_t first,
                            size_t n_segments)
{
    ptrdiff_t page = first * ISB_SEGMENT_PAGES;
    return memcmp(a->page_table + page, b->page_table + page,
                  n_segments * ISB_SEGMENT_PAGES * sizeof *a->page_table);
}

/* Spans with nothing to share stay in their order, at the end. */
static bool goes_before(const isb_query_span *a, const isb_query_span *b)
{
    int32_t n_a = a->n_shared_segments;
    int32_t n_b = b->n_shared_segments;
    int order = compare_segments(a, b, 0, (size_t)ISB_MIN(n_a, n_b));
    return order ? order < 0 : n_a > n_b;
}

/* By insertion, since qsort allocates. */
static void sort_spans(isb_query_span *spans, int32_t n_spans)
{
    for (int32_t i = 1; i < n_spans; i++) {
        isb_query_span span = spans[i];
        int32_t place = 0;
        for (int32_t end = i; place < end;) {
            int32_t middle = (place + end) / 2;
            if (goes_before(&span, &spans[middle]))
                end = middle;
            else
                place = middle + 1;
        }
        memmove(spans + place + 1, spans + place, (size_t)(i - place) * sizeof span);
        spans[place] = span;
    }
}

/* With the span before it; 0 at the end. */
static int32_t count_common(const isb_query_span *span, const isb_query_span *end)
{
    int32_t most = span < end ? ISB_MIN(span->n_shared_segments, span[-1].n_shared_segments) : 0;
    int32_t n_common = 0;
    while (n_common < most && compare_segments(span - 1, span, n_common, 1) == 0)
        n_common++;
    return n_common;
}

/* A span joins if that saves reading, unless it has much more in common with the next. */
static void gather_members(isb_query_span *first, const isb_query_span *end, int32_t max_members)
{
    int32_t n_shared = 0;
    int32_t n = 1;
    for (int32_t n_common = count_common(first + 1, end); n < max_members && n_common > 0; n++) {
        int32_t n_with_it = n == 1 ? n_common : ISB_MIN(n_common, n_shared);
        int32_t n_next = count_common(first + n + 1, end);
        if (n * n_with_it <= (n - 1) * n_shared || n_next > 2 * n_common)
            break;
        first[n].n_members = 0;
        n_shared = n_with_it;
        n_common = n_next;
    }
    first->n_members = n;
    first->n_shared_segments = n_shared;
}

/* Returns how many keys need not be read again. */
static uint64_t join_spans(isb_cpu_runner *runner, int32_t n_spans, const isb_attention *attention)
{
    isb_query_span *spans = runner->spans;
    int64_t n_sharable = 0;
    for (int32_t i = 0; i < n_spans; i++) {
        spans[i].n_shared_segments = count_sharable(&spans[i], attention->window);
        n_sharable += spans[i].n_shared_segments > 0;
    }
    if (n_sharable < 2)
        return 0;
    sort_spans(spans, n_spans);

    int64_t n_each =
        n_sharable * attention->heads.n_kv / runner->base.threads / JOINT_TASKS_PER_THREAD;
    int32_t max_members = (int32_t)ISB_MIN(n_each, span_tokens(&attention->heads));
    uint64_t n_segments = 0;
    for (isb_query_span *span = spans; span < spans + n_spans; span += span->n_members) {
        gather_members(span, spans + n_spans, max_members);
        n_segments += (uint64_t)(span->n_members - 1) * (uint64_t)span->n_shared_segments;
    }
    return n_segments * ISB_SEGMENT_TOKENS;
}

static int64_t span_work(const isb_query_span *span, int32_t window)
{
    int32_t n_keys = span->first_position + span->n_tokens;
    return (int64_t)span->n_tokens * (window ? ISB_MIN(n_keys, window) : n_keys);
}

static int32_t split_long_spans(isb_cpu_runner *runner, int32_t n_spans,
                                const isb_attention *attention)
{
    if (runner->base.threads == 1)
        return 0;
    int64_t work = 0;
    for (int32_t i = 0; i < n_spans; i++)
        work += span_work(&runner->spans[i], attention->window);
    int64_t share = work * attention->heads.n_kv / runner->base.threads / TASKS_PER_THREAD;

    int32_t n_split = 0;
    int32_t n_partials = 0;
    for (int32_t i = 0; i < n_spans; i++) {
        isb_query_span *span = &runner->spans[i];
        int32_t n_segments = isb_span_segments(span, attention->window);
        if (span->n_tokens == 1 && span->n_members == 1 && n_segments > 1 &&
            span_work(span, attention->window) > share &&
            n_partials + n_segments <= runner->max_partials) {
            span->first_partial = n_partials;
            n_partials += n_segments;
            runner->split_spans[n_split++] = i;
        }
    }
    return n_split;
}

/* Backwards, which starts a prompt's longest tasks first. */
static int32_t list_visits(isb_cpu_runner *runner, int32_t n_spans, int32_t window)
{
    int32_t n_visits = 0;
    for (int32_t i = n_spans - 1; i >= 0; i--) {
        const isb_query_span *span = &runner->spans[i];
        int32_t n_apart =
            span->first_partial < 0 ? span->n_members > 0 : isb_span_segments(span, window);
        for (int32_t segment = 0; segment < n_apart; segment++)
            runner->visits[n_visits++] = (isb_visit){i, segment};
    }
    return n_visits;
}

static void attend(isb_runner *base, const isb_attention *attention,
                   const isb_latent_attention *latent)
{
    isb_cpu_runner *runner = (isb_cpu_runner *)base;
    const isb_kernels *kernels = isb_cpu_kernels(base->device);
    const isb_heads *heads = &attention->heads;
    isb_attention_job job = {
        .attention = attention,
        .latent = latent,
        .packing = isb_cpu_packing(base->device, ISB_F32),
        .spans = runner->spans,
        .visits = runner->visits,
        .split_spans = runner->split_spans,
        .partials = runner->partials,
        .scratch = runner->thread_scratch,
        .offsets = lay_out(heads),
    };
    assert(job.offsets.end <= job.scratch.bytes_each);

    int32_t n_spans = cut_spans(runner, span_tokens(heads), isb_page_kind_of(attention->window));
    uint64_t n_shared = join_spans(runner, n_spans, attention);
    if (n_shared > runner->n_step_shared_keys) {
        base->n_shared_keys += n_shared - runner->n_step_shared_keys;
        runner->n_step_shared_keys = n_shared;
    }
    int32_t n_split = split_long_spans(runner, n_spans, attention);
    int32_t n_visits = list_visits(runner, n_spans, attention->window);
    if (!attention->only_reads)
        isb_pool_run(runner->pool, kernels->append, &job, n_spans * heads->n_kv);
    isb_pool_run(runner->pool, kernels->attend, &job, n_visits * heads->n_kv);
    isb_pool_run(runner->pool, kernels->merge, &job, n_split * heads->n_kv);
}

void isb_cpu_attend(isb_runner *base, const isb_attention *attention)
{
    attend(base, attention, NULL);
}

void isb_cpu_attend_latent(isb_runner *base, const isb_latent_attention *latent)
{
    attend(base, &latent->attention, latent);
}
