/* The blocks of the quantised encodings, taken apart into one form.
 *
 * A block is groups of 16 or 32 values, each with a whole-numbered scale and minimum:
 *
 *     value = (factor * scale) * level(code) - (min_factor * min)
 *
 * Both products in brackets are exact in fp32, but for NVFP4's first, which rounds. */
#ifndef ISB_BASE_BLOCKS_H
#define ISB_BASE_BLOCKS_H

#include "base/encoding.h"

enum {
    ISB_MAX_BLOCK_VALUES = 256,
    ISB_MAX_BLOCK_GROUPS = 16,
};

/* Of IQ4_NL and IQ4_XS. */
#define ISB_CURVED_LEVELS                                                        \
    {                                                                            \
        -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113 \
    }

typedef struct isb_block_form {
    int32_t code_bits;
    int32_t group_values;
    int32_t zero; /* level(code) = code - zero, unless there are levels */
    bool has_mins;
    const int8_t *levels;
} isb_block_form;

#ifndef __cplusplus
static inline __attribute__((always_inline)) isb_block_form
isb_describe_blocks(isb_encoding encoding)
{
    static const int8_t curved[16] = ISB_CURVED_LEVELS;
    static const int8_t doubled_e2m1[16] = {0, 1,  2,  3,  4,  6,  8,  12,
                                            0, -1, -2, -3, -4, -6, -8, -12};
    static const isb_block_form forms[ISB_N_ENCODINGS] = {
        [ISB_ENCODING_Q8_0] = {8, 32, 128, false, NULL},
        [ISB_ENCODING_Q4_0] = {4, 32, 8, false, NULL},
        [ISB_ENCODING_Q4_1] = {4, 32, 0, true, NULL},
        [ISB_ENCODING_Q5_0] = {5, 32, 16, false, NULL},
        [ISB_ENCODING_Q5_1] = {5, 32, 0, true, NULL},
        [ISB_ENCODING_Q2_K] = {2, 16, 0, true, NULL},
        [ISB_ENCODING_Q3_K] = {3, 16, 4, false, NULL},
        [ISB_ENCODING_Q4_K] = {4, 32, 0, true, NULL},
        [ISB_ENCODING_Q5_K] = {5, 32, 0, true, NULL},
        [ISB_ENCODING_Q6_K] = {6, 16, 32, false, NULL},
        [ISB_ENCODING_IQ4_NL] = {4, 32, 0, false, curved},
        [ISB_ENCODING_IQ4_XS] = {4, 32, 0, false, curved},
        [ISB_ENCODING_MXFP4] = {4, 32, 0, false, doubled_e2m1},
        [ISB_ENCODING_UINT4_128] = {4, 32, 0, false, NULL},
        [ISB_ENCODING_NVFP4_128] = {4, 16, 0, false, doubled_e2m1},
    };
    return forms[encoding];
}
#endif

/* In a block of 32 the one scale and the one minimum are 1. */
typedef struct isb_block {
    uint32_t factor; /* an f16; MXFP4's exponent; or NVFP4's float */
    uint16_t min_factor;
    /* NVFP4's are e4m3, and stand for 512 times their values. UINT4_128's are 1, so it keeps its
     * zero here. */
    int8_t scales[ISB_MAX_BLOCK_GROUPS];
    int8_t mins[ISB_MAX_BLOCK_GROUPS];
    uint8_t codes[ISB_MAX_BLOCK_VALUES];
} isb_block;

/* NVFP4's factor is its matrix's scale times this, since its scales and levels are whole. */
#define ISB_NVFP4_UNIT 0x1p-10F

/* `bytes` need no alignment, and any are valid. */
void isb_block_read(isb_encoding encoding, const void *bytes, isb_block *block);

void isb_block_decode(isb_encoding encoding, const isb_block *block, float *values);

/* For any encoding. `n_values` is a whole number of blocks. */
void isb_decode_values(isb_encoding encoding, const void *data, size_t n_values, float *values);

#endif
