/* The instructions of sm_80 and later that the kernels spell out. */
#ifndef ISB_BACKEND_CUDA_SHARED_PTX_CUH
#define ISB_BACKEND_CUDA_SHARED_PTX_CUH

#include <stdint.h>

using bf16 = uint16_t;

constexpr int WARP = 32;
constexpr unsigned ALL_LANES = 0xFFFFFFFFU;
constexpr float LOG2_E = 1.44269504088896340736F;

/* Rounds to nearest even. */
__device__ inline uint32_t pack_bf16(float low, float high)
{
    uint32_t pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

__device__ inline uint2 pack_bf16(float4 values)
{
    return {pack_bf16(values.x, values.y), pack_bf16(values.z, values.w)};
}

/* To f16 if HALF, else to bf16. */
template <bool HALF> __device__ inline uint32_t pack_pair(float low, float high)
{
    if constexpr (!HALF)
        return pack_bf16(low, high);
    uint32_t pair;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

__device__ inline float2 unpack_bf16(uint32_t pair)
{
    return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xFFFF0000U)};
}

/* The low f16 of a pair, or the high one. */
__device__ inline float widen_half(uint32_t pair, int index)
{
    uint16_t halves[2];
    float value;
    asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(pair));
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(halves[index]));
    return value;
}

/* a * b + c, of bf16, rounded once. */
__device__ inline uint32_t fuse_pairs(uint32_t a, uint32_t b, uint32_t c)
{
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
    return a;
}

__device__ inline uint32_t multiply_pairs(uint32_t a, uint32_t b)
{
    return fuse_pairs(a, b, 0x80008000);
}

/* Leaves a pair's finite values as they are, and puts the largest in place of the others. */
__device__ inline uint32_t make_finite(uint32_t pair)
{
    asm("min.bf16x2 %0, %0, %1;\n"
        "max.bf16x2 %0, %0, %2;"
        : "+r"(pair)
        : "r"(0x7F7F7F7F), "r"(0xFF7FFF7F));
    return pair;
}

/* Exactly 1 at 0, and 0 at -inf. Named, so that no release of the toolkit changes its bits. */
__device__ inline float power_of_two(float x)
{
    float y;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
    return y;
}

__device__ inline float binary_log(float x)
{
    float y;
    asm("lg2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
    return y;
}

__device__ inline float reciprocal(float x)
{
    float y;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
    return y;
}

__device__ inline float silu(float x)
{
    return x * reciprocal(1.0F + power_of_two(-LOG2_E * x));
}

__device__ inline float softplus(float x)
{
    float e = power_of_two(x * LOG2_E);
    float small = e * fmaf(e, fmaf(e, 1.0F / 3, -0.5F), 1);
    return x > 20 ? x : e < 0.03F ? small : binary_log(1 + e) * (1 / LOG2_E);
}

/* Tells the compiler that a warp's lanes agree on `value`. */
__device__ inline int uniform(int value)
{
    return __shfl_sync(ALL_LANES, value, 0);
}

/* A butterfly over aligned groups of lanes, widest stride first. Every lane gets the same bits. */
template <int LANES = WARP, typename Value> __device__ inline Value sum_lanes(Value value)
{
#pragma unroll
    for (int stride = LANES / 2; stride > 0; stride /= 2)
        value += __shfl_xor_sync(ALL_LANES, value, stride);
    return value;
}

/* A butterfly in each warp, then one over the warps. At most once in a kernel. */
template <int THREADS> __device__ inline float sum_block(float value)
{
    __shared__ float warp_sums[THREADS / WARP];
    value = sum_lanes(value);
    if (threadIdx.x % WARP == 0)
        warp_sums[threadIdx.x / WARP] = value;
    __syncthreads();
    return sum_lanes<THREADS / WARP>(warp_sums[threadIdx.x % (THREADS / WARP)]);
}

template <int LANES = WARP, typename Value> __device__ inline Value max_lanes(Value value)
{
#pragma unroll
    for (int stride = LANES / 2; stride > 0; stride /= 2)
        value = max(value, __shfl_xor_sync(ALL_LANES, value, stride));
    return value;
}

/* __syncthreads for warps that run different code. */
__device__ inline void meet()
{
    asm volatile("barrier.sync 0;" ::: "memory");
}

/* The same for THREADS threads at a barrier of their own, from 1 to 15. */
template <int THREADS> __device__ inline void meet_at(int barrier)
{
    asm volatile("bar.sync %0, %1;" ::"r"(barrier), "n"(THREADS) : "memory");
}

__device__ inline void meet_at(int barrier, int n_threads)
{
    asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(n_threads) : "memory");
}

