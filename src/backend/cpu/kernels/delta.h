/* The gated delta rule, as the plain recurrence. Lanes run across a head's values. With q and k
 * scaled first, for each token:
 *
 *     u    = beta * fma(-decay, sum over n of S[n] * k[n], v)
 *     S[n] = fma(k[n], u, decay * S[n])
 *     y    = sum over n of S[n] * q[n]
 *
 * Order:   each sum is two FMA chains from zero, over even n and odd n, which are then added. The
 *          L2 norms are summed as in inverse_rms.
 * Free:    threading over sequences and ribbons, pausing between tokens, and whether a token's
 *          first sum is made in the same sweep as the token before it.
 * Padding: never read.
 * Test:    tests/same/test_recurrent.py */
#ifndef ISB_BACKEND_CPU_KERNELS_DELTA_H
#define ISB_BACKEND_CPU_KERNELS_DELTA_H

#include "backend/cpu/kernels/functions.h"
#include "backend/cpu/kernels/rows.h"

/* Consecutive tokens of one head, which meet each of a task's ribbons while it is in L1. */
typedef struct delta_burst {
    _Alignas(ISB_LINE_BYTES) float decays[ISB_BURST_TOKENS];
    float betas[ISB_BURST_TOKENS];
    float *queries, *keys; /* [token][n_keys] */
    ptrdiff_t n_keys;      /* the key width, padded with zeros */
    ptrdiff_t first_row;
    ptrdiff_t n_tokens;
} delta_burst;

static void pack_head(const isb_delta *delta, isb_rows rows, ptrdiff_t row, ptrdiff_t key_head,
                      float scale, float *to)
{
    const ptrdiff_t width = delta->key_width;
    vec squares = vec_set(0);
    for (ptrdiff_t n = 0; n < width; n += ISB_LANES) {
        vec x = load_values(rows, row, key_head * width + n, width - n);
        squares = vec_fma(x, x, squares);
        vec_store(to + n, x);
    }
    if (delta->l2_norm)
        scale /= sqrtf(vec_sum(squares) + ISB_DELTA_EPSILON);
    for (ptrdiff_t n = 0; n < width; n += ISB_LANES)
        vec_store(to + n, vec_mul(vec_load(to + n), vec_set(scale)));
}

/* For the gates, the lanes are the tokens. */
static void pack_burst(const isb_delta *delta, ptrdiff_t head, delta_burst *tokens)
{
    ptrdiff_t key_head = head / (delta->n_value_heads / delta->n_key_heads);
    vec_store(tokens->decays, vec_set(0));
    vec_store(tokens->betas, vec_set(0));
    for (ptrdiff_t token = 0; token < tokens->n_tokens; token++) {
        ptrdiff_t row = tokens->first_row + token;
        ptrdiff_t at = token * tokens->n_keys;
        pack_head(delta, delta->q, row, key_head, delta->scale, tokens->queries + at);
        pack_head(delta, delta->k, row, key_head, 1, tokens->keys + at);
        tokens->decays[token] =
            isb_element_read(delta->g.element, isb_locate_value(delta->g, row, head), 0);
        tokens->betas[token] =
            isb_element_read(delta->beta.element, isb_locate_value(delta->beta, row, head), 0);
    }
    vec g = vec_load(tokens->decays);
    if (delta->dt_bias)
        g = vec_add(g, vec_set(delta->dt_bias[head]));
    if (delta->a)
        g = vec_mul(vec_set(delta->a[head]), vec_softplus(g));
    vec_store(tokens->decays, vec_exp(vec_at_most(g, EXP_INFINITE)));
    if (delta->beta_sigmoid)
        vec_store(tokens->betas, vec_sigmoid(vec_load(tokens->betas)));
}

/* What the state holds for a key. */
static vec recall(const float *ribbon, const float *key, ptrdiff_t n_keys)
{
    vec even = vec_set(0);
    vec odd = vec_set(0);
    for (ptrdiff_t n = 0; n < n_keys; n += 2) {
        prefetch(ribbon + (n_keys + n) * ISB_LANES);
        prefetch(ribbon + (n_keys + n + 1) * ISB_LANES);
        even = vec_fma(vec_load(ribbon + n * ISB_LANES), vec_set(key[n]), even);
        odd = vec_fma(vec_load(ribbon + (n + 1) * ISB_LANES), vec_set(key[n + 1]), odd);
    }
    return vec_add(even, odd);
}

