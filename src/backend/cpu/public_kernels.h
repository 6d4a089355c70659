/* The jobs of the kernels that only ops.h uses. */
#ifndef ISB_BACKEND_CPU_PUBLIC_KERNELS_H
#define ISB_BACKEND_CPU_PUBLIC_KERNELS_H

#include "backend/cpu/pool.h"

#include <isobatch/ops.h>

typedef struct isb_public_kernels {
    /* Where this instruction set's product takes only bf16, the kernels for other types. */
    const struct isb_kernels *for_floats;
    isb_task_fn *attend; /* given an isb_plan_job */
    void (*log_softmax)(const isb_log_softmax *softmax, int32_t row);
} isb_public_kernels;

#endif
