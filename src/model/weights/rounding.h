/* Quantising a matrix's rows as they load. */
#ifndef ISB_MODEL_WEIGHTS_ROUNDING_H
#define ISB_MODEL_WEIGHTS_ROUNDING_H

#include "base/encoding.h"

/* Fingerprints hash these numbers. */
typedef enum isb_rounding {
    ISB_UNROUNDED,
    ISB_ROUND_Q8_0, /* these two give llama.cpp's blocks */
    ISB_ROUND_Q4_0,
    ISB_ROUND_FP8, /* e4m3 times a scale for each row, rounded to bf16 as FP8 files are */
} isb_rounding;

static inline isb_encoding isb_rounded_encoding(isb_rounding rounding)
{
    return rounding == ISB_ROUND_Q8_0   ? ISB_ENCODING_Q8_0
           : rounding == ISB_ROUND_Q4_0 ? ISB_ENCODING_Q4_0
                                        : ISB_ENCODING_BF16;
}

/* Replaces rows of fp32 by the same in isb_rounded_encoding, of which a row is whole blocks. A
 * value that is not finite makes NaN of all that share its scale. */
void isb_round_rows(isb_rounding rounding, void *rows, size_t n_rows, size_t n_inputs);

#endif
