/* MXFP4, as gpt-oss stores its experts. `<name>_blocks` is U8 [experts][outputs][blocks][16]: 32
 * values of e2m1 to a block, the low half of a byte first. `<name>_scales` is U8
 * [experts][outputs][blocks], and multiplies a block by 2^(scale - 127). */
#ifndef ISB_FORMATS_MXFP4_H
#define ISB_FORMATS_MXFP4_H

#include "formats/checkpoint.h"

/* Replaces each such pair by a tensor `<name>` of [experts][outputs][inputs], in the encoding
 * MXFP4. Nothing is read yet. The tensors must then be sorted again. */
isb_status isb_checkpoint_join_mxfp4(isb_checkpoint *checkpoint, isb_error *err);

/* What isb_tensor_read does with such a tensor. */
isb_status isb_mxfp4_read(const isb_tensor *tensor, uint64_t first_byte, void *data, size_t n_bytes,
                          isb_error *err);

#endif
