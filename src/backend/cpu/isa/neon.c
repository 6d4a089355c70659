#include "backend/cpu/isa/neon.h"

#define SUM_VECTORS 6 /* 24 of the 32 registers */
#define GROUP_ROWS 6

#include "backend/cpu/kernels/group_fma.h"

#include "backend/cpu/kernels/table.h"

const isb_kernels isb_kernels_neon = KERNEL_TABLE;
