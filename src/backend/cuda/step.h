/* Writes a step in the form that the kernels read, and shares out its attention. */
#ifndef ISB_BACKEND_CUDA_STEP_H
#define ISB_BACKEND_CUDA_STEP_H

#include "backend/cuda/kernels.h"

/* Segments whose results a step may hold at once. */
int32_t isb_cuda_max_partials(const isb_heads *heads);

size_t isb_cuda_step_capacity(const isb_runner_limits *limits);

/* Pads the step to `n_rows`, and returns how many bytes it wrote. */
size_t isb_cuda_step_write(isb_cuda_step *out, const isb_step *step, int32_t n_rows,
                           const isb_heads *heads, int32_t n_workers);

#endif
