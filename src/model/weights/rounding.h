/* Quantising a matrix's rows as they load. */
#ifndef ISB_MODEL_WEIGHTS_ROUNDING_H
#define ISB_MODEL_WEIGHTS_ROUNDING_H

#include "base/encoding.h"

/* Fingerprints hash these numbers. */
typedef enum isb_rounding {
    ISB_UNROUNDED,
    ISB_ROUND_Q8_0,
    ISB_ROUND_Q4_0,
    ISB_ROUND_FP8, /* e4m3 times a scale for each row, rounded to bf16 as FP8 files are */
    ISB_ROUND_MXFP4,
} isb_rounding;

static inline isb_encoding isb_rounded_encoding(isb_rounding rounding)
{
    return rounding == ISB_ROUND_Q8_0    ? ISB_ENCODING_Q8_0
           : rounding == ISB_ROUND_Q4_0  ? ISB_ENCODING_Q4_0
           : rounding == ISB_ROUND_MXFP4 ? ISB_ENCODING_MXFP4
                                         : ISB_ENCODING_BF16;
}

/* Replaces rows of fp32 by the same in an isb_rounded_encoding, of which a row is whole blocks, or
 * in FP8_128. A value that is not finite spoils all that share its scale. */
void isb_round_rows(isb_encoding encoding, void *rows, size_t n_rows, size_t n_inputs);

#endif
