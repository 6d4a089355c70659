#include "app/cli/options.h"

#include "app/cli/spellings.h"
#include "app/jobs/reader.h"
#include "app/jobs/rows.h"
#include "app/server/budget.h"
#include "json/json.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <time.h>
#include <unistd.h>

enum {
    WITH_REQUESTS = GENERATE | SCORE | TOKENIZE | VERIFY,
    WITH_RESULTS = GENERATE | SCORE | TOKENIZE,
    WITH_WEIGHTS = GENERATE | SCORE | VERIFY | BENCH | SERVE | CONVERSE,
    WITH_CHATS = WITH_REQUESTS | SERVE | CONVERSE,
    EVERY_COMMAND = WITH_CHATS | BENCH,
};

#define EXAMPLE_MODEL "HuggingFaceTB/SmolLM2-135M-Instruct"

static const struct {
    command command;
    const char *name, *help, *example_flags;
} commands[] = {
    {GENERATE, "generate", "complete prompts", " --chat --prompt \"Why is the sky blue?\""},
    {CONVERSE, "chat", "talk with a model in the terminal", " --system \"Be brief.\""},
    {SCORE, "score", "give the log-probability of each token of a text",
     " -i texts.jsonl -o scores.jsonl"},
    {TOKENIZE, "tokenize", "show the token ids that generate would feed the model",
     " --chat --prompt Hello"},
    {VERIFY, "verify", "check, on this machine, that no batch changes one bit", ""},
    {BENCH, "bench", "measure speed", " --sequences 16 --prompt-tokens 128"},
    {SERVE, "serve", "answer OpenAI's API over HTTP", " --port 8000"},
};

typedef enum flag_kind {
    HEADING,
    SWITCH,
    WORD,
    CHOICE, /* one of the words in `value_name` */
    WORDS,
    COUNT_32,
    COUNT_64,
    PORT,
    SHARE,
} flag_kind;

typedef struct flag {
    const char *name, *value_name;
    flag_kind kind;
    unsigned commands;
    size_t offset;
    const char *help;
} flag;

#define AT(field) offsetof(options, field)

