/* Mamba2's selective scan, as the plain recurrence. Lanes run across a head's width. For each
 * token:
 *
 *     S[n] = fma(exp(a * step), S[n], (step * x) * b[n])
 *     y    = fma(d, x, sum over n of S[n] * c[n]) * silu(z)
 *
 * Order:   the sum is one FMA chain from zero, n ascending.
 * Free:    threading over sequences and ribbons, pausing between tokens, and how many tokens pass
 *          over a ribbon together.
 * Padding: never read.
 * Test:    tests/same/test_recurrent.py */
#ifndef ISB_BACKEND_CPU_KERNELS_SCAN_H
#define ISB_BACKEND_CPU_KERNELS_SCAN_H

#include "backend/cpu/kernels/functions.h"
#include "backend/cpu/kernels/rows.h"

enum {
    /* Each takes three vectors of registers. Four hide the latency of their sums. */
    SWEEP_TOKENS = SUM_VECTORS >= 12 ? 4 : 2,
    STATE_AHEAD_BYTES = 4096,
};

/* Consecutive tokens of a sequence, which meet each of a task's ribbons while it is in L1. */
typedef struct burst {
    _Alignas(ISB_LINE_BYTES) float steps[ISB_BURST_TOKENS]; /* of one head, as are the next */
    float decays[ISB_BURST_TOKENS];
    float inputs[ISB_BURST_TOKENS][ISB_LANES]; /* x, of one ribbon, as are the next */
    float sums[ISB_BURST_TOKENS][ISB_LANES];
    isb_bc_block *blocks;
    ptrdiff_t first_row;
    ptrdiff_t n_tokens;
    ptrdiff_t n_following; /* tokens of the sequence after these */
} burst;

/* The row that is as far into the next burst, to prefetch. */
KERNEL_INLINE ptrdiff_t row_ahead(const burst *tokens, ptrdiff_t token)
{
    return tokens->first_row + token + (token < tokens->n_following ? ISB_BURST_TOKENS : 0);
}

static void pack_b_and_c(const isb_scan *scan, ptrdiff_t group, burst *tokens)
{
    for (ptrdiff_t token = 0; token < tokens->n_tokens; token++) {
        ptrdiff_t row = tokens->first_row + token;
        for (ptrdiff_t n = 0; n < scan->state_width; n += ISB_LANES) {
            ptrdiff_t column = group * scan->state_width + n;
            isb_bc_block *block = &tokens->blocks[n / ISB_LANES * ISB_BURST_TOKENS + token];
            vec_store(block->b, load_values(scan->b, row, column, scan->state_width - n));
            vec_store(block->c, load_values(scan->c, row, column, scan->state_width - n));
            prefetch(isb_locate_value(scan->b, row_ahead(tokens, token), column));
            prefetch(isb_locate_value(scan->c, row_ahead(tokens, token), column));
        }
    }
}

/* Here the lanes are the tokens. */
static void find_steps(const isb_scan *scan, ptrdiff_t head, burst *tokens)
{
    _Static_assert((int)ISB_BURST_TOKENS == ISB_LANES, "a burst's steps are one vector");
    vec_store(tokens->steps, vec_set(0));
    for (ptrdiff_t token = 0; token < tokens->n_tokens; token++) {
        const void *dt = isb_locate_value(scan->dt, tokens->first_row + token, head);
        tokens->steps[token] = isb_element_read(scan->dt.element, dt, 0);
        prefetch(isb_locate_value(scan->dt, row_ahead(tokens, token), head));
    }
    vec steps = vec_load(tokens->steps);
    if (scan->dt_bias)
        steps = vec_add(steps, vec_set(scan->dt_bias[head]));
    if (scan->dt_softplus)
        steps = vec_softplus(steps);
    if (scan->dt_limit[0] != 0 || scan->dt_limit[1] != 0)
        steps = vec_at_most(vec_max(vec_set(scan->dt_limit[0]), steps), scan->dt_limit[1]);
    vec_store(tokens->steps, steps);
    vec exponents = vec_mul(vec_set(scan->a[head]), steps);
    vec_store(tokens->decays, vec_exp(vec_at_most(exponents, EXP_INFINITE)));
}

