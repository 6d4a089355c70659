/* The attention of public_ops.h. */
#ifndef ISB_BACKEND_CUDA_ATTENTION_PLAN_H
#define ISB_BACKEND_CUDA_ATTENTION_PLAN_H

#include "backend/backend.h"

isb_status isb_cuda_plan_create(const isb_device *device, const isb_attention_options *options,
                                void **out, isb_error *err);
void isb_cuda_plan_destroy(const isb_device *device, void *opaque);
void isb_cuda_attend_by_plan(isb_runner *base, const void *opaque,
                             const isb_attention_buffers *buffers);

#endif
