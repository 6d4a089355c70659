/* The attention of ops.h against float64. */
#include "support/ops_test.h"
#include "support/planned_case.h"

#include <math.h>
#include <stdlib.h>

/* Values are up to 2 in size. Rounding the weights moves an output by up to 2 * 2^-8 in bf16, and
 * rounding it by another 2^-8; the log-sum-exp moves by up to 2^-8 / ln 2. f16 has 3 more bits. */
static const struct {
    double output, rms, lse;
} tolerances[] = {
    [ISB_BF16] = {1.2e-2, 2e-3, 6e-3},
    [ISB_F16] = {1.5e-3, 2.5e-4, 8e-4},
    [ISB_F32] = {1e-5, 1e-6, 1e-5},
};

/* Scores here are small enough to need no maximum. */
static void attend(const planned_case *c, int32_t seq, int32_t query, int32_t head, double *row)
{
    planned_heads heads = c->spec.heads;
    const float *q =
        c->q + ((ptrdiff_t)(c->first_query[seq] + query) * heads.n_qo + head) * heads.qk;
    double scale = c->spec.scale ? c->spec.scale : 1 / sqrt(heads.qk);
    double total = 0;
    memset(row, 0, planned_columns(c) * sizeof *row);
    for (int32_t key = 0; key < c->spec.n_keys[seq]; key++) {
        if (!planned_sees(c, seq, query, key))
            continue;
        ptrdiff_t at =
            (ptrdiff_t)(c->first_key[seq] + key) * heads.n_kv + head / (heads.n_qo / heads.n_kv);
        double score = 0;
        for (ptrdiff_t i = 0; i < heads.qk; i++)
            score += (double)q[i] * c->k[at * heads.qk + i];
        score *= scale;
        double weight =
            exp(c->spec.soft_cap ? c->spec.soft_cap * tanh(score / c->spec.soft_cap) : score);
        total += weight;
        for (ptrdiff_t i = 0; i < heads.vo; i++)
            row[i] += weight * c->v[at * heads.vo + i];
    }
    for (ptrdiff_t i = 0; total > 0 && i < heads.vo; i++)
        row[i] /= total;
    row[heads.vo] = log2(total);
}

/* Returns the sum of the outputs' squared errors. */
static double check_row(const planned_case *c, planned_layout layout, size_t row,
                        const double *expected, const float *actual)
{
    size_t width = (size_t)c->spec.heads.vo;
    double squares = 0;
    for (size_t i = 0; i <= width; i++) {
        double error = actual[i] == expected[i] ? 0 : fabs(actual[i] - expected[i]);
        double tolerance = isinf(expected[width]) ? 0
                           : i < width            ? tolerances[c->spec.element].output
                                                  : tolerances[c->spec.element].lse;
        if (!(error <= tolerance)) {
            planned_describe(c, layout);
            fail_msg("row %zu, column %zu: %g, not %g", row, i, actual[i], expected[i]);
        }
        squares += i < width ? error * error : 0;
    }
    return squares;
}

/* Checks each sequence's last row, and every `step`th before it. */
static void check(planned_spec spec, planned_layout layout, int32_t step)
{
    planned_case c = planned_make(spec);
    float *result = planned_run(&on, &c, layout);
    double *expected = host_array(planned_columns(&c), sizeof *expected);
    int32_t n_heads = spec.heads.n_qo;
    double squares = 0;
    double n_checked = 0;
    for (int32_t seq = 0; seq < spec.n_seqs; seq++) {
        for (int32_t i = spec.n_queries[seq] * n_heads - 1; i >= 0; i -= step) {
            size_t row = (size_t)c.first_query[seq] * n_heads + i;
            attend(&c, seq, i / n_heads, i % n_heads, expected);
            squares += check_row(&c, layout, row, expected, result + row * planned_columns(&c));
            n_checked += spec.heads.vo;
        }
    }
    if (n_checked > 100 && sqrt(squares / n_checked) > tolerances[spec.element].rms) {
        planned_describe(&c, layout);
        fail_msg("the root mean square error is %g", sqrt(squares / n_checked));
    }
    free(expected);
    free(result);
    planned_free(&c);
}

