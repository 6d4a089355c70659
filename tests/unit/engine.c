/* What the engine does with requests: limits, stop rules, penalties, cancelling and failures. */
#include "support/engines.h"

#include "base/memory.h"
#include "model/model.h"

#include <math.h>
#include <stdlib.h>

#define XXH_INLINE_ALL
#include <xxhash.h>

static isb_model *model;
static int32_t prompt[MODEL_CONTEXT + 1];
static outcome first, second, third;

static int open_model(void **state)
{
    uint64_t stream = 7;
    random_tokens(&stream, prompt, MODEL_CONTEXT + 1);
    *state = model = open_random_model("llama", "bf16", NULL, NULL);
    return 0;
}

#define assert_request_refused(change, words)                                                \
    do {                                                                                     \
        isb_request request = plain_request(model, prompt, 5, 4);                            \
        change;                                                                              \
        assert_refused(isb_engine_submit(engine, &request, NULL, &err), ISB_INVALID, words); \
    } while (0)

static void bad_requests_are_refused_by_name(void **state)
{
    (void)state;
    isb_engine *engine = create_engine(model, (isb_engine_options){0});
    const int32_t outside[] = {1, MODEL_VOCAB, -1, 2, 3};
    const isb_token_value not_a_number = {1, NAN};
    const isb_string stop = {"a", 1};
    assert_request_refused(request.n_prompt_tokens = 0, "empty");
    assert_request_refused(request.n_prompt_tokens = MODEL_CONTEXT + 1, "1025 tokens");
    assert_request_refused(request.n_prompt_tokens = MODEL_CONTEXT, "fills");
    assert_request_refused(request.prompt = outside, "token id 517 at index 1");
    assert_request_refused((request.stop_token_ids = outside + 2, request.n_stop_token_ids = 1),
                           "-1 at index 0 of stop_token_ids");
    assert_request_refused((request.logit_bias = &not_a_number, request.n_logit_bias = 1),
                           "logit_bias");
    assert_request_refused((request.stop = &stop, request.n_stop = 1), "tokenizer");
    assert_request_refused(request.temperature = NAN, "temperature");
    assert_request_refused(request.top_p = 1.5F, "top_p");
    assert_request_refused(request.repetition_penalty = 0, "repetition_penalty");
    assert_request_refused(request.max_tokens = -1, "max_tokens");
    assert_request_refused(request.score_from = 6, "score_from");
    assert_request_refused(request.top_logprobs = ISB_MAX_TOP_LOGPROBS + 1, "top_logprobs");
    assert_request_refused(request.drafts.n_ids = 1, "NULL but counted");
    assert_request_refused(request.size = 0, "isb_request.size");
    assert_false(isb_engine_busy(engine));
    isb_engine_destroy(engine);
}

static void bad_limits_are_refused_by_name(void **state)
{
    (void)state;
    isb_engine *engine = NULL;
    isb_engine_options options = {.size = sizeof options, .max_batch = -2};
    assert_refused(isb_engine_create(model, &options, &engine, &err), ISB_INVALID, "max_batch");
    options = (isb_engine_options){.size = sizeof options, .speculate = 3};
    assert_refused(isb_engine_create(model, &options, &engine, &err), ISB_INVALID, "speculate");
    options = (isb_engine_options){.size = sizeof options, .cache_tokens = 1 << 30};
    assert_refused(isb_engine_create(model, &options, &engine, &err), ISB_NO_MEMORY,
                   "cache_tokens");
    assert_null(engine);
}

static void an_older_callers_shorter_request_gets_defaults(void **state)
{
    (void)state;
    isb_engine *engine = create_engine(model, (isb_engine_options){0});
    isb_request request = plain_request(model, prompt, 5, 2);
    request.size = offsetof(isb_request, top_logprobs);
    request.top_logprobs = -1;
    assert_ok(isb_engine_submit(engine, &request, NULL, &err));
    isb_engine_destroy(engine);
}

