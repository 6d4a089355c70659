/* Planned attention. Keys and values are packed as they are needed, 32 keys (a run) at a time.
 *
 * Order:   that of attention.h, with segments counted from the sequence's first key. Weights are
 *          rounded to bf16 only if the buffers are bf16.
 * Free:    which queries share a tile, and skipping keys that none of them sees.
 * Padding: a key that a query cannot see gets weight 0 by selection. That can change only the sign
 *          of a zero, which the last step erases. A value that is not finite is replaced by zeros,
 *          and the queries that see it are made NaN.
 * Test:    tests/same/planned_attention.c */
#ifndef ISB_BACKEND_CPU_KERNELS_PLANNED_ATTENTION_H
#define ISB_BACKEND_CPU_KERNELS_PLANNED_ATTENTION_H

#include "backend/cpu/attention_plan.h"
#include "backend/cpu/kernels/planned_packing.h"
#include "base/elementary.h"

#include <float.h>

typedef struct query_tile {
    const isb_attention_options *options;
    const isb_attention_buffers *buffers;
    const isb_planned_sequence *sequence;
    int32_t kv_head;
    int32_t n_sharing;
    int64_t first_query; /* among the sequence's query heads for this key head */
    int32_t n_queries;
    int32_t n_strips; /* of a value */

    char *packed;
    isb_inputs queries;
    float *products; /* scores, [run][query][32]; then weighted values, [strip][query][32] */
    size_t products_stride;
    isb_inputs weights;
    float *sums; /* [query][n_strips * 32], by output_of_column */
    isb_tile_query *states;
} query_tile;

/* The runs of a segment in which some query of the tile sees a key. */
typedef struct seen_runs {
    int32_t n_runs;
    int32_t numbers[ISB_SEGMENT_PAGES];
    /* Every run's keys, then every run's values. A key that no query sees has another's address. */
    const char *heads[2 * ISB_SEGMENT_PAGES][ISB_BLOCK];
} seen_runs;

/* ---- Who sees what --------------------------------------------------------------------------- */

typedef struct key_range {
    int64_t first, end;
} key_range;

/* What causality and the window leave to a token. */
KERNEL_INLINE key_range range_of_token(const query_tile *t, int64_t token)
{
    int64_t position = token + t->sequence->n_keys - t->sequence->n_queries;
    return (key_range){t->options->window ? ISB_MAX(position - t->options->window + 1, 0) : 0,
                       t->options->causal ? position + 1 : t->sequence->n_keys};
}

KERNEL_INLINE uint32_t bits_below(int64_t n)
{
    return n <= 0 ? 0 : n >= ISB_BLOCK ? UINT32_MAX : (1U << n) - 1;
}

static void find_seen_keys(const query_tile *t, int64_t token, int64_t key, uint32_t *seen)
{
    key_range range = range_of_token(t, token);
    for (int32_t run = 0; run < ISB_SEGMENT_PAGES; run++, key += ISB_BLOCK) {
        seen[run] = bits_below(range.end - key) & ~bits_below(range.first - key);
        if (seen[run] && t->options->mask) {
            int64_t bit = token * t->sequence->n_keys + key;
            uint64_t word;
            memcpy(&word, t->options->mask + t->sequence->first_mask_byte + bit / 8, sizeof word);
            seen[run] &= (uint32_t)(word >> bit % 8);
        }
    }
}

static void locate_run(const query_tile *t, int64_t first_key, uint32_t seen, const char **keys,
                       const char **values)
{
    const isb_attention_buffers *buffers = t->buffers;
    uint32_t page_tokens = (uint32_t)t->options->page_tokens;
    const int32_t *pages = t->options->pages + (page_tokens ? t->sequence->first_key : 0);
    for (int i = 0; i < ISB_BLOCK; i++) {
        uint32_t key = (uint32_t)first_key + (uint32_t)(seen >> i & 1U ? i : __builtin_ctz(seen));
        int64_t page = page_tokens ? pages[key / page_tokens] : 0;
        int64_t token = page_tokens ? key % page_tokens : t->sequence->first_key + (int64_t)key;
        keys[i] = isb_locate_head(&buffers->k, buffers->element, page, token, t->kv_head);
        values[i] = isb_locate_head(&buffers->v, buffers->element, page, token, t->kv_head);
    }
}

