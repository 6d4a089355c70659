/* The activation functions, and single values of bf16. */
#ifndef ISB_BACKEND_CUDA_SHARED_ACTIVATIONS_CUH
#define ISB_BACKEND_CUDA_SHARED_ACTIVATIONS_CUH

#include "backend/cuda/kernels.h"
#include "backend/cuda/shared/ptx.cuh"

__device__ inline float from_bf16(bf16 value)
{
    return unpack_bf16(value).x;
}

__device__ inline bf16 to_bf16(float value)
{
    return bf16(pack_bf16(value, 0.0F));
}

__device__ inline float logistic(float x)
{
    return reciprocal(1.0F + power_of_two(-LOG2_E * x));
}

/* (1 + tanh(u)) / 2 is the sigmoid of 2u. */
__device__ inline float gelu_tanh(float x)
{
    return x * logistic(x * fmaf(x * x, ISB_GELU_CUBIC, ISB_GELU_LINEAR));
}

__device__ inline float gelu_erf(float x)
{
    const float terms[] = ISB_NORMAL_TAIL_TERMS;
    float t = reciprocal(fmaf(fabsf(x), ISB_NORMAL_TAIL_SLOPE, 1.0F)), series = 0;
#pragma unroll
    for (float term : terms)
        series = (series + term) * t;
    float tail = series * power_of_two(-0.5F * LOG2_E * (x * x));
    return x * (x < 0 ? tail : 1.0F - tail);
}

__device__ inline float activate(isb_activation activation, float y)
{
    switch (activation) {
    case ISB_SILU:
        return silu(y);
    case ISB_RELU2:
        return y < 0 ? 0 : y * y;
    case ISB_GELU_TANH:
        return gelu_tanh(y);
    case ISB_GELU:
        return gelu_erf(y);
    case ISB_SIGMOID:
        return logistic(y);
    default:
        return y;
    }
}

#endif
