/* The steps of an isb_mapping against float64. Whole models cannot tell the two GELUs apart. */
#include "support/rig.h"
#include "support/test.h"

#include <math.h>
#include <stdlib.h>

enum {
    N_ROWS = 3,
    N_GROUPS = 2,
    WIDTH = 1301,
    N_VALUES = N_ROWS * N_GROUPS * WIDTH,
};

typedef struct call {
    isb_runner *runner;
    isb_mapping mapping;
} call;

static void forward(void *context)
{
    call *own = context;
    own->runner->device->ops->map(own->runner, &own->mapping);
}

static double activate(isb_activation activation, double x)
{
    switch (activation) {
    case ISB_GELU_TANH:
        return x / 2 * (1 + tanh(sqrt(2 / M_PI) * (x + 0.044715 * x * x * x)));
    case ISB_GELU:
        return x / 2 * erfc(-x / sqrt(2));
    case ISB_SIGMOID:
        return 1 / (1 + exp(-x));
    default:
        return x;
    }
}

static double norm_value(const isb_mapping *mapping, const float *group, ptrdiff_t at)
{
    double mean = 0;
    double variance = 0;
    for (ptrdiff_t i = 0; mapping->norm == ISB_LAYER_NORM && i < WIDTH; i++)
        mean += (double)group[i] / WIDTH;
    for (ptrdiff_t i = 0; mapping->norm && i < WIDTH; i++)
        variance += (group[i] - mean) * (group[i] - mean) / WIDTH;
    return mapping->norm ? (group[at] - mean) / sqrt(variance + mapping->epsilon) : group[at];
}

static isb_operand copy_operand(test_rig *rig, const float *values)
{
    return (isb_operand){{rig_copy(rig, values, N_VALUES), (int64_t)N_GROUPS * WIDTH, WIDTH}, true};
}

/* With `has_all`, the mapping gets every operand and weight. */
static void check(isb_mapping mapping, bool has_all)
{
    uint64_t seed = 1;
    float *x = random_floats(&seed, N_VALUES, 1, 8);
    float *others = random_floats(&seed, 2 * (size_t)N_VALUES, 0, 1);
    const float *times = others;
    const float *plus = others + N_VALUES;
    test_rig rig = rig_open(NULL, ISB_BF16, 0);
    mapping.n_groups = N_GROUPS;
    mapping.width = WIDTH;
    mapping.x = mapping.output = copy_operand(&rig, x);
    if (has_all) {
        mapping.times = copy_operand(&rig, times);
        mapping.plus = copy_operand(&rig, plus);
        mapping.gains = rig_copy(&rig, plus + 1, WIDTH);
        mapping.bias = rig_copy(&rig, times + 1, WIDTH);
    }
    /* A GPU pads the step unless it has all the rows that its runner can take. */
    call own = {rig_runner(&rig, (isb_runner_limits){.max_rows = N_ROWS}), mapping};
    rig_step(own.runner, NULL, N_ROWS, 0, forward, &own);
    float *found = host_array(N_VALUES, sizeof *found);
    rig_read(own.runner, found, mapping.output.places.data, N_VALUES, sizeof *found);

    for (ptrdiff_t i = 0; i < N_VALUES; i++) {
        ptrdiff_t at = i % WIDTH;
        double y = norm_value(&mapping, x + i - at, at);
        y = has_all ? y * plus[at + 1] + times[at + 1] : y;
        y = activate(mapping.activation, mapping.scale != 0 ? y * mapping.scale : y);
        y = mapping.soft_cap != 0 ? mapping.soft_cap * tanh(y / mapping.soft_cap) : y;
        y = has_all ? y * times[i] + plus[i] : y;
        if (!(fabs(found[i] - y) < 1e-5))
            fail_msg("value %td, from %g: %.8g, not %.8g", i, x[i], found[i], y);
    }
    rig.ops->runner_destroy(own.runner);
    rig_close(&rig);
    free(found);
    free(others);
    free(x);
}

static void each_activation_matches_float64(void **state)
{
    (void)state;
    check((isb_mapping){.activation = ISB_GELU_TANH}, false);
    check((isb_mapping){.activation = ISB_GELU}, false);
    check((isb_mapping){.activation = ISB_SIGMOID}, false);
    check((isb_mapping){.soft_cap = 5}, false);
}

static void the_steps_come_in_their_order(void **state)
{
    (void)state;
    check((isb_mapping){.norm = ISB_RMS_NORM, .epsilon = 0.5F, .scale = 3}, false);
    check((isb_mapping){.norm = ISB_LAYER_NORM,
                        .epsilon = 0.5F,
                        .scale = 3,
                        .activation = ISB_GELU,
                        .soft_cap = 2},
          true);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_activation_matches_float64),
        cmocka_unit_test(the_steps_come_in_their_order),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
