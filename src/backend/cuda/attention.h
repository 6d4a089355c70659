/* Attention's launchers, and the tasks that the host makes for them. */
#ifndef ISB_BACKEND_CUDA_ATTENTION_H
#define ISB_BACKEND_CUDA_ATTENTION_H

#include "backend/cuda/kernels.h"

#ifdef __cplusplus
extern "C" {
#endif

enum {
    ISB_SEGMENT_PAGES = 4,
    ISB_ATTENTION_ROWS = 64,
    ISB_PARTIAL_EXTRA = 4,
};

/* Consecutive tokens of one sequence, all in one page, against a run of that sequence's pages. */
typedef struct isb_attention_task {
    int32_t first_row;
    int32_t n_tokens;
    int32_t first_position;
    int32_t page_table; /* where the sequence's starts, in words of the step */
    int32_t first_page, end_page;
    /* A token's pages may be split into one task per segment. Their results then go to the
     * partials from this index on, in order. Else -1. */
    int32_t first_partial;
} isb_attention_task;

static inline int32_t isb_cuda_max_partials(const isb_heads *heads)
{
    return heads->n_kv ? (8191 + heads->n_kv) / heads->n_kv : 0;
}

typedef struct isb_attention_scratch {
    float *partials;
    int32_t *arrivals;
} isb_attention_scratch;

cudaError_t isb_attention_scratch_create(const isb_queue *queue, const isb_runner_limits *limits,
                                         isb_attention_scratch *scratch);
void isb_attention_scratch_destroy(isb_attention_scratch *scratch);

/* A page is [key head][keys, then values][position][width]; a latent one is [position][width]. */
size_t isb_cuda_page_bytes(const isb_device *device, const isb_heads *heads);

/* Reads the heads, the queries in `qkv`, the scale and the pages, and writes the output. With a
 * latent, a row of `qkv` is only its query heads, and each head's output is latent_width wide. */
cudaError_t isb_launch_step_attention(const isb_queue *queue, const isb_cuda_step *step,
                                      const isb_attention *attention,
                                      const isb_attention_scratch *scratch);

#ifdef __cplusplus
}
#endif

#endif
