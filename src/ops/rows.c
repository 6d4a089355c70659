/* The public kernels that take each row by itself: RMSNorm and log-softmax. */
#include "backend/public_ops.h"
#include "ops/context.h"

isb_status isb_rms_norm_run(isb_ops *ops, const isb_batch *batch, const isb_rms_norm *norm,
                            isb_error *err)
{
    isb_rms_norm ours;
    ISB_TRY(isb_read_arguments(&ours, sizeof ours, norm, "isb_rms_norm", err));
    isb_gated_norm ungated = {.size = sizeof ungated,
                              .width = ours.width,
                              .n_groups = 1,
                              .epsilon = ours.epsilon,
                              .weight = ours.weight,
                              .x = ours.x,
                              .y = ours.y};
    return isb_gated_norm_run(ops, batch, &ungated, err);
}

typedef struct call {
    isb_runner *runner;
    isb_log_softmax softmax;
} call;

static void take_log_softmax(void *context)
{
    call *c = context;
    c->runner->device->ops->public_ops->log_softmax(c->runner, &c->softmax);
}

isb_status isb_log_softmax_run(isb_ops *ops, const isb_batch *batch, const isb_log_softmax *softmax,
                               isb_error *err)
{
    call c = {.runner = ops->runner};
    isb_batch tokens;
    ISB_TRY(isb_read_arguments(&c.softmax, sizeof c.softmax, softmax, "isb_log_softmax", err));
    ISB_TRY(isb_check_count("width", c.softmax.width, 1, ISB_MAX_OPS_WIDTH, err));
    ISB_TRY(isb_read_batch(ops, batch, true, NULL, &tokens, err));
    int flags = ISB_ANY_LAYOUT | isb_rows_flags(&tokens);
    ISB_TRY(isb_check_rows(ops, "x", &c.softmax.x, c.softmax.width, flags, err));
    ISB_TRY(isb_check_rows(ops, "y", &c.softmax.y, c.softmax.width, flags, err));
    return isb_ops_run(ops, &tokens, true, take_log_softmax, &c, err);
}
