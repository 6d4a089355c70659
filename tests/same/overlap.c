/* Steps that are launched before the last one's tokens are known, as on a GPU, against each request
 * run alone without that. */
#include "support/engines.h"

#include "base/memory.h"
#include "model/model.h"

#include <math.h>

enum {
    N_REQUESTS = 8,
    NEW_TOKENS = 16,
    MAX_PROMPT = 140,
};

static struct {
    int32_t prompts[N_REQUESTS][MAX_PROMPT];
    isb_request requests[N_REQUESTS];
    int32_t stop_token;
} work;
static outcome alone[N_REQUESTS], got[N_REQUESTS];

static int open_model(void **state)
{
    isb_model *model = *state = open_random_model(*state, "bf16", NULL, NULL);
    model->device->runs_ahead = true;
    return 0;
}

static void run_waiting(const isb_model *model, isb_request request, outcome *out)
{
    model->device->runs_ahead = false;
    run_alone(model, request, out);
    model->device->runs_ahead = true;
}

static isb_engine *create_plain(const isb_model *model, isb_engine_options options)
{
    options.speculate = ISB_SPECULATE_OFF;
    options.poison = true;
    return create_engine(model, options);
}

/* They end by length, at a stop token and by failing. Some share their start. */
static void make_requests(const isb_model *model)
{
    static const size_t lengths[N_REQUESTS] = {55, 1, 60, 63, 120, 125, 30, 4};
    static const isb_token_value ban = {3, -INFINITY};
    for (size_t i = 0; i < N_REQUESTS; i++) {
        uint64_t stream = i / 2;
        random_tokens(&stream, work.prompts[i], MAX_PROMPT);
        work.requests[i] = varied_request(model, work.prompts[i], lengths[i], NEW_TOKENS, i);
    }
    work.requests[1].frequency_penalty = 0.4F;
    work.requests[1].processed_logprobs = true;
    work.requests[3].max_tokens = 1;
    work.requests[6].score_from = 1;
    work.requests[6].max_tokens = 2;
    work.requests[7].logit_bias = &ban;
    work.requests[7].allowed_token_ids = &ban.token;
    work.requests[7].n_logit_bias = work.requests[7].n_allowed_token_ids = 1;
    run_waiting(model, work.requests[2], &alone[2]);
    work.stop_token = alone[2].token_ids[lengths[2] + 5];
    work.requests[2].stop_token_ids = &work.stop_token;
    work.requests[2].n_stop_token_ids = 1;
    for (size_t i = 0; i < N_REQUESTS; i++)
        run_waiting(model, work.requests[i], &alone[i]);
    assert_true(alone[2].finish == ISB_STOP && alone[7].finish == ISB_FAILED);
}

static void running_ahead_changes_nothing(void **state)
{
    static const isb_engine_options limits[] = {
        {.max_batch = 8, .cache_tokens = 192},
        {.max_batch = 3, .max_step_tokens = 23, .pad_to = 8},
    };
    make_requests(*state);
    uint64_t n_preemptions = 0;
    for (uint64_t seed = 0; seed < ISB_COUNT(limits); seed++) {
        isb_engine *engine = create_plain(*state, limits[seed]);
        uint64_t stream = seed;
        for (size_t turn = 0; turn < N_REQUESTS; turn++) {
            size_t i = (turn + 6) % N_REQUESTS;
            work.requests[i].group = seed * (i % 3);
            uint64_t id = submit(engine, work.requests[i], &got[i]);
            for (int32_t wait = random_below(&stream, 4); wait >= 0; wait--)
                step(engine);
            if (i == 1 && seed == 1)
                assert_true(isb_engine_cancel(engine, id));
        }
        drain(engine);
        for (size_t i = 0; i < N_REQUESTS; i++)
            assert_same_outcome(&got[i], &alone[i], seed);
        const isb_engine_stats *stats = isb_engine_describe(engine);
        assert_true(stats->n_overlapped_steps > stats->n_steps / 2);
        n_preemptions += stats->n_preemptions;
        isb_engine_destroy(engine);
    }
    assert_true(n_preemptions > 0);
}

