/* Groups take turns, and salts keep caches apart. Waiting is counted in steps. */
#include "support/engines.h"

#include "base/memory.h"
#include "engine/preemption.h"
#include "model/model.h"

#include <stdlib.h>
#include <unistd.h>

static int32_t prompt[2 * MODEL_CONTEXT];
static outcome got, alone;

static int open_model(void **state)
{
    uint64_t stream = 3;
    random_tokens(&stream, prompt, ISB_COUNT(prompt));
    *state = open_random_model(*state, "bf16", NULL, NULL);
    return 0;
}

/* These tests count the scheduler's steps. Drafts would make that count depend on the clock, and a
 * GPU that runs ahead would add the step that it has begun. */
static isb_engine *create_plain(const isb_model *model, isb_engine_options options)
{
    options.speculate = ISB_SPECULATE_OFF;
    model->device->runs_ahead = false;
    return create_engine(model, options);
}

/* Each `start` gives another prompt. */
static isb_request request_of(const isb_model *model, uint64_t group, size_t start,
                              size_t n_prompt_tokens, int32_t max_tokens)
{
    isb_request request = plain_request(model, prompt + start, n_prompt_tokens, max_tokens);
    request.group = group;
    return request;
}

static uint64_t add(isb_engine *engine, isb_request request)
{
    uint64_t id = 0;
    assert_ok(isb_engine_submit(engine, &request, &id, &err));
    return id;
}

/* Steps until a request has a result, and says how many it took. */
static int steps_until(isb_engine *engine, uint64_t id)
{
    for (int n_steps = 1;; n_steps++) {
        assert_true(isb_engine_busy(engine));
        assert_ok(isb_engine_step(engine, &err));
        for (const isb_result *result; (result = isb_engine_next_result(engine));)
            if (result->id == id)
                return n_steps;
    }
}

static void run_steps(isb_engine *engine, int n_steps)
{
    while (n_steps-- > 0 && isb_engine_busy(engine))
        assert_ok(isb_engine_step(engine, &err));
}

static void a_short_request_starts_at_once_behind_any_load(void **state)
{
    static const struct {
        size_t n_requests, n_prompt_tokens;
        isb_engine_options limits;
    } loads[] = {
        {256, 5, {.max_batch = 8}},
        {256, 5, {.max_batch = 8, .no_prefix_cache = true}}, /* no slot is spare */
        {256, 5, {.max_batch = 1}},
        {1, 1000, {.max_step_tokens = 16}},
        {256, 60, {.cache_tokens = 512}},
        {1, 500, {.max_step_tokens = 16, .cache_tokens = 512}},
    };
    for (size_t i = 0; i < ISB_COUNT(loads); i++) {
        isb_engine *engine = create_plain(*state, loads[i].limits);
        for (size_t n = 0; n < loads[i].n_requests; n++)
            add(engine, request_of(*state, 0, n, loads[i].n_prompt_tokens, 500));
        run_steps(engine, 2);
        assert_in_range(steps_until(engine, add(engine, request_of(*state, 1, 0, 2, 2))), 1, 2);
        isb_engine_destroy(engine);
    }
}

static void taking_turns_at_a_full_batch_computes_nothing_twice(void **state)
{
    isb_engine *engine = create_plain(*state, (isb_engine_options){.max_batch = 4});
    uint64_t last = 0;
    for (uint64_t i = 0; i < 16; i++) {
        last = add(engine, request_of(*state, i / 14, i, 3, 20));
        run_steps(engine, i == 13);
    }
    /* The second group has two of the four places. */
    assert_int_equal(steps_until(engine, last), 1);
    for (int i = 1; i < 20; i++)
        assert_int_equal(steps_until(engine, last), 1);
    run_steps(engine, INT32_MAX);
    assert_int_equal(isb_engine_describe(engine)->n_computed_tokens, 16 * 22);
    isb_engine_destroy(engine);
}

static void two_long_prompts_share_the_tokens_of_a_step(void **state)
{
    isb_engine *engine =
        create_plain(*state, (isb_engine_options){.max_step_tokens = 64, .no_prefix_cache = true});
    add(engine, request_of(*state, 0, 0, 1000, 1));
    assert_int_equal(steps_until(engine, add(engine, request_of(*state, 1, 1, 320, 1))), 10);
    isb_engine_destroy(engine);
}