/* tests/same shows that smaller batches, and these with a mask, have the same bits. */
static void the_stale_mask_batches_match_float64(void **state)
{
    (void)state;
    for (int i = 0; i < planned_count_stale_mask_specs(); i++)
        check(planned_stale_mask_spec(i), (planned_layout){0}, rig_is_cpu() ? 5 : 1);
}

static void random_masks_and_lengths_match_float64(void **state)
{
    (void)state;
    uint64_t seed = 0;
    for (int heads = 0; heads < planned_count_heads(); heads++)
        for (int element = 0; element < ops_count_elements(); element++)
            for (int i = 0; i < (rig_is_cpu() ? 3 : 6); i++, seed++)
                check(
                    planned_draw(planned_heads_at(heads), element, rig_is_cpu() ? 330 : 900, seed),
                    (planned_layout){.page_tokens = seed % 5 < 2 ? 16 : 0, .n_padding = 1}, 3);
}

static void long_sequences_match_float64(void **state)
{
    (void)state;
    int32_t n_keys = rig_is_cpu() ? 1100 : 9000;
    for (int i = 0; i < planned_count_heads(); i++) {
        planned_spec spec = {
            planned_heads_at(i), i % ops_count_elements(), 2, {1, 20}, {n_keys, n_keys / 2},
            .causal = true};
        check(spec, (planned_layout){0}, 11);
        spec.window = n_keys / 3;
        check(spec, (planned_layout){.page_tokens = 16}, 11);
    }
}

/* A cap far above the scores must leave them as they are, and one far below must flatten them. */
static void extreme_soft_caps_match_float64(void **state)
{
    (void)state;
    planned_spec spec = {{2, 1, 64, 64}, ops_count_elements() - 1, 1, {9}, {70}, .soft_cap = 1e4F};
    check(spec, (planned_layout){0}, 1);
    spec.soft_cap = 0.01F;
    check(spec, (planned_layout){0}, 1);
}

static void the_widest_heads_match_float64(void **state)
{
    (void)state;
    if (!rig_is_cpu())
        skip();
    check((planned_spec){{2, 1, 32768, 32768}, ISB_F16, 1, {2}, {3}, .causal = true},
          (planned_layout){0}, 1);
}

static void queries_before_the_first_key_get_zeros(void **state)
{
    (void)state;
    planned_case c =
        planned_make((planned_spec){{1, 1, 64, 64}, ISB_BF16, 1, {5}, {3}, .causal = true});
    float *result = planned_run(&on, &c, (planned_layout){0});
    float nothing[65] = {[64] = -INFINITY};
    assert_true(same_bits(nothing, result, 1, 65) && same_bits(nothing, result + 65, 1, 65));
    assert_true(same_bits(c.v, result + 130, 1, 64));
    free(result);
    planned_free(&c);
}

static void very_negative_scores_give_the_mean_of_the_values(void **state)
{
    (void)state;
    for (int element = 0; element < ops_count_elements(); element++) {
        planned_case c =
            planned_make((planned_spec){{1, 1, 128, 128}, element, 1, {1}, {2}, .scale = 1});
        for (int i = 0; i < 128; i++) {
            c.q[i] = 32;
            c.k[i] = c.k[128 + i] = -32;
            c.v[i] = (float)i;
            c.v[128 + i] = 3;
        }
        float *result = planned_run(&on, &c, (planned_layout){0});
        for (int i = 0; i < 128; i++)
            assert_float_equal(result[i], (i + 3) / 2.0F, 0);
        assert_float_equal(result[128], -131072 / M_LN2 + 1, 0.05);
        free(result);
        planned_free(&c);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(queries_before_the_first_key_get_zeros),
        cmocka_unit_test(very_negative_scores_give_the_mean_of_the_values),
        cmocka_unit_test(the_stale_mask_batches_match_float64),
        cmocka_unit_test(random_masks_and_lengths_match_float64),
        cmocka_unit_test(long_sequences_match_float64),
        cmocka_unit_test(extreme_soft_caps_match_float64),
        cmocka_unit_test(the_widest_heads_match_float64),
    };
    return cmocka_run_group_tests(tests, set_up, tear_down);
}
