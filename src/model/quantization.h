/* How a config's quantization_config says that the weights are stored. */
#ifndef ISB_MODEL_QUANTIZATION_H
#define ISB_MODEL_QUANTIZATION_H

#include "formats/packed.h"
#include "model/config.h"

typedef struct isb_quantization {
    int64_t fp8_block[2]; /* 0 unless the weights are as in formats/fp8.h */
    isb_packed_format packed;
    isb_encoding smallest; /* that its matrices may be read in; none if all are widened */
} isb_quantization;

/* Faults go to the config. With `keeps_fp32`, what must be widened is widened exactly. */
isb_quantization isb_quantization_read(const isb_config *config, bool keeps_fp32);

/* Makes each quantised matrix one tensor with an encoding. All tensors move. */
isb_status isb_quantization_apply(const isb_quantization *stored, isb_checkpoint *checkpoint,
                                  isb_error *err);

#endif
