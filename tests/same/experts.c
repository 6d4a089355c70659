/* A row leaves an expert layer with the bits that it has alone. */
#include "support/experts_case.h"
#include "support/test.h"

#include <math.h>
#include <stdlib.h>

static void expect_same(test_rig *rig, const experts_case *c, const expert_stacks *stacks,
                        const float *expected, int32_t step_rows, int32_t n_padding)
{
    float *actual = experts_run(rig, c, stacks, step_rows, n_padding);
    if (!same_bits(expected, actual, (size_t)c->spec.n_rows, 2 * (size_t)c->spec.hidden))
        fail_msg("%s: %d experts, steps of %d rows and %d of padding", rig->device->name,
                 c->spec.router.n_experts, step_rows, n_padding);
    free(actual);
}

static void check_steps(test_rig *rig, experts_spec spec)
{
    if (!experts_fit(rig, spec))
        return;
    experts_case c = experts_make(spec);
    /* Most rows crowd into one expert, which has no limit. */
    for (ptrdiff_t row = 0; row < spec.n_rows; row++)
        c.logits[row * spec.router.n_experts + 1] += row % 8 ? 9.0F : 0;
    expert_stacks stacks = experts_load(rig, &c);
    float *alone = experts_run(rig, &c, &stacks, 1, 0);
    static const int32_t steps[][2] = {{7, 1}, {30, 2}, {61, 40}, {100, 0}};
    for (size_t i = 0; i < ISB_COUNT(steps); i++)
        expect_same(rig, &c, &stacks, alone, steps[i][0], steps[i][1]);
    expect_same(rig, &c, &stacks, alone, spec.n_rows, 3);
    free(alone);
    rig_rewind(rig, 0);
    experts_free(&c);
}

static void neighbours_and_padding_change_nothing(void **state)
{
    (void)state;
    static const experts_spec specs[] = {
        {{6, 2, 1, 3, 2, true, true, 2, false}, 230, 64, 64},
        {{40, 3, 0, 1, 1, false, true, 1, false}, 70, 45, 19},
    };
    for (int dtype = 0; dtype < rig_count_dtypes(); dtype++) {
        test_rig rig = rig_open(NULL, rig_dtype(dtype), 2 + dtype);
        for (size_t i = 0; i < ISB_COUNT(specs); i++)
            check_steps(&rig, specs[i]);
        rig_close(&rig);
    }
}

/* These reach every tile, and many to a block. */
static void real_sizes_change_nothing_on_a_gpu(void **state)
{
    (void)state;
    if (rig_is_cpu())
        skip();
    test_rig rig = rig_open(NULL, ISB_BF16, 0);
    check_steps(&rig, (experts_spec){{128, 8, 0, 1, 1, false, true, 1, false}, 1100, 2048, 768});
    check_steps(&rig, (experts_spec){{160, 6, 2, 8, 3, true, true, 2, false}, 300, 2624, 704});
    check_steps(&rig, (experts_spec){{3, 2, 1, 1, 1, true, true, 2, false}, 700, 320, 192});
    rig_close(&rig);
}

static void a_row_of_nan_spoils_no_other(void **state)
{
    (void)state;
    experts_case c =
        experts_make((experts_spec){{8, 3, 1, 4, 2, true, true, 2, false}, 12, 64, 64});
    size_t n_clean = 9;
    size_t row_values = 2 * (size_t)c.spec.hidden;
    test_rig rig = rig_open(NULL, ISB_BF16, 0);
    expert_stacks stacks = experts_load(&rig, &c);
    float *expected = experts_run(&rig, &c, &stacks, c.spec.n_rows, 0);
    c.residual[n_clean * (size_t)c.spec.hidden] = NAN;
    for (size_t i = 0; i < 8; i++) {
        c.logits[(n_clean + 1) * 8 + i] = i % 2 ? NAN : -NAN;
        c.logits[(n_clean + 2) * 8 + i] = -INFINITY;
    }
    float *actual = experts_run(&rig, &c, &stacks, c.spec.n_rows, 0);
    assert_true(same_bits(expected, actual, n_clean, row_values));
    assert_true(isnan(actual[n_clean * row_values + 1]) &&
                isnan(actual[(n_clean + 1) * row_values]));
    free(actual);
    free(expected);
    rig_close(&rig);
    experts_free(&c);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(neighbours_and_padding_change_nothing),
        cmocka_unit_test(real_sizes_change_nothing_on_a_gpu),
        cmocka_unit_test(a_row_of_nan_spoils_no_other),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
