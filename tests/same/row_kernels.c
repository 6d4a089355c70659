/* What may not change a bit of the matrix product, RMSNorm and log-softmax of ops.h. */
#include "support/ops_test.h"
#include "support/rows_case.h"

#include <stdlib.h>

static void expect_rows(const rows_case *c, const float *whole, int32_t first, int32_t n_rows,
                        rows_layout layout)
{
    size_t width = (size_t)c->spec.n_outputs;
    float *actual = rows_run(&on, c, first, n_rows, layout);
    bool same = same_bits(whole + first * width, actual, (size_t)n_rows, width);
    free(actual);
    if (!same) {
        rows_describe(c);
        fail_msg("%d rows from row %d differ in layout %d", n_rows, first, layout);
    }
}

static void a_row_has_the_same_bits_in_any_batch(void **state)
{
    (void)state;
    static const int32_t counts[] = {0, 1, 2, 9, 37, 130, 700};
    for (int index = 0; index < rows_count_specs(); index++) {
        rows_case c = rows_make(&on, rows_spec_at(index), rig_is_cpu() ? 40 : 1100);
        float *whole = rows_run(&on, &c, 0, c.n_rows, ROWS_PLAIN);
        for (size_t i = 0; i < ISB_COUNT(counts) && counts[i] < c.n_rows; i++)
            for (rows_layout layout = ROWS_PLAIN; layout <= ROWS_INDEXED; layout++)
                expect_rows(&c, whole, (c.n_rows - counts[i]) / (int32_t)(1 + layout), counts[i],
                            layout);
        expect_rows(&c, whole, 0, c.n_rows, ROWS_INDEXED);
        free(whole);
        rows_free(&c);
    }
}

static void log_softmax_gives_the_samplers_log_probabilities(void **state)
{
    (void)state;
    enum {
        VOCAB = 9001
    };
    rows_case c =
        rows_make(&on, (rows_spec){LOG_SOFTMAX, VOCAB, VOCAB, ISB_F32, .y_element = ISB_F32}, 1);
    float *y = rows_run(&on, &c, 0, 1, ROWS_PLAIN);
    isb_runner *runner = rig_runner(&on.rig, (isb_runner_limits){.vocab_size = VOCAB});
    isb_sample_row row = {.forced_token = -1, .top_p = 1, .n_top = ISB_MAX_TOP_LOGPROBS};
    isb_token_value chosen;
    isb_token_value top[ISB_MAX_TOP_LOGPROBS];
    isb_sampling sampling = {rig_copy(&on.rig, c.x, VOCAB), 1, &row, NULL, 0, &chosen, top};
    on.rig.ops->sample(runner, &sampling);
    assert_ok(on.rig.ops->collect(runner, &sampling, &err));
    for (int i = 0; i < ISB_MAX_TOP_LOGPROBS; i++)
        assert_true(same_bits(&top[i].value, &y[top[i].token], 1, 1));
    on.rig.ops->runner_destroy(runner);
    free(y);
    rows_free(&c);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_row_has_the_same_bits_in_any_batch),
        cmocka_unit_test(log_softmax_gives_the_samplers_log_probabilities),
    };
    return cmocka_run_group_tests(tests, set_up, tear_down);
}