static void groups_that_do_not_fit_together_alternate_without_thrashing(void **state)
{
    isb_engine *engine =
        create_plain(*state, (isb_engine_options){.cache_tokens = 640, .no_prefix_cache = true});
    add(engine, request_of(*state, 0, 0, 100, 500));
    run_steps(engine, 260);
    uint64_t second = add(engine, request_of(*state, 1, 1, 330, 300));
    assert_in_range(steps_until(engine, second), ISB_TURN, ISB_TURN + 2);
    run_steps(engine, INT32_MAX);
    assert_in_range(isb_engine_describe(engine)->n_preemptions, 1, 2);
    isb_engine_destroy(engine);
}

static void a_stream_of_short_requests_does_not_starve_one_that_fills_the_cache(void **state)
{
    isb_engine *engine = create_plain(
        *state,
        (isb_engine_options){.max_step_tokens = 64, .cache_tokens = 512, .no_prefix_cache = true});
    isb_request request = request_of(*state, 0, 0, 490, 20);
    submit(engine, request, &got);
    for (uint64_t n_steps = 0; got.finish == ISB_UNFINISHED; n_steps++) {
        static outcome others[3 * ISB_TURN];
        assert_true(n_steps < ISB_COUNT(others));
        submit(engine, request_of(*state, 1 + n_steps, n_steps, 2, 3), &others[n_steps]);
        step(engine);
    }
    run_alone(*state, request, &alone);
    assert_same_outcome(&got, &alone, 0);
    isb_engine_destroy(engine);
}

static void groups_that_come_together_compute_a_shared_start_as_often_as_one_group(void **state)
{
    uint64_t n_computed[2];
    for (uint64_t apart = 0; apart < 2; apart++) {
        isb_engine *engine = create_plain(*state, (isb_engine_options){.max_step_tokens = 64});
        for (uint64_t i = 0; i < 8; i++)
            add(engine, request_of(*state, apart * i, 0, 330 + i, 1));
        run_steps(engine, INT32_MAX);
        n_computed[apart] = isb_engine_describe(engine)->n_computed_tokens;
        isb_engine_destroy(engine);
    }
    assert_int_equal(n_computed[1], n_computed[0]);
}

static void only_equal_salts_share_a_prefix(void **state)
{
    static const isb_string salts[] = {{NULL, 0}, {"a", 1}, {"a", 2}, {"b", 1}};
    isb_engine *engine = create_plain(*state, (isb_engine_options){.poison = true});
    isb_request request = request_of(*state, 0, 0, 130, 3);
    run_alone(*state, request, &alone);
    for (size_t i = 0; i < 2 * ISB_COUNT(salts); i++) {
        request.cache_salt = salts[i % ISB_COUNT(salts)];
        submit(engine, request, &got);
        drain(engine);
        assert_int_equal(got.n_cached_tokens, i < ISB_COUNT(salts) ? 0 : 128);
        assert_same_outcome(&got, &alone, i);
    }
    request.cache_salt = (isb_string){NULL, 1};
    assert_refused(isb_engine_submit(engine, &request, NULL, &err), ISB_INVALID, "cache_salt");
    isb_engine_destroy(engine);
}

/* A search of the queue for each would take minutes, and the alarm would end the test. */
static void cancelling_a_long_queue_is_not_quadratic(void **state)
{
    const uint64_t n_requests = 150000;
    isb_engine *engine = create_plain(*state, (isb_engine_options){0});
    alarm(30);
    for (uint64_t i = 0; i < n_requests; i++)
        add(engine, request_of(*state, i % 2 * i, 0, 1, 1));
    for (uint64_t id = n_requests; id > 0; id--)
        assert_true(isb_engine_cancel(engine, id));
    alarm(0);
    isb_engine_destroy(engine);
}

#define ON(family, test)                                             \
    {                                                                \
#test " (" family ")", test, open_model, close_model, family \
    }
#define ON_BOTH(test) ON("llama", test), ON("nemotron_h", test)

int main(void)
{
    const struct CMUnitTest tests[] = {
        ON_BOTH(a_short_request_starts_at_once_behind_any_load),
        ON_BOTH(taking_turns_at_a_full_batch_computes_nothing_twice),
        ON("llama", two_long_prompts_share_the_tokens_of_a_step),
        ON("llama", groups_that_do_not_fit_together_alternate_without_thrashing),
        ON("llama", a_stream_of_short_requests_does_not_starve_one_that_fills_the_cache),
        ON_BOTH(groups_that_come_together_compute_a_shared_start_as_often_as_one_group),
        ON_BOTH(only_equal_salts_share_a_prefix),
        ON("llama", cancelling_a_long_queue_is_not_quadratic),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
