/* No intrinsics: every lane is written out, and the compiler does with it what it can. */
#ifndef ISB_BACKEND_CPU_ISA_PORTABLE_H
#define ISB_BACKEND_CPU_ISA_PORTABLE_H

#include "backend/cpu/layout.h"
#include "base/floats.h"

#include <math.h>

#define PART_LANES 4
#define SUM_VECTORS 2
#define GROUP_ROWS 2

typedef float part __attribute__((vector_size(16)));

ISB_FOLDED part part_set(float value)
{
    return (part){value, value, value, value};
}

ISB_FOLDED part part_fma(part a, part b, part c)
{
    return (part){fmaf(a[0], b[0], c[0]), fmaf(a[1], b[1], c[1]), fmaf(a[2], b[2], c[2]),
                  fmaf(a[3], b[3], c[3])};
}

ISB_FOLDED part part_max(part a, part b)
{
    return (part){a[0] > b[0] ? a[0] : b[0], a[1] > b[1] ? a[1] : b[1], a[2] > b[2] ? a[2] : b[2],
                  a[3] > b[3] ? a[3] : b[3]};
}

static inline part part_load_f16(const uint16_t *from)
{
    return (part){isb_f16_widen(from[0]), isb_f16_widen(from[1]), isb_f16_widen(from[2]),
                  isb_f16_widen(from[3])};
}

#endif
