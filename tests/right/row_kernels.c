/* The matrix product, RMSNorm and log-softmax of ops.h against float64. */
#include "support/ops_test.h"
#include "support/rows_case.h"

#include <math.h>
#include <stdlib.h>

/* For fp32 arithmetic on outputs of up to about 25. Rounding the output comes on top of it. Tensor
 * cores truncate their sums, so a long product's error there does not average out. */
#define TOLERANCE (rig_is_cpu() ? 2e-5 : 6e-5)

static double round_input(const rows_spec *spec, float value)
{
    round_to_element(spec->dtype, &value, 1);
    return value;
}

static void compute_row(const rows_case *c, const float *x, double *y)
{
    const rows_spec *spec = &c->spec;
    double total = 0;
    for (int32_t i = 0; i < spec->n_inputs; i++)
        total += spec->kernel == RMS_NORM ? (double)x[i] * x[i] : exp((double)x[i]);
    for (ptrdiff_t i = 0; i < spec->n_outputs; i++) {
        if (spec->kernel == RMS_NORM) {
            y[i] = (double)c->weight[i] * x[i] / sqrt(total / spec->n_inputs + ROWS_EPSILON);
        } else if (spec->kernel == LOG_SOFTMAX) {
            y[i] = x[i] - log(total);
        } else {
            y[i] = c->bias ? c->bias[i] : 0;
            for (int32_t k = 0; k < spec->n_inputs; k++)
                y[i] +=
                    round_input(spec, x[k]) * round_input(spec, c->weight[i * spec->n_inputs + k]);
        }
    }
}

static void every_kernel_matches_float64(void **state)
{
    (void)state;
    static const double half_ulps[] = {[ISB_BF16] = 0x1p-8, [ISB_F16] = 0x1p-11, [ISB_F32] = 0};
    for (int index = 0; index < rows_count_specs(); index++) {
        rows_case c = rows_make(&on, rows_spec_at(index), 21);
        /* Here a norm's epsilon matters. */
        for (int32_t i = 0; i < c.spec.n_inputs; i++)
            c.x[i] *= 0x1p-6F;
        round_to_element(c.spec.x_element, c.x, (size_t)c.spec.n_inputs);
        float *outputs = rows_run(&on, &c, 0, c.n_rows, ROWS_RAGGED);
        double *expected = host_array((size_t)c.spec.n_outputs, sizeof *expected);
        for (ptrdiff_t row = 0; row < c.n_rows; row++) {
            compute_row(&c, c.x + row * c.spec.n_inputs, expected);
            for (int32_t i = 0; i < c.spec.n_outputs; i++) {
                float actual = outputs[row * c.spec.n_outputs + i];
                if (!(fabs(actual - expected[i]) <=
                      TOLERANCE + half_ulps[c.spec.y_element] * fabs(expected[i]))) {
                    rows_describe(&c);
                    fail_msg("row %td, column %d: %g, not %g", row, i, actual, expected[i]);
                }
            }
        }
        free(expected);
        free(outputs);
        rows_free(&c);
    }
}

static void log_softmax_takes_huge_and_infinite_logits(void **state)
{
    (void)state;
    static const float logits[][3] = {
        {1e30F, -INFINITY, 1e30F},
        {-1e30F, -INFINITY, -3e38F},
        {1, NAN, 2},
        {-INFINITY, -INFINITY, -INFINITY},
        {1, INFINITY, 2},
    };
    rows_case c = rows_make(&on, (rows_spec){LOG_SOFTMAX, 3, 3, ISB_F32, .y_element = ISB_F32}, 5);
    memcpy(c.x, logits, sizeof logits);
    float *y = rows_run(&on, &c, 0, c.n_rows, ROWS_PLAIN);
    assert_true(y[0] == (float)-M_LN2 && y[1] == -INFINITY && y[2] == y[0]);
    assert_true(y[3] == 0 && y[4] == -INFINITY && y[5] == -3e38F + 1e30F);
    for (int i = 6; i < 15; i++)
        assert_true(isnan(y[i]));
    free(y);
    rows_free(&c);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_kernel_matches_float64),
        cmocka_unit_test(log_softmax_takes_huge_and_infinite_logits),
    };
    return cmocka_run_group_tests(tests, set_up, tear_down);
}
