#include "backend/cpu/isa/avx2.h"

#define SUM_VECTORS 6 /* 12 of the 16 registers */
/* This tile reaches about 80% of an EPYC's peak, and others are no faster. */
#define GROUP_ROWS 6
#define STREAMED_ROWS 2 /* on an EPYC, a tenth faster than one stream; three rows are slower */

#include "backend/cpu/kernels/group_fma.h"

#include "backend/cpu/kernels/table.h"

const isb_kernels isb_kernels_avx2 = KERNEL_TABLE;
