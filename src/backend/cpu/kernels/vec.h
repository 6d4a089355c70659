/* A vector of 16 floats, on every instruction set. Each lane gets one IEEE operation, so the bits
 * do not depend on how many registers make up a vector.
 *
 * The including file defines `part`, a register of PART_LANES floats, and part_set, part_fma,
 * part_load_f16 and part_max, which is a > b ? a : b. */
#ifndef ISB_BACKEND_CPU_KERNELS_VEC_H
#define ISB_BACKEND_CPU_KERNELS_VEC_H

#include "backend/cpu/layout.h"

/* Inlining and unrolling turn arrays of vectors into registers. Sanitizers keep them in memory
 * regardless, and would only take minutes longer to compile. Checking the index of each part of a
 * vector would also double the tests' time; its addresses are still checked. */
#if defined __SANITIZE_ADDRESS__ || defined COMPACT_KERNELS
#define KERNEL_INLINE static inline
enum {
    WHOLLY = 1
};
#else
#define KERNEL_INLINE static inline __attribute__((always_inline))
enum {
    WHOLLY = 32
};
#endif

/* UNCHECKED is for hot functions that touch no memory, or whose callers check all that they touch.
 */
#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>

#define VEC_INLINE static inline __attribute__((always_inline, no_sanitize("undefined")))
#define UNCHECKED __attribute__((no_sanitize("address", "undefined")))

static __attribute__((noinline, unused)) void check_bytes(const void *first, size_t n_bytes)
{
    const volatile char *bad = __asan_region_is_poisoned((void *)first, n_bytes);
    if (bad)
        (void)*bad;
}
#else
#define VEC_INLINE static inline __attribute__((always_inline))
#define UNCHECKED
#define check_bytes(first, n_bytes) ((void)0)
#endif

enum {
    N_PARTS = ISB_LANES / PART_LANES
};

typedef struct vec {
    part parts[N_PARTS];
} vec;

typedef uint32_t part_bits __attribute__((vector_size(sizeof(part))));
typedef uint16_t loose_halves __attribute__((vector_size(sizeof(part) / 2), aligned(2), may_alias));
typedef float loose_part __attribute__((vector_size(sizeof(part)), aligned(4), may_alias));

#define EACH_PART _Pragma("GCC unroll 4") for (ptrdiff_t i = 0; i < N_PARTS; i++)

#define RETURN_PARTS(expression)                    \
    vec result;                                     \
    EACH_PART result.parts[i] = (part)(expression); \
    return result

VEC_INLINE vec vec_set(float value)
{
    RETURN_PARTS(part_set(value));
}

VEC_INLINE vec vec_load(const void *from)
{
    RETURN_PARTS(((const loose_part *)from)[i]);
}

VEC_INLINE vec vec_load_f16(const void *from)
{
    RETURN_PARTS(part_load_f16((const uint16_t *)from + i * PART_LANES));
}

VEC_INLINE vec vec_load_bf16(const void *from)
{
    RETURN_PARTS(__builtin_convertvector(((const loose_halves *)from)[i], part_bits) << 16);
}

VEC_INLINE void vec_store(void *to, vec a)
{
    EACH_PART((loose_part *)to)[i] = a.parts[i];
}

/* Lanes from `n` on, which may be negative, get `filler`. Their memory is not touched. */
VEC_INLINE vec vec_load_first(const float *from, ptrdiff_t n, float filler)
{
    if (__builtin_expect(n >= ISB_LANES, 1))
        return vec_load(from);
    float lanes[ISB_LANES];
    vec_store(lanes, vec_set(filler));
    if (n > 0)
        memcpy(lanes, from, (size_t)n * sizeof(float));
    return vec_load(lanes);
}

VEC_INLINE void vec_store_first(float *to, ptrdiff_t n, vec a)
{
    if (__builtin_expect(n >= ISB_LANES, 1)) {
        vec_store(to, a);
    } else if (n > 0) {
        float lanes[ISB_LANES];
        vec_store(lanes, a);
        memcpy(to, lanes, (size_t)n * sizeof(float));
    }
}

VEC_INLINE float vec_first(vec a)
{
    return a.parts[0][0];
}

