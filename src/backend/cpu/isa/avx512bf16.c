/* vdpbf16ps does two steps of one chain: it adds the product of the words' high halves, then that
 * of their low halves. So a word holds input k high and k + 2 low, in weights and inputs alike. */
#include "backend/cpu/isa/avx512.h"

#define GROUP_ROWS 12
#define BF16_PACKING ISB_PACK_BF16_SKIPS
#define CHAIN_STEPS 8
#define INPUT_BYTES 2

#include "backend/cpu/kernels/group.h"

/* Word 2 * step + parity of a row's inputs goes with that line of a half's weights. */
VEC_INLINE vec load_weights(isb_packing packing, const char *half, int step, int parity)
{
    (void)packing;
    return vec_load(half + (ptrdiff_t)(2 * step + parity) * ISB_LINE_BYTES);
}

VEC_INLINE vec advance_chain(vec input, vec weights, vec sum)
{
    return (vec){
        {_mm512_dpbf16_ps(sum.parts[0], (__m512bh)input.parts[0], (__m512bh)weights.parts[0])}};
}

#include "backend/cpu/kernels/chains.h"

UNCHECKED static void multiply_group(const group_product *product)
{
    multiply_by_chains(product, ISB_PACK_BF16_SKIPS);
}

KERNEL_INLINE void store_inputs(char *to, vec low, vec high)
{
    store_bf16(to, low.parts[0], high.parts[0], (const uint16_t[]){2, 0, 3, 1});
}

#include "backend/cpu/kernels/table.h"

const isb_kernels isb_kernels_avx512bf16 = KERNEL_TABLE;