static void what_outgrows_the_cache_fails_alone(void **state)
{
    (void)state;
    isb_engine *engine = create_engine(model, (isb_engine_options){.cache_tokens = 256});
    assert_request_refused(request.n_prompt_tokens = 600, "600 tokens, and the cache holds 256");
    submit(engine, plain_request(model, prompt, 250, 50), &first);
    submit(engine, plain_request(model, prompt + 1, 10, 8), &second);
    submit(engine, plain_request(model, prompt, 250, 7), &third);
    drain(engine);
    assert_int_equal(first.finish, ISB_FAILED);
    assert_non_null(strstr(first.error.message, "257 tokens, and the cache holds 256"));
    assert_int_equal(third.finish, ISB_LENGTH);
    run_alone(model, plain_request(model, prompt + 1, 10, 8), &first);
    assert_same_outcome(&second, &first, 0);
    isb_engine_destroy(engine);
}

static void the_context_ends_a_completion(void **state)
{
    (void)state;
    run_alone(model, plain_request(model, prompt, MODEL_CONTEXT - 3, INT32_MAX), &first);
    assert_int_equal(first.finish, ISB_LENGTH);
    assert_int_equal(first.n_tokens, MODEL_CONTEXT);
}

static void one_token_scores_as_nothing(void **state)
{
    (void)state;
    isb_request request = plain_request(model, prompt, 1, 0);
    request.score_from = 1;
    run_alone(model, request, &first);
    assert_int_equal(first.finish, ISB_LENGTH);
    assert_int_equal(first.n_reported, 0);
}

static void seeds_repeat_and_samples_differ(void **state)
{
    (void)state;
    isb_engine *engine = create_engine(model, (isb_engine_options){0});
    isb_request request = plain_request(model, prompt, 9, 20);
    request.temperature = 1;
    submit(engine, request, &first);
    request.seed = 5;
    submit(engine, request, &second);
    drain(engine);
    isb_engine_destroy(engine);
    run_alone(model, request, &third);
    assert_same_outcome(&second, &third, 5);

    request.sample_index = 1;
    run_alone(model, request, &third);
    assert_memory_not_equal(second.token_ids, third.token_ids, sizeof third.token_ids);

    assert_in_range(first.seed, 0, (INT64_C(1) << 53) - 1);
    request.seed = first.seed;
    request.sample_index = 0;
    run_alone(model, request, &third);
    assert_same_outcome(&first, &third, 0);
}

/* The processed log-probabilities of the first tokens, with token 9 biased to the top. */
static void run_penalized(outcome *out, size_t n_nines, float repetition, float presence,
                          float frequency)
{
    isb_request request = plain_request(model, (const int32_t[]){9, 9, 9}, n_nines, 3);
    request.logit_bias = &(const isb_token_value){9, 12};
    request.n_logit_bias = 1;
    request.repetition_penalty = repetition;
    request.presence_penalty = presence;
    request.frequency_penalty = frequency;
    request.processed_logprobs = true;
    request.top_logprobs = 2;
    run_alone(model, request, out);
    assert_memory_equal(out->token_ids + n_nines, ((const int32_t[]){9, 9, 9}),
                        3 * sizeof(int32_t));
}

static float lead(const outcome *out, size_t index)
{
    return out->top[index * MAX_TOP].value - out->top[index * MAX_TOP + 1].value;
}

static void presence_and_frequency_count_only_generated_tokens(void **state)
{
    (void)state;
    run_penalized(&first, 3, 1, 0, 0);
    run_penalized(&second, 3, 1, 0.5F, 0.25F);
    assert_memory_equal(first.top, second.top, 2 * sizeof *first.top);
    assert_true(fabsf(lead(&first, 1) - lead(&second, 1) - 0.75F) < 1e-4F);
    assert_true(fabsf(lead(&first, 2) - lead(&second, 2) - 1.0F) < 1e-4F);
}

static void repetition_counts_a_prompt_token_once(void **state)
{
    (void)state;
    run_penalized(&first, 3, 1, 0, 0);
    run_penalized(&second, 3, 1.5F, 0, 0);
    run_penalized(&third, 3, 2, 0, 0);
    /* A logit x loses x/3 and x/2 if it is positive, and |x|/2 and |x| if it is not. */
    float ratio = (lead(&first, 0) - lead(&third, 0)) / (lead(&first, 0) - lead(&second, 0));
    assert_true(fabsf(ratio - 1.5F) < 1e-3F || fabsf(ratio - 2) < 1e-3F);
}

