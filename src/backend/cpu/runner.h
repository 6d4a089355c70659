/* The CPU's runner, and the entries of the table that compute. */
#ifndef ISB_BACKEND_CPU_RUNNER_H
#define ISB_BACKEND_CPU_RUNNER_H

#include "backend/cpu/attention.h"
#include "backend/cpu/device.h"

/* One matrix's share of a grouped projection. */
typedef struct isb_group {
    isb_matrix matrix;
    isb_projection projection;
    isb_product_job job;
    int32_t first_task;
} isb_group;

typedef struct isb_cpu_runner {
    isb_runner base;
    isb_runner_limits limits;
    isb_pool *pool;
    isb_step step;    /* of a caller's batch, only the two counts and the slots */
    int32_t n_tokens; /* the step's rows without the padding at their end */
    int32_t n_sequences;
    int32_t n_sequence_rows;
    uint64_t n_step_shared_keys;   /* the step's part of base.n_shared_keys */
    const isb_token_value *chosen; /* of the last sampling */

    /* Everything below lies in this one block. */
    void *memory;
    size_t memory_bytes;
    int32_t *positions;    /* [max_rows] */
    isb_extent *sequences; /* [max_seqs], in the order of their rows */
    char *inputs;
    isb_scratch thread_scratch;
    isb_scratch sampling_scratch;
    int32_t n_sampling_pieces;
    isb_query_span *spans; /* [max_rows] */
    int32_t *split_spans;  /* [max_rows] */
    isb_visit *visits;     /* [max_rows + max_partials] */
    char *partials;
    int32_t max_partials;
    int32_t *members;  /* a grouped projection's places, sorted by matrix */
    isb_group *groups; /* [max_matrices] */
} isb_cpu_runner;

isb_status isb_cpu_runner_create(const isb_device *device, const isb_runner_limits *limits,
                                 isb_runner **out, isb_error *err);
void isb_cpu_runner_destroy(isb_runner *base);
isb_status isb_cpu_run_step(isb_runner *base, const isb_step *step, isb_forward_fn forward,
                            void *context, isb_error *err);
isb_status isb_cpu_run_batch(isb_runner *base, const isb_batch *batch, isb_forward_fn forward,
                             void *context, isb_error *err);
void isb_cpu_copy(isb_runner *base, void *to, const void *from, size_t n_bytes);
void isb_cpu_embed(isb_runner *base, const isb_matrix *table, float *output);
void isb_cpu_add_positions(isb_runner *base, const isb_matrix *table, float *output);
void isb_cpu_map(isb_runner *base, const isb_mapping *mapping);
void isb_cpu_arrange(isb_runner *base, const isb_arrangement *arrangement);
void isb_cpu_bias_experts(isb_runner *base, const isb_expert_biases *biases);
void isb_cpu_rotary(isb_runner *base, const isb_rotary *rotary);
void isb_cpu_project(isb_runner *base, const isb_projection *projection);
void isb_cpu_route(isb_runner *base, const isb_routing *routing);
void isb_cpu_project_groups(isb_runner *base, const isb_grouped_projection *grouped);
void isb_cpu_join(isb_runner *base, const isb_join *join);
void isb_cpu_end_pass(isb_runner *base, const isb_pass_end *end);
void isb_cpu_attend(isb_runner *base, const isb_attention *attention);
void isb_cpu_attend_latent(isb_runner *base, const isb_latent_attention *latent);
void isb_cpu_convolve(isb_runner *base, const isb_conv *conv);
void isb_cpu_scan(isb_runner *base, const isb_scan *scan);
void isb_cpu_delta(isb_runner *base, const isb_delta *delta);
void isb_cpu_gated_norm(isb_runner *base, const isb_gated_norm *norm);
void isb_cpu_convert(isb_runner *base, isb_rows to, isb_rows from, int32_t width);
void isb_cpu_sample(isb_runner *base, const isb_sampling *sampling);

extern const isb_public_ops isb_cpu_public_ops;

/* For the packed inputs of any product. */
size_t isb_cpu_inputs_bytes(const isb_runner_limits *limits);

/* For one segment of all the heads of any view. */
size_t isb_cpu_partials_bytes(const isb_runner_limits *limits);

/* The scratch that each thread needs. */
size_t isb_cpu_project_bytes(const isb_blocking *blocking);
size_t isb_cpu_attend_bytes(const isb_runner_limits *limits);
size_t isb_cpu_scan_bytes(int32_t state_width);

#endif
