/* The code of scalar.c, for x86 CPUs on which fmaf can be an instruction. */
#include "backend/cpu/isa/portable.h"

#include "backend/cpu/kernels/group_fma.h"

#include "backend/cpu/kernels/table.h"

const isb_kernels isb_kernels_scalar_fma = KERNEL_TABLE;
