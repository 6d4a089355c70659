/* The operations that only the public ops.h uses. They are given that header's structs, checked and
 * with every default filled in. Those with a runner are called inside `run_batch`. */
#ifndef ISB_BACKEND_PUBLIC_OPS_H
#define ISB_BACKEND_PUBLIC_OPS_H

#include "backend/backend.h"

struct isb_public_ops {
    /* Any mask is packed, and `causal` is then false. ISB_UNSUPPORTED if the device has no kernel
     * for these heads. A plan keeps nothing of `options`. */
    isb_status (*plan_create)(const isb_device *device, const isb_attention_options *options,
                              void **out, isb_error *err);
    /* Accepts NULL. */
    void (*plan_destroy)(const isb_device *device, void *plan);
    /* Needs a runner with `attends_by_plan`. Of the batch it uses only the stream. */
    void (*attend)(isb_runner *runner, const void *plan, const isb_attention_buffers *buffers);

    /* `batch` is the current one. */
    void (*append)(isb_runner *runner, const isb_batch *batch, const isb_cache_append *append);
    void (*log_softmax)(isb_runner *runner, const isb_log_softmax *softmax);
    /* Zeroes the rows of padding, and touches no other. */
    void (*clear_padding)(isb_runner *runner, isb_rows rows, int32_t width);
};

/* Where a head begins. A buffer that is not paged has only page 0. */
ISB_INLINE char *isb_locate_head(const isb_head_rows *rows, isb_element element, int64_t page,
                                 int64_t token, int64_t head)
{
    int64_t index =
        page * rows->page_stride + token * rows->token_stride + head * rows->head_stride;
    return (char *)rows->data + (size_t)index * isb_element_bytes(element);
}

typedef struct isb_sequence_rows {
    int32_t seq, first, end;
} isb_sequence_rows;

/* Moves on to the next sequence that has tokens and is not padding, in a checked batch that the
 * host can read. Begin with {.seq = -1}. */
static inline bool isb_batch_next(const isb_batch *batch, isb_sequence_rows *at)
{
    do {
        if (batch->cu_seqlens ? at->seq + 1 == batch->n_seqs : at->end == batch->n_tokens)
            return false;
        at->seq = batch->cu_seqlens ? at->seq + 1 : batch->seq_idx[at->end];
        at->first = batch->cu_seqlens ? batch->cu_seqlens[at->seq] : at->end;
        at->end = batch->cu_seqlens ? batch->cu_seqlens[at->seq + 1] : at->first;
        while (batch->seq_idx && at->end < batch->n_tokens && batch->seq_idx[at->end] == at->seq)
            at->end++;
    } while (at->seq < 0 || at->first == at->end || (batch->slots && batch->slots[at->seq] < 0));
    return true;
}

#endif
