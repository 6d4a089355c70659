/* bench: speed through the public interface, with made-up prompts and the prefix cache off. */
#include "app/base/terminal.h"
#include "app/cli/commands.h"
#include "app/jobs/loaded.h"
#include "json/json.h"

#include <stdlib.h>

enum {
    DEFAULT_PROMPT_TOKENS = 512,
    DEFAULT_NEW_TOKENS = 64,
    DEFAULT_REPEATS = 3
};

typedef enum measure {
    PREFILL, /* prompt tokens a second, until every sequence has its first token */
    DECODE,  /* new tokens a second from then on */
    OVERALL, /* new tokens a second from start to end */
    N_MEASURES,
} measure;

static const char *const measure_names[] = {"prefill", "decode", "overall"};

typedef struct bench_case {
    const char *name;
    int32_t n_sequences;
    int32_t shortest_prompt, longest_prompt; /* the rest lie evenly between */
    int32_t new_tokens;
    bool shows[N_MEASURES];
} bench_case;

static const bench_case standard_cases[] = {
    {"1x512", 1, 512, 512, 1, {[PREFILL] = true}},
    {"16x512", 16, 512, 512, 1, {[PREFILL] = true}},
    {"one sequence", 1, 16, 16, 128, {[DECODE] = true}},
    {"32 ragged", 32, 8, 256, 64, {[DECODE] = true, [OVERALL] = true}},
};

typedef struct bench {
    const options *flags;
    loaded_model loaded;
    isb_engine *engine;
    size_t n_repeats;
    double *rates; /* [N_MEASURES][n_repeats] */
    json_t *rows;
} bench;

static int32_t prompt_length(const bench_case *chosen, int32_t index)
{
    int64_t spread = chosen->longest_prompt - chosen->shortest_prompt;
    return chosen->shortest_prompt +
           (spread ? (int32_t)(spread * index / (chosen->n_sequences - 1)) : 0);
}

static bool submit_all(bench *job, const bench_case *chosen, double *n_prompt_tokens,
                       isb_error *err)
{
    int32_t *ids = calloc((size_t)chosen->longest_prompt, sizeof *ids);
    isb_request request = {.size = sizeof request};
    isb_request_init(&request, job->loaded.model);
    request.prompt = ids;
    request.max_tokens = chosen->new_tokens;
    request.temperature = 0;
    request.repetition_penalty = 1;
    request.ignore_eos = true;
    bool ok = ids || fail_memory(err);
    for (int32_t i = 0; ok && i < chosen->n_sequences; i++) {
        request.n_prompt_tokens = (size_t)prompt_length(chosen, i);
        *n_prompt_tokens += (double)request.n_prompt_tokens;
        make_up_prompt(&job->loaded, (uint64_t)i, ids, request.n_prompt_tokens);
        ok = isb_engine_submit(job->engine, &request, NULL, err) == ISB_OK;
    }
    free(ids);
    return ok;
}

static bool run_once(bench *job, const bench_case *chosen, size_t repeat, isb_error *err)
{
    double n_prompt_tokens = 0;
    if (!submit_all(job, chosen, &n_prompt_tokens, err))
        return false;
    double start = seconds_now();
    double prefilled = start;
    int32_t n_started = 0;
    uint64_t n_earlier = isb_engine_describe(job->engine)->n_generated_tokens;
    double n_generated = 0;
    double n_generated_early = 0;
    while (isb_engine_busy(job->engine)) {
        bool is_prefilling = n_started < chosen->n_sequences;
        if (interruption())
            return fail(err, "interrupted");
        if (isb_engine_step(job->engine, err) != ISB_OK)
            return false;
        for (const isb_result *result; (result = isb_engine_next_result(job->engine));) {
            if (result->finish == ISB_FAILED)
                return fail(err, "%s", result->error->message);
            n_started += result->n_tokens == result->n_prompt_tokens + 1;
        }
        n_generated = (double)(isb_engine_describe(job->engine)->n_generated_tokens - n_earlier);
        if (is_prefilling) {
            prefilled = seconds_now();
            n_generated_early = n_generated;
        }
        show_progress("measuring %s", chosen->name);
    }
    double end = seconds_now();
    double *rates = job->rates + repeat;
    rates[PREFILL * job->n_repeats] = n_prompt_tokens / (prefilled - start);
    rates[DECODE * job->n_repeats] =
        n_generated > n_generated_early ? (n_generated - n_generated_early) / (end - prefilled) : 0;
    rates[OVERALL * job->n_repeats] = n_generated / (end - start);
    return true;
}

static int compare_rates(const void *left, const void *right)
{
    double a = *(const double *)left;
    double b = *(const double *)right;
    return (a > b) - (a < b);
}