static void find_seen_runs(const query_tile *t, int64_t first_key, seen_runs *runs)
{
    uint32_t by_any[ISB_SEGMENT_PAGES] = {0};
    for (int32_t query = 0; query < t->n_queries; query++) {
        uint32_t *seen = t->states[query].seen;
        if (query == 0 || (t->first_query + query) % t->n_sharing == 0)
            find_seen_keys(t, (t->first_query + query) / t->n_sharing, first_key, seen);
        else
            memcpy(seen, t->states[query - 1].seen, sizeof by_any);
        for (int32_t run = 0; run < ISB_SEGMENT_PAGES; run++)
            by_any[run] |= seen[run];
    }
    runs->n_runs = 0;
    for (int32_t run = 0; run < ISB_SEGMENT_PAGES; run++)
        if (by_any[run])
            runs->numbers[runs->n_runs++] = run;
    for (int32_t i = 0; i < runs->n_runs; i++)
        locate_run(t, first_key + runs->numbers[i] * ISB_BLOCK, by_any[runs->numbers[i]],
                   runs->heads[i], runs->heads[runs->n_runs + i]);
}

/* `index` is as in runs->heads. */
KERNEL_INLINE head_slice slice_run(const query_tile *t, const seen_runs *runs, int32_t index,
                                   int32_t first_block)
{
    int32_t width = index < runs->n_runs ? t->options->head_dim_qk : t->options->head_dim_vo;
    return (head_slice){runs->heads[index],
                        runs->heads[ISB_MIN(index + 1, 2 * runs->n_runs - 1)],
                        t->buffers->element,
                        first_block * ISB_BLOCK,
                        width,
                        ISB_MIN(isb_count_blocks(width) - first_block, ISB_PACKED_BLOCKS)};
}

/* ---- A segment ------------------------------------------------------------------------------- */

static void multiply_packed(const query_tile *t, group_product product, const isb_inputs *inputs,
                            int32_t first_block)
{
    product.packing = packing_of(t->buffers->element);
    product.ahead = product.weights;
    multiply_groups(product, inputs, 0, ISB_CEIL_DIV(t->n_queries, GROUP_ROWS), first_block);
}

static void score_runs(const query_tile *t, const seen_runs *runs)
{
    for (int32_t run = 0; run < runs->n_runs; run++) {
        for (int32_t block = 0; block < t->queries.n_blocks; block += ISB_PACKED_BLOCKS) {
            head_slice keys = slice_run(t, runs, run, block);
            pack_keys(keys, t->packed);
            group_product product = {.weights = t->packed,
                                     .n_blocks = keys.n_blocks,
                                     .sums = t->products + run * t->products_stride,
                                     .continues = block > 0};
            multiply_packed(t, product, &t->queries, block);
        }
    }
}

/* (1 - e) / (1 + e) for e = exp(-2 |x|), but near zero, where that cancels, Taylor's series. */
KERNEL_INLINE vec vec_tanh(vec x)
{
    vec e = vec_exp(vec_or_bits(vec_add(x, x), 0x80000000U));
    vec far = vec_div(vec_sub(vec_set(1), e), vec_add(vec_set(1), e));
    vec square = vec_mul(x, x);
    vec series = vec_fma(vec_set(62.0F / 2835), square, vec_set(-17.0F / 315));
    series = vec_fma(series, square, vec_set(2.0F / 15));
    series = vec_fma(series, square, vec_set(-1.0F / 3));
    return vec_if_less(square, vec_set(0.0625F), vec_fma(vec_mul(series, square), x, x),
                       vec_if_less(x, vec_set(0), vec_sub(vec_set(0), far), far));
}

/* Lane i is -inf unless bit i of `seen` is set. */
VEC_INLINE vec hide_unseen(vec scores, uint32_t seen)
{
    static const uint32_t lane_bits[ISB_LANES] = {0x1,    0x2,    0x4,    0x8,   0x10,  0x20,
                                                  0x40,   0x80,   0x100,  0x200, 0x400, 0x800,
                                                  0x1000, 0x2000, 0x4000, 0x8000};
    vec bits = vec_and_bits(vec_load(lane_bits), seen);
    RETURN_PARTS(part_select((part_bits)((part_bits)bits.parts[i] != 0), (part_bits)scores.parts[i],
                             (part_bits)part_set(-INFINITY)));
}

/* Scales, caps and hides a query's scores where they lie. Returns the largest, or if it sees none
 * -FLT_MAX, so that a difference of maxima is never NaN. */
