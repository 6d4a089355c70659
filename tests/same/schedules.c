/* Whole requests under seeded random schedules, against each of them run alone. */
#include "support/engines.h"

#include "base/floats.h"
#include "base/memory.h"
#include "model/model.h"

#include <inttypes.h>
#include <stdlib.h>

enum {
    N_REQUESTS = 12,
    N_SCHEDULES = 6,
    MAX_PROMPT = 600,
    SHARED_START = 140
};

typedef struct workload {
    isb_model *model;
    int32_t prompts[N_REQUESTS][MAX_PROMPT];
    isb_request requests[N_REQUESTS];
    outcome alone[N_REQUESTS];
    outcome batched[N_REQUESTS];
} workload;

static void vary_settings(isb_request *request, int32_t index)
{
    static const isb_token_value biases[] = {{3, 2.5F}, {100, -1}};
    request->seed = index;
    request->temperature = index % 3 == 0 ? 0 : 0.9F;
    request->top_k = index % 4 == 1 ? 40 : 0;
    request->top_p = index % 2 ? 0.8F : 1;
    request->min_p = index % 5 == 2 ? 0.05F : 0;
    request->top_logprobs = index % (MAX_TOP + 1);
    request->processed_logprobs = index % 4 == 3;
    if (index % 3 == 1) {
        request->repetition_penalty = 1.3F;
        request->frequency_penalty = 0.2F;
        request->logit_bias = biases;
        request->n_logit_bias = ISB_COUNT(biases);
    }
    if (index % 4 == 2)
        request->score_from = index % 8 == 2 ? 1 : request->n_prompt_tokens - 5;
    if (index == 6)
        request->max_tokens = 0;
}

static workload *make_workload(const char *family, const char *dtype)
{
    static const size_t lengths[N_REQUESTS] = {1, 2, 17, 63, 64, 128, 150, 250, 31, 190, 200, 540};
    workload *work = calloc(1, sizeof *work);
    assert_non_null(work);
    work->model = open_random_model(family, dtype, NULL, NULL);
    uint64_t stream = 1;
    for (int32_t i = 0; i < N_REQUESTS; i++) {
        random_tokens(&stream, work->prompts[i], MAX_PROMPT);
        if (i % 2 || i == 10)
            memcpy(work->prompts[i], work->prompts[0], SHARED_START * sizeof(int32_t));
        work->requests[i] = plain_request(work->model, work->prompts[i], lengths[i], 70);
        vary_settings(&work->requests[i], i);
        run_alone(work->model, work->requests[i], &work->alone[i]);
        assert_int_equal(work->alone[i].finish, ISB_LENGTH);
    }
    return work;
}

static void destroy_workload(workload *work)
{
    isb_model_destroy(work->model);
    free(work);
}

/* Requests arrive in a random order at random times, and one is cancelled. With more than one
 * group, they also have one of two salts. */
static void run_schedule(workload *work, isb_engine *engine, uint64_t seed, int32_t n_groups)
{
    uint64_t stream = seed;
    int32_t first = random_below(&stream, N_REQUESTS);
    int32_t stride = random_below(&stream, 2) ? 5 : 7;
    uint64_t ids[N_REQUESTS];
    for (int32_t n = 0; n < N_REQUESTS; n++) {
        int32_t i = (first + n * stride) % N_REQUESTS;
        isb_request request = work->requests[i];
        if (n_groups > 1) {
            request.group = (uint64_t)random_below(&stream, n_groups);
            request.cache_salt = (isb_string){"s", random_below(&stream, 4) == 0};
        }
        ids[n] = submit(engine, request, &work->batched[i]);
        for (int32_t wait = random_below(&stream, 4); wait > 0; wait--)
            step(engine);
    }
    isb_engine_cancel(engine, ids[random_below(&stream, N_REQUESTS)]);
    drain(engine);
    for (int32_t i = 0; i < N_REQUESTS; i++)
        assert_same_outcome(&work->batched[i], &work->alone[i], seed);
}

/* Sanitizers slow the kernels fifty times, so under them all families but one get only the
 * schedule that has a little of everything. */
#ifdef __SANITIZE_ADDRESS__
#define FAMILY_SCHEDULES (1U << 5)
#else
#define FAMILY_SCHEDULES ~0U
#endif

