/* How weights are stored, in a file or on their way to a device. Shared with CUDA code.
 *
 * Values come in blocks of a fixed size, as in GGUF, and a row is a whole number of blocks. Every
 * count of a weight's bytes goes through this table. */
#ifndef ISB_BASE_ENCODING_H
#define ISB_BASE_ENCODING_H

#include "base/floats.h"

/* Not a pointer into the table: kernels read it, and the CUDA library has its own table. */
typedef enum isb_encoding {
    ISB_NO_ENCODING, /* of a tensor that cannot be a weight */
    /* The plain encodings, whose block is one isb_element. */
    ISB_ENCODING_BF16,
    ISB_ENCODING_F16,
    ISB_ENCODING_F32,
    /* The quantised ones, byte for byte as in GGUF: see blocks.h. */
    ISB_ENCODING_Q8_0,
    ISB_ENCODING_Q4_0,
    ISB_ENCODING_Q4_1,
    ISB_ENCODING_Q5_0,
    ISB_ENCODING_Q5_1,
    ISB_ENCODING_Q2_K,
    ISB_ENCODING_Q3_K,
    ISB_ENCODING_Q4_K,
    ISB_ENCODING_Q5_K,
    ISB_ENCODING_Q6_K,
    ISB_ENCODING_IQ4_NL,
    ISB_ENCODING_IQ4_XS,
    ISB_ENCODING_MXFP4,
    /* Our own, for safetensors whose values none of those holds as compactly. */
    ISB_ENCODING_UINT4_128, /* a half as the scale, a byte as the zero, and codes as in Q4_0 */
    ISB_ENCODING_NVFP4_128, /* a float as the factor, 8 scales in e4m3, and codes as in MXFP4 */
    ISB_N_ENCODINGS,
    /* A float as the scale, and codes in e4m3. No matrix has this encoding, only rows on their way
     * to a device that keeps_fp8. */
    ISB_ENCODING_FP8_128 = ISB_N_ENCODINGS,
} isb_encoding;

enum {
    ISB_FP8_VALUES = 128
};

/* A block of ISB_ENCODING_FP8_128. Each value is its code times the scale, rounded to bf16. */
typedef struct isb_fp8_block {
    float scale;
    uint8_t codes[ISB_FP8_VALUES];
} isb_fp8_block;

typedef struct isb_encoding_info {
    const char *name; /* as files spell it. Fingerprints hash it, so it must not change */
    uint32_t block_values, block_bytes;
} isb_encoding_info;

ISB_INLINE __attribute__((always_inline)) isb_encoding_info
isb_describe_encoding(isb_encoding encoding)
{
    static const isb_encoding_info table[ISB_N_ENCODINGS + 1] = {
        {"", 1, 0},         {"BF16", 1, 2},         {"F16", 1, 2},          {"F32", 1, 4},
        {"Q8_0", 32, 34},   {"Q4_0", 32, 18},       {"Q4_1", 32, 20},       {"Q5_0", 32, 22},
        {"Q5_1", 32, 24},   {"Q2_K", 256, 84},      {"Q3_K", 256, 110},     {"Q4_K", 256, 144},
        {"Q5_K", 256, 176}, {"Q6_K", 256, 210},     {"IQ4_NL", 32, 18},     {"IQ4_XS", 256, 136},
        {"MXFP4", 32, 17},  {"UINT4_128", 128, 67}, {"NVFP4_128", 128, 76}, {"FP8_128", 128, 132},
    };
    return table[encoding];
}

ISB_INLINE bool isb_is_quantised(isb_encoding encoding)
{
    return encoding > ISB_ENCODING_F32;
}

/* ISB_NO_ENCODING if none has this name. */
static inline isb_encoding isb_find_encoding(const char *name)
{
    int encoding = ISB_N_ENCODINGS - 1;
    while (encoding > 0 && strcmp(isb_describe_encoding((isb_encoding)encoding).name, name) != 0)
        encoding--;
    return (isb_encoding)encoding;
}

/* `n_values` is a whole number of blocks. */
ISB_INLINE uint64_t isb_encoded_bytes(isb_encoding encoding, uint64_t n_values)
{
    isb_encoding_info info = isb_describe_encoding(encoding);
    return n_values / info.block_values * info.block_bytes;
}

ISB_INLINE isb_encoding isb_plain_encoding(isb_element element)
{
    return (isb_encoding)(ISB_ENCODING_BF16 + (int)element);
}

ISB_INLINE isb_element isb_plain_element(isb_encoding encoding)
{
    return (isb_element)(encoding - ISB_ENCODING_BF16);
}

/* One of the values that begin at `data`, in a plain encoding. */
ISB_INLINE float isb_decode_value(isb_encoding encoding, const void *data, size_t index)
{
    return isb_element_read(isb_plain_element(encoding), data, index);
}

/* Whole rows of a matrix, one after another. */
typedef struct isb_encoded_rows {
    isb_encoding encoding;
    int32_t n_rows;
    const void *data;
} isb_encoded_rows;

#endif
