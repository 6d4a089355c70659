#include "backend/cpu/isa/avx512.h"

#define GROUP_ROWS 12

#include "backend/cpu/kernels/group_fma.h"

#include "backend/cpu/kernels/table.h"

const isb_kernels isb_kernels_avx512 = KERNEL_TABLE;
