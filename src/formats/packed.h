/* Quantised matrices in safetensors: AWQ, GPTQ, compressed-tensors, ModelOpt and FP8 by channel.
 * Each is several tensors, and all come to
 *
 *     value = (level(code) - zero) * scale
 *
 * with a zero and a scale for each group of a row, or for each block of rows and columns. */
#ifndef ISB_FORMATS_PACKED_H
#define ISB_FORMATS_PACKED_H

#include "formats/checkpoint.h"

typedef enum isb_packer {
    ISB_NOT_PACKED,
    ISB_PACKED_BY_ROW, /* compressed-tensors, ModelOpt and FP8, whose tensors tell them apart */
    ISB_PACKED_BY_AWQ,
    ISB_PACKED_BY_GPTQ,
} isb_packer;

/* What the tensors cannot say. */
typedef struct isb_packed_format {
    isb_packer packer;
    int64_t block_rows, block_columns; /* 0 unless some scales go by blocks */
    bool zeros_lack_one;               /* as in GPTQ's first format */
    bool is_symmetric;                 /* every zero must be the middle code */
    bool needs_zeros, needs_groups;    /* every matrix of integers has these tensors */
    isb_encoding widened;              /* BF16 or F32, for what blocks cannot hold */
} isb_packed_format;

/* Replaces the tensors of each such matrix by one, named MODULE.weight, and drops the scales of
 * activations. All tensors move. After a failure the checkpoint may only be destroyed. */
isb_status isb_checkpoint_unpack(isb_checkpoint *checkpoint, const isb_packed_format *format,
                                 isb_error *err);

/* See isb_tensor_is_fp8. */
bool isb_packed_is_fp8(const isb_tensor *tensor);

/* What isb_tensor_read does with such a tensor. */
isb_status isb_packed_read(const isb_tensor *tensor, uint64_t first_byte, void *data,
                           size_t n_bytes, isb_error *err);

#endif
