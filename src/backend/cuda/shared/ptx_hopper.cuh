/* The instructions of sm_90a: barriers in memory, the copy engine and warpgroup products. */
#ifndef ISB_BACKEND_CUDA_SHARED_PTX_HOPPER_CUH
#define ISB_BACKEND_CUDA_SHARED_PTX_HOPPER_CUH

#include "backend/cuda/shared/ptx.cuh"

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

__device__ inline void barrier_wait_both(uint32_t first, uint32_t first_parity, uint32_t second,
                                         uint32_t second_parity)
{
    asm volatile("{\n"
                 ".reg .pred done, too;\n"
                 "again:\n"
                 "mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
                 "mbarrier.try_wait.parity.shared::cta.b64 too, [%2], %3;\n"
                 "and.pred done, done, too;\n"
                 "@!done bra again;\n"
                 "}" ::"r"(first),
                 "r"(first_parity), "r"(second), "r"(second_parity)
                 : "memory");
}

__device__ inline void barrier_arrive_expecting(uint32_t barrier, uint32_t n_bytes)
{
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier),
                 "r"(n_bytes)
                 : "memory");
}

__device__ inline void barrier_expect(uint32_t barrier, uint32_t n_bytes)
{
    asm volatile("mbarrier.expect_tx.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(n_bytes)
                 : "memory");
}

__device__ inline void barrier_arrive(uint32_t barrier)
{
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

/* Once for a whole warp. */
__device__ inline void warp_arrive(uint32_t barrier)
{
    asm volatile("{\n"
                 ".reg .pred elected;\n"
                 "elect.sync _|elected, 0xFFFFFFFF;\n"
                 "@elected mbarrier.arrive.shared::cta.b64 _, [%0];\n"
                 "}" ::"r"(barrier)
                 : "memory");
}

/* Once for a whole warp, in both blocks of a cluster of two. */
__device__ inline void warp_arrive_in_pair(uint32_t barrier)
{
    asm volatile("{\n"
                 ".reg .pred arrives;\n"
                 ".reg .b32 mapped;\n"
                 "setp.lt.u32 arrives, %1, 2;\n"
                 "@arrives mapa.shared::cluster.u32 mapped, %0, %1;\n"
                 "@arrives mbarrier.arrive.shared::cluster.b64 _, [mapped];\n"
                 "}" ::"r"(barrier),
                 "r"(threadIdx.x % WARP)
                 : "memory");
}

/* Every thread of a cluster. */
__device__ inline void meet_in_cluster()
{
    asm volatile("barrier.cluster.arrive;\n"
                 "barrier.cluster.wait;" ::
                     : "memory");
}

/* Holds the barrier's phase open until this thread's copy_async calls so far have landed. */
__device__ inline void barrier_await_copies(uint32_t barrier)
{
    asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

/* Lets warpgroup products and the copy engine read what threads or copy_async wrote. */
__device__ inline void publish_copies()
{
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

/* Copies the box at (x, y, z, w) of a 4-dimensional tensor. */
__device__ inline void copy_box(uint32_t to, const CUtensorMap *map, int y, int z, int w,
                                uint32_t barrier, uint64_t policy, int x = 0)
{
    asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 ".L2::cache_hint [%0], [%1, {%2, %3, %4, %5}], [%6], %7;" ::"r"(to),
                 "l"(map), "r"(x), "r"(y), "r"(z), "r"(w), "r"(barrier), "l"(policy)
                 : "memory");
}

/* The same, to that place and barrier in both blocks of a cluster of two. */
__device__ inline void copy_box_to_pair(uint32_t to, const CUtensorMap *map, int y, int z, int w,
                                        uint32_t barrier, uint64_t policy)
{
    asm volatile(
        "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
        ".multicast::cluster.L2::cache_hint [%0], [%1, {0, %2, %3, %4}], [%5], %6, %7;" ::"r"(to),
        "l"(map), "r"(y), "r"(z), "r"(w), "r"(barrier), "h"(uint16_t(3)), "l"(policy)
        : "memory");
}

/* A multiple of 16 bytes. */
__device__ inline void copy_bytes(uint32_t to, const void *from, int n_bytes, uint32_t barrier,
                                  uint64_t policy)
{
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
                 "[%0], [%1], %2, [%3], %4;" ::"r"(to),
                 "l"(from), "r"(n_bytes), "r"(barrier), "l"(policy)
                 : "memory");
}

/* Only to the L2 cache. */
__device__ inline void prefetch_box(const CUtensorMap *map, int x, int y, int z, int w)
{
    asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];" ::"l"(map),
                 "r"(x), "r"(y), "r"(z), "r"(w)
                 : "memory");
}

