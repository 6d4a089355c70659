/* Attention on the CPU: a walk over segments of keys with an online softmax. Its keys and values
 * come from the KV cache (paged_attention.h) or from a caller's buffers (planned_attention.h).
 *
 * Order:   keys come in segments of 256, counted from the sequence's first, and a segment in
 *          runs of 32. In a segment, scores are the product of group.h times the scale, then
 *          capped; weights are exp(score - the segment's maximum), rounded to bf16 if the keys
 *          are; weighted values are the product of group.h again, a run being a block; and the
 *          weights are summed in lanes, lane i taking keys i, i + 16 and so on, then by vec_sum.
 *          Segments are merged in ascending order.
 * Free:    which queries go together, which thread does which segment, and skipping keys that none
 *          of the queries sees.
 * Padding: a key that a query cannot see gets weight 0 by selection. If its value is finite, that
 *          can change only the sign of a zero, which the last step erases. Each source has its own
 *          rule for values that are not finite.
 * Test:    tests/same/attention.c, tests/same/planned_attention.c, tests/same/views.c */
#ifndef ISB_BACKEND_CPU_KERNELS_ATTENTION_H
#define ISB_BACKEND_CPU_KERNELS_ATTENTION_H

#include "backend/cpu/attention.h"
#include "backend/cpu/kernels/inputs.h"

#include <float.h>

/* Which keys a sequence's queries see. */
typedef struct visibility {
    int64_t first_position; /* of token 0 */
    int64_t n_keys;
    int32_t window;
    bool causal;
    const uint8_t *mask; /* NULL, or a bit for each [token][key], with a word to spare */
} visibility;

/* Query heads that share a key head, numbered token after token, and a thread's memory for them. */
typedef struct query_set {
    visibility sees;
    int64_t first_query; /* the number of the set's first */
    int32_t n_queries;
    int32_t n_sharing; /* query heads to a token */
    int32_t n_strips;  /* of a value */
    float scale, soft_cap;

    char *packed; /* the source's own */
    isb_inputs queries;
    float *products; /* scores, [run][query][32]; then weighted values, [strip][query][32] */
    size_t products_stride;
    isb_inputs weights;
    isb_segment_state *states; /* [query] */
    char *partials;            /* [query] */
    size_t partial_bytes;
} query_set;

/* Fills in the memory of a set whose counts are there. */
KERNEL_INLINE void lend_memory(query_set *set, char *scratch, const isb_attention_offsets *at,
                               int32_t key_width, bool rounded)
{
    set->packed = scratch + at->packed;
    set->queries =
        (isb_inputs){scratch + at->queries, set->n_queries, isb_count_blocks(key_width), rounded};
    set->products = (float *)(scratch + at->products);
    set->products_stride = isb_sums_stride(set->n_queries);
    set->weights = (isb_inputs){scratch + at->weights, set->n_queries, ISB_SEGMENT_PAGES, rounded};
    set->states = (isb_segment_state *)(scratch + at->states);
    set->partials = scratch + at->partials;
    set->partial_bytes = isb_partial_bytes(set->n_strips * ISB_STRIP);
}

KERNEL_INLINE isb_partial *partial_of(const query_set *set, ptrdiff_t query)
{
    return (isb_partial *)(set->partials + query * set->partial_bytes);
}

/* ---- Who sees what --------------------------------------------------------------------------- */

typedef struct key_range {
    int64_t first, end;
} key_range;

/* What causality and the window leave to a token. */
KERNEL_INLINE key_range range_of_token(const visibility *sees, int64_t token)
{
    int64_t position = sees->first_position + token;
    return (key_range){sees->window ? ISB_MAX(position - sees->window + 1, 0) : 0,
                       sees->causal ? position + 1 : sees->n_keys};
}

KERNEL_INLINE key_range range_of_set(const query_set *set)
{
    int64_t last_query = set->first_query + set->n_queries - 1;
    return (key_range){range_of_token(&set->sees, set->first_query / set->n_sharing).first,
                       range_of_token(&set->sees, last_query / set->n_sharing).end};
}

KERNEL_INLINE uint32_t bits_below(int64_t n)
{
    return n <= 0 ? 0 : n >= ISB_BLOCK ? UINT32_MAX : (1U << n) - 1;
}

KERNEL_INLINE void find_seen_keys(const visibility *sees, int64_t token, int64_t key,
                                  uint32_t *seen)
{
    key_range range = range_of_token(sees, token);
    for (int32_t run = 0; run < ISB_SEGMENT_PAGES; run++, key += ISB_BLOCK) {
        seen[run] = bits_below(range.end - key) & ~bits_below(range.first - key);
        if (seen[run] && sees->mask) {
            int64_t bit = token * sees->n_keys + key;
            uint64_t word;
            memcpy(&word, sees->mask + bit / 8, sizeof word);
            seen[run] &= (uint32_t)(word >> bit % 8);
        }
    }
}

/* The runs of a segment in which some query of the set sees a key. */
typedef struct seen_runs {
    int64_t first_key; /* of the segment */
    int32_t n_runs;
    int32_t numbers[ISB_SEGMENT_PAGES];
    uint32_t by_any[ISB_SEGMENT_PAGES]; /* by number: a bit for each key */
} seen_runs;

