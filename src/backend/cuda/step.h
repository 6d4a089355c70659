/* Writes a step in the form that the kernels read, and cuts its attention into tasks. */
#ifndef ISB_BACKEND_CUDA_STEP_H
#define ISB_BACKEND_CUDA_STEP_H

#include "backend/cuda/attention/attention.h"

size_t isb_cuda_step_capacity(const isb_runner_limits *limits);

/* Beyond this the kernels take so long that launching them one by one costs nothing. */
#define ISB_MOST_RECORDED_ROWS 1024

/* What a step is padded to. The kernels' arguments depend on nothing else, so a CUDA graph serves
 * every step of its bucket. */
typedef struct isb_bucket {
    int32_t n_rows;
    int32_t n_seqs; /* those beyond the step's own are empty */
    bool decodes;   /* each sequence has one token, and none reads a page that another fills */
    /* It decodes, and in each view there is a multiprocessor for each thread block of decoding.cu
     * or decoding_latent.cu. */
    bool holds_keys;
    bool shares; /* it has joint tasks, which is known once it is written */
} isb_bucket;

isb_bucket isb_cuda_bucket_of(const isb_step *step, const isb_runner_limits *limits,
                              const isb_queue *queue);

/* The sequences of the step that lies at `step`. */
isb_cuda_batch isb_cuda_step_batch(const isb_cuda_step *step, isb_bucket bucket);

typedef struct isb_written_step {
    size_t n_bytes;         /* that the device needs */
    uint64_t n_shared_keys; /* see isb_runner */
} isb_written_step;

isb_written_step isb_cuda_step_write(isb_cuda_step *out, const isb_step *step, isb_bucket bucket,
                                     const isb_runner_limits *limits, const isb_queue *queue);

#endif
