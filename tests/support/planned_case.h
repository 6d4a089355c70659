/* Seeded cases of ops.h's attention, and running them in any layout. */
#ifndef ISB_TESTS_PLANNED_CASE_H
#define ISB_TESTS_PLANNED_CASE_H

#include "support/ops_rig.h"

#define PLANNED_MAX_SEQS 12

typedef struct planned_heads {
    int32_t n_qo, n_kv, qk, vo;
} planned_heads;

typedef struct planned_spec {
    planned_heads heads;
    isb_element element;
    int32_t n_seqs;
    int32_t n_queries[PLANNED_MAX_SEQS];
    int32_t n_keys[PLANNED_MAX_SEQS];
    bool causal;
    int32_t window;
    float scale, soft_cap;
    float mask_share; /* if not 0, a random mask shows about this share of the keys */
    uint64_t seed;
} planned_spec;

/* All on the host, dense, and already rounded to the element type. */
typedef struct planned_case {
    planned_spec spec;
    int32_t first_query[PLANNED_MAX_SEQS + 1];
    int32_t first_key[PLANNED_MAX_SEQS + 1];
    int64_t first_pair[PLANNED_MAX_SEQS + 1];
    float *q, *k, *v;
    uint8_t *mask; /* booleans, or NULL */
} planned_case;

/* None of this may change a bit. Whatever belongs to no head holds NaN. */
typedef struct planned_layout {
    int32_t page_tokens;
    int32_t first_page; /* the pool has so many more before those in use */
    int32_t n_padding;  /* rows of no sequence, before the first and after the last */
    bool gaps;          /* between heads, tokens and pages */
    bool heads_first;   /* [page][head][token] */
    bool packed_mask;
} planned_layout;

/* A case's buffers on the device. They also serve its first few sequences, with any mask. */
typedef struct planned_buffers {
    planned_layout layout;
    isb_attention_buffers call;
    isb_head_rows out_strides; /* with none left to its default */
    size_t n_out_values;
    int32_t page_indptr[PLANNED_MAX_SEQS + 1];
    int32_t *pages;
    size_t n_earlier_blocks;
} planned_buffers;

/* Varied heads: on the CPU a few odd ones, and on a GPU every width with every size of group. */
int planned_count_heads(void);
planned_heads planned_heads_at(int index);

/* A batch of random lengths, some of them 0, with a random kind of mask. */
planned_spec planned_draw(planned_heads heads, isb_element element, int32_t max_length,
                          uint64_t seed);

/* The batch whose mask FlashInfer kept for the next call: 4 heads, and 12 causal sequences of 37
 * queries and 54 keys. They go through three widths, with and without a soft cap, in each type. */
int planned_count_stale_mask_specs(void);
planned_spec planned_stale_mask_spec(int index);

planned_case planned_make(planned_spec spec);
void planned_free(planned_case *c);
void planned_describe(const planned_case *c, planned_layout layout);

bool planned_sees(const planned_case *c, int32_t seq, int32_t query, int32_t key);
/* Replaces causality, the window and any mask by the one mask that says the same. */
void planned_spell_mask(planned_case *c);
/* Some queries of one sequence as a case of their own. If causal, it lacks the later keys. */
planned_case planned_slice(const planned_case *c, int32_t seq, int32_t first, int32_t n_queries);

/* A result has a row for each head of each query: the output, and then the log-sum-exp. */
static inline size_t planned_columns(const planned_case *c)
{
    return (size_t)c->spec.heads.vo + 1;
}

static inline size_t planned_rows(const planned_case *c)
{
    return (size_t)c->first_query[c->spec.n_seqs] * (size_t)c->spec.heads.n_qo;
}

planned_buffers planned_load(ops_rig *on, const planned_case *c, planned_layout layout);
void planned_unload(ops_rig *on, planned_buffers *buffers);
isb_attention_plan *planned_plan(ops_rig *on, const planned_case *c,
                                 const planned_buffers *buffers);
/* Returns a result to free. Exits if a row of no sequence is wrong, or a gap was written. */
float *planned_call(ops_rig *on, const planned_case *c, const planned_buffers *buffers,
                    const isb_attention_plan *plan);

/* The four above in one. */
float *planned_run(ops_rig *on, const planned_case *c, planned_layout layout);

#endif