static void end_tokens_come_from_the_generation_config(void **state)
{
    (void)state;
    isb_model *ending = open_random_model("llama", "bf16", "eos_token_id=7",
                                          "{\"eos_token_id\": [7, 11], \"top_k\": 20}");
    isb_request request = plain_request(ending, prompt, 4, 5);
    assert_int_equal(request.top_k, 20);
    request.logit_bias = &(const isb_token_value){11, 100};
    request.n_logit_bias = 1;
    run_alone(ending, request, &first);
    assert_int_equal(first.finish, ISB_STOP);
    assert_int_equal(first.n_tokens, 5);
    assert_int_equal(first.token_ids[4], 11);

    request.ignore_eos = true;
    run_alone(ending, request, &first);
    assert_int_equal(first.finish, ISB_LENGTH);
    request.stop_token_ids = &(const int32_t){11};
    request.n_stop_token_ids = 1;
    run_alone(ending, request, &first);
    assert_int_equal(first.finish, ISB_STOP);
    isb_model_destroy(ending);
}

static void banning_every_token_fails_that_request_alone(void **state)
{
    (void)state;
    isb_token_value bans[MODEL_VOCAB];
    for (int32_t token = 0; token < MODEL_VOCAB; token++)
        bans[token] = (isb_token_value){token, -INFINITY};
    isb_engine *engine = create_engine(model, (isb_engine_options){0});
    isb_request request = plain_request(model, prompt, 4, 5);
    submit(engine, request, &first);
    request.logit_bias = bans;
    request.n_logit_bias = MODEL_VOCAB;
    submit(engine, request, &second);
    drain(engine);
    assert_int_equal(first.finish, ISB_LENGTH);
    assert_int_equal(second.finish, ISB_FAILED);
    assert_non_null(strstr(second.error.message, "no token"));
    isb_engine_destroy(engine);
}

static void cancelling_reports_once_and_frees_the_pages(void **state)
{
    (void)state;
    isb_engine *engine =
        create_engine(model, (isb_engine_options){.max_batch = 1, .no_prefix_cache = true});
    uint64_t running = submit(engine, plain_request(model, prompt, 70, 100), &first);
    uint64_t waiting = submit(engine, plain_request(model, prompt, 70, 100), &second);
    step(engine);
    step(engine);
    assert_true(isb_engine_cancel(engine, running) && isb_engine_cancel(engine, waiting));
    assert_false(isb_engine_cancel(engine, running));
    assert_int_equal(isb_engine_describe(engine)->cache_tokens_held, 0);
    drain(engine);
    assert_true(first.finish == ISB_CANCELLED && second.finish == ISB_CANCELLED);
    assert_true(first.n_reported == 2 && second.n_reported == 0);

    /* Destroying finds a sequence that is both in the last news and cancelled. */
    running = submit(engine, plain_request(model, prompt, 3, 100), &first);
    step(engine);
    assert_true(isb_engine_cancel(engine, running));
    isb_engine_destroy(engine);
}

static void requests_of_one_step_share_their_start(void **state)
{
    (void)state;
    isb_engine *engine = create_engine(model, (isb_engine_options){.max_step_tokens = 512});
    size_t page_tokens = (size_t)isb_engine_describe(engine)->page_tokens;
    submit(engine, plain_request(model, prompt, 128, 1), &first);
    submit(engine, plain_request(model, prompt, 128, 1), &second);
    step(engine);
    assert_int_equal(second.n_cached_tokens, 128 - page_tokens);
    assert_same_outcome(&second, &first, 0);
    isb_engine_destroy(engine);
}

static isb_status fail_step(isb_runner *runner, const isb_step *planned, isb_forward_fn forward,
                            void *context, isb_error *err)
{
    (void)runner, (void)planned, (void)forward, (void)context;
    return isb_fail(err, ISB_DEVICE, "the device fell over");
}

static void a_failed_step_leaves_no_unwritten_page_behind(void **state)
{
    (void)state;
    const isb_backend *real = model->device->ops;
    isb_backend flaky = *real;
    model->device->ops = &flaky;
    isb_engine *engine = create_engine(model, (isb_engine_options){.poison = true});
    isb_request request = plain_request(model, prompt, 200, 3);
    assert_ok(isb_engine_submit(engine, &request, NULL, &err));
    flaky.run_step = fail_step;
    assert_refused(isb_engine_step(engine, &err), ISB_DEVICE, "fell over");
    assert_int_equal(isb_engine_next_result(engine)->finish, ISB_FAILED);

    flaky.run_step = real->run_step;
    submit(engine, request, &first);
    drain(engine);
    isb_engine_destroy(engine);
    model->device->ops = real;
    run_alone(model, request, &second);
    assert_same_outcome(&first, &second, 0);
}

