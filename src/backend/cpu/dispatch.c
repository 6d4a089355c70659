#include "backend/cpu/dispatch.h"

#include <stdio.h>

#ifdef __x86_64__
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#else
#include <sys/auxv.h>
#endif

/* Slowest first. */
typedef enum isa {
    SCALAR,
    AVX2,
    AVX512,
    AVX512BF16,
    AMX,
    NEON,
    N_ISAS
} isa;

static const char *const isa_names[N_ISAS] = {"scalar",     "avx2", "avx512",
                                              "avx512bf16", "amx",  "neon"};

#ifdef __x86_64__

typedef struct cpuid_leaf {
    unsigned eax, ebx, ecx, edx;
} cpuid_leaf;

static cpuid_leaf cpuid(unsigned leaf, unsigned subleaf)
{
    cpuid_leaf result = {0};
    __get_cpuid_count(leaf, subleaf, &result.eax, &result.ebx, &result.ecx, &result.edx);
    return result;
}

/* GCC's __builtin_cpu_supports finds nothing on a CPU whose maker it does not know, such as Hygon
 * or Centaur, so these ask the CPU itself. */

static bool has_all(unsigned bits, unsigned wanted)
{
    return (bits & wanted) == wanted;
}

/* Which registers the kernel saves when it switches threads. */
static unsigned saved_registers(void)
{
    unsigned low = 0;
    unsigned high = 0;
    if (cpuid(1, 0).ecx & bit_OSXSAVE)
        __asm__ volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
    return low;
}

static bool has_fma(void)
{
    enum {
        XMM_AND_YMM = 0x06
    };
    return has_all(saved_registers(), XMM_AND_YMM) && has_all(cpuid(1, 0).ecx, bit_AVX | bit_FMA);
}

static bool has_avx2(void)
{
    return has_fma() && (cpuid(1, 0).ecx & bit_F16C) && (cpuid(7, 0).ebx & bit_AVX2);
}

static bool has_avx512(void)
{
    enum {
        MASKS_AND_ZMM = 0xE0
    };
    return has_avx2() && has_all(saved_registers(), MASKS_AND_ZMM) &&
           has_all(cpuid(7, 0).ebx, bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL);
}

static bool has_avx512_bf16(void)
{
    enum {
        AVX512_BF16 = 1 << 5
    };
    return has_avx512() && cpuid(7, 0).eax >= 1 && (cpuid(7, 1).eax & AVX512_BF16);
}

/* Linux kills a process that uses tiles without having asked. */
static bool has_amx(void)
{
    enum {
        AMX_BF16 = 1 << 22,
        AMX_TILE = 1 << 24,
        REQUEST_PERMISSION = 0x1023,
        TILE_DATA = 18
    };
    unsigned features = cpuid(7, 0).edx;
    return has_avx512() && (features & AMX_BF16) && (features & AMX_TILE) &&
           syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA) == 0;
}

/* NULL if this CPU cannot run them. */
static const isb_kernels *kernels_of(isa set, isb_element dtype)
{
    switch (set) {
    case SCALAR:
        return has_fma() ? &isb_kernels_scalar_fma : &isb_kernels_scalar;
    case AVX2:
        return has_avx2() ? &isb_kernels_avx2 : NULL;
    case AVX512:
        return has_avx512() ? &isb_kernels_avx512 : NULL;
    case AVX512BF16:
        if (!has_avx512_bf16())
            return NULL;
        return dtype == ISB_BF16 ? &isb_kernels_avx512bf16 : &isb_kernels_avx512;
    case AMX:
        if (!has_amx())
            return NULL;
        return dtype == ISB_BF16 ? &isb_kernels_amx : &isb_kernels_avx512;
    default:
        return NULL;
    }
}

static const isb_integer_kernels *integers_of(isa set)
{
    enum {
        AMX_INT8 = 1 << 25
    };
    if (set == SCALAR)
        return &isb_integers_scalar;
    if (set == AVX2 || !(cpuid(7, 0).ecx & bit_AVX512VNNI))
        return &isb_integers_avx2;
    return set == AMX && (cpuid(7, 0).edx & AMX_INT8) ? &isb_integers_amx : &isb_integers_vnni;
}

/* Intel runs vdpbf16ps slower than the two FMAs that it replaces. */
static bool is_slow_here(isa set)
{
    return set == AVX512BF16 && cpuid(0, 0).ebx == signature_INTEL_ebx;
}

#else

static const isb_kernels *kernels_of(isa set, isb_element dtype)
{
    (void)dtype;
    return set == SCALAR ? &isb_kernels_scalar : set == NEON ? &isb_kernels_neon : NULL;
}

static const isb_integer_kernels *integers_of(isa set)
{
    return set == NEON && (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) ? &isb_integers_neon_dot
                                                                : &isb_integers_scalar;
}

static bool is_slow_here(isa set)
{
    (void)set;
    return false;
}

#endif

const char *isb_cpu_isa(size_t index)
{
    for (isa set = SCALAR; set < N_ISAS; set++)
        if (kernels_of(set, ISB_BF16) && index-- == 0)
            return isa_names[set];
    return NULL;
}

static isa fastest(void)
{
    isa set = N_ISAS - 1;
    while (set > SCALAR && (!kernels_of(set, ISB_BF16) || is_slow_here(set)))
        set--;
    return set;
}

static isa named(const char *name)
{
    isa set = SCALAR;
    while (set < N_ISAS && strcmp(name, isa_names[set]) != 0)
        set++;
    return set;
}

const isb_integer_kernels *isb_integer_kernels_choose(const char *name)
{
    return integers_of(named(name));
}

isb_status isb_kernels_choose(const char **name, isb_element dtype, const isb_kernels **out,
                              isb_error *err)
{
    isa set = *name ? named(*name) : fastest();
    *out = set < N_ISAS ? kernels_of(set, dtype) : NULL;
    if (*out) {
        *name = isa_names[set];
        return ISB_OK;
    }

    char offered[64] = "";
    const char *next;
    for (size_t i = 0; (next = isb_cpu_isa(i)); i++) {
        size_t used = strlen(offered);
        (void)snprintf(offered + used, sizeof offered - used, "%s%s", i ? ", " : "", next);
    }
    if (set == N_ISAS)
        return isb_fail(err, ISB_INVALID, "unknown instruction set \"%s\": this CPU runs %s", *name,
                        offered);
    return isb_fail(err, ISB_UNSUPPORTED, "this CPU cannot run the instruction set %s: it runs %s",
                    isa_names[set], offered);
}
