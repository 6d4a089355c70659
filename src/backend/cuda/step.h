/* Writes a step in the form that the kernels read, and shares out its attention. */
#ifndef ISB_BACKEND_CUDA_STEP_H
#define ISB_BACKEND_CUDA_STEP_H

#include "backend/cuda/attention.h"

size_t isb_cuda_step_capacity(const isb_runner_limits *limits);

/* What a step is padded to. The kernels' arguments depend on nothing else, so a graph serves every
 * step of its bucket. */
typedef struct isb_bucket {
    int32_t n_rows;
    int32_t n_seqs; /* those beyond the step's own are empty */
} isb_bucket;

/* The sequences of the step that lies at `step`. */
isb_cuda_batch isb_cuda_step_batch(const isb_cuda_step *step, isb_bucket bucket);

/* Returns how many bytes it wrote. */
size_t isb_cuda_step_write(isb_cuda_step *out, const isb_step *step, isb_bucket bucket,
                           const isb_heads *heads, const isb_queue *queue);

#endif
