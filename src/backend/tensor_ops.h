/* The operations that only the public ops.h uses. They are given that header's structs, checked and
 * with every default filled in. Those with a runner are called inside `run_batch`. */
#ifndef ISB_BACKEND_TENSOR_OPS_H
#define ISB_BACKEND_TENSOR_OPS_H

#include "backend/backend.h"

struct isb_tensor_ops {
    /* Any mask is packed, and `causal` is then false. ISB_UNSUPPORTED if the device has no kernel
     * for these heads. A plan keeps nothing of `options`. */
    isb_status (*plan_create)(const isb_device *device, const isb_attention_options *options,
                              void **out, isb_error *err);
    /* Accepts NULL. */
    void (*plan_destroy)(const isb_device *device, void *plan);
    /* Needs a runner with `attends_by_plan`. Of the batch it uses only the stream. */
    void (*attend)(isb_runner *runner, const void *plan, const isb_attention_buffers *buffers);
};

#endif
