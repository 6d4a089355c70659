/* The jobs of the kernels that only ops.h uses. */
#ifndef ISB_BACKEND_CPU_TENSOR_KERNELS_H
#define ISB_BACKEND_CPU_TENSOR_KERNELS_H

#include "backend/cpu/pool.h"

typedef struct isb_tensor_kernels {
    isb_task_fn *attend;
} isb_tensor_kernels;

#endif