/* Takes a ribbon through `n_tokens`, a constant, with one load and one store of each vector. */
KERNEL_INLINE void sweep(float *ribbon, ptrdiff_t state_width, burst *tokens, ptrdiff_t first,
                         ptrdiff_t n_tokens)
{
    vec decays[SWEEP_TOKENS];
    vec stepped[SWEEP_TOKENS];
    vec sums[SWEEP_TOKENS];
#pragma GCC unroll WHOLLY
    for (ptrdiff_t i = 0; i < n_tokens; i++) {
        decays[i] = vec_set(tokens->decays[first + i]);
        stepped[i] =
            vec_mul(vec_set(tokens->steps[first + i]), vec_load(tokens->inputs[first + i]));
        sums[i] = vec_set(0);
    }
    const isb_bc_block *blocks = tokens->blocks + first;
    for (ptrdiff_t left = state_width; left > 0; left -= ISB_LANES, blocks += ISB_BURST_TOKENS) {
#pragma GCC unroll 1
        for (ptrdiff_t n = 0; n < ISB_MIN(left, ISB_LANES); n++, ribbon += ISB_LANES) {
            if (n_tokens == 1)
                prefetch((const char *)ribbon + STATE_AHEAD_BYTES);
            vec state = vec_load(ribbon);
#pragma GCC unroll WHOLLY
            for (ptrdiff_t i = 0; i < n_tokens; i++) {
                vec added = vec_mul(stepped[i], vec_set(blocks[i].b[n]));
                state = vec_fma(decays[i], state, added);
                sums[i] = vec_fma(state, vec_set(blocks[i].c[n]), sums[i]);
            }
            vec_store(ribbon, state);
        }
    }
#pragma GCC unroll WHOLLY
    for (ptrdiff_t i = 0; i < n_tokens; i++)
        vec_store(tokens->sums[first + i], sums[i]);
}

static __attribute__((noinline)) void sweep_burst(float *ribbon, ptrdiff_t state_width,
                                                  burst *tokens)
{
    ptrdiff_t token = 0;
    for (; token + SWEEP_TOKENS <= tokens->n_tokens; token += SWEEP_TOKENS)
        sweep(ribbon, state_width, tokens, token, SWEEP_TOKENS);
    for (; token < tokens->n_tokens; token++)
        sweep(ribbon, state_width, tokens, token, 1);
}

static void scan_ribbon(const isb_scan *scan, ptrdiff_t head, ptrdiff_t first_lane, float *ribbon,
                        burst *tokens)
{
    ptrdiff_t column = head * scan->head_width + first_lane;
    ptrdiff_t n_lanes = scan->head_width - first_lane;
    for (ptrdiff_t token = 0; token < tokens->n_tokens; token++) {
        vec_store(tokens->inputs[token],
                  load_values(scan->x, tokens->first_row + token, column, n_lanes));
        prefetch(isb_locate_value(scan->x, row_ahead(tokens, token), column));
        prefetch(isb_locate_value(scan->y, row_ahead(tokens, token), column));
    }
    sweep_burst(ribbon, scan->state_width, tokens);
    for (ptrdiff_t token = 0; token < tokens->n_tokens; token++) {
        ptrdiff_t row = tokens->first_row + token;
        vec y = vec_load(tokens->sums[token]);
        if (scan->d)
            y = vec_fma(vec_set(scan->d[head]), vec_load(tokens->inputs[token]), y);
        if (scan->z.data)
            y = vec_mul(y, vec_silu(load_values(scan->z, row, column, n_lanes)));
        store_values(scan->y, row, column, n_lanes, y);
    }
}

static void scan_task(const void *context, int32_t task, int32_t thread)
{
    const isb_scan_job *job = context;
    const isb_scan *scan = job->scan;
    const int32_t head_ribbons = isb_head_ribbons(scan);
    const int32_t group_ribbons = scan->n_heads / scan->n_groups * head_ribbons;
    const ptrdiff_t ribbon_values = isb_ribbon_values(scan->state_width);
    isb_extent sequence = job->sequences[task / job->n_ranges / scan->n_groups];
    int32_t group = task / job->n_ranges % scan->n_groups;
    int32_t range = task % job->n_ranges;
    int32_t first = group * group_ribbons + isb_share_start(group_ribbons, job->n_ranges, range);
    int32_t end = group * group_ribbons + isb_share_start(group_ribbons, job->n_ranges, range + 1);

    burst tokens;
    tokens.blocks = isb_scratch_piece(&job->scratch, thread);
    float *slot = isb_locate_slot(&scan->state, sequence.slot);
    float *ribbons = slot ? slot + first * ribbon_values
                          : (float *)(tokens.blocks + isb_count_bc_blocks(scan->state_width));
    if (!slot || !sequence.resumes)
        memset(ribbons, 0, (size_t)((end - first) * ribbon_values) * sizeof(float));

    for (ptrdiff_t done = 0; done < sequence.n_rows; done += ISB_BURST_TOKENS) {
        tokens.first_row = sequence.first_row + done;
        tokens.n_tokens = ISB_MIN(sequence.n_rows - done, ISB_BURST_TOKENS);
        tokens.n_following = sequence.n_rows - done - tokens.n_tokens;
        pack_b_and_c(scan, group, &tokens);
        for (int32_t ribbon = first; ribbon < end; ribbon++) {
            ptrdiff_t head = ribbon / head_ribbons;
            ptrdiff_t first_lane = (ptrdiff_t)(ribbon % head_ribbons) * ISB_LANES;
            if (ribbon == first || first_lane == 0)
                find_steps(scan, head, &tokens);
            scan_ribbon(scan, head, first_lane, ribbons + (ribbon - first) * ribbon_values,
                        &tokens);
        }
    }
}

#endif