static const flag flags[] = {
    {"Input and output", "", HEADING, EVERY_COMMAND, 0, ""},
    {"model", "M", WORD, EVERY_COMMAND, AT(job.model),
     "or -m, or M alone: a folder, a GGUF file or a hub id"},
    {"revision", "R", WORD, EVERY_COMMAND, AT(revision), "of the hub id; the same as M@R"},
    {"tokenizer", "T", WORD, EVERY_COMMAND, AT(job.tokenizer),
     "a folder or hub id to take the tokenizer from"},
    {"prompt", "TEXT", WORDS, WITH_REQUESTS, AT(job.prompts), "may be repeated"},
    {"input", "FILE", WORD, WITH_REQUESTS, AT(job.input),
     "JSON, *.csv, *.tsv, or prompts in *.txt; - is standard input"},
    {"input-format", "jsonl|csv|tsv", CHOICE, WITH_REQUESTS, AT(input_format),
     "default: by the file's name"},
    {"prompt-key", "NAME", WORD, WITH_REQUESTS, AT(job.prompt_key),
     "the prompt's column or key; the others are carried along"},
    {"output", "FILE", WORD, WITH_RESULTS, AT(job.output), "default: standard output"},
    {"output-format", "jsonl|csv|tsv|openai", CHOICE, WITH_RESULTS, AT(output_format),
     "default: by the file's name"},
    {"served-model-name", "NAME", WORD, GENERATE | SERVE, AT(job.served_name),
     "in answers of OpenAI's form; default: M"},
    {"overwrite", "", SWITCH, WITH_RESULTS, AT(job.overwrite), "replace the output if it exists"},
    {"resume", "", SWITCH, GENERATE | SCORE, AT(job.resume), "carry on with an unfinished output"},
    {"chat", "", SWITCH, WITH_REQUESTS, AT(job.chat), "send each prompt as a user's message"},
    {"system", "TEXT", WORD, WITH_CHATS, AT(job.loading.system),
     "for chats that have no system message; implies --chat"},
    {"chat-template", "FILE", WORD, WITH_CHATS, AT(job.loading.chat_template),
     "in place of the model's"},
    {"date", "YYYY-MM-DD", WORD, WITH_CHATS, AT(job.date),
     "for chat templates that print the date"},
    {"json", "", SWITCH, WITH_RESULTS | BENCH, AT(job.json), "write JSON, not text"},
    {"digest", "", SWITCH, GENERATE | SCORE, AT(job.digest), "add a hash of all the logits"},
    {"quiet", "", SWITCH, EVERY_COMMAND, AT(quiet), "show no progress"},

    {"Engine flags that change results", "", HEADING, WITH_WEIGHTS, 0, ""},
    {"device", "auto|cpu|cuda[:N]", WORD, WITH_WEIGHTS, AT(job.loading.device), ""},
    {"dtype", "auto|bf16|f32", CHOICE, WITH_WEIGHTS, AT(job.loading.dtype), ""},
    {"quantize", "q8_0|q4_0|fp8", CHOICE, WITH_WEIGHTS, AT(job.loading.quantize),
     "quantise the weights as they load"},
    {"adapter", "A", WORD, WITH_WEIGHTS, AT(job.adapter),
     "a folder or hub id of a LoRA adapter to merge"},
    {"random-weights", "", SWITCH, WITH_WEIGHTS, AT(job.loading.random_weights),
     "seeded weights: only config.json is needed"},
    {"config", "KEY=VALUE", WORDS, WITH_WEIGHTS, AT(config), "override a key of config.json"},
    {"hf-overrides", "JSON", WORD, WITH_WEIGHTS, AT(hf_overrides), "the same, as one object"},
    {"max-model-len", "N", COUNT_64, WITH_WEIGHTS, AT(job.loading.max_context),
     "shorten the context"},
    {"generation-config", "auto|none", CHOICE, WITH_WEIGHTS & ~BENCH, AT(generation_config),
     "none: take no sampling defaults from the model"},
    {"passes", "N", COUNT_64, WITH_WEIGHTS, AT(job.loading.passes),
     "through a looped model's layers"},

    {"Engine flags that never do", "", HEADING, WITH_WEIGHTS, 0, ""},
    {"threads", "N", COUNT_32, WITH_WEIGHTS, AT(job.engine.threads),
     "default: the cores this process may use"},
    {"max-batch", "N", COUNT_32, WITH_WEIGHTS, AT(job.engine.max_batch), "sequences in a step"},
    {"max-step-tokens", "N", COUNT_32, WITH_WEIGHTS, AT(job.engine.max_step_tokens),
     "tokens in a step; longer prompts are chunked"},
    {"pad-to", "N", COUNT_32, WITH_WEIGHTS, AT(job.engine.pad_to),
     "round each step up to a multiple of N tokens"},
    {"cache-tokens", "N", COUNT_64, WITH_WEIGHTS, AT(job.engine.cache_tokens), "room in the cache"},
    {"gpu-memory-utilization", "X", SHARE, WITH_WEIGHTS, AT(job.gpu_share),
     "share for the weights and the cache"},
    {"no-prefix-cache", "", SWITCH, WITH_WEIGHTS, AT(job.engine.no_prefix_cache),
     "compute shared prefixes again"},

    {"What to measure (any of the first three replaces the standard cases)", "", HEADING, BENCH, 0,
     ""},
    {"sequences", "N", COUNT_32, BENCH, AT(sequences), "default 1"},
    {"prompt-tokens", "N", COUNT_32, BENCH, AT(prompt_tokens), "default 512"},
    {"new-tokens", "N", COUNT_32, BENCH, AT(new_tokens), "default 64; 1 measures only prefill"},
    {"repeats", "N", COUNT_32, BENCH, AT(repeats), "timed runs after one to warm up; default 3"},

    {"The server", "", HEADING, SERVE, 0, ""},
    {"host", "ADDRESS", WORD, SERVE, AT(serving.host), "default 127.0.0.1"},
    {"port", "N", PORT, SERVE, AT(serving.port), "default 8000; 0 takes a free one"},
    {"api-key", "KEY", WORDS, SERVE, AT(serving.api_keys),
     "may be repeated; default: the lines of $ISOBATCH_API_KEY"},
    {"trainer-routes", "", SWITCH, SERVE, AT(serving.serves_trainer),
     "let the first key pause, sleep and update the weights"},
    {"allow-origin", "ORIGIN", WORDS, SERVE, AT(serving.origins),
     "of a web page that may ask, or *; may be repeated"},
    {"allow-host", "NAME", WORDS, SERVE, AT(serving.hosts),
     "another name for this server, or *; may be repeated"},
    {"max-connections", "N", COUNT_32, SERVE, AT(serving.max_connections), "default 512"},
    {"max-queue", "N", COUNT_32, SERVE, AT(serving.max_queue),
     "sequences beyond a full batch; default 1024"},
    {"max-body-bytes", "N", COUNT_32, SERVE, AT(serving.max_body_bytes), "default 4194304"},
    {"max-held-bytes", "N", COUNT_64, SERVE, AT(serving.max_held_bytes),
     "of all requests and answers; default 1 GiB"},
    {"idle-timeout", "SECONDS", COUNT_32, SERVE, AT(serving.idle_seconds),
     "for a request to arrive; default 60"},
};