KERNEL_INLINE float finish_scores(const query_tile *t, const seen_runs *runs, ptrdiff_t query)
{
    const vec scale = vec_set(t->options->scale);
    const float cap = t->options->soft_cap;
    float *scores = t->products + query * ISB_STRIP;
    vec largest = vec_set(-FLT_MAX);
    for (int32_t run = 0; run < runs->n_runs; run++, scores += t->products_stride) {
        uint32_t seen = t->states[query].seen[runs->numbers[run]];
#pragma GCC unroll WHOLLY
        for (ptrdiff_t lane = 0; lane < ISB_STRIP; lane += ISB_LANES) {
            vec score = vec_mul(vec_load(scores + lane), scale);
            if (cap != 0)
                score = vec_mul(vec_set(cap), vec_tanh(vec_div(score, vec_set(cap))));
            if (seen != UINT32_MAX)
                score = hide_unseen(score, seen >> lane);
            vec_store(scores + lane, score);
            largest = vec_max(score, largest);
        }
    }
    return vec_largest(largest);
}

/* Turns each query's scores into weights, and merges their maximum and sum into its state. */
static void weigh_runs(const query_tile *t, const seen_runs *runs)
{
    const isb_inputs weights = t->weights;
    for (int32_t query = 0; query < t->n_queries; query++) {
        float maximum = finish_scores(t, runs, query);
        const float *scores = t->products + (ptrdiff_t)query * ISB_STRIP;
        vec sum = vec_set(0);
        for (int32_t run = 0; run < runs->n_runs; run++, scores += t->products_stride) {
            vec low = vec_exp(vec_sub(vec_load(scores), vec_set(maximum)));
            vec high = vec_exp(vec_sub(vec_load(scores + ISB_LANES), vec_set(maximum)));
            if (weights.rounded) {
                low = vec_round_bf16(low);
                high = vec_round_bf16(high);
            }
            sum = vec_add(vec_add(sum, low), high);
            store_inputs(locate_inputs(&weights, query, run), low, high);
        }

        isb_tile_query *state = &t->states[query];
        bool rises = maximum > state->maximum;
        float shrink = vec_first(vec_exp(vec_set(-fabsf(maximum - state->maximum))));
        state->old_scale = rises ? shrink : 1;
        state->new_scale = rises ? 1 : shrink;
        state->maximum = rises ? maximum : state->maximum;
        state->weight = fmaf(vec_sum(sum), state->new_scale, state->weight * state->old_scale);
    }
}

static void pack_finite_values(const query_tile *t, head_slice values, int32_t run_number)
{
    if (pack_values(values, UINT32_MAX, t->packed))
        return;
    uint32_t finite = find_finite_heads(values);
    pack_values(values, finite, t->packed);
    for (int32_t query = 0; query < t->n_queries; query++)
        if (t->states[query].seen[run_number] & ~finite)
            t->states[query].weight = NAN;
}

static void merge_strips(const query_tile *t, ptrdiff_t first_strip, ptrdiff_t n_strips)
{
    for (ptrdiff_t query = 0; query < t->n_queries; query++) {
        const vec old_scale = vec_set(t->states[query].old_scale);
        const vec new_scale = vec_set(t->states[query].new_scale);
        const float *weighted = t->products + query * ISB_STRIP;
        float *sum = t->sums + (query * t->n_strips + first_strip) * ISB_STRIP;
        for (ptrdiff_t half = 0; half < 2 * n_strips; half++, sum += ISB_LANES) {
            vec next = vec_load(weighted + half / 2 * t->products_stride + half % 2 * ISB_LANES);
            vec_store(sum, vec_fma(next, new_scale, vec_mul(vec_load(sum), old_scale)));
        }
    }
}

static void sum_runs(const query_tile *t, const seen_runs *runs)
{
    const size_t block_bytes = isb_block_bytes(packing_of(t->buffers->element));
    for (int32_t first = 0; first < t->n_strips; first += ISB_PACKED_BLOCKS) {
        int32_t n_strips = ISB_MIN(t->n_strips - first, ISB_PACKED_BLOCKS);
        for (int32_t run = 0; run < runs->n_runs; run++) {
            pack_finite_values(t, slice_run(t, runs, runs->n_runs + run, first),
                               runs->numbers[run]);
            for (int32_t strip = 0; strip < n_strips; strip++) {
                group_product product = {.weights = t->packed + strip * block_bytes,
                                         .n_blocks = 1,
                                         .sums = t->products + strip * t->products_stride,
                                         .continues = run > 0};
                multiply_packed(t, product, &t->weights, run);
            }
        }
        merge_strips(t, first, n_strips);
    }
}

/* ---- A tile ---------------------------------------------------------------------------------- */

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

