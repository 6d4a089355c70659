/* Tensors that an adapter replaces or adds to. They are merged as they are read. */
#ifndef ISB_FORMATS_MERGE_H
#define ISB_FORMATS_MERGE_H

#include "formats/checkpoint.h"

/* value[row][column] = source + scale * sum over j of left[row][j] * right[j][column]
 *
 * Order: j ascends from a sum of 0. Every product and sum is rounded to fp32, and the value is then
 *        rounded to the tensor's encoding.
 * Free:  which values are read together.
 * Test:  tests/python/test_adapters.py */
typedef struct isb_merge {
    isb_tensor source; /* without its name; its scales are borrowed */
    size_t rank;       /* 0: only the source */
    float scale;
    float *left, *right;
    float factors[];
} isb_merge;

/* From now on `tensor` is `source`, which may be itself, plus a product of zeroed factors for the
 * caller to fill in. It takes the source's shape and keeps its own encoding, or becomes F32
 * if that was quantised. Both have an encoding, and with a rank the source is a matrix. */
isb_status isb_merge_attach(isb_tensor *tensor, const isb_tensor *source, size_t rank,
                            isb_error *err);

/* The same as isb_tensor_read, in values. */
isb_status isb_merge_read(const isb_tensor *tensor, uint64_t first_value, void *values,
                          size_t n_values, isb_error *err);

#endif
