/* The kernels that only ops.h uses: a part of table.h. */
#ifndef ISB_BACKEND_CPU_KERNELS_PUBLIC_TABLE_H
#define ISB_BACKEND_CPU_KERNELS_PUBLIC_TABLE_H

#include "backend/cpu/kernels/log_softmax.h"
#include "backend/cpu/kernels/planned_attention.h"

#if INPUT_BYTES == 2
#define FLOAT_KERNELS (&isb_kernels_avx512)
#else
#define FLOAT_KERNELS NULL
#endif

#define PUBLIC_KERNEL_TABLE                                                                     \
    {                                                                                           \
        .for_floats = FLOAT_KERNELS, .attend = attend_tile_task, .log_softmax = log_softmax_row \
    }

#endif
