/* The vectors of AVX2. */
#ifndef ISB_BACKEND_CPU_ISA_AVX2_H
#define ISB_BACKEND_CPU_ISA_AVX2_H

#include <immintrin.h>
#include <stdint.h>

#define PART_LANES 8

typedef __m256 part;

#define part_set _mm256_set1_ps
#define part_fma _mm256_fmadd_ps
#define part_max _mm256_max_ps

static inline part part_load_f16(const uint16_t *from)
{
    return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)from));
}

#endif
