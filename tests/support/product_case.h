/* A seeded projection, and ways to run some of its rows on a rig. */
#ifndef ISB_TESTS_PRODUCT_CASE_H
#define ISB_TESTS_PRODUCT_CASE_H

#include "support/rig.h"

#define PRODUCT_EPSILON 1e-3F

/* The epilogues that models use. */
typedef enum product_form {
    PRODUCT_STORE,
    PRODUCT_STORE_F32,
    PRODUCT_ADD_F32,
    PRODUCT_SWIGLU,
    PRODUCT_RELU2,
    N_PRODUCT_FORMS,
} product_form;

typedef struct product_spec {
    int32_t n_rows;
    int32_t n_outputs; /* a gated matrix has twice as many rows */
    int32_t n_inputs;
    isb_element element;
    product_form form;
    bool has_norm;
    bool has_bias;
} product_spec;

/* Host arrays, which a test may change before it loads the case. */
typedef struct product_case {
    product_spec spec;
    isb_matrix_shape shape;
    void *weights;      /* of the spec's element, with widely varying exponents */
    float *inputs;      /* likewise; bf16 values unless there is a norm */
    float *residuals;   /* what the output holds beforehand */
    float *norm_weight; /* or NULL */
    float *bias;        /* or NULL */
} product_case;

product_case product_make(product_spec spec);
void product_free(product_case *c);

/* Whether the rig's device takes such sizes. */
bool product_fits(const test_rig *rig, product_spec spec);

isb_epilogue product_epilogue(product_spec spec);

/* Prints the spec, after a failure. */
void product_describe(const test_rig *rig, product_spec spec);

/* Puts the matrix on the device, in uneven runs of rows. */
isb_matrix product_load(test_rig *rig, const product_case *c);

/* Both return outputs to free. Padding is NaN. */
float *product_run(test_rig *rig, const product_case *c, const isb_matrix *matrix,
                   int32_t first_row, int32_t n_rows, int32_t n_padding);
float *product_pick(test_rig *rig, const product_case *c, const isb_matrix *matrix,
                    const int32_t *picked_rows, int32_t n_picked);

/* All the rows, on a rig of its own. */
float *product_run_on(const char *isa, isb_element dtype, int32_t threads, const product_case *c);

#endif
