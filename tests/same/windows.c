/* Sliding windows in the engine: the pages that they give up, and the prefixes that still hit. */
#include "support/engines.h"

#include "base/memory.h"

enum {
    WINDOW = 70, /* as in engines.c */
    STEP_TOKENS = 40,
};

static int32_t prompt[MODEL_CONTEXT];
static outcome got[6];

static int open_model(void **state)
{
    uint64_t stream = 3;
    random_tokens(&stream, prompt, MODEL_CONTEXT);
    *state = open_random_model(*state, "bf16", NULL, NULL);
    return 0;
}

static void a_sequence_holds_one_window_and_its_chunk(void **state)
{
    for (int caches = 0; caches < 2; caches++) {
        /* The default cache, which create_engine would replace. */
        isb_engine_options options = {.size = sizeof options,
                                      .threads = 1,
                                      .max_step_tokens = STEP_TOKENS,
                                      .no_prefix_cache = !caches,
                                      .max_cache_bytes = 1 << 26,
                                      .poison = true};
        isb_engine *engine = NULL;
        assert_ok(isb_engine_create(*state, &options, &engine, &err));
        const isb_engine_stats *stats = isb_engine_describe(engine);
        /* The prefix cache keeps the window before the prompt's end. A GPU's keeps all it can. */
        uint64_t most = (uint64_t)(1 + caches) * (WINDOW + STEP_TOKENS + 2 * stats->page_tokens);
        submit(engine, plain_request(*state, prompt, 700, 150), &got[0]);
        while (isb_engine_busy(engine) && !(caches && models_run_on_gpu())) {
            step(engine);
            assert_in_range(isb_engine_describe(engine)->window_tokens_held, 0, most);
        }
        drain(engine);
        isb_engine_destroy(engine);
    }
    assert_as_alone(*state, &got[0]);
}

/* With one sequence to a batch, the pool holds few windows. */
static isb_engine *create_small_engine(const isb_model *model)
{
    return create_engine(
        model,
        (isb_engine_options){.max_batch = 1, .max_step_tokens = STEP_TOKENS, .poison = true});
}

static size_t count_cached(const isb_model *model, isb_engine *engine, size_t n_prompt_tokens)
{
    submit(engine, plain_request(model, prompt, n_prompt_tokens, 3), &got[0]);
    drain(engine);
    assert_as_alone(model, &got[0]);
    return got[0].n_cached_tokens;
}

static void a_prompt_hits_after_a_long_answer(void **state)
{
    isb_engine *engine = create_small_engine(*state);
    submit(engine, plain_request(*state, prompt, 330, 400), &got[0]);
    drain(engine);
    assert_int_equal(count_cached(*state, engine, 330), 320);
    isb_engine_destroy(engine);
}

static void a_prefix_whose_window_is_gone_hits_from_its_third_use(void **state)
{
    isb_engine *engine = create_small_engine(*state);
    for (int32_t i = 0; i < 3; i++) {
        prompt[330] = i;
        size_t n_cached = count_cached(*state, engine, 900);
        assert_in_range(n_cached, i < 2 ? 0 : 320, i < 2 ? 319 : 320);
    }
    isb_engine_destroy(engine);
}

static void sequences_take_turns_when_only_the_windows_pool_is_short(void **state)
{
    const isb_model_info *info = isb_model_describe(*state);
    /* Enough for three or four pages of a GPU's, and more than that many in the other pool. */
    int64_t n_bytes =
        256 * (int64_t)ISB_MIN(2 * info->window_bytes_per_token, info->cache_bytes_per_token);
    for (uint64_t n_groups = 1; n_groups <= 3; n_groups += 2) {
        isb_engine_options options = {
            .size = sizeof options, .threads = 1, .max_cache_bytes = n_bytes, .poison = true};
        isb_engine *engine = NULL;
        assert_ok(isb_engine_create(*state, &options, &engine, &err));
        for (size_t i = 0; i < ISB_COUNT(got); i++) {
            isb_request request = plain_request(*state, prompt + 100 * (i / 2), 10 + 30 * i, 80);
            request.group = i % n_groups;
            submit(engine, request, &got[i]);
        }
        drain(engine);
        assert_true(isb_engine_describe(engine)->n_preemptions > 0);
        isb_engine_destroy(engine);
        for (size_t i = 0; i < ISB_COUNT(got); i++)
            assert_as_alone(*state, &got[i]);
    }
}

#define test_on(test, family) \
    cmocka_unit_test_prestate_setup_teardown(test, open_model, close_model, family)

int main(void)
{
    const struct CMUnitTest tests[] = {
        test_on(a_sequence_holds_one_window_and_its_chunk, "gemma2"),
        test_on(a_prompt_hits_after_a_long_answer, "gemma2"),
        test_on(a_prefix_whose_window_is_gone_hits_from_its_third_use, "gemma2"),
        test_on(sequences_take_turns_when_only_the_windows_pool_is_short, "gemma2"),
        test_on(sequences_take_turns_when_only_the_windows_pool_is_short, "mistral"),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
