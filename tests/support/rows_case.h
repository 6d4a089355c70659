/* Seeded cases of ops.h's kernels that take each row by itself, and running them in any batch. */
#ifndef ISB_TESTS_ROWS_CASE_H
#define ISB_TESTS_ROWS_CASE_H

#include "support/ops_rig.h"

#define ROWS_EPSILON 0.01F

typedef enum row_kernel {
    MATMUL,
    RMS_NORM,
    LOG_SOFTMAX,
} row_kernel;

typedef struct rows_spec {
    row_kernel kernel;
    int32_t n_inputs, n_outputs; /* the same, but in a product */
    isb_element x_element, y_element;
    isb_element dtype; /* of a product */
    bool has_bias;
} rows_spec;

typedef struct rows_case {
    rows_spec spec;
    int32_t n_rows;
    float *x; /* rounded to its element type */
    float *weight, *bias;
    isb_matmul *matmul;
} rows_case;

/* Some that the rig's device takes. */
int rows_count_specs(void);
rows_spec rows_spec_at(int index);

rows_case rows_make(ops_rig *on, rows_spec spec, int32_t n_rows);
void rows_free(rows_case *c);
void rows_describe(const rows_case *c);

typedef enum rows_layout {
    ROWS_PLAIN,   /* one sequence, in dense rows */
    ROWS_RAGGED,  /* by cu_seqlens, among padding, empty sequences and one with no slot; strided */
    ROWS_INDEXED, /* by seq_idx, with padding in between */
} rows_layout;

/* Returns the outputs of some rows, to free. Padding and gaps hold NaN. Exits if a row of padding
 * is not zeros afterwards, or a gap was written. */
float *rows_run(ops_rig *on, const rows_case *c, int32_t first_row, int32_t n_rows,
                rows_layout layout);

#endif
