/* Seeded sequences for one attention layer, and ways to schedule them on a rig. */
#ifndef ISB_TESTS_ATTENTION_CASE_H
#define ISB_TESTS_ATTENTION_CASE_H

#include "support/rig.h"

#define ATTENTION_EPSILON 1e-3F

enum {
    MAX_SEQS = 8
};

typedef struct attention_spec {
    isb_heads heads;
    bool has_norms; /* a latent always has its norm and rotary; this then picks adjacent pairs */
    bool has_rotary;
    int32_t lengths[MAX_SEQS]; /* until the first 0 */
} attention_spec;

/* Host values, which a test may change. Rows are the sequences' tokens, end to end. */
typedef struct attention_case {
    attention_spec spec;
    int32_t n_seqs;
    int32_t first_rows[MAX_SEQS + 1];
    int32_t n_rows;
    size_t qkv_width;
    size_t output_width;
    float scale;
    float rotary_scale;
    float *qkv;         /* bf16 values */
    float *latent_keys; /* with a latent, where `qkv` is only the queries */
    float *query_norm;
    float *key_norm;
    float *frequencies;
} attention_case;

/* All zero: one step with every sequence whole, in pages that count up from 0. */
typedef struct attention_schedule {
    int32_t max_chunk;  /* the most tokens that a sequence adds in a step */
    int32_t n_decoded;  /* so many of each sequence's last tokens come one at a time */
    int32_t n_padding;  /* rows of NaN */
    int32_t first_page; /* of those in use */
    /* Whole pages of tokens that sequence 1 takes from sequence 0, and has no outputs for. It joins
     * in the step that fills them. */
    int32_t n_shared;
    bool alone;    /* one sequence after another */
    bool poisoned; /* pages start as NaN */
    uint64_t seed; /* if not 0, shuffles pages, and varies chunks and who runs */
} attention_schedule;

attention_case attention_make(attention_spec spec);
void attention_free(attention_case *c);

/* Prints the spec, after a failure. */
void attention_describe(const test_rig *rig, attention_spec spec);

/* Returns [n_rows][output_width], to free. */
float *attention_run(test_rig *rig, const attention_case *c, attention_schedule schedule);

#endif
