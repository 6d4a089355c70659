#include "engine/penalties.h"
#include "support/test.h"

#include <stdlib.h>

/* Inserting each in its place would move terabytes, and outlast the test's time limit. */
static void two_million_biases_in_falling_order_are_sorted_and_added_up(void **state)
{
    (void)state;
    enum {
        N_TOKENS = 1 << 20
    };
    isb_token_value *biases = calloc((size_t)2 * N_TOKENS, sizeof *biases);
    isb_adjustment *adjustments = calloc(N_TOKENS, sizeof *adjustments);
    for (int32_t i = 0; i < 2 * N_TOKENS; i++)
        biases[i] = (isb_token_value){N_TOKENS - 1 - i % N_TOKENS, (float)(i % 7)};
    isb_request request = {
        .repetition_penalty = 1, .logit_bias = biases, .n_logit_bias = (size_t)2 * N_TOKENS};
    isb_penalties penalties;
    assert_int_equal(isb_penalties_init(&penalties, &request, 0, 1, N_TOKENS, N_TOKENS, NULL),
                     ISB_OK);
    assert_int_equal(penalties.n_tallies, N_TOKENS);
    isb_penalties_write(&penalties, adjustments);
    for (int32_t token = 0; token < N_TOKENS; token++) {
        int32_t first = N_TOKENS - 1 - token;
        assert_int_equal(adjustments[token].token, token);
        assert_true(adjustments[token].offset ==
                    biases[first].value + biases[first + N_TOKENS].value);
    }
    isb_penalties_release(&penalties);
    free(adjustments);
    free(biases);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(two_million_biases_in_falling_order_are_sorted_and_added_up)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