/* Writes one token's u into the ribbon and returns y. If it `goes_on`, the same sweep recalls the
 * next token's key. */
KERNEL_INLINE vec revise(float *ribbon, const delta_burst *tokens, ptrdiff_t token, vec u,
                         bool goes_on, vec *recalled)
{
    const ptrdiff_t n_keys = tokens->n_keys;
    const float *query = tokens->queries + token * n_keys;
    const float *key = tokens->keys + token * n_keys;
    const vec decay = vec_set(tokens->decays[token]);
    vec y[2] = {vec_set(0), vec_set(0)};
    vec next[2] = {vec_set(0), vec_set(0)};
    for (ptrdiff_t pair = 0; pair < n_keys; pair += 2) {
#pragma GCC unroll WHOLLY
        for (ptrdiff_t odd = 0; odd < 2; odd++) {
            ptrdiff_t n = pair + odd;
            vec state = vec_mul(decay, vec_load(ribbon + n * ISB_LANES));
            state = vec_fma(vec_set(key[n]), u, state);
            vec_store(ribbon + n * ISB_LANES, state);
            y[odd] = vec_fma(state, vec_set(query[n]), y[odd]);
            if (goes_on)
                next[odd] = vec_fma(state, vec_set(key[n_keys + n]), next[odd]);
        }
    }
    *recalled = vec_add(next[0], next[1]);
    return vec_add(y[0], y[1]);
}

static void revise_ribbon(const isb_delta *delta, ptrdiff_t head, ptrdiff_t first_lane,
                          float *ribbon, const delta_burst *tokens)
{
    ptrdiff_t column = head * delta->value_width + first_lane;
    ptrdiff_t n_lanes = delta->value_width - first_lane;
    vec recalled = recall(ribbon, tokens->keys, tokens->n_keys);
    for (ptrdiff_t token = 0; token < tokens->n_tokens; token++) {
        ptrdiff_t row = tokens->first_row + token;
        vec v = load_values(delta->v, row, column, n_lanes);
        vec u = vec_mul(vec_set(tokens->betas[token]),
                        vec_fma(vec_set(-tokens->decays[token]), recalled, v));
        vec y = token + 1 < tokens->n_tokens ? revise(ribbon, tokens, token, u, true, &recalled)
                                             : revise(ribbon, tokens, token, u, false, &recalled);
        store_values(delta->y, row, column, n_lanes, y);
    }
}

static void delta_task(const void *context, int32_t task, int32_t thread)
{
    const isb_delta_job *job = context;
    const isb_delta *delta = job->delta;
    const int32_t n_ribbons = isb_delta_ribbons(delta);
    const ptrdiff_t n_keys = isb_delta_keys(delta->key_width);
    const ptrdiff_t ribbon_values = n_keys * ISB_LANES;
    isb_extent sequence = job->sequences[task / job->n_ranges / delta->n_value_heads];
    ptrdiff_t head = task / job->n_ranges % delta->n_value_heads;
    ptrdiff_t first = isb_share_start(n_ribbons, job->n_ranges, task % job->n_ranges);
    ptrdiff_t end = isb_share_start(n_ribbons, job->n_ranges, task % job->n_ranges + 1);

    delta_burst tokens = {.queries = isb_scratch_piece(&job->scratch, thread), .n_keys = n_keys};
    tokens.keys = tokens.queries + ISB_BURST_TOKENS * n_keys;
    float *slot = isb_locate_slot(&delta->state, sequence.slot);
    float *ribbons = slot ? slot + (head * n_ribbons + first) * ribbon_values
                          : tokens.keys + ISB_BURST_TOKENS * n_keys;
    if (!slot || !sequence.resumes)
        memset(ribbons, 0, (size_t)((end - first) * ribbon_values) * sizeof(float));

    for (ptrdiff_t done = 0; done < sequence.n_rows; done += ISB_BURST_TOKENS) {
        tokens.first_row = sequence.first_row + done;
        tokens.n_tokens = ISB_MIN(sequence.n_rows - done, ISB_BURST_TOKENS);
        pack_burst(delta, head, &tokens);
        for (ptrdiff_t ribbon = first; ribbon < end; ribbon++)
            revise_ribbon(delta, head, ribbon * ISB_LANES,
                          ribbons + (ribbon - first) * ribbon_values, &tokens);
    }
}

#endif
