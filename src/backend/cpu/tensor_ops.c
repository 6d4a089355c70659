#include "backend/tensor_ops.h"

#include "backend/cpu/runner.h"

const isb_tensor_ops isb_cpu_tensor_ops = {0};
