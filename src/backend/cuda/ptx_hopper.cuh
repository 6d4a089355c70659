/* The instructions of sm_90a: barriers in memory, the copy engine and warpgroup products. */
#ifndef ISB_BACKEND_CUDA_PTX_HOPPER_CUH
#define ISB_BACKEND_CUDA_PTX_HOPPER_CUH

#include "backend/cuda/ptx.cuh"

#include <cuda.h>

constexpr int WARPGROUP = 128;

/* Encoded L2 policies. */
constexpr uint64_t EVICT_NORMAL = 0x1000000000000000;
constexpr uint64_t EVICT_FIRST = 0x12F0000000000000;

__device__ inline void barrier_init(uint32_t barrier, int n_arrivals)
{
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(n_arrivals));
}

__device__ inline void publish_barriers()
{
    asm volatile("fence.mbarrier_init.release.cluster;\n"
                 "fence.proxy.async.shared::cta;" ::
                     : "memory");
}

__device__ inline void barrier_wait(uint32_t barrier, uint32_t parity)
{
    asm volatile("{\n"
                 ".reg .pred done;\n"
                 "again:\n"
                 "mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
                 "@!done bra again;\n"
                 "}" ::"r"(barrier),
                 "r"(parity)
                 : "memory");
}

__device__ inline void barrier_arrive_expecting(uint32_t barrier, uint32_t n_bytes)
{
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier),
                 "r"(n_bytes)
                 : "memory");
}

__device__ inline void barrier_arrive(uint32_t barrier)
{
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

/* Copies the box at (0, y, z, w) of a 4-dimensional tensor. */
__device__ inline void copy_box(uint32_t to, const CUtensorMap *map, int y, int z, int w,
                                uint32_t barrier, uint64_t policy)
{
    asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 ".L2::cache_hint [%0], [%1, {%2, %3, %4, %5}], [%6], %7;" ::"r"(to),
                 "l"(map), "r"(0), "r"(y), "r"(z), "r"(w), "r"(barrier), "l"(policy)
                 : "memory");
}

__device__ inline void prefetch_map(const CUtensorMap *map)
{
    asm volatile("prefetch.tensormap [%0];" ::"l"(map) : "memory");
}

/* Describes rows of 128 bytes, swizzled, in groups of eight that lie 1,024 bytes apart. */
__device__ inline uint64_t describe_operand(uint32_t address)
{
    return uint64_t((address & 0x3FFFF) >> 4) | uint64_t(1) << 16 | uint64_t(1024 >> 4) << 32 |
           uint64_t(1) << 62;
}

/* Keeps the compiler from touching the sums while the tensor cores own them. */
template <int N> __device__ inline void pin(float (&sums)[N])
{
#pragma unroll
    for (int i = 0; i < N; i++)
        asm volatile("" : "+f"(sums[i])::"memory");
}

template <int N> __device__ inline void warpgroup_begin(float (&sums)[N])
{
    pin(sums);
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

template <int N> __device__ inline void warpgroup_end(float (&sums)[N])
{
    asm volatile("wgmma.commit_group.sync.aligned;\n"
                 "wgmma.wait_group.sync.aligned 0;" ::
                     : "memory");
    pin(sums);
}

// clang-format off
#define NAMES_16 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define NAMES_TEN(t) ", %" #t "0, %" #t "1, %" #t "2, %" #t "3, %" #t "4, %" #t "5, %" #t "6" \
                     ", %" #t "7, %" #t "8, %" #t "9"
#define NAMES_30 NAMES_16 ", %16, %17, %18, %19" NAMES_TEN(2)
#define NAMES_60 NAMES_30 NAMES_TEN(3) NAMES_TEN(4) NAMES_TEN(5)
#define NAMES_32 NAMES_30 ", %30, %31"
#define NAMES_64 NAMES_60 ", %60, %61, %62, %63"
#define NAMES_128 NAMES_60 NAMES_TEN(6) NAMES_TEN(7) NAMES_TEN(8) NAMES_TEN(9) NAMES_TEN(10) \
                  NAMES_TEN(11) ", %120, %121, %122, %123, %124, %125, %126, %127"
#define SUMS_4(i) "+f"(sums[i]), "+f"(sums[(i) + 1]), "+f"(sums[(i) + 2]), "+f"(sums[(i) + 3])
#define SUMS_16(i) SUMS_4(i), SUMS_4((i) + 4), SUMS_4((i) + 8), SUMS_4((i) + 12)
#define SUMS_32(i) SUMS_16(i), SUMS_16((i) + 16)
#define SUMS_64(i) SUMS_32(i), SUMS_32((i) + 32)
#define SUMS_128(i) SUMS_64(i), SUMS_64((i) + 64)

/* sums[64][columns] += a[64][16] b[columns][16]^T. Each warp holds 16 rows, laid out as by
 * multiply_add for one run of 8 columns after another. */
#define DEFINE_WARPGROUP_MULTIPLY_ADD(columns, n_sums, operands)                                 \
    __device__ inline void warpgroup_multiply_add(float (&sums)[n_sums], uint64_t a, uint64_t b) \
    {                                                                                            \
        asm volatile("wgmma.mma_async.sync.aligned.m64n" #columns "k16.f32.bf16.bf16 {"          \
                     NAMES_##n_sums "}, " operands ", 1, 1, 1, 0, 0;"                            \
                     : SUMS_##n_sums(0) : "l"(a), "l"(b));                                       \
    }
DEFINE_WARPGROUP_MULTIPLY_ADD(32, 16, "%16, %17")
DEFINE_WARPGROUP_MULTIPLY_ADD(64, 32, "%32, %33")
DEFINE_WARPGROUP_MULTIPLY_ADD(128, 64, "%64, %65")
DEFINE_WARPGROUP_MULTIPLY_ADD(256, 128, "%128, %129")
// clang-format on

#endif
