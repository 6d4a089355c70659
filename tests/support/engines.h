/* Random-weight models, and running requests to their end. The device is $ISOBATCH_TEST_DEVICE. */
#ifndef ISB_TESTS_ENGINES_H
#define ISB_TESTS_ENGINES_H

#include "support/test.h"

enum {
    MODEL_VOCAB = 517,
    MODEL_CONTEXT = 1024,
    MAX_TOP = 3
};

bool models_run_on_gpu(void);

/* `override` is NULL or one "KEY=VALUE"; `generation_config` is NULL or that file's text. */
isb_model *open_random_model(const char *family, const char *dtype, const char *override,
                             const char *generation_config);
isb_status try_random_model(const char *family, const char *dtype, const char *override,
                            const char *generation_config, isb_model **out, isb_error *err);

/* cmocka's teardown, where the state is a model. */
int close_model(void **state);

isb_engine *create_engine(const isb_model *model, isb_engine_options options);

/* A finished result, copied out of its engine. */
typedef struct outcome {
    isb_finish finish;
    isb_error error;
    int64_t seed;
    size_t n_tokens, n_cached_tokens, first_reported, n_reported;
    int32_t token_ids[MODEL_CONTEXT];
    float logprobs[MODEL_CONTEXT];
    uint64_t digests[MODEL_CONTEXT];
    isb_token_value top[MODEL_CONTEXT * MAX_TOP];
} outcome;

/* Greedy, with digests. */
isb_request plain_request(const isb_model *model, const int32_t *prompt, size_t n_prompt_tokens,
                          int32_t max_tokens);
/* The same, but `index` gives its seed, its temperature and how many top tokens it lists. */
isb_request varied_request(const isb_model *model, const int32_t *prompt, size_t n_prompt_tokens,
                           int32_t max_tokens, size_t index);

/* Clears `out`, which the steps below fill when the request finishes. */
uint64_t submit(isb_engine *engine, isb_request request, outcome *out);
void step(isb_engine *engine);
void drain(isb_engine *engine);

/* In an engine of its own, with no prefix cache and no drafts. */
void run_alone(const isb_model *model, isb_request request, outcome *out);

/* Compares bits. A cancelled `got` need only be a start of `expected`. */
void assert_same_outcome(const outcome *got, const outcome *expected, uint64_t test_seed);

/* `got` is of a plain_request that ran to its length. */
void assert_as_alone(const isb_model *model, const outcome *got);

/* Below `limit`, from a seeded stream. */
int32_t random_below(uint64_t *stream, int32_t limit);
void random_tokens(uint64_t *stream, int32_t *tokens, size_t n_tokens);

#endif
