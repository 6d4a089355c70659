/* A row's token and log-probabilities have the same bits however it is sampled. */
#include "support/sampler_case.h"
#include "support/test.h"

#include <math.h>
#include <stdlib.h>

static void each_row_equals_itself_alone(void **state)
{
    (void)state;
    static const int32_t sizes[][2] = {{40, 259}, {20, 50257}};
    test_rig rig = rig_open(NULL, ISB_BF16, 3);
    for (size_t size = 0; size < ISB_COUNT(sizes); size++) {
        sampler_case c = sampler_make_varied(sizes[size][0], sizes[size][1]);
        sampler_add_masks(&c);
        sampler_outcome *together = sampler_run(&rig, &c, 0, c.n_rows);
        for (int32_t i = 0; i < c.n_rows; i++) {
            sampler_outcome *alone = sampler_run(&rig, &c, i, 1);
            assert_memory_equal(&together[i], alone, sizeof *alone);
            free(alone);
        }
        free(together);
        sampler_free(&c);
    }
    rig_close(&rig);
}

static void scoring_gives_the_bits_that_sampling_reported(void **state)
{
    (void)state;
    sampler_case c = sampler_make_varied(60, 5003);
    for (int32_t i = 0; i < c.n_rows; i++)
        c.rows[i].processed = false;
    test_rig rig = rig_open(NULL, ISB_BF16, 0);
    sampler_outcome *sampled = sampler_run(&rig, &c, 0, c.n_rows);
    for (int32_t i = 0; i < c.n_rows; i++)
        c.rows[i].forced_token = sampled[i].chosen.token;
    sampler_outcome *scored = sampler_run(&rig, &c, 0, c.n_rows);
    assert_memory_equal(sampled, scored, (size_t)c.n_rows * sizeof *scored);
    free(scored);
    free(sampled);
    rig_close(&rig);
    sampler_free(&c);
}

static void scoring_as_sampled_gives_the_processed_bits(void **state)
{
    (void)state;
    sampler_case c = sampler_make_varied(120, 5003);
    for (int32_t i = 0; i < c.n_rows; i++) {
        c.rows[i].processed = true;
        c.rows[i].forced_token = -1;
        c.rows[i].n_top = ISB_MAX_TOP_LOGPROBS;
    }
    test_rig rig = rig_open(NULL, ISB_BF16, 0);
    sampler_outcome *sampled = sampler_run(&rig, &c, 0, c.n_rows);
    for (int32_t i = 0; i < c.n_rows; i++) {
        c.rows[i].scores_as_sampled = true;
        c.rows[i].forced_token = ISB_MAX(sampled[i].chosen.token, 0);
        c.rows[i].random = 0;
    }
    sampler_outcome *scored = sampler_run(&rig, &c, 0, c.n_rows);
    assert_memory_equal(sampled, scored, (size_t)c.n_rows * sizeof *scored);
    free(scored);

    /* Where the list of likeliest tokens ends early, it holds all that are kept. */
    for (int32_t i = 0; i < c.n_rows; i++)
        c.rows[i].forced_token = 17;
    scored = sampler_run(&rig, &c, 0, c.n_rows);
    int32_t n_dropped = 0;
    for (int32_t i = 0; i < c.n_rows; i++) {
        float expected = -INFINITY;
        for (int32_t rank = 0; rank < ISB_MAX_TOP_LOGPROBS; rank++)
            expected = sampled[i].top[rank].token == 17 ? sampled[i].top[rank].value : expected;
        if (sampled[i].chosen.token < 0 || sampled[i].top[ISB_MAX_TOP_LOGPROBS - 1].token >= 0)
            continue;
        if (isinf(expected) && !isb_row_filters(&c.rows[i])) {
            assert_true(scored[i].chosen.value <
                        -27.7F); /* its mass is below 2^-40 of the first's */
            continue;
        }
        assert_memory_equal(&scored[i].chosen.value, &expected, sizeof expected);
        n_dropped += isinf(expected) != 0;
    }
    assert_true(n_dropped > 10);
    free(scored);
    free(sampled);
    rig_close(&rig);
    sampler_free(&c);
}

static void a_mask_gives_the_bits_of_logits_at_minus_infinity(void **state)
{
    (void)state;
    sampler_case c = sampler_make_varied(90, 128259);
    sampler_add_masks(&c);
    for (int32_t i = 0; i < c.n_rows; i++) {
        c.rows[i].processed = true;
        c.rows[i].forced_token = -1;
    }
    test_rig rig = rig_open(NULL, ISB_BF16, 0);
    sampler_outcome *masked = sampler_run(&rig, &c, 0, c.n_rows);
    for (int32_t i = 0; i < c.n_rows; i++) {
        for (int32_t token = 0; c.rows[i].mask && token < c.vocab_size; token++)
            if (!(c.rows[i].mask[token / 32] >> token % 32 & 1))
                c.logits[(size_t)i * (size_t)c.vocab_size + (size_t)token] = -INFINITY;
        c.rows[i].mask = NULL;
    }
    sampler_outcome *lowered = sampler_run(&rig, &c, 0, c.n_rows);
    assert_memory_equal(masked, lowered, (size_t)c.n_rows * sizeof *masked);
    free(lowered);
    free(masked);
    rig_close(&rig);
    sampler_free(&c);
}

static void threads_and_instruction_sets_change_nothing(void **state)
{
    (void)state;
    if (!rig_is_cpu())
        skip();
    sampler_case c = sampler_make_varied(100, 5003);
    sampler_add_masks(&c);
    test_rig rig = rig_open(NULL, ISB_BF16, 1);
    sampler_outcome *expected = sampler_run(&rig, &c, 0, c.n_rows);
    rig_close(&rig);
    for (int32_t isa = 0; isb_cpu_isa((size_t)isa); isa++) {
        rig = rig_open(isb_cpu_isa((size_t)isa), ISB_BF16, 2 + 9 * isa);
        sampler_outcome *actual = sampler_run(&rig, &c, 0, c.n_rows);
        assert_memory_equal(expected, actual, (size_t)c.n_rows * sizeof *actual);
        free(actual);
        rig_close(&rig);
    }
    free(expected);
    sampler_free(&c);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_row_equals_itself_alone),
        cmocka_unit_test(scoring_gives_the_bits_that_sampling_reported),
        cmocka_unit_test(scoring_as_sampled_gives_the_processed_bits),
        cmocka_unit_test(a_mask_gives_the_bits_of_logits_at_minus_infinity),
        cmocka_unit_test(threads_and_instruction_sets_change_nothing),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
