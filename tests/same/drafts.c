/* Speculative decoding, against each request run alone without it. */
#include "support/engines.h"

#include "base/memory.h"
#include "model/model.h"

enum {
    N_REQUESTS = 6,
    NEW_TOKENS = 22,
    MAX_PROMPT = 140,
};

static struct {
    int32_t prompts[N_REQUESTS][MAX_PROMPT], drafts[N_REQUESTS][NEW_TOKENS];
    isb_request requests[N_REQUESTS];
} work;
static outcome alone[N_REQUESTS], got[N_REQUESTS];

static isb_engine *create_drafting(const isb_model *model, isb_engine_options options)
{
    options.speculate = ISB_SPECULATE_ALWAYS;
    options.poison = true;
    return create_engine(model, options);
}

/* Each completion crosses a page's end, or passes the window of 70. */
static void make_requests(const isb_model *model)
{
    static const size_t lengths[N_REQUESTS] = {55, 1, 58, 50, 120, 60};
    static const int32_t few[] = {3, 4, 5, 6};
    static const isb_token_list words[] = {{few, 2}, {few + 2, 2}};
    uint64_t stream = 5;
    for (size_t i = 0; i < N_REQUESTS; i++) {
        random_tokens(&stream, work.prompts[i], MAX_PROMPT);
        work.requests[i] = varied_request(model, work.prompts[i], lengths[i], NEW_TOKENS, i);
    }
    work.requests[1].top_p = 0.8F;
    work.requests[2].repetition_penalty = 1.3F;
    work.requests[2].frequency_penalty = 0.4F;
    work.requests[2].processed_logprobs = work.requests[5].processed_logprobs = true;
    work.requests[3].score_from = 1;
    work.requests[5].allowed_token_ids = work.requests[5].stop_token_ids = few;
    work.requests[5].n_allowed_token_ids = ISB_COUNT(few);
    work.requests[5].n_stop_token_ids = 1;
    work.requests[5].min_tokens = 8;
    work.requests[5].bad_words = words;
    work.requests[5].n_bad_words = ISB_COUNT(words);
    for (size_t i = 0; i < N_REQUESTS; i++)
        run_alone(model, work.requests[i], &alone[i]);
}

/* One draft in `period` is wrong, on average. */
static void give_drafts(uint64_t seed, int32_t period)
{
    for (size_t i = 0; i < N_REQUESTS; i++) {
        for (size_t at = 0; at < NEW_TOKENS; at++) {
            int32_t token = alone[i].token_ids[work.requests[i].n_prompt_tokens + at];
            work.drafts[i][at] = (token + (random_below(&seed, period) == 0)) % MODEL_VOCAB;
        }
        work.requests[i].drafts = (isb_token_list){work.drafts[i], NEW_TOKENS};
    }
}

/* Destroys the engine, and gives its last counts. */
static isb_engine_stats run_all(isb_engine *engine, uint64_t seed)
{
    for (size_t i = 0; i < N_REQUESTS; i++) {
        submit(engine, work.requests[i], &got[i]);
        step(engine);
    }
    drain(engine);
    size_t n_generated = 0;
    for (size_t i = 0; i < N_REQUESTS; i++) {
        assert_same_outcome(&got[i], &alone[i], seed);
        n_generated += got[i].n_tokens - work.requests[i].n_prompt_tokens;
    }
    isb_engine_stats stats = *isb_engine_describe(engine);
    assert_int_equal(stats.n_generated_tokens, n_generated);
    isb_engine_destroy(engine);
    return stats;
}

static void right_and_wrong_drafts_change_nothing(void **state)
{
    isb_model *model = open_random_model(*state, "bf16", NULL, NULL);
    make_requests(model);
    static const isb_engine_options limits[] = {
        {.max_batch = 8}, {.max_batch = 8, .max_step_tokens = 23, .cache_tokens = 192}};
    uint64_t n_preemptions = 0;
    for (uint64_t seed = 0; seed < ISB_COUNT(limits); seed++) {
        give_drafts(seed, 5);
        isb_engine_stats stats = run_all(create_drafting(model, limits[seed]), seed);
        assert_in_range(stats.n_accepted_tokens, 20, stats.n_drafted_tokens - 20);
        n_preemptions += stats.n_preemptions;
    }
    assert_true(n_preemptions > 0);
    isb_model_destroy(model);
}

/* A model agrees with itself at any temperature only if it draws with the same numbers, and only if
 * its own cache and state are right. */
static void a_model_accepts_all_of_its_own_drafts(void **state)
{
    isb_model *model = open_random_model(*state, "bf16", NULL, NULL);
    make_requests(model);
    isb_engine *engine = create_drafting(model, (isb_engine_options){.draft_model = model});
    submit(engine, work.requests[1], &got[1]);
    submit(engine, work.requests[4], &got[4]);
    drain(engine);
    assert_same_outcome(&got[1], &alone[1], 0);
    assert_same_outcome(&got[4], &alone[4], 0);
    const isb_engine_stats *stats = isb_engine_describe(engine);
    assert_true(stats->n_drafted_tokens > NEW_TOKENS);
    assert_int_equal(stats->n_accepted_tokens, stats->n_drafted_tokens);
    isb_engine_destroy(engine);
    isb_model_destroy(model);
}

static void a_bad_draft_model_changes_nothing(void **state)
{
    isb_model *model = open_random_model("llama", "bf16", NULL, NULL);
    isb_model *draft = open_random_model("qwen2", "bf16", *state, NULL);
    make_requests(model);
    isb_engine_options options = {.cache_tokens = 256, .draft_model = draft};
    assert_true(run_all(create_drafting(model, options), 0).n_drafted_tokens > 0);

    isb_engine *engine = create_drafting(model, options);
    isb_model_discard(draft);
    assert_int_equal(run_all(engine, 0).n_drafted_tokens, 0);
    options.size = sizeof options;
    assert_refused(isb_engine_create(model, &options, &engine, &err), ISB_INVALID, "draft model");
    isb_model_destroy(draft);
    isb_model_destroy(model);
}

