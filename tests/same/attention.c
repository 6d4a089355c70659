/* A token's attention has the same bits however its sequence is scheduled. */
#include "support/attention_case.h"
#include "support/test.h"

#include <math.h>
#include <stdlib.h>

static const attention_spec specs[] = {
    {{2, 2, 64, 0, 0}, false, true, {257, 1, 64, 33}}, {{6, 2, 64, 0, 0}, true, true, {70, 300, 5}},
    {{4, 1, 128, 0, 0}, true, true, {270, 31}},        {{7, 1, 64, 0, 0}, false, false, {129, 65}},
    {{8, 1, 128, 0, 0}, false, true, {66, 2, 100}},    {{3, 1, 2, 0, 0}, true, true, {600, 5}},
    {{2, 1, 38, 0, 0}, true, true, {40, 290}},         {{131, 1, 6, 0, 0}, false, true, {40}},
    {{3, 1, 576, 512, 0}, true, true, {35, 2}},        {{3, 1, 43, 37, 0}, false, true, {270, 9}},
    {{2, 1, 256, 0, 0}, true, true, {130, 3}},         {{4, 2, 512, 0, 0}, true, true, {260, 3}},
};

static const attention_schedule alone = {.alone = true};

static void expect_same(test_rig *rig, const attention_case *c, const float *expected,
                        attention_schedule schedule)
{
    float *actual = attention_run(rig, c, schedule);
    if (!same_bits(expected, actual, (size_t)c->n_rows, c->output_width)) {
        attention_describe(rig, c->spec);
        fail_msg("chunks of %d, %d of padding, seed %d, %d threads", schedule.max_chunk,
                 schedule.n_padding, (int)schedule.seed, rig->threads);
    }
    free(actual);
}

static void check_schedules(test_rig *rig, attention_spec spec)
{
    static const attention_schedule schedules[] = {
        {.n_padding = 9, .poisoned = true},
        {.max_chunk = 1, .poisoned = true},
        {.max_chunk = 20, .n_padding = 3, .poisoned = true, .seed = 1},
        {.max_chunk = 300, .first_page = 5, .poisoned = true, .seed = 2},
    };
    if (rig_page_bytes(rig, spec.heads) == 0)
        return;
    attention_case c = attention_make(spec);
    float *expected = attention_run(rig, &c, alone);
    for (size_t i = 0; i < ISB_COUNT(schedules); i++)
        expect_same(rig, &c, expected, schedules[i]);
    free(expected);
    attention_free(&c);
}

static void neighbours_slicing_pages_and_nan_change_nothing(void **state)
{
    (void)state;
    for (int dtype = 0; dtype < rig_count_dtypes(); dtype++) {
        test_rig rig = rig_open(NULL, rig_dtype(dtype), 2);
        for (size_t i = 0; i < ISB_COUNT(specs); i++)
            check_schedules(&rig, specs[i]);
        rig_close(&rig);
    }
}

static void long_sequences_decode_as_they_prefill(void **state)
{
    (void)state;
    static const isb_heads heads[] = {{3, 1, 64, 0, 0},   {2, 2, 128, 0, 0},  {8, 2, 128, 0, 0},
                                      {7, 1, 128, 0, 0},  {16, 2, 64, 0, 0},  {16, 1, 576, 512, 0},
                                      {16, 2, 512, 0, 0}, {24, 2, 128, 0, 0}, {20, 1, 576, 512, 0}};
    test_rig rig = rig_open(NULL, ISB_BF16, 2);
    for (size_t i = 0; i < (rig_is_cpu() ? 1 : ISB_COUNT(heads)); i++)
        check_schedules(&rig, (attention_spec){heads[i], i % 2, true, {1570, 40, 513}});
    if (!rig_is_cpu()) { /* these heads' segments are longer, unless they say otherwise */
        check_schedules(&rig, (attention_spec){{8, 4, 256, 0, 0}, true, true, {4200, 40, 513}});
        check_schedules(&rig, (attention_spec){{8, 2, 256, 0, 512}, true, true, {1700, 40, 513}});
    }
    rig_close(&rig);
}

/* More segments than a GPU has multiprocessors. The last case has so many that its shorter
 * sequences are not split. Some sequences pass the end of a block or of a segment. */
static void many_sequences_decode_as_they_prefill(void **state)
{
    (void)state;
    if (rig_is_cpu())
        skip();
    static const isb_heads heads[] = {
        {32, 8, 128, 0, 0}, {72, 6, 128, 0, 0}, {16, 8, 256, 0, 512}, {64, 64, 64, 0, 0}};
    test_rig rig = rig_open(NULL, ISB_BF16, 0);
    for (size_t i = 0; i < ISB_COUNT(heads); i++) {
        attention_case c = attention_make(
            (attention_spec){heads[i], i % 2, true, {2600, 515, 130, 1027, 7, 600, 2050, 1700}});
        float *expected = attention_run(&rig, &c, alone);
        expect_same(&rig, &c, expected, (attention_schedule){.n_decoded = 6, .poisoned = true});
        free(expected);
        attention_free(&c);
    }
    rig_close(&rig);
}

static void huge_scores_decode_as_they_prefill(void **state)
{
    (void)state;
    test_rig rig = rig_open(NULL, ISB_BF16, 2);
    attention_case c = attention_make((attention_spec){{4, 1, 128, 0, 0}, false, false, {600}});
    /* A shared value makes scores large, in either sign, and leaves them close to each other. */
    for (size_t row = 0; row < (size_t)c.n_rows; row++)
        for (size_t head = 0; head < 5; head++)
            c.qkv[row * c.qkv_width + head * 128] = head % 2 ? -160 : 160;
    float *expected = attention_run(&rig, &c, alone);
    expect_same(&rig, &c, expected, (attention_schedule){.max_chunk = 1});
    free(expected);
    rig_close(&rig);
    attention_free(&c);
}

