/* Seeded rows of logits with settings, and a way to sample them on a rig. */
#ifndef ISB_TESTS_SAMPLER_CASE_H
#define ISB_TESTS_SAMPLER_CASE_H

#include "support/rig.h"

enum {
    ROW_ADJUSTMENTS = 6
};

/* Host arrays, which a test may change. */
typedef struct sampler_case {
    int32_t n_rows;
    int32_t vocab_size;
    float *logits;
    isb_sample_row *rows;
    isb_adjustment *adjustments; /* [n_rows][ROW_ADJUSTMENTS] */
    uint32_t *masks;
} sampler_case;

/* Entries of `top` from the row's n_top on are zero. */
typedef struct sampler_outcome {
    isb_token_value chosen;
    isb_token_value top[ISB_MAX_TOP_LOGPROBS];
} sampler_outcome;

/* Logits of zero, temperature 1, and everything else off. */
sampler_case sampler_make_plain(int32_t n_rows, int32_t vocab_size);

/* Flat, peaked and tied logits, under every mixture of settings. */
sampler_case sampler_make_varied(int32_t n_rows, int32_t vocab_size);

/* Gives every third row a mask, which allows from a few tokens to nearly all. */
void sampler_add_masks(sampler_case *c);

void sampler_free(sampler_case *c);

/* Returns an outcome per row, to free. */
sampler_outcome *sampler_run(test_rig *rig, const sampler_case *c, int32_t first_row,
                             int32_t n_rows);

#endif
