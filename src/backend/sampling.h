/* What a back end does with a row of logits. Shared with CUDA code.
 *
 *  1. The raw log-probability of token i is (x[i] - max) - log(sum of exp(x - max)), summed in an
 *     order that the vocabulary's size alone fixes.
 *  2. The adjustments change their tokens' logits: z = isb_adjust(x). A token that the row's mask
 *     leaves out has z = -INFINITY.
 *  3. Tokens rank by isb_rank_key(z). At temperature 0 the first is chosen.
 *  4. Otherwise each has the integer mass floor(exp((z - max z) / temperature) * ISB_FULL_MASS).
 *     Integers add up the same in any order, so the rest cannot depend on threads.
 *  5. top_k keeps the first k in rank. top_p then keeps the fewest first ones whose mass reaches
 *     isb_mass_share(top_p, mass left by top_k). min_p then keeps those whose mass is at least
 *     isb_mass_share(min_p, ISB_FULL_MASS). A token of mass 0 is never kept.
 *  6. Kept masses are laid end to end by token id. The token at isb_mass_point(random, their sum)
 *     is chosen.
 *
 * A kept token's processed log-probability is (z - max z) / temperature - isb_log_mass(that sum);
 * other tokens have none. At temperature 0 it is as in 1, on z. */
#ifndef ISB_BACKEND_SAMPLING_H
#define ISB_BACKEND_SAMPLING_H

#include "base/elementary.h"

#include <isobatch/isobatch.h>

#define ISB_FULL_MASS 0x1p40F
/* Keeps the sum of a row's masses within 63 bits. */
#define ISB_MAX_VOCAB (1 << 22)

typedef struct isb_adjustment {
    int32_t token;
    float penalty; /* 1: none */
    float offset;
} isb_adjustment;

typedef struct isb_sample_row {
    int32_t forced_token; /* when scoring, the token to report on: only step 1 applies. Else -1 */
    int32_t first_adjustment; /* a row's adjustments name distinct tokens */
    int32_t n_adjustments;
    float temperature;
    int32_t top_k; /* 0: off */
    float top_p;   /* 1: off */
    float min_p;   /* 0: off */
    int32_t n_top;
    bool processed; /* which log-probabilities to report, and to rank `top` by */
    /* With a forced token and `processed`: all steps apply, and it is reported in place of the one
     * chosen. If a filter is on and it is not kept, its log-probability is minus infinity. */
    bool scores_as_sampled;
    bool bans_unlisted; /* a token with no adjustment has z = -INFINITY. The row has some */
    uint64_t random;
    const uint32_t
        *mask; /* NULL, or on the host: token i is allowed if bit i % 32 of word i / 32 is set */
} isb_sample_row;

ISB_INLINE int32_t isb_mask_words(int32_t vocab_size)
{
    return (vocab_size + 31) / 32;
}

/* Without these, a scored token that is too unlikely to have any mass still gets its true value. */
ISB_INLINE bool isb_row_filters(const isb_sample_row *row)
{
    return row->top_k > 0 || row->top_p < 1 || row->min_p > 0;
}

/* Outcomes' tokens when none can be chosen. */
enum {
    ISB_LOGITS_NOT_FINITE = -1, /* x holds a NaN, or its maximum is infinite */
    ISB_NO_TOKEN_LEFT = -2,     /* the same of z */
};

typedef struct isb_sampling {
    float *logits; /* device, [n_rows][vocab_size]. May be overwritten */
    int32_t n_rows;
    /* The rest is host memory. */
    const isb_sample_row *rows;
    const isb_adjustment *adjustments;
    int32_t n_adjustments;
    isb_token_value *chosen; /* [n_rows]: the token and its log-probability */
    /* [n_rows][ISB_MAX_TOP_LOGPROBS]: of each row the first n_top in rank, or {-1, -INFINITY} once
     * no token with a finite log-probability is left. */
    isb_token_value *top;
} isb_sampling;

/* In a step, this plus i stands for the token that row i of the runner's last sampling chose. So
 * the step can be launched before that is collected. */
#define ISB_SAMPLED_TOKENS ISB_MAX_VOCAB

/* A row that chose nothing has ended its sequence, and any token will do. */
ISB_INLINE int32_t isb_step_token(int32_t token, const isb_token_value *chosen)
{
    if (token >= ISB_SAMPLED_TOKENS)
        token = chosen[token - ISB_SAMPLED_TOKENS].token;
    return token < 0 ? 0 : token;
}

ISB_INLINE float isb_adjust(float logit, const isb_adjustment *adjustment)
{
    float penalized = logit < 0 ? logit * adjustment->penalty : logit / adjustment->penalty;
    return penalized + adjustment->offset;
}

/* Larger for a larger logit, and among equals (-0 is 0) for a lower id. Never 0. */
ISB_INLINE uint64_t isb_rank_key(float logit, int32_t token)
{
    uint32_t bits = isb_float_bits(logit + 0.0F);
    uint32_t ordered = bits >> 31 ? ~bits : bits | 0x80000000U;
    return (uint64_t)ordered * ISB_MAX_VOCAB + (uint32_t)(ISB_MAX_VOCAB - 1 - token);
}

ISB_INLINE int32_t isb_rank_token(uint64_t key)
{
    return ISB_MAX_VOCAB - 1 - (int32_t)(key % ISB_MAX_VOCAB);
}

/* Between 1 and `mass`. */
ISB_INLINE uint64_t isb_mass_share(float fraction, uint64_t mass)
{
    uint64_t share = (uint64_t)((double)fraction * (double)mass);
    return share < 1 ? 1 : share > mass ? mass : share;
}

/* Uniform below `mass`. */
ISB_INLINE uint64_t isb_mass_point(uint64_t random, uint64_t mass)
{
    return (uint64_t)(__extension__(unsigned __int128) random * mass >> 64);
}

ISB_INLINE float isb_log_mass(uint64_t mass)
{
    return (float)isb_log((double)mass / (double)ISB_FULL_MASS);
}

#endif
