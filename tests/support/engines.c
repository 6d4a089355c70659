#include "support/engines.h"

#include "base/file.h"
#include "base/memory.h"
#include "base/random.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

bool models_run_on_gpu(void)
{
    const char *device = getenv("ISOBATCH_TEST_DEVICE");
    return device && strcmp(device, "cuda") == 0;
}

static isb_path write_file(const char *folder, const char *name, const char *text)
{
    isb_path path;
    assert_ok(isb_path_format(&path, &err, "%s/%s", folder, name));
    FILE *file = fopen(path.text, "w");
    assert_non_null(file);
    assert_true(fputs(text, file) >= 0);
    assert_int_equal(fclose(file), 0);
    return path;
}

static const struct {
    const char *name, *keys;
} families[] = {
    {"llama", "\"num_attention_heads\": 3, \"head_dim\": 64"},
    {"qwen2", "\"num_attention_heads\": 2, \"head_dim\": 64"},
    {"qwen3", "\"num_attention_heads\": 2, \"head_dim\": 128"},
    {"mamba2", "\"num_heads\": 8, \"head_dim\": 32, \"n_groups\": 1, \"state_size\": 64"},
    {"nemotron_h", "\"hybrid_override_pattern\": \"M*-M\", \"num_hidden_layers\": 4, "
                   "\"num_attention_heads\": 2, \"head_dim\": 64, \"mamba_num_heads\": 8, "
                   "\"mamba_head_dim\": 16, \"n_groups\": 2, \"ssm_state_size\": 64"},
    {"gemma2", "\"num_attention_heads\": 2, \"head_dim\": 64, \"sliding_window\": 70"},
    {"gemma4_text",
     "\"num_attention_heads\": 2, \"head_dim\": 64, \"sliding_window\": 70, "
     "\"num_hidden_layers\": 4, \"num_kv_shared_layers\": 2, \"layer_types\": "
     "[\"sliding_attention\", \"full_attention\", \"sliding_attention\", "
     "\"full_attention\"], \"hidden_size_per_layer_input\": 0, \"global_head_dim\": 64"},
    {"gpt_oss", "\"num_attention_heads\": 2, \"sliding_window\": 70, \"num_local_experts\": 4, "
                "\"num_experts_per_tok\": 2"},
    {"mistral", "\"num_attention_heads\": 2, \"head_dim\": 64, \"sliding_window\": 70"},
    {"qwen3_5_text",
     "\"num_attention_heads\": 2, \"head_dim\": 256, \"full_attention_interval\": 2, "
     "\"linear_num_key_heads\": 1, \"linear_num_value_heads\": 4"},
    {"qwen3_moe", "\"num_attention_heads\": 2, \"head_dim\": 64, \"num_experts\": 10, "
                  "\"num_experts_per_tok\": 3, \"moe_intermediate_size\": 64"},
    {"deepseek_v3", "\"num_attention_heads\": 2, \"q_lora_rank\": 64, \"qk_nope_head_dim\": 64, "
                    "\"v_head_dim\": 64, \"first_k_dense_replace\": 1, \"n_routed_experts\": 12, "
                    "\"n_group\": 4, \"topk_group\": 2, \"num_experts_per_tok\": 3, "
                    "\"moe_intermediate_size\": 64"},
    {"ouro", "\"num_attention_heads\": 2, \"head_dim\": 64, \"num_hidden_layers\": 1, "
             "\"total_ut_steps\": 3, \"early_exit_threshold\": 0.6"},
};

isb_status try_random_model(const char *family, const char *dtype, const char *override,
                            const char *generation_config, isb_model **out, isb_error *err)
{
    size_t index = 0;
    while (strcmp(families[index].name, family) != 0)
        assert_true(++index < ISB_COUNT(families));
    char config[1024];
    (void)snprintf(config, sizeof config,
                   "{\"model_type\": \"%s\", \"vocab_size\": %d, \"max_position_embeddings\": %d, "
                   "\"hidden_size\": 128, \"intermediate_size\": 192, \"num_hidden_layers\": 2, "
                   "\"num_key_value_heads\": 1, %s}",
                   family, MODEL_VOCAB, MODEL_CONTEXT, families[index].keys);
    /* A latent as wide as the GPU's would only slow the CPU's tests. */
    const char *overrides[] = {"kv_lora_rank=48", override};
    size_t n_skipped = strcmp(family, "deepseek_v3") != 0 || models_run_on_gpu();
    char folder[] = "/tmp/isobatch-test-XXXXXX";
    assert_non_null(mkdtemp(folder));
    isb_path files[] = {
        write_file(folder, "config.json", config),
        write_file(folder, "generation_config.json", generation_config ? generation_config : "{}"),
    };
    isb_model_options options = {
        .size = sizeof options,
        .device = models_run_on_gpu() ? "cuda" : "cpu",
        .dtype = dtype,
        .random_weights = true,
        .config_overrides = overrides + n_skipped,
        .n_config_overrides = 1 + (override != NULL) - n_skipped,
    };
    isb_status status = isb_model_open(folder, &options, out, err);
    assert_int_equal(unlink(files[0].text) | unlink(files[1].text) | rmdir(folder), 0);
    return status;
}

isb_model *open_random_model(const char *family, const char *dtype, const char *override,
                             const char *generation_config)
{
    isb_model *model = NULL;
    assert_ok(try_random_model(family, dtype, override, generation_config, &model, &err));
    return model;
}

