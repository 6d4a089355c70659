/* How matrices and pages lie in memory.
 *
 * A matrix is a run of strips of 32 outputs. A strip is a run of blocks of 32 inputs. A block is
 * two halves of 16 outputs, which run across a vector's lanes, so that no sum crosses lanes. Inputs
 * past the last are zero. A gated matrix's strip is 16 gates and their 16 values.
 *
 * A page holds, for each key/value head, two such matrices: the keys, as one strip with an output
 * per position; then the values, as strips of one block with an input per position. A latent is
 * held in both forms. */
#ifndef ISB_BACKEND_CPU_LAYOUT_H
#define ISB_BACKEND_CPU_LAYOUT_H

#include "backend/backend.h"
#include "base/memory.h"

/* Kernels call these with constants, and need the results to be constants too. */
#define ISB_FOLDED static inline __attribute__((always_inline))

enum {
    ISB_LANES = 16,
    ISB_STRIP = 32,
    ISB_BLOCK = 32,
    ISB_PAGE_TOKENS = 32,
    ISB_LINE_BYTES = 64,
};

typedef enum isb_packing {
    ISB_PACK_BF16_PAIRS, /* a lane's word holds input k low and k + 1 high, as AMX reads it */
    ISB_PACK_BF16_SKIPS, /* a lane's word holds input k high and k + 2 low, for vdpbf16ps */
    ISB_PACK_F16,
    ISB_PACK_F32,
} isb_packing;

static inline isb_element isb_packing_element(isb_packing packing)
{
    return packing == ISB_PACK_F32 ? ISB_F32 : packing == ISB_PACK_F16 ? ISB_F16 : ISB_BF16;
}

ISB_FOLDED size_t isb_block_bytes(isb_packing packing)
{
    return (packing == ISB_PACK_F32 ? sizeof(float) : sizeof(uint16_t)) * ISB_STRIP * ISB_BLOCK;
}

static inline int32_t isb_count_blocks(int32_t n_inputs)
{
    return (int32_t)ISB_CEIL_DIV((int64_t)n_inputs, ISB_BLOCK);
}

static inline int32_t isb_count_strips(const isb_matrix_shape *shape)
{
    return (int32_t)ISB_CEIL_DIV((int64_t)shape->n_rows, ISB_STRIP);
}

/* A weight's index in its strip is the sum of these two. */
static inline size_t isb_input_index(isb_packing packing, size_t input)
{
    size_t block = input / ISB_BLOCK * ISB_BLOCK * ISB_STRIP;
    size_t k = input % ISB_BLOCK;
    if (packing == ISB_PACK_BF16_PAIRS)
        return block + k / 2 * 2 * ISB_LANES + k % 2;
    if (packing == ISB_PACK_BF16_SKIPS)
        return block + (k / 4 * 2 + k % 2) * 2 * ISB_LANES + (k % 4 < 2);
    return block + k * ISB_LANES;
}

static inline size_t isb_output_index(isb_packing packing, size_t output)
{
    size_t per_lane = isb_packing_element(packing) == ISB_BF16 ? 2 : 1;
    return output / ISB_LANES * ISB_LANES * ISB_BLOCK + output % ISB_LANES * per_lane;
}

/* Of one head's keys in a page, or of its values. */
static inline size_t isb_head_bytes(isb_packing packing, int32_t width)
{
    return (size_t)isb_count_blocks(width) * isb_block_bytes(packing);
}

static inline size_t isb_page_bytes(isb_packing packing, const isb_heads *heads)
{
    return (size_t)heads->n_kv * (isb_head_bytes(packing, heads->width) +
                                  isb_head_bytes(packing, isb_value_width(heads)));
}

#endif
