/* A seeded batch through the convolution, the scan and the gated norm, on the CPU. */
#ifndef ISB_TESTS_RECURRENT_CASE_H
#define ISB_TESTS_RECURRENT_CASE_H

#include "support/rig.h"

typedef struct recurrent_spec {
    int32_t n_heads;
    int32_t head_width;
    int32_t n_groups;
    int32_t state_width;
    int32_t conv_width;
    isb_element element; /* of all rows */
    bool has_options;    /* biases, SiLU, d, z and limits on the step */
} recurrent_spec;

/* Runs a ragged, padded batch twice, the second time from the first's state. Returns the outputs of
 * all three kernels and both exported states, as `*n_values` floats to free. */
float *recurrent_run(test_rig *rig, recurrent_spec spec, size_t *n_values);

#endif
