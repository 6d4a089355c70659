/* Once all flags are read: what follows from them, and whether they fit together. */
#include "app/cli/flags.h"
#include "app/jobs/reader.h"
#include "app/server/budget.h"
#include "json/json.h"

#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <time.h>
#include <unistd.h>

static bool is_device(const char *name)
{
    size_t start = strlen("cuda:");
    return is_choice(name, "auto|cpu|cuda") || (strncmp(name, "cuda:", start) == 0 && name[start] &&
                                                !name[start + strspn(name + start, "0123456789")]);
}

static bool is_date(const char *text)
{
    struct tm day = {0};
    char written[32];
    return strptime(text, "%Y-%m-%d", &day) && timegm(&day) != -1 &&
           strftime(written, sizeof written, "%Y-%m-%d", &day) && strcmp(written, text) == 0;
}

static bool check_resume(const options *given, isb_error *err)
{
    if (given->job.command == TOKENIZE)
        return fail(err, "--resume does not apply to this command");
    if (given->job.overwrite)
        return fail(err, "give --resume or --overwrite, not both");
    if (!given->job.output || strcmp(given->job.output, "-") == 0)
        return fail(err, "--resume needs --output FILE");
    return !writes_text(&given->job) || fail(err, "--resume needs --input or --json");
}

/* The engine refuses these too, but only once a model is loaded, and not as wrong usage. */
static bool check_engine_limits(const isb_engine_options *engine, isb_error *err)
{
    const struct {
        const char *name;
        int64_t value;
        int32_t most;
    } limits[] = {
        {"threads", engine->threads, 1024},
        {"max-batch", engine->max_batch, 1 << 20},
        {"max-step-tokens", engine->max_step_tokens, 1 << 20},
        {"pad-to", engine->pad_to, 1 << 20},
        {"cache-tokens", engine->cache_tokens, 1 << 30},
    };
    for (size_t i = 0; i < COUNT(limits); i++)
        if (limits[i].value > limits[i].most)
            return fail(err, "--%s must be at most %d", limits[i].name, limits[i].most);
    return true;
}

/* A client may hold half of the bound, and the largest body must fit in that. */
static bool check_serving(serving_options *serving, isb_error *err)
{
    const int64_t usual_bytes = INT64_C(1) << 30;
    int64_t least = INT64_C(2) * BODY_COST * serving->max_body_bytes;
    if (serving->max_held_bytes == 0)
        serving->max_held_bytes = 2 * least > usual_bytes ? 2 * least : usual_bytes;
    if (serving->max_held_bytes < least)
        return fail(err, "--max-held-bytes must be at least %d times --max-body-bytes",
                    2 * BODY_COST);
    for (const char **origin = serving->origins.items; *origin; origin++) {
        const char *scheme_end = strstr(*origin, "://");
        if (scheme_end ? strchr(scheme_end + strlen("://"), '/') != NULL
                       : !is_choice(*origin, "*|null"))
            return fail(err, "--allow-origin needs SCHEME://HOST[:PORT] or *, not \"%s\"", *origin);
    }
    return true;
}

static bool has_extension(const char *path, const char *extension)
{
    const char *dot = path ? strrchr(path, '.') : NULL;
    return dot && strcasecmp(dot + 1, extension) == 0;
}

static file_format choose_format(const char *named, const char *path)
{
    for (file_format format = 0; format < COUNT(format_names); format++)
        if (named ? strcmp(named, format_names[format]) == 0
                  : is_table(format) && has_extension(path, format_names[format]))
            return format;
    return JSON_FILE;
}

static bool choose_formats(options *out, isb_error *err)
{
    job_options *job = &out->job;
    job->input_format = choose_format(out->input_format, job->input);
    job->output_format = choose_format(out->output_format, job->output);
    job->json |= out->output_format != NULL;
    if (job->prompt_key && job->prompts.n)
        return fail(err, "--prompt-key is for --input, not for --prompt");
    if (job->output_format == OPENAI_FILE &&
        (job->command != GENERATE || !job->input || job->prompt_key || job->digest))
        return fail(err, "--output-format openai is for generate, with an OpenAI batch file as its "
                         "input, and without --prompt-key or --digest");
    if (!out->output_format && has_extension(job->output, "parquet"))
        return fail(err, "--output cannot be " ADVICE_ON_PARQUET);
    return out->output_format ||
           !(has_extension(job->output, "xlsx") || has_extension(job->output, "xls")) ||
           fail(err, "--output cannot be an Excel file: name it *.csv, which Excel opens");
}

