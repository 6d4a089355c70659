#include "backend/tensor_ops.h"

#include "backend/cpu/runner.h"
#include "backend/cpu/tensor_plan.h"

const isb_tensor_ops isb_cpu_tensor_ops = {
    .plan_create = isb_cpu_plan_create,
    .plan_destroy = isb_cpu_plan_destroy,
    .attend = isb_cpu_attend_by_plan,
};
