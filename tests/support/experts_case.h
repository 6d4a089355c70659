/* A seeded expert layer, from the router's logits to the next norm, and a way to run it on a rig.
 */
#ifndef ISB_TESTS_EXPERTS_CASE_H
#define ISB_TESTS_EXPERTS_CASE_H

#include "support/rig.h"

#define EXPERTS_EPSILON 1e-3F

typedef struct experts_spec {
    isb_router router;
    int32_t n_rows;
    int32_t hidden, width;
} experts_spec;

/* Host values, which a test may change. */
typedef struct experts_case {
    experts_spec spec;
    float *residual; /* [n_rows][hidden] */
    float *logits;   /* [n_rows][n_experts] */
    float *bias;     /* NULL without the sigmoid */
    float *gains;
} experts_case;

/* Seeded weights, which need no copy on the host. */
typedef struct expert_stacks {
    isb_matrix in, out;
} expert_stacks;

experts_case experts_make(experts_spec spec);
void experts_free(experts_case *c);

/* Whether the rig's device takes these sizes. */
bool experts_fit(const test_rig *rig, experts_spec spec);
expert_stacks experts_load(test_rig *rig, const experts_case *c);
float experts_weight(const isb_matrix *stack, int32_t expert, int32_t row, int32_t input);

/* Runs the rows in steps of `step_rows`, each followed by padding of NaN. Returns, to free,
 * [n_rows][2][hidden]: the residual and its norm. */
float *experts_run(test_rig *rig, const experts_case *c, const expert_stacks *stacks,
                   int32_t step_rows, int32_t n_padding);

#endif