/* Counts among those that meet there, and goes on. */
template <int THREADS> __device__ inline void arrive_at(int barrier)
{
    asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "n"(THREADS) : "memory");
}

template <int THREADS> __device__ inline bool any_at(int barrier, bool own)
{
    uint32_t any;
    asm volatile("{\n"
                 ".reg .pred vote;\n"
                 "setp.ne.u32 vote, %1, 0;\n"
                 "bar.red.or.pred vote, %2, %3, vote;\n"
                 "selp.u32 %0, 1, 0, vote;\n"
                 "}"
                 : "=r"(any)
                 : "r"(uint32_t(own)), "r"(barrier), "n"(THREADS)
                 : "memory");
    return any;
}

__device__ inline uint32_t shared_address(const void *pointer)
{
    return uint32_t(__cvta_generic_to_shared(pointer));
}

__device__ inline const char *in_shared(uint32_t address)
{
    return static_cast<const char *>(__cvta_shared_to_generic(address));
}

/* Where 16-byte chunk `chunk` of a row lies in a tile. Eight rows then touch every bank once. */
template <int ROW_BYTES> __device__ inline uint32_t swizzled(int row, int chunk)
{
    return row * ROW_BYTES + (chunk ^ (row & 7)) * 16;
}

/* Copies 16 bytes to shared memory, or if not `real` writes zeros and reads nothing. */
__device__ inline void copy_async(uint32_t to, const void *from, bool real = true)
{
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
                 "r"(real ? 16 : 0)
                 : "memory");
}

/* The same through the L1 cache, for what other warps of the block copy too. */
__device__ inline void copy_async_cached(uint32_t to, const void *from, bool real)
{
    asm volatile("cp.async.ca.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
                 "r"(real ? 16 : 0)
                 : "memory");
}

__device__ inline void commit_copies()
{
    asm volatile("cp.async.commit_group;" ::: "memory");
}

template <int PENDING> __device__ inline void wait_for_copies()
{
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

/* atomicInc, after which the writes that any earlier caller's block made before its own call, and
 * before a barrier, can be read. */
__device__ inline uint32_t count_arrival(uint32_t *counter, uint32_t last)
{
    uint32_t before;
    asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
                 : "=r"(before)
                 : "l"(counter), "r"(last)
                 : "memory");
    return before;
}

__device__ inline void prefetch_line(const void *address)
{
    asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

/* Four 8x8 matrices; lane 8i + r gives the address of row r of matrix i. */
__device__ inline void load_matrices(uint32_t (&out)[4], uint32_t address)
{
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
                 : "r"(address)
                 : "memory");
}

__device__ inline void load_matrices_transposed(uint32_t (&out)[4], uint32_t address)
{
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
                 : "r"(address)
                 : "memory");
}

/* Transposes an 8x8 matrix of which lane 4r + q holds row r, columns 2q and 2q + 1. */
__device__ inline uint32_t transpose(uint32_t pair)
{
    uint32_t out;
    asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(out) : "r"(pair));
    return out;
}

/* sums[16][8] += a[16][16] b[8][16]^T. Lane 4r + q holds columns 2q and 2q + 1: of row r in
 * sums[0] and sums[1], and of row r + 8 in sums[2] and sums[3]. */
template <bool HALF = false>
__device__ inline void multiply_add(float *sums, const uint32_t (&a)[4], uint32_t b0, uint32_t b1)
{
#define MULTIPLY_ADD(type)                                                               \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 {%0, %1, %2, %3}, " \
        "{%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                                  \
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                     \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
    if constexpr (HALF)
        MULTIPLY_ADD("f16");
    else
        MULTIPLY_ADD("bf16");
#undef MULTIPLY_ADD
}

/* The b of two such products: 16 rows of a swizzled tile, at the 16 values from 16 * `step`. */
template <int ROW_BYTES>
__device__ inline void load_operand_b(uint32_t (&out)[4], uint32_t tile, int first_row, int step)
{
    int lane = threadIdx.x % WARP;
    load_matrices(out, tile + swizzled<ROW_BYTES>(first_row + lane % 8 + lane / 16 * 8,
                                                  2 * step + lane / 8 % 2));
}

#endif
