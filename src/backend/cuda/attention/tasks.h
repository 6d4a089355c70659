/* Cuts attention into tasks. How it is cut changes no bit. */
#ifndef ISB_BACKEND_CUDA_ATTENTION_TASKS_H
#define ISB_BACKEND_CUDA_ATTENTION_TASKS_H

#include "backend/cuda/attention/attention.h"

typedef struct isb_key_range {
    int32_t first, end;
} isb_key_range;

/* What a sequence asks for. Places are as in isb_attention_task. */
typedef struct isb_attending_seq {
    int32_t first_query, n_queries, n_keys;
    int32_t keys;
    bool causal;
    int32_t window;
    /* With a mask, the range of each query's visible keys; else NULL. */
    const isb_key_range *visible;
    int64_t mask, seen;
} isb_attending_seq;

typedef struct isb_task_writer {
    const isb_queue *queue;
    isb_attention_shape shape;
    isb_attention_task *tasks;
    const isb_block_visit *visits; /* of the joint tasks */
    int32_t n_tasks;
    int64_t n_keys;
    bool splits_all; /* so that no task has more than one segment */
    bool streams;    /* the streaming kernel will run them */
} isb_task_writer;

/* The words of one token's mask. */
int32_t isb_key_mask_words(int32_t n_keys);

/* The keys of query `index` that `causal` and the window leave. */
isb_key_range isb_unmasked_keys(const isb_attending_seq *seq, int32_t index);

/* Grows `range` to hold `other`. An empty range holds nothing, wherever it lies. */
void isb_key_range_join(isb_key_range *range, isb_key_range other);

int64_t isb_max_tasks(const isb_attention_shape *shape, int64_t n_queries, int64_t n_seqs);

void isb_tasks_add(isb_task_writer *writer, const isb_attending_seq *seq);

/* Splits and orders the tasks, which lie after `list`, and fills that in. */
void isb_tasks_finish(isb_task_writer *writer, isb_task_list *list);

#endif