/* One flag of the command line, and the words after it. */
typedef struct cursor {
    char name[64]; /* without "--", and with "-" for "_" */
    const char *attached_value;
    char **rest;
} cursor;

static void spell_as_flag(char name[64], const char *text, size_t length)
{
    snprintf(name, 64, "%.*s", (int)length, text);
    for (char *at = strchr(name, '_'); at; at = strchr(at, '_'))
        *at = '-';
}

static bool take_value(cursor *at, bool is_switch, const char **value, isb_error *err)
{
    *value = "";
    if (is_switch)
        return !at->attached_value || fail(err, "--%s takes no value", at->name);
    if (!at->attached_value && !*at->rest)
        return fail(err, "--%s needs a value", at->name);
    *value = at->attached_value ? at->attached_value : *at->rest++;
    return true;
}

static bool is_choice(const char *value, const char *choices)
{
    for (size_t length = 0; *choices; choices += length + (choices[length] == '|')) {
        length = strcspn(choices, "|");
        if (strlen(value) == length && strncmp(value, choices, length) == 0)
            return true;
    }
    return false;
}

static bool set_count(const flag *found, void *field, const char *value, isb_error *err)
{
    char *end = NULL;
    errno = 0;
    long long count = strtoll(value, &end, 10);
    if (found->kind == PORT) {
        *(uint16_t *)field = (uint16_t)count;
        return (end != value && !*end && count == (uint16_t)count) ||
               fail(err, "--%s needs a number from 0 to 65535, not \"%s\"", found->name, value);
    }
    /* As in vLLM, k is 1,000 and K is 1,024. */
    if (is_choice(end, "k|K") && count < INT32_MAX && count > 0)
        count *= *end++ == 'k' ? 1000 : 1024;
    if (*end || errno || count < 1 || (found->kind == COUNT_32 && count > INT32_MAX))
        return fail(err, "--%s needs a whole number from 1, not \"%s\"", found->name, value);
    if (found->kind == COUNT_32)
        *(int32_t *)field = (int32_t)count;
    else
        *(int64_t *)field = count;
    return true;
}

static bool set_share(const flag *found, double *field, const char *value, isb_error *err)
{
    char *end = NULL;
    *field = strtod(value, &end);
    return (!*end && *field > 0 && *field <= 1) ||
           fail(err, "--%s needs a number above 0 and at most 1, not \"%s\"", found->name, value);
}

static bool set_flag(options *out, const flag *found, cursor *at, isb_error *err)
{
    const char *value = NULL;
    if (!take_value(at, found->kind == SWITCH, &value, err))
        return false;
    value = own_flag_value(found->name, value);
    void *field = (char *)out + found->offset;
    if (found->kind == CHOICE && !is_choice(value, found->value_name))
        return fail(err, "--%s must be %s, not \"%s\"", found->name, found->value_name, value);
    if (found->kind == SWITCH) {
        *(bool *)field = true;
    } else if (found->kind == WORDS) {
        word_list *list = field;
        list->items[list->n++] = value;
    } else if (found->kind == WORD || found->kind == CHOICE) {
        *(const char **)field = value;
    } else if (found->kind == SHARE) {
        return set_share(found, field, value, err);
    } else {
        return set_count(found, field, value, err);
    }
    return true;
}

/* --no-KEY sets a boolean key to false. */
static const char *negated_name(const request_key *key, const cursor *at)
{
    return key->kind == KEY_BOOLEAN && strncmp(at->name, "no-", 3) == 0 ? at->name + 3 : NULL;
}