static seen_runs find_seen_runs(const query_set *set, int64_t first_key)
{
    seen_runs runs = {.first_key = first_key};
    int64_t token = set->first_query / set->n_sharing;
    int64_t end = (token + 1) * set->n_sharing - set->first_query;
    for (int32_t query = 0; query < set->n_queries; token++, end += set->n_sharing) {
        uint32_t seen[ISB_SEGMENT_PAGES];
        find_seen_keys(&set->sees, token, first_key, seen);
        for (; query < ISB_MIN(end, set->n_queries); query++)
            memcpy(set->states[query].seen, seen, sizeof seen);
        for (int32_t run = 0; run < ISB_SEGMENT_PAGES; run++)
            runs.by_any[run] |= seen[run];
    }
    for (int32_t run = 0; run < ISB_SEGMENT_PAGES; run++)
        if (runs.by_any[run])
            runs.numbers[runs.n_runs++] = run;
    return runs;
}

/* ---- The softmax ----------------------------------------------------------------------------- */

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
KERNEL_INLINE float finish_scores(const query_set *set, const seen_runs *runs, ptrdiff_t query,
                                  float cap)
{
    const vec scale = vec_set(set->scale);
    const ptrdiff_t n_runs = runs->n_runs;
    const size_t stride = set->products_stride;
    const uint32_t *seen_keys = set->states[query].seen;
    float *scores = set->products + query * ISB_STRIP;
    vec largest = vec_set(-FLT_MAX);
    for (ptrdiff_t run = 0; run < n_runs; run++, scores += stride) {
        uint32_t seen = seen_keys[runs->numbers[run]];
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

/* Takes a further maximum and weight into a partial. Gives the factors of its old weighted values
 * and of the new ones: the side with the smaller maximum is scaled down. */
KERNEL_INLINE isb_merge_scales merge_weight(isb_partial *into, float maximum, float weight)
{
    bool rises = maximum > into->maximum;
    float shrink = vec_first(vec_exp(vec_set(-fabsf(maximum - into->maximum))));
    isb_merge_scales scales = {rises ? shrink : 1, rises ? 1 : shrink};
    into->maximum = rises ? maximum : into->maximum;
    into->weight = fmaf(weight, scales.next, into->weight * scales.old);
    return scales;
}

KERNEL_INLINE void merge_values(float *sum, isb_merge_scales scales, const float *next,
                                size_t strip_stride, ptrdiff_t n_strips)
{
    for (ptrdiff_t half = 0; half < 2 * n_strips; half++, sum += ISB_LANES) {
        vec added = vec_load(next + half / 2 * strip_stride + half % 2 * ISB_LANES);
        vec old = vec_mul(vec_load(sum), vec_set(scales.old));
        vec_store(sum, vec_fma(added, vec_set(scales.next), old));
    }
}

/* Turns each query's scores into weights, and merges their maximum and sum into its partial. Each
 * stage ends in a slow chain, so it has its own loop, in which the queries' chains overlap. */
static void weigh_runs(const query_set *set, const seen_runs *runs)
{
    const isb_inputs weights = set->weights;
    const int32_t n_runs = runs->n_runs;
    const size_t stride = set->products_stride;
    isb_segment_state *states = set->states;
    for (int32_t query = 0; query < set->n_queries; query++)
        states[query].maximum = set->soft_cap != 0 ? finish_scores(set, runs, query, set->soft_cap)
                                                   : finish_scores(set, runs, query, 0);
    for (int32_t query = 0; query < set->n_queries; query++) {
        float maximum = states[query].maximum;
        const float *scores = set->products + (ptrdiff_t)query * ISB_STRIP;
        vec sum = vec_set(0);
        for (int32_t run = 0; run < n_runs; run++, scores += stride) {
            vec low = vec_exp(vec_sub(vec_load(scores), vec_set(maximum)));
            vec high = vec_exp(vec_sub(vec_load(scores + ISB_LANES), vec_set(maximum)));
            if (weights.rounded) {
                low = vec_round_bf16(low);
                high = vec_round_bf16(high);
            }
            sum = vec_add(vec_add(sum, low), high);
            store_inputs(locate_inputs(&weights, query, run), low, high);
        }
        states[query].weight = vec_sum(sum);
    }
    for (int32_t query = 0; query < set->n_queries; query++)
        states[query].scales =
            merge_weight(partial_of(set, query), states[query].maximum, states[query].weight);
}

/* Merges the weighted values that lie in `products` into these strips of each partial. */
static void merge_strips(const query_set *set, ptrdiff_t first_strip, ptrdiff_t n_strips)
{
    for (ptrdiff_t query = 0; query < set->n_queries; query++)
        merge_values(partial_of(set, query)->weighted + first_strip * ISB_STRIP,
                     set->states[query].scales, set->products + query * ISB_STRIP,
                     set->products_stride, n_strips);
}

/* ---- The walk -------------------------------------------------------------------------------- */

typedef struct key_source {
    /* Puts the queries' products with each seen run's keys into `products`. */
    void (*score)(void *source, const query_set *set, const seen_runs *runs);
    /* Multiplies the weights by the same runs' values, and calls merge_strips for all strips. */
    void (*sum)(void *source, const query_set *set, const seen_runs *runs);
} key_source;

KERNEL_INLINE void clear_partials(const query_set *set)
{
    memset(set->partials, 0, (size_t)set->n_queries * set->partial_bytes);
    for (int32_t query = 0; query < set->n_queries; query++)
        partial_of(set, query)->maximum = -FLT_MAX;
}

/* Merges into each query's partial its softmax over the segments that hold these keys. */
KERNEL_INLINE void walk_segments(const query_set *set, key_range keys, key_source from,
                                 void *source)
{
    for (int64_t first = keys.first - keys.first % ISB_SEGMENT_TOKENS; first < keys.end;
         first += ISB_SEGMENT_TOKENS) {
        seen_runs runs = find_seen_runs(set, first);
        if (runs.n_runs == 0)
            continue;
        from.score(source, set, &runs);
        weigh_runs(set, &runs);
        from.sum(source, set, &runs);
    }
}

#endif
