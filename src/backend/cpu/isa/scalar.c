/* For any CPU. Where there is no FMA instruction, fmaf is libm's: slow, but as exact. */
#include "backend/cpu/isa/portable.h"

#define COMPACT_KERNELS /* around such calls, inlining and unrolling only cost time to compile */

#include "backend/cpu/kernels/group_fma.h"

#include "backend/cpu/kernels/table.h"

const isb_kernels isb_kernels_scalar = KERNEL_TABLE;
