/* The floating-point mode that all arithmetic runs in: round to nearest, no traps, and denormals
 * read and written as zero, which AMX does whatever the mode. */
#ifndef ISB_BACKEND_CPU_FLOAT_MODE_H
#define ISB_BACKEND_CPU_FLOAT_MODE_H

#include <stdint.h>

#if defined(__x86_64__)

typedef uint32_t isb_float_mode;
#define ISB_FLUSHING_MODE 0x9FC0U

static inline isb_float_mode isb_float_mode_swap(isb_float_mode mode)
{
    isb_float_mode old;
    __asm__ volatile("stmxcsr %0" : "=m"(old));
    __asm__ volatile("ldmxcsr %0" : : "m"(mode) : "memory");
    return old;
}

#elif defined(__aarch64__)

typedef uint64_t isb_float_mode;
#define ISB_FLUSHING_MODE (1U << 24)

static inline isb_float_mode isb_float_mode_swap(isb_float_mode mode)
{
    isb_float_mode old;
    __asm__ volatile("mrs %0, fpcr\n\tmsr fpcr, %1" : "=&r"(old) : "r"(mode) : "memory");
    return old;
}

#else
#error "isobatch runs on x86-64 and AArch64"
#endif

#endif
