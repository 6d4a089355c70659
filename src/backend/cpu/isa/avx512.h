/* The vectors of AVX-512, which AVX512-BF16 and AMX use too. */
#ifndef ISB_BACKEND_CPU_ISA_AVX512_H
#define ISB_BACKEND_CPU_ISA_AVX512_H

#include <immintrin.h>
#include <stdint.h>

#define PART_LANES 16
#define SUM_VECTORS 24 /* of the 32 registers */

typedef __m512 part;

#define part_set _mm512_set1_ps
#define part_fma _mm512_fmadd_ps
#define part_max _mm512_max_ps

static inline part part_load_f16(const uint16_t *from)
{
    return _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i *)from));
}

/* Stores 32 values, already rounded, as bf16. In every four, `order` gives each place's value. */
static inline void store_bf16(void *to, part low, part high, const uint16_t order[4])
{
    uint16_t top_halves[32];
#pragma GCC unroll 32
    for (int place = 0; place < 32; place++)
        top_halves[place] = (uint16_t)(2 * (place / 4 * 4 + order[place % 4]) + 1);
    __m512i picks = _mm512_loadu_si512(top_halves);
    _mm512_storeu_si512(to, _mm512_permutex2var_epi16((__m512i)low, picks, (__m512i)high));
}

#endif
