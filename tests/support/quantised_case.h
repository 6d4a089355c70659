/* A product_case whose weights are seeded blocks. Its rows may differ in encoding. */
#ifndef ISB_TESTS_QUANTISED_CASE_H
#define ISB_TESTS_QUANTISED_CASE_H

#include "support/product_case.h"

/* The rows of `first` come before those of `second`: the gates, or two thirds of the outputs.
 *
 * Among the weights are rows of the largest codes, and among the inputs rows of the largest values,
 * which would saturate a careless sum; also blocks of inputs that are zero or tiny. */
product_case quantised_make(product_spec spec, isb_encoding first, isb_encoding second);

isb_encoded_rows quantised_row(const product_case *c, int32_t row);

/* Into `data`, or if that is NULL into new memory. */
isb_matrix quantised_load(test_rig *rig, const product_case *c, void *data);

#endif
