/* The CPU's default cache, on a system whose free memory the test decides. */
#include "support/engines.h"

#include "base/memory.h"
#include "model/model.h"

#include <unistd.h>

enum {
    N_REQUESTS = 8,
    PROMPT_TOKENS = 100,
    /* The engine asks the system again after this long. */
    PAST_A_LOOK_US = 120000,
};

static isb_model *model;
static const isb_backend *real;
static isb_backend watched;
static uint64_t n_writable_bytes, n_discarded_bytes;
static int32_t prompt[MODEL_CONTEXT];
static outcome got[N_REQUESTS], alone;

static uint64_t writable_bytes(const isb_device *device)
{
    (void)device;
    return n_writable_bytes;
}

static void discard(void *memory, size_t n_bytes)
{
    n_discarded_bytes += n_bytes;
    real->discard(memory, n_bytes);
}

static uint64_t bytes_for(uint64_t n_tokens, uint64_t n_sequences)
{
    return n_tokens * model->info.cache_bytes_per_token +
           n_sequences * model->info.state_bytes_per_sequence;
}

static isb_engine *start(const char *family, uint64_t n_free_tokens, uint64_t n_free_states)
{
    if (models_run_on_gpu())
        skip();
    uint64_t stream = 5;
    random_tokens(&stream, prompt, MODEL_CONTEXT);
    model = open_random_model(family, "bf16", NULL, NULL);
    real = model->device->ops;
    watched = *real;
    watched.writable_bytes = writable_bytes;
    watched.discard = discard;
    model->device->ops = &watched;
    n_writable_bytes = bytes_for(n_free_tokens, n_free_states);
    n_discarded_bytes = 0;
    isb_engine_options options = {.size = sizeof options, .threads = 1, .poison = true};
    isb_engine *engine = NULL;
    assert_ok(isb_engine_create(model, &options, &engine, &err));
    return engine;
}

/* The last goes on after the others have ended. */
static isb_request request_of(size_t index)
{
    return plain_request(model, prompt + index, PROMPT_TOKENS, index == N_REQUESTS - 1 ? 20 : 4);
}

/* Returns the most sequences that ran at once. */
static uint64_t run_all(isb_engine *engine)
{
    uint64_t most = 0;
    for (size_t i = 0; i < N_REQUESTS; i++)
        submit(engine, request_of(i), &got[i]);
    while (isb_engine_busy(engine)) {
        step(engine);
        most = ISB_MAX(most, isb_engine_describe(engine)->n_running);
    }
    for (size_t i = 0; i < N_REQUESTS; i++) {
        run_alone(model, request_of(i), &alone);
        assert_same_outcome(&got[i], &alone, i);
    }
    return most;
}

static void finish(isb_engine *engine)
{
    isb_engine_destroy(engine);
    isb_model_destroy(model);
}

static void idle_pages_go_back_and_the_kept_ones_still_serve(void **state)
{
    (void)state;
    isb_engine *engine = start("llama", 2560, 0);
    assert_int_equal(run_all(engine), N_REQUESTS);
    assert_true(n_discarded_bytes > 0);
    assert_in_range(isb_engine_describe(engine)->cache_tokens_held, 96, (2560 + 1024) / 8);
    submit(engine, request_of(N_REQUESTS - 1), &got[0]);
    drain(engine);
    assert_int_equal(got[0].n_cached_tokens, 96);
    assert_same_outcome(&got[0], &alone, 0);
    finish(engine);
}

static void idle_states_go_back(void **state)
{
    (void)state;
    isb_engine *engine = start("mamba2", 0, 100);
    assert_int_equal(run_all(engine), N_REQUESTS);
    assert_int_equal(n_discarded_bytes, bytes_for(0, N_REQUESTS - 1));
    finish(engine);
}

static void the_cache_does_not_grow_into_memory_that_others_have_taken(void **state)
{
    isb_engine *engine = start(*state, 8192, 100);
    n_writable_bytes /= 10;
    assert_int_equal(run_all(engine), 1);
    n_writable_bytes *= 10;
    usleep(PAST_A_LOOK_US);
    assert_int_equal(run_all(engine), N_REQUESTS);
    finish(engine);
}

static void what_free_memory_cannot_hold_fails_alone(void **state)
{
    (void)state;
    isb_engine *engine = start("llama", 256, 0);
    submit(engine, plain_request(model, prompt, 900, 1), &got[0]);
    submit(engine, request_of(0), &got[1]);
    drain(engine);
    assert_int_equal(got[0].error.status, ISB_NO_MEMORY);
    assert_non_null(strstr(got[0].error.message, "900 tokens"));
    assert_int_equal(got[1].finish, ISB_LENGTH);
    finish(engine);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(idle_pages_go_back_and_the_kept_ones_still_serve),
        cmocka_unit_test(idle_states_go_back),
        cmocka_unit_test_prestate(the_cache_does_not_grow_into_memory_that_others_have_taken,
                                  "llama"),
        cmocka_unit_test_prestate(the_cache_does_not_grow_into_memory_that_others_have_taken,
                                  "mamba2"),
        cmocka_unit_test(what_free_memory_cannot_hold_fails_alone),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