/* When the step that fills the page is planned, its last token still reads as 0. */
static void a_page_is_remembered_under_the_token_that_was_drawn(void **state)
{
    isb_engine *engine = create_plain(*state, (isb_engine_options){0});
    size_t page_tokens = (size_t)isb_engine_describe(engine)->page_tokens;
    uint64_t stream = 1;
    random_tokens(&stream, work.prompts[0], MAX_PROMPT);
    submit(engine, plain_request(*state, work.prompts[0], page_tokens - 2, 3), &got[0]);
    drain(engine);
    assert_int_equal(isb_engine_describe(engine)->n_overlapped_steps, 2);
    assert_int_equal(isb_engine_describe(engine)->n_computed_tokens, page_tokens);
    for (size_t n_cached = page_tokens, turn = 0; turn < 2; turn++, n_cached = 0) {
        isb_request request = plain_request(*state, got[0].token_ids, page_tokens + 1, 1);
        submit(engine, request, &got[1]);
        drain(engine);
        run_waiting(*state, request, &alone[1]);
        assert_same_outcome(&got[1], &alone[1], 0);
        assert_int_equal(got[1].n_cached_tokens, n_cached);
        got[0].token_ids[page_tokens - 1] = 0;
    }
    isb_engine_destroy(engine);
}

static void a_new_request_waits_only_for_the_step_that_is_running(void **state)
{
    isb_engine *engine = create_plain(*state, (isb_engine_options){0});
    submit(engine, plain_request(*state, (const int32_t[]){1}, 1, 9), &got[0]);
    step(engine);
    submit(engine, plain_request(*state, (const int32_t[]){2}, 1, 1), &got[1]);
    step(engine);
    assert_int_equal(got[1].finish, ISB_UNFINISHED);
    step(engine);
    assert_int_equal(got[1].finish, ISB_LENGTH);
    isb_engine_destroy(engine);
}

static void drafts_take_over_in_a_loop(void **state)
{
    isb_request request = plain_request(*state, (const int32_t[]){1}, 1, 40);
    request.logit_bias = &(const isb_token_value){7, 100};
    request.n_logit_bias = 1;
    isb_engine *engine = create_engine(*state, (isb_engine_options){.poison = true});
    submit(engine, request, &got[0]);
    drain(engine);
    const isb_engine_stats *stats = isb_engine_describe(engine);
    assert_true(stats->n_overlapped_steps > 0 && stats->n_accepted_tokens > 0);
    isb_engine_destroy(engine);
    run_waiting(*state, request, &alone[0]);
    assert_same_outcome(&got[0], &alone[0], 0);
}

static void sleep_fails_a_request_whose_step_is_running(void **state)
{
    isb_engine *engine = create_plain(*state, (isb_engine_options){0});
    submit(engine, plain_request(*state, (const int32_t[]){1}, 1, 9), &got[0]);
    step(engine);
    isb_model_discard(*state);
    drain(engine);
    assert_true(got[0].finish == ISB_FAILED && got[0].n_reported == 1);
    isb_engine_destroy(engine);
}

#define test_on(test, family)                                   \
    {                                                           \
#test " " family, test, open_model, close_model, family \
    }

int main(void)
{
    const struct CMUnitTest tests[] = {
        test_on(running_ahead_changes_nothing, "nemotron_h"),
        test_on(running_ahead_changes_nothing, "gemma2"),
        test_on(running_ahead_changes_nothing, "llama"),
        test_on(running_ahead_changes_nothing, "qwen3_moe"),
        test_on(running_ahead_changes_nothing, "qwen3_5_text"),
        test_on(a_page_is_remembered_under_the_token_that_was_drawn, "llama"),
        test_on(a_new_request_waits_only_for_the_step_that_is_running, "llama"),
        test_on(drafts_take_over_in_a_loop, "nemotron_h"),
        test_on(sleep_fails_a_request_whose_step_is_running, "llama"),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
