/* An expert layer against float64. */
#include "support/experts_case.h"
#include "support/test.h"

#include <math.h>
#include <stdlib.h>

/* Outputs are about 1 in size, and a wrong expert moves them by about as much. */
#define F32_TOLERANCE 2e-5
#define BF16_TOLERANCE 4e-2

/* How many of the `n` values come before value `i`. */
static int32_t count_better(const double *values, int32_t n, int32_t i)
{
    int32_t count = 0;
    for (int32_t other = 0; other < n; other++)
        count += values[other] > values[i] || (values[other] == values[i] && other < i);
    return count;
}

/* Gives 0 to the experts that are not chosen. */
static void weigh(const experts_case *c, const float *logits, double *weights)
{
    const isb_router *router = &c->spec.router;
    int32_t n = router->n_experts;
    int32_t group_size = n / router->n_groups;
    double ranks[ISB_MAX_EXPERTS] = {0};
    double group_ranks[ISB_MAX_EXPERT_GROUPS] = {0};
    double total = 0;
    for (int32_t i = 0; i < n; i++)
        total += exp((double)logits[i]);
    for (int32_t i = 0; i < n; i++) {
        weights[i] =
            router->sigmoid ? 1 / (1 + exp(-(double)logits[i])) : exp((double)logits[i]) / total;
        ranks[i] = weights[i] + (c->bias ? c->bias[i] : 0);
    }
    for (int32_t i = 0; i < n; i++)
        if (count_better(ranks + (i - i % group_size), group_size, i % group_size) < 2)
            group_ranks[i / group_size] += ranks[i];
    for (int32_t i = 0; i < n; i++)
        if (count_better(group_ranks, router->n_groups, i / group_size) >= router->n_open_groups)
            ranks[i] = -INFINITY;
    total = 0;
    for (int32_t i = 0; i < n; i++)
        total += weights[i] *= count_better(ranks, n, i) < router->n_chosen;
    for (int32_t i = 0; i < n + router->n_shared; i++)
        weights[i] = i >= n ? 1 : weights[i] * router->scale / (router->normalizes ? total : 1);
}

static double multiply(const isb_matrix *stack, int32_t expert, int32_t row, const double *x)
{
    double sum = 0;
    for (int32_t k = 0; k < stack->shape.n_inputs; k++)
        sum += x[k] * experts_weight(stack, expert, row, k);
    return sum;
}

static void norm(const experts_case *c, const double *x, double *normed)
{
    double squares = 0;
    for (int32_t i = 0; i < c->spec.hidden; i++)
        squares += x[i] * x[i];
    for (int32_t i = 0; i < c->spec.hidden; i++)
        normed[i] = x[i] * c->gains[i] / sqrt(squares / c->spec.hidden + EXPERTS_EPSILON);
}

/* Fills [2][hidden], as experts_run does. */
static void compute_row(const experts_case *c, const expert_stacks *stacks, ptrdiff_t row,
                        double *x)
{
    const experts_spec *spec = &c->spec;
    double weights[ISB_MAX_STACKED] = {0};
    double *normed = x + spec->hidden;
    double *inner = host_array((size_t)spec->width, sizeof *inner);
    weigh(c, c->logits + row * spec->router.n_experts, weights);
    for (int32_t i = 0; i < spec->hidden; i++)
        x[i] = c->residual[row * spec->hidden + i];
    norm(c, x, normed);
    for (int32_t expert = 0; expert < spec->router.n_experts + spec->router.n_shared; expert++) {
        for (int32_t i = 0; weights[expert] > 0 && i < spec->width; i++) {
            double gate = multiply(&stacks->in, expert, i, normed);
            inner[i] =
                gate / (1 + exp(-gate)) * multiply(&stacks->in, expert, spec->width + i, normed);
        }
        for (int32_t i = 0; weights[expert] > 0 && i < spec->hidden; i++)
            x[i] += weights[expert] * multiply(&stacks->out, expert, i, inner);
    }
    norm(c, x, normed);
    free(inner);
}

static void check(test_rig *rig, experts_spec spec)
{
    experts_case c = experts_make(spec);
    /* In the first row all experts tie, and in the second there are ties at each of five levels. */
    for (int32_t i = 0; i < spec.router.n_experts; i++) {
        c.logits[i] = 0.5F;
        c.logits[spec.router.n_experts + i] = roundf(c.logits[spec.router.n_experts + i]);
        if (c.bias && spec.router.n_shared == 0)
            c.bias[i] = -1; /* equal, and below the 0 that could stand for a closed group */
    }
    expert_stacks stacks = experts_load(rig, &c);
    float *outputs = experts_run(rig, &c, &stacks, spec.n_rows, 1);
    double tolerance = rig->device->dtype == ISB_F32 ? F32_TOLERANCE : BF16_TOLERANCE;
    double *expected = host_array(2 * (size_t)spec.hidden, sizeof *expected);
    for (ptrdiff_t row = 0; row < spec.n_rows; row++) {
        compute_row(&c, &stacks, row, expected);
        const float *actual = outputs + row * 2 * spec.hidden;
        for (int32_t i = 0; i < 2 * spec.hidden; i++)
            if (!(fabs(actual[i] - expected[i]) <= tolerance))
                fail_msg("%d experts, row %td, column %d: %g, not %g", spec.router.n_experts, row,
                         i, actual[i], expected[i]);
    }
    free(expected);
    free(outputs);
    rig_rewind(rig, 0);
    experts_free(&c);
}

static void experts_match_float64(void **state)
{
    (void)state;
    static const experts_spec specs[] = {
        {{128, 8, 0, 1, 1, false, true, 1, false}, 6, 64, 64},
        {{5, 2, 0, 1, 1, false, false, 1, false}, 40, 128, 64},
        {{256, 8, 1, 8, 4, true, true, 2.5F, false}, 9, 64, 64},
        {{60, 9, 0, 12, 3, true, true, 2, false}, 12, 64, 64},
        {{4, 1, 2, 1, 1, true, false, 1.5F, false}, 2, 2112, 64},
        {{9, 6, 3, 3, 2, true, true, 1, false}, 15, 37, 21},
        {{1, 1, 0, 1, 1, false, true, 1, false}, 2, 5, 3},
    };
    for (int dtype = 0; dtype < rig_count_dtypes(); dtype++) {
        test_rig rig = rig_open(NULL, rig_dtype(dtype), 0);
        for (size_t i = 0; i < ISB_COUNT(specs); i++)
            if (experts_fit(&rig, specs[i]))
                check(&rig, specs[i]);
        rig_close(&rig);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(experts_match_float64)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