VEC_INLINE vec vec_add(vec a, vec b)
{
    RETURN_PARTS(a.parts[i] + b.parts[i]);
}

VEC_INLINE vec vec_sub(vec a, vec b)
{
    RETURN_PARTS(a.parts[i] - b.parts[i]);
}

VEC_INLINE vec vec_mul(vec a, vec b)
{
    RETURN_PARTS(a.parts[i] * b.parts[i]);
}

VEC_INLINE vec vec_div(vec a, vec b)
{
    RETURN_PARTS(a.parts[i] / b.parts[i]);
}

/* a * b + c, rounded once. */
VEC_INLINE vec vec_fma(vec a, vec b, vec c)
{
    RETURN_PARTS(part_fma(a.parts[i], b.parts[i], c.parts[i]));
}

/* Gives b if either is NaN. */
VEC_INLINE vec vec_max(vec a, vec b)
{
    RETURN_PARTS(part_max(a.parts[i], b.parts[i]));
}

VEC_INLINE part_bits part_select(part_bits mask, part_bits yes, part_bits no)
{
    return (mask & yes) | (~mask & no);
}

VEC_INLINE vec vec_if_less(vec a, vec b, vec yes, vec no)
{
    RETURN_PARTS(part_select((part_bits)(a.parts[i] < b.parts[i]), (part_bits)yes.parts[i],
                             (part_bits)no.parts[i]));
}

/* A NaN stays one. */
VEC_INLINE vec vec_at_most(vec a, float most)
{
    return vec_if_less(vec_set(most), a, vec_set(most), a);
}

VEC_INLINE vec vec_and_bits(vec a, uint32_t mask)
{
    RETURN_PARTS((part_bits)a.parts[i] & mask);
}

VEC_INLINE vec vec_or_bits(vec a, uint32_t mask)
{
    RETURN_PARTS((part_bits)a.parts[i] | mask);
}

VEC_INLINE vec vec_shift_bits(vec a, int n_left)
{
    RETURN_PARTS((part_bits)a.parts[i] << n_left);
}

VEC_INLINE part_bits part_round_bf16(part a)
{
    part_bits bits = (part_bits)a;
    part_bits nearest = bits + 0x7FFFU + (bits >> 16 & 1U);
    part_bits is_nan = (part_bits)(a != a); /* NOLINT(misc-redundant-expression) */
    return (nearest | is_nan) & 0xFFFF0000U;
}

/* To nearest, ties to even. A NaN stays one. */
VEC_INLINE vec vec_round_bf16(vec a)
{
    RETURN_PARTS(part_round_bf16(a.parts[i]));
}

VEC_INLINE void vec_store_bf16(void *to, vec a)
{
    loose_halves *halves = to;
    EACH_PART halves[i] = __builtin_convertvector(part_round_bf16(a.parts[i]) >> 16, loose_halves);
}

typedef float quad __attribute__((vector_size(16)));

VEC_INLINE void vec_quarter(vec a, quad quads[4])
{
    memcpy(quads, &a, sizeof a);
}

/* Order: lane i takes lane i + 8, then i + 4, then i + 2, then i + 1. */
VEC_INLINE float vec_sum(vec a)
{
    quad quads[4];
    vec_quarter(a, quads);
    quad sums = (quads[0] + quads[2]) + (quads[1] + quads[3]);
    return (sums[0] + sums[2]) + (sums[1] + sums[3]);
}

VEC_INLINE quad quad_max(quad a, quad b)
{
    typedef int32_t quad_bits __attribute__((vector_size(16)));
    quad_bits greater = a > b;
    return (quad)((greater & (quad_bits)a) | (~greater & (quad_bits)b));
}

/* No lane may be NaN. */
VEC_INLINE float vec_largest(vec a)
{
    quad quads[4];
    vec_quarter(a, quads);
    quad best = quad_max(quad_max(quads[0], quads[2]), quad_max(quads[1], quads[3]));
    float even = ISB_MAX(best[0], best[2]);
    float odd = ISB_MAX(best[1], best[3]);
    return ISB_MAX(even, odd);
}

/* Into L2. Any address will do. */
VEC_INLINE void prefetch(const void *address)
{
    __builtin_prefetch(address, 0, 2);
}

#endif
