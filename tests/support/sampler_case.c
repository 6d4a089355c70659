#include "support/sampler_case.h"

#include <math.h>
#include <stdlib.h>

#define PICK(state, choices) (choices)[random_below((state), (int32_t)ISB_COUNT(choices))]

sampler_case sampler_make_plain(int32_t n_rows, int32_t vocab_size)
{
    sampler_case c = {
        .n_rows = n_rows,
        .vocab_size = vocab_size,
        .logits = host_array((size_t)n_rows * (size_t)vocab_size, sizeof(float)),
        .rows = host_array((size_t)n_rows, sizeof(isb_sample_row)),
        .adjustments = host_array((size_t)n_rows * ROW_ADJUSTMENTS, sizeof(isb_adjustment)),
    };
    for (int32_t i = 0; i < n_rows; i++)
        c.rows[i] = (isb_sample_row){.forced_token = -1,
                                     .first_adjustment = i * ROW_ADJUSTMENTS,
                                     .temperature = 1,
                                     .top_p = 1};
    return c;
}

static void vary_logits(uint64_t *state, float *logits, int32_t vocab_size)
{
    static const float spreads[] = {0.5F, 3, 12};
    static const float centers[] = {0, 0, 20, -300};
    float spread = PICK(state, spreads);
    float center = PICK(state, centers);
    bool tied = random_below(state, 2);
    bool has_banned = random_below(state, 4) == 0;
    for (int32_t token = 0; token < vocab_size; token++) {
        float x = random_float(state, spread);
        x += random_float(state, spread);
        x = tied ? truncf(2 * x) / 2 : x; /* gives both 0 and -0 */
        logits[token] = center == 0 ? x : x + center;
        if (has_banned && token % 3 == 1)
            logits[token] = -INFINITY;
    }
}

/* Half of them fall on the leading token of a stretch, where they matter. Token 0 stays allowed. */
static void vary_adjustments(uint64_t *state, const float *logits, int32_t vocab_size,
                             isb_adjustment *adjustments)
{
    static const float penalties[] = {1, 1.5F, 0.75F};
    static const float offsets[] = {0, -2.5F, 4, -INFINITY};
    int32_t stretch = (vocab_size - 1) / ROW_ADJUSTMENTS;
    for (int32_t i = 0; i < ROW_ADJUSTMENTS; i++) {
        int32_t first = 1 + i * stretch;
        int32_t token = first + random_below(state, stretch);
        for (int32_t other = first; i % 2 && other < first + stretch; other++)
            token = logits[other] > logits[token] ? other : token;
        adjustments[i].token = token;
        adjustments[i].penalty = PICK(state, penalties);
        adjustments[i].offset = PICK(state, offsets);
    }
}

sampler_case sampler_make_varied(int32_t n_rows, int32_t vocab_size)
{
    static const float temperatures[] = {0, 0.1F, 0.7F, 1, 1, 2};
    static const int32_t top_ks[] = {0, 0, 0, 1, 5, 40, 1000, INT32_MAX};
    static const float top_ps[] = {1, 1, 0.01F, 0.5F, 0.9F, 0.99F};
    static const float min_ps[] = {0, 0, 0, 0.001F, 0.2F, 1};
    static const int32_t n_tops[] = {0, 1, 5, ISB_MAX_TOP_LOGPROBS};
    sampler_case c = sampler_make_plain(n_rows, vocab_size);
    uint64_t state = (uint64_t)vocab_size;
    for (int32_t i = 0; i < n_rows; i++) {
        float *logits = c.logits + (size_t)i * (size_t)vocab_size;
        isb_sample_row *row = &c.rows[i];
        vary_logits(&state, logits, vocab_size);
        row->temperature = PICK(&state, temperatures);
        row->top_k = PICK(&state, top_ks);
        row->top_p = PICK(&state, top_ps);
        row->min_p = PICK(&state, min_ps);
        row->n_top = PICK(&state, n_tops);
        row->processed = random_below(&state, 2);
        row->random = random_bits(&state);
        if (vocab_size > ROW_ADJUSTMENTS && random_below(&state, 2)) {
            row->n_adjustments = ROW_ADJUSTMENTS;
            vary_adjustments(&state, logits, vocab_size, c.adjustments + row->first_adjustment);
        }
        if (random_below(&state, 8) == 0)
            row->forced_token = random_below(&state, vocab_size);
    }
    return c;
}

void sampler_add_masks(sampler_case *c)
{
    static const int32_t allowed_in_10000[] = {0, 3, 300, 5000, 9900};
    size_t n_words = (size_t)isb_mask_words(c->vocab_size);
    uint64_t state = 1;
    c->masks = host_array((size_t)c->n_rows * n_words, sizeof(uint32_t));
    for (int32_t i = 2; i < c->n_rows; i += 3) {
        uint32_t *mask = c->masks + (size_t)i * n_words;
        int32_t share = PICK(&state, allowed_in_10000);
        /* Token 0 is never banned otherwise. The bits past the vocabulary must not count. */
        for (size_t token = 0; token < 32 * n_words; token++)
            mask[token / 32] |= (uint32_t)(token == 0 || random_below(&state, 10000) < share)
                                << token % 32;
        c->rows[i].mask = mask;
    }
}

void sampler_free(sampler_case *c)
{
    free(c->masks);
    free(c->logits);
    free(c->rows);
    free(c->adjustments);
}

sampler_outcome *sampler_run(test_rig *rig, const sampler_case *c, int32_t first_row,
                             int32_t n_rows)
{
    size_t n_blocks = rig->n_blocks;
    size_t vocab_size = (size_t)c->vocab_size;
    isb_sampling sampling = {
        .logits = rig_copy(rig, c->logits + first_row * vocab_size, n_rows * vocab_size),
        .n_rows = n_rows,
        .rows = c->rows + first_row,
        .adjustments = c->adjustments,
        .n_adjustments = c->n_rows * ROW_ADJUSTMENTS,
        .chosen = host_array((size_t)n_rows, sizeof(isb_token_value)),
        .top = host_array((size_t)n_rows * ISB_MAX_TOP_LOGPROBS, sizeof(isb_token_value)),
    };
    isb_runner *runner =
        rig_runner(rig, (isb_runner_limits){.max_logit_rows = n_rows,
                                            .max_adjustments = sampling.n_adjustments,
                                            .vocab_size = c->vocab_size});
    rig->ops->sample(runner, &sampling);
    RIG_OK(rig->ops->collect(runner, &sampling, &err));
    rig->ops->runner_destroy(runner);
    rig_rewind(rig, n_blocks);

    sampler_outcome *outcomes = host_array((size_t)n_rows, sizeof *outcomes);
    for (size_t i = 0; i < (size_t)n_rows; i++) {
        outcomes[i].chosen = sampling.chosen[i];
        memcpy(outcomes[i].top, sampling.top + i * ISB_MAX_TOP_LOGPROBS,
               (size_t)sampling.rows[i].n_top * sizeof(isb_token_value));
    }
    free(sampling.chosen);
    free(sampling.top);
    return outcomes;
}
