/* A plan of attention, as the checks of a call see it. */
#ifndef ISB_OPS_ATTENTION_PLAN_H
#define ISB_OPS_ATTENTION_PLAN_H

#include "ops/context.h"

struct isb_attention_plan {
    const isb_device *device;
    void *kept; /* the back end's */
    int32_t n_qo_heads, n_kv_heads;
    int32_t head_dim_qk, head_dim_vo;
    int32_t page_tokens;
    /* The least that the buffers must have. */
    int32_t n_queries;
    int64_t n_keys; /* or pages */
};

#endif