int close_model(void **state)
{
    isb_model_destroy(*state);
    return 0;
}

isb_engine *create_engine(const isb_model *model, isb_engine_options options)
{
    options.size = sizeof options;
    options.threads = options.threads ? options.threads : 1;
    options.cache_tokens = options.cache_tokens ? options.cache_tokens : INT64_C(8) * MODEL_CONTEXT;
    isb_engine *engine = NULL;
    assert_ok(isb_engine_create(model, &options, &engine, &err));
    return engine;
}

isb_request plain_request(const isb_model *model, const int32_t *prompt, size_t n_prompt_tokens,
                          int32_t max_tokens)
{
    isb_request request = {.size = sizeof request};
    isb_request_init(&request, model);
    request.prompt = prompt;
    request.n_prompt_tokens = n_prompt_tokens;
    request.max_tokens = max_tokens;
    request.temperature = 0;
    request.digests = true;
    return request;
}

isb_request varied_request(const isb_model *model, const int32_t *prompt, size_t n_prompt_tokens,
                           int32_t max_tokens, size_t index)
{
    isb_request request = plain_request(model, prompt, n_prompt_tokens, max_tokens);
    request.seed = (int64_t)index;
    request.temperature = index % 3 ? 0.9F : 0;
    request.top_logprobs = (int32_t)index % (MAX_TOP + 1);
    return request;
}

uint64_t submit(isb_engine *engine, isb_request request, outcome *out)
{
    assert_true(request.top_logprobs <= MAX_TOP);
    memset(out, 0, sizeof *out);
    request.user = out;
    uint64_t id = 0;
    assert_ok(isb_engine_submit(engine, &request, &id, &err));
    return id;
}

static void keep(const isb_result *result)
{
    outcome *out = result->user;
    assert_int_equal(out->finish, ISB_UNFINISHED);
    out->finish = result->finish;
    if (result->error)
        out->error = *result->error;
    out->seed = result->seed;
    out->n_tokens = result->n_tokens;
    out->n_cached_tokens = result->n_cached_tokens;
    out->first_reported = result->first_reported;
    out->n_reported = result->n_reported;
    memcpy(out->token_ids, result->token_ids, result->n_tokens * sizeof *out->token_ids);
    memcpy(out->logprobs, result->logprobs, result->n_reported * sizeof *out->logprobs);
    if (result->digests)
        memcpy(out->digests, result->digests, result->n_reported * sizeof *out->digests);
    for (size_t i = 0; result->n_top > 0 && i < result->n_reported; i++)
        memcpy(out->top + i * MAX_TOP, result->top_logprobs + i * (size_t)result->n_top,
               (size_t)result->n_top * sizeof *out->top);
}

void step(isb_engine *engine)
{
    assert_ok(isb_engine_step(engine, &err));
    for (const isb_result *result; (result = isb_engine_next_result(engine));)
        if (result->finish != ISB_UNFINISHED)
            keep(result);
}

void drain(isb_engine *engine)
{
    while (isb_engine_busy(engine))
        step(engine);
}

void run_alone(const isb_model *model, isb_request request, outcome *out)
{
    isb_engine *engine = create_engine(model, (isb_engine_options){.max_batch = 1,
                                                                   .max_step_tokens = MODEL_CONTEXT,
                                                                   .no_prefix_cache = true,
                                                                   .speculate = ISB_SPECULATE_OFF});
    submit(engine, request, out);
    drain(engine);
    isb_engine_destroy(engine);
}

static bool same_top(const isb_token_value *a, const isb_token_value *b)
{
    for (size_t i = 0; i < MAX_TOP; i++)
        if (a[i].token != b[i].token || isb_float_bits(a[i].value) != isb_float_bits(b[i].value))
            return false;
    return true;
}

void assert_same_outcome(const outcome *got, const outcome *expected, uint64_t test_seed)
{
    assert_int_equal(got->first_reported, expected->first_reported);
    for (size_t i = 0; i < got->n_reported; i++) {
        size_t position = got->first_reported + i;
        if (got->digests[i] != expected->digests[i] ||
            got->token_ids[position] != expected->token_ids[position] ||
            isb_float_bits(got->logprobs[i]) != isb_float_bits(expected->logprobs[i]) ||
            !same_top(got->top + i * MAX_TOP, expected->top + i * MAX_TOP))
            fail_msg("seed %" PRIu64 ": position %zu differs from its run alone: %a against %a",
                     test_seed, position, (double)got->logprobs[i], (double)expected->logprobs[i]);
    }
    if (got->finish != ISB_CANCELLED) {
        assert_int_equal(got->finish, expected->finish);
        assert_int_equal(got->n_reported, expected->n_reported);
    }
}

void assert_as_alone(const isb_model *model, const outcome *got)
{
    static outcome alone;
    run_alone(model,
              plain_request(model, got->token_ids, got->first_reported, (int32_t)got->n_reported),
              &alone);
    assert_int_equal(got->finish, ISB_LENGTH);
    assert_same_outcome(got, &alone, 0);
}

int32_t random_below(uint64_t *stream, int32_t limit)
{
    return (int32_t)(isb_mix(*stream += 0x9E3779B97F4A7C15U) % (uint64_t)limit);
}

void random_tokens(uint64_t *stream, int32_t *tokens, size_t n_tokens)
{
    for (size_t i = 0; i < n_tokens; i++)
        tokens[i] = random_below(stream, MODEL_VOCAB);
}