static bool set_default(options *out, const request_key *key, cursor *at, isb_error *err)
{
    const char *text = NULL;
    if (!take_value(at, key->kind == KEY_BOOLEAN, &text, err))
        return false;
    json_t *value =
        key->kind == KEY_BOOLEAN ? json_boolean(!negated_name(key, at)) : setting_json(key, text);
    json_t *earlier = json_object_get(out->job.defaults, key->name);
    bool ok =
        value ? check_setting(key, value, err) : fail(err, "--%s cannot be \"%s\"", at->name, text);
    if (ok && (json_is_array(earlier) ? json_array_extend(earlier, value)
                                      : json_object_set(out->job.defaults, key->name, value)) != 0)
        ok = fail_memory(err);
    json_decref(value);
    return ok;
}

static bool pass_over(const idle_flag *idle, cursor *at, isb_error *err)
{
    const char *value = NULL;
    return take_value(at, !idle->takes_value, &value, err) &&
           (!idle->values || is_choice(value, idle->values) ||
            fail(err, "--%s %s is not supported, only %s", idle->name, value, idle->values));
}

static bool fail_unknown_flag(const options *given, const char *dashes, const char *typed,
                              isb_error *err)
{
    guess closest = {.typed = typed};
    for (size_t i = 0; i < COUNT(flags); i++)
        if (flags[i].kind != HEADING && flags[i].commands & given->job.command)
            consider_name(&closest, flags[i].name);
    for (const request_key *key = request_keys; key->name; key++) {
        char name[64];
        spell_as_flag(name, key->name, strlen(key->name));
        consider_name(&closest, name);
    }
    consider_other_engines(&closest);
    return closest.best[0]
               ? fail(err, "unknown flag %s%s: did you mean --%s?", dashes, typed, closest.best)
               : fail(err, "unknown flag %s%s", dashes, typed);
}

static bool read_flag(options *out, cursor *at, isb_error *err)
{
    const char *own_name = own_flag_name(at->name);
    for (size_t i = 0; i < COUNT(flags); i++) {
        if (flags[i].kind == HEADING || strcmp(flags[i].name, own_name) != 0)
            continue;
        /* tokenize lets the engine's flags pass, so that it can stand in for generate. */
        if (!(flags[i].commands & (out->job.command == TOKENIZE ? GENERATE : out->job.command)))
            return fail(err, "--%s does not apply to this command", at->name);
        return set_flag(out, &flags[i], at, err);
    }
    for (const request_key *key = request_keys; key->name; key++) {
        char name[64];
        spell_as_flag(name, key->name, strlen(key->name));
        const char *negated = negated_name(key, at);
        if (strcmp(name, negated ? negated : own_name) == 0)
            return out->job.command == BENCH
                       ? fail(err, "--%s does not apply to this command", at->name)
                       : set_default(out, key, at, err);
    }
    const idle_flag *idle = find_idle_flag(at->name);
    return idle ? pass_over(idle, at, err) : fail_unknown_flag(out, "--", at->name, err);
}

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

static bool check_together(options *out, isb_error *err)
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
    out->job.loading.config_overrides = out->config.items;
    out->job.loading.n_config_overrides = out->config.n;
    return choose_formats(out, err) && check_engine_limits(&out->job.engine, err) &&
           check_serving(&out->serving, err) && (!out->job.resume || check_resume(out, err));
}

static bool read_command(options *out, const char *word, isb_error *err)
{
    guess closest = {.typed = word};
    for (size_t i = 0; i < COUNT(commands); i++) {
        if (strcmp(word, commands[i].name) == 0)
            out->job.command = commands[i].command;
        consider_name(&closest, commands[i].name);
    }
    if (out->job.command)
        return true;
    return closest.best[0]
               ? fail(err, "unknown command \"%s\": did you mean %s?", word, closest.best)
               : fail(err, "unknown command \"%s\"", word);
}

static bool read_word(options *out, cursor *at, isb_error *err)
{
    const char *word = *at->rest++;
    out->help = is_choice(word, "--help|-h|help");
    out->version = strcmp(word, "--version") == 0;
    if (out->help || out->version)
        return true;
    if (!out->job.command)
        return read_command(out, word, err);
    if (word[0] != '-') {
        if (out->job.model)
            return fail(err, "unexpected argument \"%s\"", word);
        out->job.model = word;
        return true;
    }
    size_t length = strcspn(word, "=");
    size_t n_dashes = word[1] == '-' ? 2 : 1;
    spell_as_flag(at->name, word + n_dashes, length - n_dashes);
    at->attached_value = word[length] ? word + length + 1 : NULL;
    if (n_dashes == 1) {
        const char *name = long_flag_name(at->name);
        if (!name)
            return fail_unknown_flag(out, "-", at->name, err);
        spell_as_flag(at->name, name, strlen(name));
    }
    return read_flag(out, at, err);
}

