/* Block-scaled FP8, as DeepSeek-V3 stores it: a matrix `<name>` of F8_E4M3, and in any shard a
 * matrix `<name>_scale_inv` with the factor of each block. Blocks at the edges may be partial, and
 * the factor of an only block may be a scalar. */
#ifndef ISB_FORMATS_FP8_H
#define ISB_FORMATS_FP8_H

#include "formats/checkpoint.h"

/* Makes the checkpoint look like its copy in bf16. Each F8_E4M3 tensor takes that type, and its
 * n_bytes doubles; isb_tensor_read then gives bf16(value * factor), the product being in fp32. The
 * tensors of factors leave the list. Nothing is read or held ahead of time.
 *
 * Call it before keeping any pointer to a tensor. It fails if factors are missing or of the wrong
 * shape, and the checkpoint may then only be destroyed. */
isb_status isb_checkpoint_widen_fp8(isb_checkpoint *checkpoint, int64_t block_rows,
                                    int64_t block_columns, isb_error *err);

/* Whether each run of ISB_FP8_VALUES in a row has one factor. */
bool isb_fp8_has_blocks(const isb_tensor *tensor);

/* What isb_tensor_read does with such a tensor. */
isb_status isb_fp8_read(const isb_tensor *tensor, uint64_t first_byte, void *data, size_t n_bytes,
                        isb_error *err);

#endif
