/* The sampler that backend/sampling.h defines. One thread does all of a row. */
#ifndef ISB_BACKEND_CPU_KERNELS_SAMPLER_H
#define ISB_BACKEND_CPU_KERNELS_SAMPLER_H

#include "backend/cpu/kernels.h"
#include "backend/cpu/kernels/functions.h"
#include "backend/cpu/kernels/ranking.h"

/* A token's log-probability is (logit - maximum) / temperature - log_total. */
typedef struct distribution {
    float maximum;
    float temperature;
    float log_total;
} distribution;

static float log_probability(const distribution *of, float logit)
{
    return (logit - of->maximum) / of->temperature - of->log_total;
}

/* NaN if any logit is. */
static float find_maximum(const float *logits, ptrdiff_t n)
{
    vec largest = vec_set(-INFINITY);
    vec nans = vec_set(0);
    for (ptrdiff_t i = 0; i < n; i += ISB_LANES) {
        vec x = vec_load_first(logits + i, n - i, -INFINITY);
        largest = vec_max(x, largest);
        nans = vec_add(nans, vec_max(vec_set(0), x));
    }
    return isnan(vec_sum(nans)) ? NAN : vec_largest(largest);
}

/* log(sum of exp(x - maximum)).
 *
 * Order: in each run of 512 tokens lane i adds tokens i, i + 16 and so on; then vec_sum. The runs'
 *        sums are added in ascending order, in double precision.
 * Free:  nothing.
 * Test:  tests/same/sampler.c */
static float log_sum_exp(const float *logits, ptrdiff_t n, float maximum)
{
    enum {
        RUN_TOKENS = 512
    };
    double total = 0;
    for (ptrdiff_t first = 0; first < n; first += RUN_TOKENS) {
        vec sum = vec_set(0);
        for (ptrdiff_t i = first; i < ISB_MIN(first + RUN_TOKENS, n); i += ISB_LANES) {
            vec x = vec_load_first(logits + i, n - i, -INFINITY);
            sum = vec_add(sum, vec_exp(vec_sub(x, vec_set(maximum))));
        }
        total += vec_sum(sum);
    }
    return (float)isb_log(total);
}

/* `masses` may be `logits`. It is written in whole vectors. Returns their sum. */
static uint64_t weigh(const distribution *of, const float *logits, ptrdiff_t n, float *masses)
{
    const vec maximum = vec_set(of->maximum);
    const vec temperature = vec_set(of->temperature);
    for (ptrdiff_t i = 0; i < n; i += ISB_LANES) {
        vec x = vec_load_first(logits + i, n - i, -INFINITY);
        vec share = vec_exp(vec_div(vec_sub(x, maximum), temperature));
        vec_store(masses + i, vec_mul(share, vec_set(ISB_FULL_MASS)));
    }
    uint64_t total = 0;
    for (ptrdiff_t i = 0; i < n; i++)
        total += whole_mass(masses[i]);
    return total;
}

static uint64_t weigh_list(const distribution *of, shortlist *list)
{
    for (int32_t i = 0; i < list->n_tokens; i++)
        list->masses[i] = list->logits[list->tokens[i]];
    return weigh(of, list->masses, list->n_tokens, list->masses);
}

/* A logit at or below which every token's mass is less than `mass`. The margins cover the rounding
 * in `weigh` and here. */
static float logit_below_mass(const distribution *of, uint64_t mass)
{
    double bar = of->maximum + of->temperature * (isb_log_mass(ISB_MAX(mass, 1)) - 0.01);
    return (float)(bar - fabs(bar) * 0x1p-22 - 0x1p-125);
}

/* Lists and weighs the tokens that top_k, top_p and min_p keep. Returns their mass. */
static uint64_t list_kept(const distribution *of, const isb_sample_row *row, shortlist *list)
{
    uint64_t least_mass = isb_mass_share(row->min_p, (uint64_t)ISB_FULL_MASS);
    bool has_top_k = row->top_k > 0 && row->top_k < list->vocab_size;
    bool has_top_p = row->top_p < 1;
    uint64_t total;
    if (has_top_p && !has_top_k) {
        total = weigh(of, list->logits, list->vocab_size, list->masses);
        /* Tokens lighter than this cannot, all together, outweigh what top_p leaves out. */
        uint64_t light = (total - isb_mass_share(row->top_p, total)) / (uint64_t)list->vocab_size;
        list_leaders(list, list->vocab_size, logit_below_mass(of, light));
        weigh_list(of, list);
    } else {
        list_leaders(list, has_top_k ? row->top_k : list->vocab_size,
                     logit_below_mass(of, has_top_p ? 1 : least_mass));
        total = weigh_list(of, list);
    }

    uint64_t cutoff = has_top_p ? find_cutoff(list, true, isb_mass_share(row->top_p, total)) : 0;
    uint64_t kept_mass = 0;
    int32_t n_kept = 0;
    for (int32_t i = 0; i < list->n_tokens; i++) {
        uint64_t mass = whole_mass(list->masses[i]);
        bool kept = (mass >= least_mass) & (!has_top_p || key_at(list, i) >= cutoff);
        list->tokens[n_kept] = list->tokens[i];
        list->masses[n_kept] = list->masses[i];
        kept_mass += kept * mass;
        n_kept += kept;
    }
    list->n_tokens = n_kept;
    return kept_mass;
}

static int32_t token_at_point(const shortlist *list, uint64_t point)
{
    int32_t i = 0;
    for (; point >= whole_mass(list->masses[i]); i++)
        point -= whole_mass(list->masses[i]);
    return list->tokens[i];
}

