/* Recurrent state in the engine: reused slots and snapshots. */
#include "support/engines.h"

#include "base/memory.h"

static int32_t prompt[MODEL_CONTEXT];
static outcome got[4];

static int open_model(void **state)
{
    uint64_t stream = 3;
    random_tokens(&stream, prompt, MODEL_CONTEXT);
    *state = open_random_model(*state, "bf16", NULL, NULL);
    return 0;
}

static void a_reused_slot_starts_from_zero(void **state)
{
    isb_engine *engine =
        create_engine(*state, (isb_engine_options){.max_batch = 1, .no_prefix_cache = true});
    assert_int_equal(isb_engine_describe(engine)->state_slots, 1);
    submit(engine, plain_request(*state, prompt, 50, 4), &got[0]);
    submit(engine, plain_request(*state, prompt + 60, 1, 4), &got[1]);
    drain(engine);
    assert_as_alone(*state, &got[1]);
    isb_engine_destroy(engine);
}

static void short_extensions_leave_their_snapshot_as_it_was(void **state)
{
    static const size_t lengths[] = {129, 129, 130, 138};
    isb_engine *engine = create_engine(*state, (isb_engine_options){.poison = true});
    for (size_t i = 0; i < ISB_COUNT(lengths); i++) {
        submit(engine, plain_request(*state, prompt, lengths[i], 40), &got[i]);
        drain(engine);
        assert_int_equal(got[i].n_cached_tokens, i ? 128 : 0);
        assert_as_alone(*state, &got[i]);
    }
    assert_int_equal(isb_engine_describe(engine)->n_snapshots_taken, 1);
    isb_engine_destroy(engine);
}

static void prompts_that_part_share_a_snapshot_from_the_third_on(void **state)
{
    isb_engine *engine =
        create_engine(*state, (isb_engine_options){.max_step_tokens = 2048, .poison = true});
    for (size_t i = 0; i < ISB_COUNT(got); i++) {
        prompt[140] = (int32_t)i;
        submit(engine, plain_request(*state, prompt, 300, 3), &got[i]);
    }
    drain(engine);
    for (size_t i = 0; i < ISB_COUNT(got); i++) {
        assert_int_equal(got[i].n_cached_tokens, i < 2 ? 0 : 128);
        assert_as_alone(*state, &got[i]);
    }
    isb_engine_destroy(engine);
}

static void pure_mamba2_keeps_nothing_per_token(void **state)
{
    const isb_model_info *info = isb_model_describe(*state);
    assert_int_equal(info->cache_bytes_per_token, 0);
    assert_true(info->state_bytes_per_sequence > 0);
}

#define test_on(test, family) \
    cmocka_unit_test_prestate_setup_teardown(test, open_model, close_model, family)

int main(void)
{
    const struct CMUnitTest tests[] = {
        test_on(a_reused_slot_starts_from_zero, "mamba2"),
        test_on(short_extensions_leave_their_snapshot_as_it_was, "mamba2"),
        test_on(short_extensions_leave_their_snapshot_as_it_was, "nemotron_h"),
        test_on(prompts_that_part_share_a_snapshot_from_the_third_on, "mamba2"),
        test_on(prompts_that_part_share_a_snapshot_from_the_third_on, "nemotron_h"),
        test_on(pure_mamba2_keeps_nothing_per_token, "mamba2"),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
