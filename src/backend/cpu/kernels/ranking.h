/* Finding the first tokens in the rank of sampling.h without sorting the vocabulary. */
#ifndef ISB_BACKEND_CPU_KERNELS_RANKING_H
#define ISB_BACKEND_CPU_KERNELS_RANKING_H

#include "backend/cpu/kernels/vec.h"

#include <math.h>

/* Some tokens of a row, by ascending id. Each array has room for the vocabulary. */
typedef struct shortlist {
    const float *logits;
    int32_t vocab_size;
    int32_t n_tokens;
    int32_t *tokens;
    float *masses;  /* once weighed; a mass is the whole part */
    int32_t *spare; /* for find_cutoff */
} shortlist;

KERNEL_INLINE uint64_t key_at(const shortlist *list, int32_t index)
{
    int32_t token = list->tokens[index];
    return isb_rank_key(list->logits[token], token);
}

KERNEL_INLINE uint64_t whole_mass(float mass)
{
    return (uint64_t)(int64_t)mass;
}

/* The key of the token at which, in rank, the count or the mass first reaches `target`, which the
 * list must be able to reach. Each round sorts the keys still in question into buckets and goes on
 * with the one bucket in which the target falls. */
static uint64_t find_cutoff(const shortlist *list, bool by_mass, uint64_t target)
{
    enum {
        BUCKET_BITS = 10
    };
    int32_t *open = list->spare;
    int32_t n_open = list->n_tokens;
    uint64_t lowest = UINT64_MAX;
    uint64_t highest = 0;
    for (int32_t i = 0; i < n_open; i++) {
        uint64_t key = key_at(list, i);
        lowest = ISB_MIN(lowest, key);
        highest = ISB_MAX(highest, key);
        open[i] = i;
    }
    while (lowest < highest) {
        int shift = ISB_MAX(64 - __builtin_clzll(highest - lowest) - BUCKET_BITS, 0);
        uint64_t amounts[1 << BUCKET_BITS] = {0};
        for (int32_t i = 0; i < n_open; i++)
            amounts[(highest - key_at(list, open[i])) >> shift] +=
                by_mass ? whole_mass(list->masses[open[i]]) : 1;
        uint64_t bucket = 0;
        while (amounts[bucket] < target)
            target -= amounts[bucket++];

        int32_t n_inside = 0;
        for (int32_t i = 0; i < n_open; i++) {
            int32_t index = open[i];
            open[n_inside] = index;
            n_inside += (highest - key_at(list, index)) >> shift == bucket;
        }
        n_open = n_inside;
        lowest = UINT64_MAX;
        highest = 0;
        for (int32_t i = 0; i < n_open; i++) {
            uint64_t key = key_at(list, open[i]);
            lowest = ISB_MIN(lowest, key);
            highest = ISB_MAX(highest, key);
        }
    }
    return highest;
}

/* Keeps the first `count` in rank, which must be fewer than there are. Masses are lost. Returns the
 * last one's logit. */
static float keep_first(shortlist *list, int32_t count)
{
    uint64_t cutoff = find_cutoff(list, false, (uint64_t)count);
    int32_t n_kept = 0;
    for (int32_t i = 0; i < list->n_tokens; i++) {
        bool kept = key_at(list, i) >= cutoff;
        list->tokens[n_kept] = list->tokens[i];
        n_kept += kept;
    }
    list->n_tokens = n_kept;
    return list->logits[isb_rank_token(cutoff)];
}

/* Lists the first `count` in rank of the tokens whose logit is above `bar`. Whenever the list grows
 * long it is cut back and the bar raised, so that most vectors are passed over whole. */
static void list_leaders(shortlist *list, int32_t count, float bar)
{
    const float *logits = list->logits;
    int32_t *tokens = list->tokens;
    int32_t longest = 2 * count + 256;
    list->n_tokens = 0;
    for (int32_t first = 0; first < list->vocab_size; first += ISB_LANES) {
        int32_t end = ISB_MIN(first + ISB_LANES, list->vocab_size);
        if (vec_largest(vec_load_first(logits + first, end - first, -INFINITY)) <= bar)
            continue;
        int32_t n_tokens = list->n_tokens;
        for (int32_t token = first; token < end; token++) {
            tokens[n_tokens] = token;
            n_tokens += logits[token] > bar;
        }
        list->n_tokens = n_tokens;
        if (n_tokens >= longest)
            bar = keep_first(list, count);
    }
    if (list->n_tokens > count)
        keep_first(list, count);
}

/* For short lists, which then are no longer by id. */
static void sort_by_rank(shortlist *list)
{
    for (int32_t i = 1; i < list->n_tokens; i++) {
        int32_t token = list->tokens[i];
        uint64_t key = key_at(list, i);
        int32_t place = i;
        for (; place > 0 && key_at(list, place - 1) < key; place--)
            list->tokens[place] = list->tokens[place - 1];
        list->tokens[place] = token;
    }
}

#endif
