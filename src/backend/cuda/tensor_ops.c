#include "backend/tensor_ops.h"

#include "backend/cuda/runner.h"

const isb_tensor_ops isb_cuda_tensor_ops = {0};