/* Returns its text, which lives as long as the options; NULL if memory ran out. */
static const char *keep(options *out, json_t *text)
{
    return json_array_append_new(out->texts, text) == 0 ? json_string_value(text) : NULL;
}

/* A folder has no revisions. */
static bool pin_revision(options *out, isb_error *err)
{
    const char *own = strchr(out->job.model, '@');
    if (!out->revision || access(out->job.model, F_OK) == 0)
        return true;
    if (own)
        return strcmp(own + 1, out->revision) == 0 ||
               fail(err, "--revision is %s, but the model names another", out->revision);
    out->job.model = keep(out, json_sprintf("%s@%s", out->job.model, out->revision));
    return out->job.model || fail(err, "the model and --revision must be UTF-8");
}

/* They go before --config's, which therefore win. */
static bool gather_overrides(options *out, isb_error *err)
{
    json_t *overrides = NULL;
    if (!out->hf_overrides)
        return true;
    (void)isb_json_load(isb_string_of(out->hf_overrides), (isb_json_rules){0}, &overrides, NULL);
    size_t n_new = json_object_size(overrides);
    const char **items = (const char **)calloc(n_new + out->config.n + 1, sizeof *items);
    bool ok = json_is_object(overrides) ? items || fail_memory(err)
                                        : fail(err, "--hf-overrides needs a JSON object");
    size_t n = 0;
    for (void *at = json_object_iter(overrides); ok && at;
         at = json_object_iter_next(overrides, at)) {
        char *value = isb_json_write(json_object_iter_value(at), 0, NULL);
        items[n] = value ? keep(out, json_sprintf("%s=%s", json_object_iter_key(at), value)) : NULL;
        ok = items[n++] || fail_memory(err);
        free(value);
    }
    for (size_t i = 0; ok && i < out->config.n; i++)
        items[n++] = out->config.items[i];
    free((void *)out->config.items);
    out->config = (word_list){items, n};
    json_decref(overrides);
    return ok;
}

bool settle_options(options *out, isb_error *err)
{
    if (!out->job.model)
        return fail(err, "--model is required");
    out->job.served_name = out->job.served_name ? out->job.served_name : out->job.model;
    out->job.chat |= out->job.loading.system && out->job.command != SERVE;
    if (!pin_revision(out, err) || !gather_overrides(out, err))
        return false;
    if (out->job.input && out->job.prompts.n)
        return fail(err, "give --prompt or --input, not both");
    if (out->job.loading.device && !is_device(out->job.loading.device))
        return fail(err, "--device must be auto, cpu, cuda or cuda:N");
    if (out->job.date && !is_date(out->job.date))
        return fail(err, "--date must be a day written YYYY-MM-DD");
    for (size_t i = 0; i < out->config.n; i++)
        if (!strchr(out->config.items[i], '='))
            return fail(err, "--config needs KEY=VALUE, not \"%s\"", out->config.items[i]);
    if ((out->job.command & WITH_RESULTS) && !out->job.input && !out->job.prompts.n) {
        if (isatty(STDIN_FILENO))
            return fail(err, "give --prompt or --input");
        out->job.input = "-";
    }
    /* Opened anew, a redirected file would be emptied, or written over by standard error. */
    if (out->job.output && !out->job.resume && strcmp(out->job.output, "/dev/stdout") == 0)
        out->job.output = "-";
    out->job.loading.no_sampling_defaults =
        out->generation_config && strcmp(out->generation_config, "none") == 0;
    /* bench's made-up prompts lead to loops, and drafts would flatter its figures. */
    bool speculates = out->speculate ? strcmp(out->speculate, "auto") == 0
                                     : out->job.command != BENCH || out->job.draft_model;
    out->job.engine.speculate = speculates ? ISB_SPECULATE_AUTO : ISB_SPECULATE_OFF;
    out->job.loading.config_overrides = out->config.items;
    out->job.loading.n_config_overrides = out->config.n;
    return choose_formats(out, err) && check_engine_limits(&out->job.engine, err) &&
           check_serving(&out->serving, err) && (!out->job.resume || check_resume(out, err));
}
