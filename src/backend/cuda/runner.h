/* The operations of backend.h that take a runner. */
#ifndef ISB_BACKEND_CUDA_RUNNER_H
#define ISB_BACKEND_CUDA_RUNNER_H

#include "backend/backend.h"

isb_status isb_cuda_runner_create(const isb_device *device, const isb_runner_limits *limits,
                                  isb_runner **out, isb_error *err);
void isb_cuda_runner_destroy(isb_runner *base);
void isb_cuda_poison(isb_runner *base, void *memory, size_t n_bytes);
isb_status isb_cuda_run_step(isb_runner *base, const isb_step *step, isb_forward_fn forward,
                             void *context, isb_error *err);
void isb_cuda_embed(isb_runner *base, const isb_matrix *table, float *output);
void isb_cuda_rotary(isb_runner *base, const isb_rotary *rotary);
void isb_cuda_project(isb_runner *base, const isb_projection *projection);
void isb_cuda_attend(isb_runner *base, const isb_attention *attention);
isb_status isb_cuda_sample(isb_runner *base, const isb_sampling *sampling, isb_error *err);
isb_status isb_cuda_download(isb_runner *base, void *to, const void *from, size_t n_bytes,
                             isb_error *err);
isb_status isb_cuda_wait(isb_runner *base, isb_error *err);

#endif
