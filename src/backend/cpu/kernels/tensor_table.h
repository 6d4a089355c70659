/* The kernels that only ops.h uses: a part of table.h. */
#ifndef ISB_BACKEND_CPU_KERNELS_TENSOR_TABLE_H
#define ISB_BACKEND_CPU_KERNELS_TENSOR_TABLE_H

#define TENSOR_KERNEL_TABLE \
    {                       \
        0                   \
    }

#endif
