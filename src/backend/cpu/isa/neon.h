/* The vectors of NEON. */
#ifndef ISB_BACKEND_CPU_ISA_NEON_H
#define ISB_BACKEND_CPU_ISA_NEON_H

#include <arm_neon.h>

#define PART_LANES 4

typedef float32x4_t part;

#define part_set vdupq_n_f32

static inline part part_fma(part a, part b, part c)
{
    return vfmaq_f32(c, a, b);
}

/* Not vmaxq_f32, which treats NaN and -0 differently from x86. */
static inline part part_max(part a, part b)
{
    return vbslq_f32(vcgtq_f32(a, b), a, b);
}

static inline part part_load_f16(const uint16_t *from)
{
    return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(from)));
}

#endif
