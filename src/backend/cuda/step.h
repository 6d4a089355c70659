/* Writes a step in the form that the kernels read, and shares out its attention. */
#ifndef ISB_BACKEND_CUDA_STEP_H
#define ISB_BACKEND_CUDA_STEP_H

#include "backend/cuda/kernels.h"

/* Segments whose results a step may hold at once. */
int32_t isb_cuda_max_partials(const isb_heads *heads);

size_t isb_cuda_step_capacity(const isb_runner_limits *limits);

/* The sequences of a step of `n_rows` that lies at `step`. They depend on nothing else, so that a
 * graph may keep them: sequences beyond the step's own are empty. */
isb_cuda_batch isb_cuda_step_batch(const isb_cuda_step *step, int32_t n_rows,
                                   const isb_runner_limits *limits);

/* Pads the step to `n_rows`, and returns how many bytes it wrote. */
size_t isb_cuda_step_write(isb_cuda_step *out, const isb_step *step, int32_t n_rows,
                           const isb_runner_limits *limits, int32_t n_workers);

#endif