/* A step's last draft fills a page. Later prompts have those drafts, and the right tokens. */
static void no_page_with_a_wrong_draft_is_remembered(void **state)
{
    (void)state;
    isb_model *model = open_random_model("llama", "bf16", NULL, NULL);
    isb_engine *engine = create_drafting(model, (isb_engine_options){0});
    size_t page_tokens = (size_t)isb_engine_describe(engine)->page_tokens;
    uint64_t stream = 1;
    int32_t *guessed = work.prompts[0];
    random_tokens(&stream, guessed, MAX_PROMPT);
    isb_request request = plain_request(model, guessed, page_tokens - 5, 7);
    request.drafts = (isb_token_list){guessed + request.n_prompt_tokens, 5};
    submit(engine, request, &got[0]);
    drain(engine);
    assert_int_equal(isb_engine_describe(engine)->n_accepted_tokens, 0);
    guessed[request.n_prompt_tokens] = got[0].token_ids[request.n_prompt_tokens];

    for (size_t is_right = 0; is_right < 2; is_right++) {
        request = plain_request(model, is_right ? got[0].token_ids : guessed, page_tokens + 1, 2);
        submit(engine, request, &got[1]);
        drain(engine);
        run_alone(model, request, &alone[1]);
        assert_same_outcome(&got[1], &alone[1], 0);
        assert_int_equal(got[1].n_cached_tokens, is_right * page_tokens);
    }
    isb_engine_destroy(engine);
    isb_model_destroy(model);
}

/* Two greedy samples run one after the other, so the second can copy all of the first. */
static uint64_t count_accepted(const isb_model *model, isb_request first, isb_request second)
{
    isb_engine *engine = create_drafting(model, (isb_engine_options){.max_batch = 1});
    submit(engine, first, &got[0]);
    submit(engine, second, &got[1]);
    drain(engine);
    assert_same_outcome(&got[1], &got[0], 0);
    uint64_t n_accepted = isb_engine_describe(engine)->n_accepted_tokens;
    isb_engine_destroy(engine);
    return n_accepted;
}

static void only_siblings_lend_their_text(void **state)
{
    (void)state;
    isb_model *model = open_random_model("llama", "bf16", NULL, NULL);
    isb_request first = plain_request(model, (const int32_t[]){1, 2, 3}, 3, 16);
    first.seed = 1;
    first.presence_penalty = 100; /* so that it has nothing to copy from itself */
    isb_request sibling = first;
    sibling.sample_index = 1;
    assert_true(count_accepted(model, first, sibling) >= 10);
    isb_request last_of_another_request = sibling;
    assert_int_equal(count_accepted(model, last_of_another_request, first), 0);
    for (size_t difference = 0; difference < 4; difference++) {
        isb_request stranger = sibling;
        stranger.cache_salt = (isb_string){"s", difference == 0};
        stranger.group = difference == 1;
        stranger.seed += difference == 2;
        stranger.sample_index -= difference == 3;
        assert_int_equal(count_accepted(model, first, stranger), 0);
    }
    isb_model_destroy(model);
}

static void a_loop_is_drafted_by_default_but_not_when_off(void **state)
{
    (void)state;
    isb_model *model = open_random_model("llama", "bf16", NULL, NULL);
    isb_request request = plain_request(model, (const int32_t[]){1}, 1, 60);
    request.logit_bias = &(const isb_token_value){7, 100};
    request.n_logit_bias = 1;
    for (int is_off = 0; is_off < 2; is_off++) {
        isb_engine *engine = create_engine(model, (isb_engine_options){.speculate = is_off});
        submit(engine, request, &got[is_off]);
        drain(engine);
        assert_int_equal(isb_engine_describe(engine)->n_accepted_tokens == 0, is_off);
        isb_engine_destroy(engine);
    }
    assert_same_outcome(&got[0], &got[1], 0);
    isb_model_destroy(model);
}

#define test_on(test, state)                     \
    {                                            \
#test " " state, test, NULL, NULL, state \
    }

int main(void)
{
    const struct CMUnitTest tests[] = {
        test_on(right_and_wrong_drafts_change_nothing, "llama"),
        test_on(right_and_wrong_drafts_change_nothing, "gpt_oss"),
        test_on(right_and_wrong_drafts_change_nothing, "nemotron_h"),
        test_on(right_and_wrong_drafts_change_nothing, "mistral"),
        test_on(right_and_wrong_drafts_change_nothing, "mamba2"),
        test_on(right_and_wrong_drafts_change_nothing, "qwen3_5_text"),
        test_on(right_and_wrong_drafts_change_nothing, "deepseek_v3"),
        test_on(right_and_wrong_drafts_change_nothing, "ouro"),
        test_on(a_model_accepts_all_of_its_own_drafts, "gemma2"),
        test_on(a_model_accepts_all_of_its_own_drafts, "mamba2"),
        test_on(a_bad_draft_model_changes_nothing, "vocab_size=1000"),
        test_on(a_bad_draft_model_changes_nothing, "max_position_embeddings=64"),
        test_on(a_model_accepts_all_of_its_own_drafts, "nemotron_h"),
        test_on(a_bad_draft_model_changes_nothing, "vocab_size=100"),
        cmocka_unit_test(no_page_with_a_wrong_draft_is_remembered),
        cmocka_unit_test(only_siblings_lend_their_text),
        cmocka_unit_test(a_loop_is_drafted_by_default_but_not_when_off),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
