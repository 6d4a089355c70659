#include "backend/public_ops.h"

#include "backend/cuda/attention/plan.h"
#include "backend/cuda/device.h"
#include "backend/cuda/public_kernels.h"
#include "backend/cuda/runner.h"

static void append_tokens(isb_runner *base, const isb_batch *batch, const isb_cache_append *append)
{
    (void)batch;
    isb_cuda_runner *runner = (isb_cuda_runner *)base;
    ISB_CUDA_THEN(runner->error, isb_launch_cache_append(&runner->queue, &runner->batch, append));
}

static void log_softmax(isb_runner *base, const isb_log_softmax *softmax)
{
    isb_cuda_runner *runner = (isb_cuda_runner *)base;
    ISB_CUDA_THEN(runner->error, isb_launch_log_softmax(&runner->queue, &runner->batch, softmax));
}

static void clear_padding(isb_runner *base, isb_rows rows, int32_t width)
{
    isb_cuda_runner *runner = (isb_cuda_runner *)base;
    ISB_CUDA_THEN(runner->error,
                  isb_launch_clear_padding(&runner->queue, &runner->batch, rows, width));
}

const isb_public_ops isb_cuda_public_ops = {
    .plan_create = isb_cuda_plan_create,
    .plan_destroy = isb_cuda_plan_destroy,
    .attend = isb_cuda_attend_by_plan,
    .append = append_tokens,
    .log_softmax = log_softmax,
    .clear_padding = clear_padding,
};