static bool add_row(bench *job, const bench_case *chosen, measure kind, isb_error *err)
{
    size_t n = job->n_repeats;
    double *rates = job->rates + kind * n;
    qsort(rates, n, sizeof *rates, compare_rates);
    double median = (rates[(n - 1) / 2] + rates[n / 2]) / 2;
    bool reads_weights_per_token = kind == DECODE && chosen->n_sequences == 1;
    const isb_model_info *info = job->loaded.info;
    uint64_t step_bytes = info->step_weight_bytes + info->state_bytes_per_sequence;
    double gigabytes_per_second = median * (double)step_bytes / 1e9;

    if (!job->flags->job.json) {
        clear_progress();
        printf("%-14s %-8s %10.1f %10.1f %10.1f", chosen->name, measure_names[kind], median,
               rates[0], rates[n - 1]);
        if (reads_weights_per_token)
            printf("   %.1f GB/s of weights%s", gigabytes_per_second,
                   info->state_bytes_per_sequence ? " and state" : "");
        putchar('\n');
        fflush(stdout);
    }
    json_t *row = json_pack(
        "{sssssisisisisfsfsfso*}", "case", chosen->name, "measure", measure_names[kind],
        "sequences", chosen->n_sequences, "shortest_prompt", chosen->shortest_prompt,
        "longest_prompt", chosen->longest_prompt, "new_tokens", chosen->new_tokens,
        "tokens_per_second", median, "slowest", rates[0], "fastest", rates[n - 1], "gb_per_second",
        reads_weights_per_token ? json_real(gigabytes_per_second) : NULL);
    return json_array_append_new(job->rows, row) == 0 || fail_memory(err);
}

static bool fits(const bench *job, const bench_case *chosen)
{
    return (int64_t)chosen->longest_prompt + chosen->new_tokens <= job->loaded.info->context_tokens;
}

static bool run_case(bench *job, const bench_case *chosen, isb_error *err)
{
    /* The first run warms up, and the second writes over its rates. */
    for (size_t run = 0; run <= job->n_repeats; run++)
        if (!run_once(job, chosen, run ? run - 1 : 0, err))
            return false;
    for (measure kind = 0; kind < N_MEASURES; kind++)
        if (chosen->shows[kind] && !add_row(job, chosen, kind, err))
            return false;
    return true;
}

static bool run_cases(bench *job, isb_error *err)
{
    const options *flags = job->flags;
    if (!flags->sequences && !flags->prompt_tokens && !flags->new_tokens) {
        for (size_t i = 0; i < COUNT(standard_cases); i++) {
            if (!fits(job, &standard_cases[i]))
                report("%s is left out: the model's context is too short", standard_cases[i].name);
            else if (!run_case(job, &standard_cases[i], err))
                return false;
        }
        return true;
    }
    int32_t n_prompt = flags->prompt_tokens ? flags->prompt_tokens : DEFAULT_PROMPT_TOKENS;
    int32_t n_new = flags->new_tokens ? flags->new_tokens : DEFAULT_NEW_TOKENS;
    bench_case custom = {"custom", flags->sequences ? flags->sequences : 1,
                         n_prompt, n_prompt,
                         n_new,    {true, n_new > 1, n_new > 1}};
    if (!fits(job, &custom))
        return fail(err, "%d + %d tokens do not fit the model's context of %d", n_prompt, n_new,
                    job->loaded.info->context_tokens);
    return run_case(job, &custom, err);
}

static bool print_json(const bench *job, isb_error *err)
{
    const isb_model_info *info = job->loaded.info;
    json_t *all = json_pack(
        "{sssssssssssisIsIsIsIsfsisO}", "family", info->family, "device", info->device,
        "device_name", info->device_name, "dtype", info->dtype, "fingerprint", info->fingerprint,
        "threads", isb_engine_describe(job->engine)->threads, "parameters",
        (json_int_t)info->n_parameters, "weight_bytes", (json_int_t)info->weight_bytes,
        "step_weight_bytes", (json_int_t)info->step_weight_bytes, "state_bytes_per_sequence",
        (json_int_t)info->state_bytes_per_sequence, "load_seconds", job->loaded.load_seconds,
        "repeats", (int)job->n_repeats, "results", job->rows);
    char *text = isb_json_write(all, ISB_JSON_SPACED, NULL);
    json_decref(all);
    if (!text)
        return fail_memory(err);
    clear_progress();
    puts(text);
    free(text);
    return true;
}

bool run_bench(const options *flags, isb_error *err)
{
    bench job = {.flags = flags,
                 .n_repeats = flags->repeats ? (size_t)flags->repeats : DEFAULT_REPEATS,
                 .rows = json_array()};
    job.rates = calloc(N_MEASURES * job.n_repeats, sizeof *job.rates);
    bool ok = ((job.rates && job.rows) || fail_memory(err)) &&
              load_model(&job.loaded, &flags->job, NULL, err);
    isb_engine_options settings = job.loaded.engine;
    settings.no_prefix_cache = true;
    ok = ok && isb_engine_create(job.loaded.model, &settings, &job.engine, err) == ISB_OK;
    if (ok && !flags->job.json) {
        print_model(&job.loaded, &flags->job);
        printf("Loaded in %.2f s. Threads: %d. Tokens a second over %zu runs:\n\n"
               "%-14s %-8s %10s %10s %10s\n",
               job.loaded.load_seconds, isb_engine_describe(job.engine)->threads, job.n_repeats,
               "case", "measure", "median", "slowest", "fastest");
    }
    ok = ok && run_cases(&job, err) && (!flags->job.json || print_json(&job, err));
    isb_engine_destroy(job.engine);
    unload_model(&job.loaded);
    json_decref(job.rows);
    free(job.rates);
    return ok;
}
