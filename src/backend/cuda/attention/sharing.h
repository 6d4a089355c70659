/* Finds the sequences of a step that share pages, and gives them joint tasks, which read each
 * shared block once. Who shares a task changes no bit. */
#ifndef ISB_BACKEND_CUDA_ATTENTION_SHARING_H
#define ISB_BACKEND_CUDA_ATTENTION_SHARING_H

#include "backend/cuda/attention/tasks.h"

/* A sequence of a step. The caller fills in the first four fields. */
typedef struct isb_reader {
    const int32_t *pages; /* its table, in the same memory as the task list */
    int32_t first_query, n_queries, n_keys;
    int32_t first_key;                /* in the view's window */
    int32_t first_shared, end_shared; /* the blocks that it reads with the reader before it */
} isb_reader;

/* The most that one view's members and visits take. */
size_t isb_joint_task_bytes(int64_t n_seqs, int64_t n_pages);

/* Puts those that share pages next to each other. */
void isb_readers_sort(isb_reader *readers, int32_t n_readers);

/* Adds every reader's tasks to an empty writer, and moves its tasks up to make room for members
 * and visits. Returns how many keys need not be read again. */
int64_t isb_tasks_add_readers(isb_task_writer *writer, const isb_task_list *list,
                              isb_reader *readers, int32_t n_readers, int32_t window);

#endif
