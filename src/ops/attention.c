/* Checks a call of attention against its plan. */
#include "backend/public_ops.h"
#include "ops/attention_plan.h"
#include "ops/heads.h"

#include <inttypes.h>

typedef struct call {
    isb_runner *runner;
    const isb_attention_plan *plan;
    isb_attention_buffers buffers;
} call;

static void attend(void *context)
{
    call *c = context;
    c->runner->device->ops->public_ops->attend(c->runner, c->plan->kept, &c->buffers);
}

static isb_status check_buffers(const isb_ops *ops, const isb_attention_plan *plan,
                                isb_attention_buffers *buffers, isb_error *err)
{
    if (buffers->n_queries < plan->n_queries)
        return isb_fail(err, ISB_INVALID, "n_queries is %d, and the plan needs %d rows",
                        buffers->n_queries, plan->n_queries);
    if (buffers->n_keys < plan->n_keys)
        return isb_fail(err, ISB_INVALID, "n_keys is %d, and the plan needs %" PRId64 " %s",
                        buffers->n_keys, plan->n_keys, plan->page_tokens ? "pages" : "rows");
    isb_head_shape queries = isb_shape_heads(buffers->element, buffers->n_queries, 0,
                                             plan->n_qo_heads, plan->head_dim_qk);
    isb_head_shape keys = isb_shape_heads(buffers->element, buffers->n_keys, plan->page_tokens,
                                          plan->n_kv_heads, plan->head_dim_qk);
    ISB_TRY(isb_check_heads(ops, "q", &buffers->q, queries, err));
    ISB_TRY(isb_check_heads(ops, "k", &buffers->k, keys, err));
    queries.width = keys.width = plan->head_dim_vo;
    ISB_TRY(isb_check_heads(ops, "v", &buffers->v, keys, err));
    ISB_TRY(isb_check_heads(ops, "out", &buffers->out, queries, err));
    return isb_check_vector(ops, "lse", buffers->lse, ISB_OPTIONAL | ISB_ANY_LAYOUT, err);
}

isb_status isb_attention_run(isb_ops *ops, const isb_attention_plan *plan,
                             const isb_attention_buffers *buffers, isb_error *err)
{
    call c = {.runner = ops->runner, .plan = plan};
    if (!plan)
        return isb_fail(err, ISB_INVALID, "the isb_attention_plan is NULL");
    if (strcmp(plan->device->id, ops->device->id) != 0)
        return isb_fail(err, ISB_INVALID, "the plan is for %s, not %s", plan->device->id,
                        ops->device->id);
    ISB_TRY(
        isb_read_arguments(&c.buffers, sizeof c.buffers, buffers, "isb_attention_buffers", err));
    ISB_TRY(check_buffers(ops, plan, &c.buffers, err));
    if (c.buffers.n_queries == 0)
        return ISB_OK;
    isb_batch stream = {.size = sizeof stream, .stream = c.buffers.stream};
    return ops->device->ops->run_batch(ops->runner, &stream, attend, &c, err);
}