static query_tile open_tile(const isb_plan_job *job, int32_t task, int32_t thread)
{
    const isb_cpu_plan *plan = job->plan;
    const isb_attention_options *options = &plan->options;
    int64_t number = job->last_tile - task / options->n_kv_heads;
    const isb_planned_sequence *sequence = find_sequence(plan, number);
    int32_t n_sharing = options->n_qo_heads / options->n_kv_heads;
    int64_t first = (number - sequence->first_tile) * plan->tile_queries;
    int32_t n_queries =
        (int32_t)ISB_MIN((int64_t)sequence->n_queries * n_sharing - first, plan->tile_queries);
    bool rounded = job->buffers->element == ISB_BF16;
    char *scratch = isb_scratch_piece(&job->scratch, thread);
    return (query_tile){
        .options = options,
        .buffers = job->buffers,
        .sequence = sequence,
        .kv_head = task % options->n_kv_heads,
        .n_sharing = n_sharing,
        .first_query = first,
        .n_queries = n_queries,
        .n_strips = isb_count_blocks(options->head_dim_vo),
        .packed = scratch + plan->offsets.packed,
        .queries = {scratch + plan->offsets.queries, n_queries,
                    isb_count_blocks(options->head_dim_qk), rounded},
        .products = (float *)(scratch + plan->offsets.products),
        .products_stride = isb_sums_stride(n_queries),
        .weights = {scratch + plan->offsets.weights, n_queries, ISB_SEGMENT_PAGES, rounded},
        .sums = (float *)(scratch + plan->offsets.sums),
        .states = (isb_tile_query *)(scratch + plan->offsets.states),
    };
}

typedef struct head_place {
    int64_t row, head;
} head_place;

KERNEL_INLINE head_place place_of_query(const query_tile *t, int32_t query)
{
    int64_t number = t->first_query + query;
    return (head_place){t->sequence->first_query + number / t->n_sharing,
                        (int64_t)t->kv_head * t->n_sharing + number % t->n_sharing};
}

static void begin_query(const query_tile *t, int32_t query)
{
    isb_element element = t->buffers->element;
    head_place at = place_of_query(t, query);
    pack_query(&t->queries, query, element,
               isb_locate_head(&t->buffers->q, element, 0, at.row, at.head),
               t->options->head_dim_qk);
    t->states[query] = (isb_tile_query){.maximum = -FLT_MAX};
    size_t n_sums = (size_t)t->n_strips * ISB_STRIP;
    memset(t->sums + query * n_sums, 0, n_sums * sizeof *t->sums);
}

static void end_query(const query_tile *t, int32_t query)
{
    const isb_attention_buffers *buffers = t->buffers;
    const isb_tile_query *state = &t->states[query];
    head_place at = place_of_query(t, query);
    isb_rows out = {isb_locate_head(&buffers->out, buffers->element, 0, at.row, at.head),
                    buffers->element, 0};
    const float *sums = t->sums + (ptrdiff_t)query * t->n_strips * ISB_STRIP;
    const ptrdiff_t width = t->options->head_dim_vo;
    vec scale = vec_set(state->weight == 0 ? 0 : 1 / state->weight);
    for (ptrdiff_t first = 0; first < width; first += ISB_STRIP) {
        float columns[ISB_STRIP];
#pragma GCC unroll WHOLLY
        for (size_t i = 0; i < ISB_STRIP; i++)
            columns[i] = sums[first + output_of_column(out.element, i)];
        for (ptrdiff_t i = first; i < ISB_MIN(first + ISB_STRIP, width); i += ISB_LANES)
            store_values(out, 0, i, width - i,
                         vec_add(vec_mul(vec_load(columns + i - first), scale), vec_set(0)));
    }
    if (buffers->lse)
        buffers->lse[at.row * t->options->n_qo_heads + at.head] =
            state->weight > 0    ? (float)((state->maximum + isb_log(state->weight)) / ISB_LN2)
            : state->weight == 0 ? -INFINITY
                                 : NAN;
}

static void attend_tile_task(const void *context, int32_t task, int32_t thread)
{
    const query_tile t = open_tile(context, task, thread);
    for (int32_t query = 0; query < t.n_queries; query++)
        begin_query(&t, query);

    int64_t first = range_of_token(&t, t.first_query / t.n_sharing).first;
    int64_t end = range_of_token(&t, (t.first_query + t.n_queries - 1) / t.n_sharing).end;
    begin_products();
    for (first -= first % ISB_SEGMENT_TOKENS; first < end; first += ISB_SEGMENT_TOKENS) {
        seen_runs runs;
        find_seen_runs(&t, first, &runs);
        if (runs.n_runs == 0)
            continue;
        score_runs(&t, &runs);
        weigh_runs(&t, &runs);
        sum_runs(&t, &runs);
    }
    end_products();

    for (int32_t query = 0; query < t.n_queries; query++)
        end_query(&t, query);
}

#endif
