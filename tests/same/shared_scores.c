/* Texts that share their starts inherit one another's scores, with the bits that each gets alone.
 */
#include "support/engines.h"

#include "base/memory.h"

enum {
    N_TEXTS = 16,
    MAX_TEXT = 300,
#ifdef __SANITIZE_ADDRESS__
    N_SEEDS = 2,
#else
    N_SEEDS = 8,
#endif
};

static struct {
    int32_t texts[N_TEXTS][MAX_TEXT];
    isb_request requests[N_TEXTS];
    outcome alone[N_TEXTS], batched[N_TEXTS];
} work;

/* Half of the places lie at a page's edge, or next to one. */
static int32_t random_place(uint64_t *stream, int32_t limit)
{
    int32_t place = random_below(stream, limit);
    int32_t near_edge = place / 32 * 32 + random_below(stream, 3) - 1;
    return random_below(stream, 2) && near_edge > 0 && near_edge < limit ? near_edge : place;
}

/* Each text branches off an earlier one. */
static void make_requests(const isb_model *model, uint64_t *stream)
{
    for (int32_t i = 0; i < N_TEXTS; i++) {
        random_tokens(stream, work.texts[i], MAX_TEXT);
        if (i > 0)
            memcpy(work.texts[i], work.texts[random_below(stream, i)],
                   (size_t)(64 + random_place(stream, MAX_TEXT - 64)) * sizeof(int32_t));
        int32_t length = 96 + random_place(stream, MAX_TEXT - 96);
        isb_request *request = &work.requests[i];
        *request = plain_request(model, work.texts[i], (size_t)length, i % 4 == 1 ? 40 : 0);
        request->score_from = i % 3 == 2 ? (size_t)random_place(stream, length) + 1 : 1;
        request->top_logprobs = random_below(stream, 2) * random_below(stream, MAX_TOP + 1);
        request->digests = random_below(stream, 4) > 0;
        if (i % 5 == 3) {
            request->processed_logprobs = true;
            request->temperature = 0.7F;
            request->seed = i;
            request->completion_from = (size_t)random_place(stream, length);
        }
        run_alone(model, *request, &work.alone[i]);
    }
}

static void check_seed(const isb_model *model, uint64_t seed, isb_engine_stats *seen)
{
    uint64_t stream = seed;
    make_requests(model, &stream);
    isb_engine_options options = {.max_batch = 8, .poison = true};
    options.max_step_tokens = seed % 2 ? 2048 : 8 + random_below(&stream, 200);
    options.cache_tokens = seed % 4 < 2 ? 640 : 4096;
    isb_engine *engine = create_engine(model, options);
    for (int32_t round = 0; round < 2; round++) {
        uint64_t ids[N_TEXTS];
        for (int32_t n = 0; n < N_TEXTS; n++) {
            int32_t i = round ? N_TEXTS - 1 - n : n;
            work.requests[i].group = round ? (uint64_t)random_below(&stream, 4) : 0;
            ids[n] = submit(engine, work.requests[i], &work.batched[i]);
            if (random_below(&stream, 4) == 0)
                step(engine);
            if (n == N_TEXTS / 2)
                isb_engine_cancel(engine, ids[random_below(&stream, n)]);
        }
        drain(engine);
        for (int32_t i = 0; i < N_TEXTS; i++) {
            assert_same_outcome(&work.batched[i], &work.alone[i], seed);
            if (work.requests[i].score_from == 1)
                seen->n_prefix_hit_tokens += work.batched[i].n_cached_tokens;
        }
    }
    seen->n_preemptions += isb_engine_describe(engine)->n_preemptions;
    isb_engine_destroy(engine);
}

static void inherited_scores_have_the_same_bits(void **state)
{
    isb_model *model = open_random_model(*state, "bf16", NULL, NULL);
    isb_engine_stats seen = {0};
    for (uint64_t seed = 0; seed < N_SEEDS; seed++)
        check_seed(model, seed, &seen);
    assert_true(seen.n_prefix_hit_tokens > 0 && seen.n_preemptions > 0);
    isb_model_destroy(model);
}

/* Gives how many tokens are computed for four contexts with four choices each. The contexts share
 * their first two pages exactly. */
static uint64_t cost_of_choices(const isb_model *model, int32_t n_choices, size_t n_groups)
{
    enum {
        CONTEXT = 1000,
        LENGTH = CONTEXT + 5
    };
    isb_engine *engine = create_engine(model, (isb_engine_options){.cache_tokens = 16384});
    int32_t text[LENGTH];
    uint64_t stream = 1;
    random_tokens(&stream, text, LENGTH);
    int32_t n_common = 2 * isb_engine_describe(engine)->page_tokens;
    for (int32_t i = 0; i < 4 * n_choices; i++) {
        int32_t n_kept = i % n_choices ? CONTEXT : n_common;
        random_tokens(&stream, text + n_kept, (size_t)(LENGTH - n_kept));
        isb_request request = plain_request(model, text, LENGTH, 0);
        request.score_from = 1;
        request.group = (size_t)i % n_groups;
        submit(engine, request, &work.batched[i]);
    }
    drain(engine);
    uint64_t n_tokens = isb_engine_describe(engine)->n_computed_tokens;
    isb_engine_destroy(engine);
    return n_tokens;
}

static void four_choices_cost_little_more_than_their_context(void **state)
{
    isb_model *model = open_random_model(*state, "bf16", NULL, NULL);
    uint64_t once = cost_of_choices(model, 1, 1);
    assert_in_range(cost_of_choices(model, 4, 1), once, once * 5 / 4);
    assert_in_range(cost_of_choices(model, 4, 4), once, once * 5 / 4);
    isb_model_destroy(model);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_prestate(inherited_scores_have_the_same_bits, "llama"),
        cmocka_unit_test_prestate(inherited_scores_have_the_same_bits, "nemotron_h"),
        cmocka_unit_test_prestate(four_choices_cost_little_more_than_their_context, "llama"),
        cmocka_unit_test_prestate(four_choices_cost_little_more_than_their_context, "mamba2"),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