/* `chosen` has a bit for each schedule. */
static void check_schedules(const char *family, const char *dtype, unsigned chosen)
{
    static const isb_engine_options limits[N_SCHEDULES] = {
        {.max_step_tokens = 2048},
        {.max_step_tokens = 1, .cache_tokens = 640},
        {.max_step_tokens = 37, .pad_to = 16, .cache_tokens = 640, .threads = 2},
        {.max_batch = 3, .max_step_tokens = 100, .pad_to = 7, .no_prefix_cache = true},
        {.max_step_tokens = 300, .cache_tokens = 704, .no_prefix_cache = true, .threads = 3},
        {.max_batch = 9, .max_step_tokens = 64, .pad_to = 128, .cache_tokens = 1000},
    };
    workload *work = make_workload(family, dtype);
    isb_engine_stats seen = {0};
    for (uint64_t seed = 0; seed < N_SCHEDULES; seed++) {
        if (!(chosen >> seed & 1))
            continue;
        isb_engine_options options = limits[seed];
        options.poison = true;
        isb_engine *engine = create_engine(work->model, options);
        run_schedule(work, engine, seed, 1);
        /* Again, now with a history, and in groups. */
        if (seed >= 2)
            run_schedule(work, engine, seed + N_SCHEDULES, seed % 2 ? 3 : N_REQUESTS);
        const isb_engine_stats *stats = isb_engine_describe(engine);
        seen.n_preemptions += stats->n_preemptions;
        seen.n_prefix_hit_tokens += stats->n_prefix_hit_tokens;
        seen.n_padding_tokens += stats->n_padding_tokens;
        seen.n_mixed_steps += stats->n_mixed_steps;
        seen.n_prompt_cuts += stats->n_prompt_cuts;
        seen.n_page_crossings += stats->n_page_crossings;
        seen.n_snapshots_taken += stats->n_snapshots_taken;
        seen.n_graph_replays += stats->n_graph_replays;
        isb_engine_destroy(engine);
    }
    assert_true(seen.n_preemptions && seen.n_prefix_hit_tokens && seen.n_padding_tokens);
    assert_true(seen.n_mixed_steps && seen.n_prompt_cuts && seen.n_page_crossings);
    assert_true(seen.n_snapshots_taken || !work->model->info.state_bytes_per_sequence);
    assert_true(seen.n_graph_replays || !models_run_on_gpu());
    destroy_workload(work);
}

static void no_schedule_changes_llama(void **state)
{
    (void)state;
    check_schedules("llama", "bf16", ~0U);
}

static void no_schedule_changes_qwen2(void **state)
{
    (void)state;
    check_schedules("qwen2", models_run_on_gpu() ? "bf16" : "f32", FAMILY_SCHEDULES);
}

static void no_schedule_changes_qwen3(void **state)
{
    (void)state;
    check_schedules("qwen3", "bf16", FAMILY_SCHEDULES);
}

static void no_schedule_changes_mamba2(void **state)
{
    (void)state;
    check_schedules("mamba2", models_run_on_gpu() ? "bf16" : "f32", FAMILY_SCHEDULES);
}

static void no_schedule_changes_nemotron_h(void **state)
{
    (void)state;
    check_schedules("nemotron_h", "bf16", FAMILY_SCHEDULES);
}

static void no_schedule_changes_qwen3_moe(void **state)
{
    (void)state;
    check_schedules("qwen3_moe", "bf16", FAMILY_SCHEDULES);
}

static void no_schedule_changes_deepseek_v3(void **state)
{
    (void)state;
    check_schedules("deepseek_v3", "bf16", FAMILY_SCHEDULES);
}

static void no_schedule_changes_ouro(void **state)
{
    (void)state;
    check_schedules("ouro", "bf16", FAMILY_SCHEDULES);
}

static void no_schedule_changes_this_family(void **state)
{
    check_schedules(*state, "bf16", FAMILY_SCHEDULES);
}

static void scoring_gives_the_bits_of_generating(void **state)
{
    workload *work = make_workload(*state, "bf16");
    for (int32_t i = 0; i < N_REQUESTS; i++) {
        const outcome *generated = &work->alone[i];
        isb_request request =
            plain_request(work->model, generated->token_ids, generated->n_tokens, 0);
        request.score_from = generated->first_reported;
        request.top_logprobs = work->requests[i].top_logprobs;
        run_alone(work->model, request, &work->batched[i]);
        if (!work->requests[i].processed_logprobs)
            assert_same_outcome(&work->batched[i], generated, (uint64_t)i);
    }
    destroy_workload(work);
}

static void a_completion_goes_on_from_its_middle_as_it_would_have(void **state)
{
    (void)state;
    static outcome whole;
    static outcome resumed;
    isb_model *model = open_random_model("llama", "bf16", NULL, NULL);
    isb_request request = plain_request(model, (const int32_t[]){5, 6, 7}, 3, 40);
    request.temperature = 1;
    request.seed = 9;
    run_alone(model, request, &whole);
    request.prompt = whole.token_ids;
    request.n_prompt_tokens = 23;
    request.max_tokens = 20;
    run_alone(model, request, &resumed);
    assert_memory_equal(resumed.token_ids, whole.token_ids, sizeof whole.token_ids);
    isb_model_destroy(model);
}