/* From shared memory to (x, y, z, 0). */
__device__ inline void store_box(const CUtensorMap *map, int x, int y, int z, uint32_t from)
{
    asm volatile(
        "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%0, {%1, %2, %3, %4}], [%5];\n"
        "cp.async.bulk.commit_group;" ::"l"(map),
        "r"(x), "r"(y), "r"(z), "r"(0), "r"(from)
        : "memory");
}

/* Until this thread's store_box calls have read their shared memory. */
__device__ inline void wait_for_stores()
{
    asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
}

/* The reverse of load_matrices. */
__device__ inline void store_matrices(uint32_t address, const uint32_t (&pairs)[4])
{
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address),
                 "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3])
                 : "memory");
}

__device__ inline void prefetch_map(const CUtensorMap *map)
{
    asm volatile("prefetch.tensormap [%0];" ::"l"(map) : "memory");
}

/* Describes rows of 128 bytes, swizzled, in groups of eight that lie 1,024 bytes apart. In an
 * operand that is read transposed, the next 64 columns lie `slab_bytes` further on. */
__device__ inline uint64_t describe_operand(uint32_t address, int slab_bytes = 16)
{
    return uint64_t((address & 0x3FFFF) >> 4) | uint64_t(slab_bytes >> 4) << 16 |
           uint64_t(1024 >> 4) << 32 | uint64_t(1) << 62;
}

template <int N> __device__ inline void shrink_registers()
{
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(N));
}

template <int N> __device__ inline void grow_registers()
{
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(N));
}

/* Keeps the compiler from touching the sums while the tensor cores own them. */
template <int N> __device__ inline void pin(float (&sums)[N])
{
#pragma unroll
    for (int i = 0; i < N; i++)
        asm volatile("" : "+f"(sums[i])::"memory");
}

template <int N> __device__ inline void pin(uint32_t (&operands)[N])
{
#pragma unroll
    for (int i = 0; i < N; i++)
        asm volatile("" : "+r"(operands[i])::"memory");
}

