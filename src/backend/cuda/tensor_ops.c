#include "backend/tensor_ops.h"

#include "backend/cuda/plan.h"
#include "backend/cuda/runner.h"

const isb_tensor_ops isb_cuda_tensor_ops = {
    .plan_create = isb_cuda_plan_create,
    .plan_destroy = isb_cuda_plan_destroy,
    .attend = isb_cuda_attend_by_plan,
};