/* A change to any of these raises isb_numerics_version. */
static void each_family_keeps_its_bits(void **state)
{
    (void)state;
#ifdef __SANITIZE_ADDRESS__
    skip(); /* it would only repeat the runs above */
#endif
    static const struct {
        const char *family, *dtype;
        uint64_t on_cpu, on_sm90;
    } known[] = {
        {"llama", "bf16", 0xB118F2D039E9881C, 0x7A3C6AE3B2CD5530},
        {"qwen2", "bf16", 0x6DCC8F95B1BAEC03, 0x5F570AA4F5EA7C03},
        {"qwen3", "bf16", 0xC2BE52D89910B757, 0x3368A642EE897603},
        {"mamba2", "bf16", 0x0DF0F87444ED39CE, 0x6236A62E6E583236},
        {"nemotron_h", "bf16", 0x62BCD9BD64F13261, 0xC8646B97A487236C},
        {"qwen3_moe", "bf16", 0xA1511E1D374D6FA7, 0x7B0CF9CD9A13191E},
        {"deepseek_v3", "bf16", 0xBCBA6B8C8008F3EC, 0xE521439193698BFE},
        {"ouro", "bf16", 0x087D57F1A7EB7EA0, 0x80A4A00599687637},
        {"gemma2", "bf16", 0x92FE47F8C9AE3474, 0x2E788372D25220BC},
        {"gemma4_text", "bf16", 0xEDF5B5F623CAB14F, 0x445C55CE23CEC0A6},
        {"gpt_oss", "bf16", 0xF1C3487A18224D7C, 0x72B05F8293A2C0F1},
        {"qwen3_5_text", "bf16", 0xC8E67498FC1B1944, 0x8DDD158AF5A069AF},
        {"mamba2", "f32", 0x415E3533E5EEFEA8, 0},
        {"nemotron_h", "f32", 0x542D1B23E878ED0C, 0},
        {"llama", "f32", 0x4C89891CD7B8B003, 0},
        {"qwen2", "f32", 0xE3C689FFBF48F1B6, 0},
        {"qwen3", "f32", 0x69FEC8C3C1907D11, 0},
    };
    assert_int_equal(isb_numerics_version(), 2);
    bool all_kept = true;
    for (size_t i = 0; i < ISB_COUNT(known); i++) {
        if (models_run_on_gpu() && strcmp(known[i].dtype, "f32") == 0)
            continue;
        workload *work = make_workload(known[i].family, known[i].dtype);
        uint64_t digest = 0;
        for (const outcome *out = work->alone; out < work->alone + N_REQUESTS; out++)
            for (size_t at = 0; at < out->n_reported; at++)
                digest = digest * 31 + out->digests[at] + isb_float_bits(out->logprobs[at]);
        bool comparable =
            !models_run_on_gpu() || strcmp(work->model->device->kind, "cuda-sm90") == 0;
        destroy_workload(work);
        if (!comparable) {
            print_message("no digests are on record for this kind of GPU\n");
            skip();
        }
        if (digest != (models_run_on_gpu() ? known[i].on_sm90 : known[i].on_cpu)) {
            print_error("%s in %s now gives 0x%016" PRIX64 "\n", known[i].family, known[i].dtype,
                        digest);
            all_kept = false;
        }
    }
    assert_true(all_kept);
}

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(no_schedule_changes_llama),
        cmocka_unit_test(no_schedule_changes_qwen2),
        cmocka_unit_test(no_schedule_changes_qwen3),
        cmocka_unit_test(no_schedule_changes_mamba2),
        cmocka_unit_test(no_schedule_changes_nemotron_h),
        cmocka_unit_test(no_schedule_changes_qwen3_moe),
        cmocka_unit_test(no_schedule_changes_deepseek_v3),
        cmocka_unit_test(no_schedule_changes_ouro),
        cmocka_unit_test_prestate(no_schedule_changes_this_family, "gemma2"),
        cmocka_unit_test_prestate(no_schedule_changes_this_family, "gemma4_text"),
        cmocka_unit_test_prestate(no_schedule_changes_this_family, "gpt_oss"),
        cmocka_unit_test_prestate(no_schedule_changes_this_family, "qwen3_5_text"),
        cmocka_unit_test_prestate(scoring_gives_the_bits_of_generating, "qwen3"),
        cmocka_unit_test_prestate(scoring_gives_the_bits_of_generating, "nemotron_h"),
        cmocka_unit_test(a_completion_goes_on_from_its_middle_as_it_would_have),
        cmocka_unit_test(each_family_keeps_its_bits),
    };
    if (argc > 1)
        cmocka_set_test_filter(argv[1]);
    return cmocka_run_group_tests(tests, NULL, NULL);
}