static void pages_past_4_gib_work_like_the_first(void **state)
{
    (void)state;
    attention_case c = attention_make((attention_spec){{8, 8, 128, 0, 0}, false, true, {40}});
    test_rig rig = rig_open(NULL, ISB_BF16, 0);
    float *expected = attention_run(&rig, &c, alone);
    int32_t first_page = 2097152 / rig.device->page_tokens + 1;
    expect_same(&rig, &c, expected, (attention_schedule){.first_page = first_page});
    expect_same(&rig, &c, expected, (attention_schedule){.first_page = first_page, .max_chunk = 1});
    free(expected);
    rig_close(&rig);
    attention_free(&c);
}

static void a_sequence_may_read_a_page_in_the_step_that_fills_it(void **state)
{
    (void)state;
    test_rig rig = rig_open(NULL, ISB_BF16, 2);
    int32_t n_shared = 2 * rig.device->page_tokens;
    attention_case c =
        attention_make((attention_spec){{4, 2, 64, 0, 0}, false, true, {n_shared, n_shared + 1}});
    size_t n_values = (size_t)n_shared * c.qkv_width;
    memcpy(c.qkv + n_values, c.qkv, n_values * sizeof *c.qkv);
    float *expected = attention_run(&rig, &c, alone);
    float *actual = attention_run(
        &rig, &c, (attention_schedule){.max_chunk = 1, .n_shared = n_shared, .poisoned = true});
    size_t last = (size_t)(c.n_rows - 1) * c.output_width;
    assert_true(same_bits(expected + last, actual + last, 1, c.output_width));
    free(actual);
    free(expected);
    rig_close(&rig);
    attention_free(&c);
}

static void threads_and_instruction_sets_change_nothing(void **state)
{
    (void)state;
    if (!rig_is_cpu())
        skip();
    static const int32_t thread_counts[] = {2, 3, 7, 16};
    for (size_t i = 0; i < 2 * ISB_COUNT(specs); i++) {
        attention_case c = attention_make(specs[i / 2]);
        test_rig rig = rig_open(NULL, rig_dtype(i % 2), 1);
        float *expected = attention_run(&rig, &c, alone);
        rig_close(&rig);
        for (size_t isa = 0; isb_cpu_isa(isa); isa++) {
            int32_t threads = thread_counts[(i + isa) % ISB_COUNT(thread_counts)];
            rig = rig_open(isb_cpu_isa(isa), rig_dtype(i % 2), threads);
            expect_same(&rig, &c, expected,
                        (attention_schedule){.max_chunk = 50, .poisoned = true, .seed = 1 + isa});
            rig_close(&rig);
        }
        free(expected);
        attention_free(&c);
    }
}

static void a_token_that_is_not_finite_spoils_no_earlier_one(void **state)
{
    (void)state;
    for (int variant = 0; variant < 8; variant++) {
        attention_case c = attention_make((attention_spec){{2, 1, 64, 0, 0}, false, true, {60}});
        test_rig rig = rig_open(NULL, rig_dtype(rig_is_cpu() ? variant % 2 : 0), 0);
        float *expected = attention_run(&rig, &c, alone);
        size_t spoiled = 44 + (size_t)variant / 2;
        for (size_t i = 0; i < c.qkv_width; i++)
            c.qkv[spoiled * c.qkv_width + i] = variant < 4 ? NAN : INFINITY;
        float *actual = attention_run(&rig, &c, alone);
        assert_true(same_bits(expected, actual, spoiled, c.output_width));
        assert_true(isnan(actual[(spoiled + 1) * c.output_width]));
        free(actual);
        free(expected);
        rig_close(&rig);
        attention_free(&c);
    }
}

static void a_latent_that_is_not_finite_spoils_no_earlier_token(void **state)
{
    (void)state;
    attention_case c = attention_make((attention_spec){{2, 1, 576, 512, 0}, true, true, {20}});
    size_t spoiled = 13;
    test_rig rig = rig_open(NULL, ISB_BF16, 0);
    float *expected = attention_run(&rig, &c, alone);
    c.latent_keys[spoiled * 576 + 300] = INFINITY;
    float *actual = attention_run(&rig, &c, alone);
    assert_true(same_bits(expected, actual, spoiled, c.output_width));
    assert_true(isnan(actual[(spoiled + 1) * c.output_width]));
    free(actual);
    free(expected);
    rig_close(&rig);
    attention_free(&c);
}

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(neighbours_slicing_pages_and_nan_change_nothing),
        cmocka_unit_test(long_sequences_decode_as_they_prefill),
        cmocka_unit_test(many_sequences_decode_as_they_prefill),
        cmocka_unit_test(huge_scores_decode_as_they_prefill),
        cmocka_unit_test(pages_past_4_gib_work_like_the_first),
        cmocka_unit_test(a_sequence_may_read_a_page_in_the_step_that_fills_it),
        cmocka_unit_test(threads_and_instruction_sets_change_nothing),
        cmocka_unit_test(a_token_that_is_not_finite_spoils_no_earlier_one),
        cmocka_unit_test(a_latent_that_is_not_finite_spoils_no_earlier_token),
    };
    if (argc > 1)
        cmocka_set_test_filter(argv[1]);
    return cmocka_run_group_tests(tests, NULL, NULL);
}
