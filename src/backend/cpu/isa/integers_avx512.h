/* What VNNI and AMX need to read a panel. */
#ifndef ISB_BACKEND_CPU_ISA_INTEGERS_AVX512_H
#define ISB_BACKEND_CPU_ISA_INTEGERS_AVX512_H

#include "backend/cpu/isa/avx512.h"

#include "backend/cpu/kernels/vec.h"

KERNEL_INLINE part_bits look_up(const int8_t *levels, int32_t zero, part_bits codes)
{
    __m128i table =
        _mm_add_epi8(_mm_loadu_si128((const __m128i *)levels), _mm_set1_epi8((char)zero));
    return (part_bits)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(table), (__m512i)codes);
}

KERNEL_INLINE part_bits load_bytes(const char *from)
{
    return (part_bits)_mm512_cvtepi8_epi32(_mm_loadu_si128((const __m128i *)from));
}

#endif