template <int N> __device__ inline void warpgroup_begin(float (&sums)[N])
{
    pin(sums);
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

__device__ inline void warpgroup_commit()
{
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

/* Waits for all but the last PENDING commits, which must leave `sums` finished. */
template <int PENDING, int N> __device__ inline void warpgroup_wait(float (&sums)[N])
{
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
    pin(sums);
}

template <int N> __device__ inline void warpgroup_end(float (&sums)[N])
{
    warpgroup_commit();
    warpgroup_wait<0>(sums);
}

// clang-format off
#define NAMES_4 "%0, %1, %2, %3"
#define NAMES_16 NAMES_4 ", %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define NAMES_TEN(t) ", %" #t "0, %" #t "1, %" #t "2, %" #t "3, %" #t "4, %" #t "5, %" #t "6" \
                     ", %" #t "7, %" #t "8, %" #t "9"
#define NAMES_30 NAMES_16 ", %16, %17, %18, %19" NAMES_TEN(2)
#define NAMES_60 NAMES_30 NAMES_TEN(3) NAMES_TEN(4) NAMES_TEN(5)
#define NAMES_32 NAMES_30 ", %30, %31"
#define NAMES_64 NAMES_60 ", %60, %61, %62, %63"
#define NAMES_96 NAMES_60 NAMES_TEN(6) NAMES_TEN(7) NAMES_TEN(8) ", %90, %91, %92, %93, %94, %95"
#define NAMES_128 NAMES_60 NAMES_TEN(6) NAMES_TEN(7) NAMES_TEN(8) NAMES_TEN(9) NAMES_TEN(10) \
                  NAMES_TEN(11) ", %120, %121, %122, %123, %124, %125, %126, %127"
#define SUMS_4(i) "+f"(sums[i]), "+f"(sums[(i) + 1]), "+f"(sums[(i) + 2]), "+f"(sums[(i) + 3])
#define SUMS_16(i) SUMS_4(i), SUMS_4((i) + 4), SUMS_4((i) + 8), SUMS_4((i) + 12)
#define SUMS_32(i) SUMS_16(i), SUMS_16((i) + 16)
#define SUMS_64(i) SUMS_32(i), SUMS_32((i) + 32)
#define SUMS_96(i) SUMS_64(i), SUMS_32((i) + 64)
#define SUMS_128(i) SUMS_64(i), SUMS_64((i) + 64)

#define WARPGROUP_PRODUCT(columns, n_sums, operands, ...)                                       \
    if constexpr (HALF)                                                                         \
        asm volatile("wgmma.mma_async.sync.aligned.m64n" #columns "k16.f32.f16.f16 {"           \
                     NAMES_##n_sums "}, " operands : SUMS_##n_sums(0) : __VA_ARGS__);           \
    else                                                                                        \
        asm volatile("wgmma.mma_async.sync.aligned.m64n" #columns "k16.f32.bf16.bf16 {"         \
                     NAMES_##n_sums "}, " operands : SUMS_##n_sums(0) : __VA_ARGS__)

/* sums[64][columns] += a[64][16] b[columns][16]^T, from zero unless it ADDS. Each warp holds 16
 * rows, laid out as by multiply_add for one run of 8 columns after another. The second form has `a`
 * in four registers, and b as [16][columns] if it is TURNED. r0 to r5 name the operands after the sums. */
#define DEFINE_WARPGROUP_MULTIPLY_ADD(columns, n_sums, r0, r1, r2, r3, r4, r5)                   \
    template <bool HALF = false, bool ADDS = true>                                               \
    __device__ inline void warpgroup_multiply_add(float (&sums)[n_sums], uint64_t a, uint64_t b) \
    {                                                                                            \
        WARPGROUP_PRODUCT(columns, n_sums, "%" #r0 ", %" #r1 ", %" #r2 ", 1, 1, 0, 0;",          \
                          "l"(a), "l"(b), "n"(int(ADDS)));                                       \
    }                                                                                            \
    template <bool HALF, bool TURNED = true>                                                     \
    __device__ inline void warpgroup_multiply_add(float (&sums)[n_sums], const uint32_t *a,      \
                                                  uint64_t b)                                    \
    {                                                                                            \
        WARPGROUP_PRODUCT(columns, n_sums,                                                       \
                          "{%" #r0 ", %" #r1 ", %" #r2 ", %" #r3 "}, %" #r4 ", 1, 1, 1, %" #r5   \
                          ";", "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b),               \
                          "n"(int(TURNED)));                                                     \
    }
DEFINE_WARPGROUP_MULTIPLY_ADD(8, 4, 4, 5, 6, 7, 8, 9)
DEFINE_WARPGROUP_MULTIPLY_ADD(32, 16, 16, 17, 18, 19, 20, 21)
DEFINE_WARPGROUP_MULTIPLY_ADD(64, 32, 32, 33, 34, 35, 36, 37)
DEFINE_WARPGROUP_MULTIPLY_ADD(128, 64, 64, 65, 66, 67, 68, 69)
DEFINE_WARPGROUP_MULTIPLY_ADD(192, 96, 96, 97, 98, 99, 100, 101)
DEFINE_WARPGROUP_MULTIPLY_ADD(256, 128, 128, 129, 130, 131, 132, 133)
// clang-format on

#endif
