/* Finding drafts, and choosing among them on a made-up clock. */
#include "support/test.h"

#include "base/memory.h"
#include "engine/drafts/choice.h"

#include <math.h>

enum {
    MAX_SEQS = 8,
    N_STEPS = 2000,
};

static isb_drafts look_up(const int32_t *text, size_t n_tokens)
{
    isb_lookup lookup;
    isb_drafts found;
    isb_lookup_init(&lookup, NULL);
    for (size_t n = 2; n <= n_tokens; n++)
        isb_lookup_follow(&lookup, (isb_token_list){text, n}, 1);
    isb_lookup_draft(&lookup, 5, 0, &found);
    isb_lookup_release(&lookup);
    return found;
}

static void the_longest_match_is_continued(void **state)
{
    (void)state;
    static int32_t text[1000] = {1, 2, 3, 4, 5, 6, 7, 8, 9, 2, 3, 0};
    for (int32_t i = 12; i < 997; i++)
        text[i] = i;
    assert_int_equal(look_up(text, 997).n_tokens, 0);
    memcpy(text + 997, text, 3 * sizeof *text);
    isb_drafts found = look_up(text, 1000);
    assert_int_equal(found.n_tokens, 5);
    assert_memory_equal(found.tokens, text + 3, 5 * sizeof *text);
}

static void a_loop_goes_round_again(void **state)
{
    (void)state;
    isb_drafts found = look_up((const int32_t[]){9, 1, 2, 1}, 4);
    assert_memory_equal(found.tokens, ((const int32_t[]){2, 1, 2, 1, 2}), 5 * sizeof(int32_t));
}

static void chances_follow_experience(void **state)
{
    (void)state;
    int32_t text[101];
    for (int32_t i = 0; i < 101; i++)
        text[i] = i % 2 ? i : 0;
    assert_true(look_up(text, 101).chances[0] < look_up(text, 3).chances[0] / 4);
}

typedef struct machine {
    int32_t n_seqs, n_lucky; /* only the lucky have drafts */
    float odds;
    float fixed_cost, row_cost; /* what drafts add to a step */
    float patience;
} machine;

/* Tokens a second, against plain steps. */
static float simulate(machine given)
{
    isb_costs costs;
    isb_costs_init(&costs, &(isb_model_info){.step_weight_bytes = 1}, NULL, 160, 0);
    isb_offer offers[MAX_SEQS] = {0};
    for (int32_t seq = 0; seq < given.n_seqs; seq++) {
        offers[seq].patience = given.patience;
        offers[seq].drafts.n_tokens = seq < given.n_lucky ? ISB_MAX_DRAFTS : 0;
        for (int32_t i = 0; i < ISB_MAX_DRAFTS; i++)
            offers[seq].drafts.chances[i] = powf(given.odds, (float)i + 1);
    }
    float n_tokens = 0;
    float seconds = 0;
    for (int32_t step = 0; step < N_STEPS; step++) {
        isb_bidding bidding = {offers, .shape = {given.n_seqs, given.n_seqs, 0},
                               .n_spare_rows = isb_costs_need_plain_step(&costs) ? 0 : 64};
        int32_t n_drafts = isb_choose_drafts(&costs, bidding).n_drafts;
        float taken = n_drafts ? 1 + given.fixed_cost + given.row_cost * (float)n_drafts : 1;
        bidding.shape.n_rows += n_drafts;
        isb_costs_time_step(&costs, bidding.shape, taken * (step % 37 == 5 ? 10 : 1));
        seconds += taken;
        n_tokens += (float)given.n_seqs;
        for (int32_t seq = 0; seq < given.n_seqs; seq++)
            for (int32_t i = 0; i < offers[seq].n_chosen; i++)
                n_tokens += offers[seq].drafts.chances[i];
    }
    return n_tokens / (float)given.n_seqs / seconds;
}

static void cheap_rows_are_used(void **state)
{
    (void)state;
    assert_true(simulate((machine){1, 1, 0.9F, 0.05F, 0.001F, 0}) > 7);
    /* Far dearer than the roofline says. Taking every draft would give 1.48. */
    assert_true(simulate((machine){1, 1, 0.9F, 0, 0.3F, 0}) > 1.6F);
}

static void drafts_stand_aside_where_the_clock_says_that_they_lose(void **state)
{
    (void)state;
    static const machine dear[] = {
        {1, 1, 0.3F, 0, 0.5F, 0}, {1, 1, 0.3F, 0.6F, 0, 0}, {8, 8, 0.5F, 0, 0.125F, 0}};
    for (size_t i = 0; i < ISB_COUNT(dear); i++)
        assert_true(simulate(dear[i]) > 0.97F);
}

static void one_sequences_drafts_hold_up_no_other_that_lacks_patience(void **state)
{
    (void)state;
    assert_true(simulate((machine){8, 1, 0.9F, 0.05F, 0.001F, INFINITY}) > 1.5F);
    assert_true(simulate((machine){8, 1, 0.9F, 0.05F, 0.001F, 0}) == 1);
}

/* On an H100, four drafts take 1.45 and 1.07 plain steps at these shapes. */
static void small_models_expect_dearer_drafts_before_any_is_timed(void **state)
{
    (void)state;
    const isb_model_info small = {.n_layers = 56, .step_weight_bytes = 1192000000};
    const isb_model_info large = {.n_layers = 64, .step_weight_bytes = 15010000000};
    isb_costs costs;
    isb_costs_init(&costs, &small, NULL, 160, 16 << 20);
    assert_float_equal(isb_step_cost(&costs, (isb_step_shape){1, 5, 0}), 1.45, 0.05);
    isb_costs_init(&costs, &large, NULL, 160, 16 << 20);
    assert_float_equal(isb_step_cost(&costs, (isb_step_shape){1, 5, 0}), 1.07, 0.02);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_longest_match_is_continued),
        cmocka_unit_test(a_loop_goes_round_again),
        cmocka_unit_test(chances_follow_experience),
        cmocka_unit_test(cheap_rows_are_used),
        cmocka_unit_test(small_models_expect_dearer_drafts_before_any_is_timed),
        cmocka_unit_test(drafts_stand_aside_where_the_clock_says_that_they_lose),
        cmocka_unit_test(one_sequences_drafts_hold_up_no_other_that_lacks_patience),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
