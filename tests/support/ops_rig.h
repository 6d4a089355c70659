/* An isb_ops on the rig's device, and buffers of any element type there. */
#ifndef ISB_TESTS_OPS_RIG_H
#define ISB_TESTS_OPS_RIG_H

#include "support/rig.h"

typedef struct ops_rig {
    test_rig rig;
    isb_runner *runner; /* only for copies */
    isb_ops *ops;
    void *stream;
    void *spare_byte;
} ops_rig;

/* `isa` and `threads` are for the CPU, and may be NULL and 0. */
ops_rig ops_open(const char *isa, int32_t threads);
void ops_close(ops_rig *on);

/* bf16, f16 and, on the CPU, f32: an isb_element is its own index. */
int ops_count_elements(void);
const char *element_name(isb_element element);
void round_to_element(isb_element element, float *values, size_t n);

/* These give device memory, kept as that of rig_allocate is. */
void *ops_copy(ops_rig *on, const void *bytes, size_t n_bytes);
void *ops_copy_as(ops_rig *on, isb_element element, const float *values, size_t n);

/* For the stream. */
void ops_wait(ops_rig *on);

/* Both wait for the stream. The floats are for the caller to free. */
void ops_write(ops_rig *on, isb_element element, void *to, const float *values, size_t n);
float *ops_read(ops_rig *on, isb_element element, const void *from, size_t n);

/* `n` NaNs to free. */
float *host_nans(size_t n);

#endif
