/* Eight consecutive values: 16 bytes of bf16. */
#ifndef ISB_BACKEND_CUDA_SHARED_EIGHT_CUH
#define ISB_BACKEND_CUDA_SHARED_EIGHT_CUH

#include "backend/cuda/shared/ptx.cuh"

struct eight {
    float values[8];
};

__device__ inline eight unpack_eight(uint4 packed)
{
    float2 a = unpack_bf16(packed.x), b = unpack_bf16(packed.y);
    float2 c = unpack_bf16(packed.z), d = unpack_bf16(packed.w);
    return {{a.x, a.y, b.x, b.y, c.x, c.y, d.x, d.y}};
}

__device__ inline uint4 pack_eight(const eight &x)
{
    return {pack_bf16(x.values[0], x.values[1]), pack_bf16(x.values[2], x.values[3]),
            pack_bf16(x.values[4], x.values[5]), pack_bf16(x.values[6], x.values[7])};
}

__device__ inline eight load_eight(const float *from)
{
    float4 a = reinterpret_cast<const float4 *>(from)[0];
    float4 b = reinterpret_cast<const float4 *>(from)[1];
    return {{a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w}};
}

__device__ inline bool all_finite(uint4 packed)
{
    auto finite = [](uint32_t pair) { return make_finite(pair) == pair; };
    return finite(packed.x) && finite(packed.y) && finite(packed.z) && finite(packed.w);
}

#endif
