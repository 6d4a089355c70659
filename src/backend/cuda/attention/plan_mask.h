/* A sequence's mask in the order in which the attention kernels' lanes hold their scores, with the
 * window applied; then a bit for each key that some query sees. */
#ifndef ISB_BACKEND_CUDA_ATTENTION_PLAN_MASK_H
#define ISB_BACKEND_CUDA_ATTENTION_PLAN_MASK_H

#include "backend/cuda/attention/tasks.h"

int64_t isb_plan_mask_words(const isb_attending_seq *seq);

/* Writes to zeroed words from `place` on, and to `visible`; and points `seq` at them. */
void isb_plan_mask_write(uint32_t *words, int64_t place, const uint8_t *packed,
                         isb_key_range *visible, isb_attending_seq *seq);

#endif