static void prompt_logits_are_those_behind_the_digests(void **state)
{
    (void)state;
    float(*logits)[MODEL_VOCAB] = malloc(70 * sizeof *logits);
    isb_request request = plain_request(model, prompt, 70, 1);
    request.score_from = 1;
    run_alone(model, request, &first);

    isb_engine *engine = create_engine(model, (isb_engine_options){.max_step_tokens = 23});
    request.prompt_logits = logits[0];
    assert_refused(isb_engine_submit(engine, &request, NULL, &err), ISB_INVALID, "prompt_logits");
    request.score_from = 0;
    request.max_tokens = 0;
    submit(engine, request, &second);
    drain(engine);
    assert_int_equal(second.finish, ISB_LENGTH);
    for (size_t i = 0; i < 70; i++)
        assert_int_equal(XXH3_64bits(logits[i], sizeof *logits), first.digests[i]);
    isb_engine_destroy(engine);
    free(logits);
}

static void final_only_gives_one_result(void **state)
{
    (void)state;
    isb_engine *engine = create_engine(model, (isb_engine_options){0});
    isb_request request = plain_request(model, prompt, 5, 9);
    request.final_only = true;
    assert_int_equal(isb_engine_submit(engine, &request, NULL, NULL), ISB_OK);
    const isb_result *result = NULL;
    while (!result && isb_engine_step(engine, NULL) == ISB_OK)
        result = isb_engine_next_result(engine);
    assert_true(result && result->n_reported == 9);
    assert_int_equal(isb_engine_describe(engine)->n_generated_tokens, 9);
    isb_engine_destroy(engine);
}

static void sizes_that_a_gpu_lacks_are_refused_by_name_and_load_on_the_cpu(void **state)
{
    (void)state;
    static const struct {
        const char *family, *override, *words;
    } cases[] = {
        {"llama", "intermediate_size=100",
         "down_proj.weight: cuda:0 needs a multiple of 64 columns, not 100"},
        {"qwen2", "head_dim=576", "head_dim 576"},
        {"deepseek_v3", "kv_lora_rank=64", "kv_lora_rank 64 with qk_rope_head_dim 64"},
        {"deepseek_v3", "v_head_dim=32", "v_head_dim: cuda:0 needs a multiple of 64"},
        {"nemotron_h", "ssm_state_size=32", "heads of 16 by 32"},
        {"nemotron_h", "mamba_num_heads=4", "Mamba2 heads: cuda:0 needs a multiple of 8, not 4"},
    };
    for (size_t i = 0; i < ISB_COUNT(cases); i++) {
        isb_model *odd = NULL;
        if (models_run_on_gpu())
            assert_refused(
                try_random_model(cases[i].family, NULL, cases[i].override, NULL, &odd, &err),
                ISB_UNSUPPORTED, cases[i].words);
        else
            odd = open_random_model(cases[i].family, NULL, cases[i].override, NULL);
        isb_model_destroy(odd);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(bad_requests_are_refused_by_name),
        cmocka_unit_test(bad_limits_are_refused_by_name),
        cmocka_unit_test(sizes_that_a_gpu_lacks_are_refused_by_name_and_load_on_the_cpu),
        cmocka_unit_test(an_older_callers_shorter_request_gets_defaults),
        cmocka_unit_test(what_outgrows_the_cache_fails_alone),
        cmocka_unit_test(the_context_ends_a_completion),
        cmocka_unit_test(one_token_scores_as_nothing),
        cmocka_unit_test(seeds_repeat_and_samples_differ),
        cmocka_unit_test(presence_and_frequency_count_only_generated_tokens),
        cmocka_unit_test(repetition_counts_a_prompt_token_once),
        cmocka_unit_test(end_tokens_come_from_the_generation_config),
        cmocka_unit_test(banning_every_token_fails_that_request_alone),
        cmocka_unit_test(cancelling_reports_once_and_frees_the_pages),
        cmocka_unit_test(requests_of_one_step_share_their_start),
        cmocka_unit_test(a_failed_step_leaves_no_unwritten_page_behind),
        cmocka_unit_test(prompt_logits_are_those_behind_the_digests),
        cmocka_unit_test(final_only_gives_one_result),
    };
    return cmocka_run_group_tests(tests, open_model, close_model);
}
