/* The operations of backend.h that take a runner. */
#ifndef ISB_BACKEND_CUDA_RUNNER_H
#define ISB_BACKEND_CUDA_RUNNER_H

#include "backend/cuda/attention/attention.h"

typedef struct isb_cuda_runner {
    isb_runner base;
    isb_runner_limits limits;
    isb_queue queue;
    cudaError_t error;
    isb_cuda_batch batch; /* the current one: a step's has the rows of its bucket */
    struct recording *recordings;
    uint64_t n_widened;   /* the device's, when they were made */
    bool has_just_routed; /* see follows_routing */

    /* On the device. */
    isb_cuda_step *step;
    int32_t *spans; /* the starts and ends of a batch that came as seq_idx */
    void *normed;
    isb_attention_scratch attention;
    float *saved_logits;

    /* Pinned on the host. The step is copied to the device; kernels use the rest in place. */
    isb_cuda_step *staged_step;
    int32_t *picked_rows;
    isb_sample_row *sample_rows;
    isb_adjustment *adjustments;
    uint32_t *masks;
    isb_token_value *chosen;
    isb_token_value *top;
    /* Queued work may still read these, so they must not be refilled without waiting. */
    bool picked_rows_in_use, sample_rows_in_use;
    cudaEvent_t step_copied, sampled; /* of the last of each */
} isb_cuda_runner;

extern const isb_public_ops isb_cuda_public_ops;

isb_status isb_cuda_runner_create(const isb_device *device, const isb_runner_limits *limits,
                                  isb_runner **out, isb_error *err);
void isb_cuda_runner_destroy(isb_runner *base);
void isb_cuda_poison(isb_runner *base, void *memory, size_t n_bytes);
void isb_cuda_copy(isb_runner *base, void *to, const void *from, size_t n_bytes);
isb_status isb_cuda_run_step(isb_runner *base, const isb_step *step, isb_forward_fn forward,
                             void *context, isb_error *err);
isb_status isb_cuda_run_batch(isb_runner *base, const isb_batch *batch, isb_forward_fn forward,
                              void *context, isb_error *err);
void isb_cuda_embed(isb_runner *base, const isb_matrix *table, float *output);
void isb_cuda_add_positions(isb_runner *base, const isb_matrix *table, float *output);
void isb_cuda_map(isb_runner *base, const isb_mapping *mapping);
void isb_cuda_arrange(isb_runner *base, const isb_arrangement *arrangement);
void isb_cuda_bias_experts(isb_runner *base, const isb_expert_biases *biases);
void isb_cuda_rotary(isb_runner *base, const isb_rotary *rotary);
void isb_cuda_project(isb_runner *base, const isb_projection *projection);
void isb_cuda_route(isb_runner *base, const isb_routing *routing);
void isb_cuda_project_groups(isb_runner *base, const isb_grouped_projection *projection);
void isb_cuda_join(isb_runner *base, const isb_join *join);
void isb_cuda_end_pass(isb_runner *base, const isb_pass_end *end);
void isb_cuda_attend(isb_runner *base, const isb_attention *attention);
void isb_cuda_attend_latent(isb_runner *base, const isb_latent_attention *latent);
void isb_cuda_convolve(isb_runner *base, const isb_conv *conv);
void isb_cuda_scan(isb_runner *base, const isb_scan *scan);
void isb_cuda_delta(isb_runner *base, const isb_delta *delta);
void isb_cuda_gated_norm(isb_runner *base, const isb_gated_norm *norm);
void isb_cuda_convert(isb_runner *base, isb_rows to, isb_rows from, int32_t width);
void isb_cuda_transfer_conv(isb_runner *base, const isb_conv *conv, const isb_dense_state *dense,
                            isb_direction direction);
void isb_cuda_transfer_scan(isb_runner *base, const isb_scan *scan, const isb_dense_state *dense,
                            isb_direction direction);
void isb_cuda_sample(isb_runner *base, const isb_sampling *sampling);
isb_status isb_cuda_collect(isb_runner *base, const isb_sampling *sampling, isb_error *err);
isb_status isb_cuda_download(isb_runner *base, void *to, const void *from, size_t n_bytes,
                             isb_error *err);

#endif