bool parse_options(int n_words, char **words, options *out, isb_error *err)
{
    *out = (options){
        .job.prompts.items = calloc((size_t)n_words + 1, sizeof(char *)),
        .config.items = calloc((size_t)n_words + 1, sizeof(char *)),
        .job.loading.size = sizeof out->job.loading,
        .job.engine.size = sizeof out->job.engine,
        .job.defaults = json_object(),
        .texts = json_array(),
        .serving = {.host = "127.0.0.1",
                    .port = 8000,
                    .api_keys.items = calloc((size_t)n_words + 1, sizeof(char *)),
                    .origins.items = calloc((size_t)n_words + 1, sizeof(char *)),
                    .hosts.items = calloc((size_t)n_words + 1, sizeof(char *)),
                    .max_connections = 512,
                    .max_queue = 1024,
                    .max_body_bytes = 4 << 20,
                    .idle_seconds = 60},
    };
    if (!out->job.prompts.items || !out->config.items || !out->job.defaults || !out->texts ||
        !out->serving.api_keys.items || !out->serving.origins.items || !out->serving.hosts.items)
        return fail_memory(err);
    if (n_words < 2)
        return fail(err, "name a command: generate, chat, score, tokenize, verify, bench or serve");
    for (cursor at = {.rest = words + 1}; *at.rest;) {
        if (!read_word(out, &at, err))
            return false;
        if (out->help || out->version)
            return true;
    }
    return check_together(out, err);
}

void release_options(options *parsed)
{
    free((void *)parsed->job.prompts.items);
    free((void *)parsed->config.items);
    free((void *)parsed->serving.api_keys.items);
    free((void *)parsed->serving.origins.items);
    free((void *)parsed->serving.hosts.items);
    json_decref(parsed->job.defaults);
    json_decref(parsed->texts);
}

static void print_flag(const char *name, const char *value_name, const char *help)
{
    enum {
        HELP_COLUMN = 32
    };
    int width = printf("  --%s %s", name, value_name);
    int gap = width < HELP_COLUMN ? HELP_COLUMN - width : 1;
    printf("%*s%s\n", *help ? gap : 0, "", help);
}

void print_help(command chosen)
{
    static const char *const value_names[] = {
        [KEY_INTEGER] = "N",    [KEY_NUMBER] = "X",        [KEY_BOOLEAN] = "",
        [KEY_STRINGS] = "TEXT", [KEY_INTEGERS] = "N,N...", [KEY_MODE] = "MODE",
        [KEY_OBJECT] = "JSON",  [KEY_TEXT] = "TEXT",
    };
    unsigned shown = chosen ? chosen : EVERY_COMMAND;
    puts("Inference in which every sequence gets the bits it would get alone.\n\n"
         "Usage: isobatch COMMAND M [FLAG]...\n       isobatch --help | --version\n");
    for (size_t i = 0; i < COUNT(commands); i++)
        if (commands[i].command & shown)
            printf("  %-10s%s\n", commands[i].name, commands[i].help);
    for (size_t i = 0; i < COUNT(flags); i++) {
        if ((flags[i].commands & shown) && flags[i].kind == HEADING)
            printf("\n%s:\n", flags[i].name);
        else if (flags[i].commands & shown)
            print_flag(flags[i].name, flags[i].value_name, flags[i].help);
    }
    if (shown & WITH_CHATS) {
        puts(chosen & (SERVE | CONVERSE)
                 ? "\nDefaults for what a request leaves out:"
                 : "\nA request is one line such as "
                   "{\"id\": \"a\", \"prompt\": \"Hi\", \"max_tokens\": 3}, with\n"
                   "prompt, prompt_token_ids or messages. "
                   "These set defaults for its other keys:");
        for (const request_key *key = request_keys; key->name; key++) {
            char name[64];
            spell_as_flag(name, key->name, strlen(key->name));
            print_flag(name, value_names[key->kind], key->help);
        }
    }
    puts("\nFor example:");
    for (size_t i = 0; i < COUNT(commands); i++)
        if (commands[i].command & shown)
            printf("  isobatch %s " EXAMPLE_MODEL "%s\n", commands[i].name,
                   commands[i].example_flags);
    puts("\nExit status: 0 all done; 1 something failed; 2 wrong usage.");
}
