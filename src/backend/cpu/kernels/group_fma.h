/* The product of group.h from fp32 FMAs. Inputs are floats, and weights are widened as read. */
#ifndef ISB_BACKEND_CPU_KERNELS_GROUP_FMA_H
#define ISB_BACKEND_CPU_KERNELS_GROUP_FMA_H

#define CHAIN_STEPS 16
#define INPUT_BYTES 4

#include "backend/cpu/kernels/group.h"

/* Of input 2 * step + parity. */
VEC_INLINE vec load_weights(isb_packing packing, const char *half, ptrdiff_t step, int parity)
{
    ptrdiff_t index = (2 * step + parity) * ISB_LANES;
    if (packing == ISB_PACK_F32)
        return vec_load((const float *)half + index);
    if (packing == ISB_PACK_F16)
        return vec_load_f16((const uint16_t *)half + index);
    vec pairs = vec_load(half + step * ISB_LINE_BYTES);
    return parity ? vec_and_bits(pairs, 0xFFFF0000U) : vec_shift_bits(pairs, 16);
}

VEC_INLINE vec advance_chain(vec input, vec weights, vec sum)
{
    return vec_fma(input, weights, sum);
}

#include "backend/cpu/kernels/chains.h"

UNCHECKED static __attribute__((noinline)) void multiply_group(const group_product *product)
{
    if (product->packing == ISB_PACK_F32)
        multiply_by_chains(product, ISB_PACK_F32);
    else if (product->packing == ISB_PACK_F16)
        multiply_by_chains(product, ISB_PACK_F16);
    else
        multiply_by_chains(product, ISB_PACK_BF16_PAIRS);
}

KERNEL_INLINE void store_inputs(char *to, vec low, vec high)
{
    vec_store(to, low);
    vec_store(to + sizeof low, high);
}

#endif