static bool is_listed(const shortlist *list, int32_t token)
{
    for (int32_t i = 0; i < list->n_tokens; i++)
        if (list->tokens[i] == token)
            return true;
    return false;
}

static void report_top(const distribution *of, shortlist *list, int32_t n_top, isb_token_value *top)
{
    if (list->n_tokens > n_top)
        keep_first(list, n_top);
    sort_by_rank(list);
    for (int32_t i = 0; i < list->n_tokens; i++) {
        float value = log_probability(of, list->logits[list->tokens[i]]);
        if (isfinite(value))
            top[i] = (isb_token_value){list->tokens[i], value};
    }
}

static void report_leaders(const distribution *of, shortlist *list, int32_t n_top,
                           isb_token_value *top)
{
    if (n_top > 0) {
        list_leaders(list, n_top, -INFINITY);
        report_top(of, list, n_top, top);
    }
}

/* Chooses from the adjusted logits. If the row asks for processed log-probabilities, gives those
 * and fills `top`. */
static isb_token_value choose(const isb_sample_row *row, shortlist *list, float maximum,
                              isb_token_value *top)
{
    distribution processed = {maximum, row->temperature, 0};
    int32_t token;
    bool is_kept = true;
    if (row->temperature == 0) {
        processed.temperature = 1;
        list_leaders(list, 1, logit_below_mass(&processed, (uint64_t)ISB_FULL_MASS));
        token = list->tokens[0];
        if (row->processed) {
            processed.log_total = log_sum_exp(list->logits, list->vocab_size, maximum);
            report_leaders(&processed, list, row->n_top, top);
        }
    } else {
        uint64_t mass = list_kept(&processed, row, list);
        token = token_at_point(list, isb_mass_point(row->random, mass));
        is_kept =
            !row->scores_as_sampled || !isb_row_filters(row) || is_listed(list, row->forced_token);
        processed.log_total = isb_log_mass(mass);
        if (row->processed && row->n_top > 0)
            report_top(&processed, list, row->n_top, top);
    }
    token = row->scores_as_sampled ? row->forced_token : token;
    return (isb_token_value){token, is_kept ? log_probability(&processed, list->logits[token])
                                            : -INFINITY};
}

static void apply_mask(const uint32_t *mask, float *logits, int32_t vocab_size)
{
    for (int32_t first = 0; first < vocab_size; first += 32) {
        uint32_t word = mask[first / 32];
        int32_t n = ISB_MIN(vocab_size - first, 32);
        for (int32_t i = 0; word == 0 && i < n; i++)
            logits[first + i] = -INFINITY;
        for (uint32_t banned = word ? ~word << (32 - n) >> (32 - n) : 0; banned;
             banned &= banned - 1)
            logits[first + __builtin_ctz(banned)] = -INFINITY;
    }
}

static isb_token_value sample_row(const isb_sampling *sampling, ptrdiff_t index, shortlist list,
                                  float *adjusted)
{
    const isb_sample_row *row = &sampling->rows[index];
    const float *logits = sampling->logits + index * list.vocab_size;
    isb_token_value *top = row->n_top > 0 ? sampling->top + index * ISB_MAX_TOP_LOGPROBS : NULL;
    for (int32_t i = 0; i < row->n_top; i++)
        top[i] = (isb_token_value){-1, -INFINITY};

    distribution raw = {find_maximum(logits, list.vocab_size), 1, 0};
    if (!isfinite(raw.maximum))
        return (isb_token_value){ISB_LOGITS_NOT_FINITE, -INFINITY};

    int32_t token = row->forced_token;
    if (token < 0 || row->scores_as_sampled) {
        float maximum = raw.maximum;
        list.logits = logits;
        if (row->n_adjustments > 0 || row->mask) {
            list.logits = memcpy(adjusted, logits, (size_t)list.vocab_size * sizeof(float));
            for (int32_t i = 0; row->bans_unlisted && i < list.vocab_size; i++)
                adjusted[i] = -INFINITY;
            for (int32_t i = 0; i < row->n_adjustments; i++) {
                const isb_adjustment *change = &sampling->adjustments[row->first_adjustment + i];
                adjusted[change->token] = isb_adjust(logits[change->token], change);
            }
            if (row->mask)
                apply_mask(row->mask, adjusted, list.vocab_size);
            maximum = find_maximum(adjusted, list.vocab_size);
        }
        if (!isfinite(maximum))
            return (isb_token_value){ISB_NO_TOKEN_LEFT, -INFINITY};
        isb_token_value chosen = choose(row, &list, maximum, top);
        if (row->processed)
            return chosen;
        token = chosen.token;
    }

    list.logits = logits;
    raw.log_total = log_sum_exp(logits, list.vocab_size, raw.maximum);
    report_leaders(&raw, &list, row->n_top, top);
    return (isb_token_value){token, log_probability(&raw, logits[token])};
}

static void sample_task(const void *context, int32_t task, int32_t thread)
{
    (void)thread;
    const isb_sampling_job *job = context;
    char *scratch = isb_scratch_piece(&job->scratch, task);
    size_t array_bytes = isb_sampling_array_bytes(job->vocab_size);
    shortlist list = {
        .vocab_size = job->vocab_size,
        .tokens = (int32_t *)scratch,
        .masses = (float *)(scratch + array_bytes),
        .spare = (int32_t *)(scratch + 2 * array_bytes),
    };
    float *adjusted = (float *)(scratch + 3 * array_bytes);
    for (int32_t row = task; row < job->sampling->n_rows; row += job->n_tasks)
        job->sampling->chosen[row] = sample_row(job->sampling, row, list, adjusted);
}

#endif
