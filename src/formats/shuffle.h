/* Tensors that a converter has reordered or recomputed. They are read as they were before. Only
 * whole units move, so blocks of quantised values stay as they are. */
#ifndef ISB_FORMATS_SHUFFLE_H
#define ISB_FORMATS_SHUFFLE_H

#include "base/error.h"

typedef enum isb_value_change {
    ISB_SAME_VALUES,
    /* These two are for F32. */
    ISB_STORED_PLUS_ONE,
    ISB_STORED_AS_DECAYS, /* as -exp(value) */
} isb_value_change;

/* Zeroed, it changes nothing. */
typedef struct isb_shuffle {
    uint64_t unit_bytes; /* 0: nothing has moved */
    /* From this byte on, each run of [n_outer][n_inner] units is stored as [n_inner][n_outer]. */
    uint64_t first_byte;
    uint64_t n_outer, n_inner;
    /* Or, if this is not NULL, the file holds only the even units, and the odd ones are here. */
    const struct isb_tensor_file *odd_file;
    uint64_t odd_offset;
    isb_value_change values;
} isb_shuffle;

struct isb_tensor;

/* What isb_tensor_read does with a tensor's own bytes. */
isb_status isb_shuffle_read(const struct isb_tensor *tensor, uint64_t first_byte, void *data,
                            size_t n_bytes, isb_error *err);

#endif
