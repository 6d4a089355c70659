#include "app/jobs/loaded.h"

#include "app/base/terminal.h"
#include "json/json.h"

#include <errno.h>
#include <limits.h>
#include <time.h>
#include <unistd.h>

static void show_notice(void *user, const char *message)
{
    (void)user;
    report("%s", message);
}

bool reload_model(loaded_model *loaded, const job_options *flags, const char *isa, isb_error *err)
{
    isb_model_options loading = flags->loading;
    loading.isa = isa;
    loading.tokenizer = loaded->tokenizer_folder;
    loading.adapter = loaded->adapter_folder;
    loading.progress = show_bytes;
    loading.progress_user = "loading";
    isb_model_destroy(loaded->model);
    double start = seconds_now();
    if (isb_model_open(loaded->folder, &loading, &loaded->model, err) != ISB_OK)
        return false;
    loaded->load_seconds = seconds_now() - start;
    loaded->info = isb_model_describe(loaded->model);
    if (loaded->info->notice && !isa)
        report("%s", loaded->info->notice);
    loaded->requests.model = loaded->model;
    loaded->requests.tokenizer = isb_model_tokenizer(loaded->model);
    return true;
}

/* A tokenizer that the user did not name is downloaded only for text, so that token ids never wait
 * for the network. */
static bool locate_tokenizer(loaded_model *loaded, const job_options *flags, input *source,
                             isb_error *err)
{
    isb_locate_options locating = {
        sizeof locating,      true, show_bytes, "downloading", .offline = !flags->tokenizer,
        .notice = show_notice};
    char **folder = &loaded->tokenizer_folder;
    isb_error cause;
    if (!isb_tokenizer_locate(loaded->folder, flags->tokenizer, &locating, folder, &cause))
        return true;
    if (flags->tokenizer)
        return fail(err, "--tokenizer: %s", cause.message);

    bool all_need_it = flags->command == TOKENIZE || flags->prompts.n > 0;
    if (all_need_it || flags->command & (SERVE | CONVERSE) || (source && foresee_text(source))) {
        locating.offline = false;
        if (!isb_tokenizer_locate(loaded->folder, NULL, &locating, folder, &cause))
            return true;
        if (all_need_it || cause.status == ISB_INTERRUPTED)
            return fail(err, "%s. Name a folder or hub id with --tokenizer", cause.message);
        report("%s", cause.message);
    }
    if (flags->command == GENERATE || flags->command == SERVE)
        report("running without a tokenizer: results have no text. --tokenizer names one");
    return true;
}

static bool open_tokenizer(loaded_model *loaded, const job_options *flags, isb_error *err)
{
    const char *folder = loaded->tokenizer_folder ? loaded->tokenizer_folder : loaded->folder;
    bool ok = isb_tokenizer_open(folder, &loaded->tokenizer, err) == ISB_OK &&
              isb_tokenizer_set_chat(loaded->tokenizer, flags->loading.chat_template,
                                     flags->loading.system, err) == ISB_OK;
    loaded->requests.tokenizer = loaded->tokenizer;
    return ok;
}

static bool samples(const job_options *flags)
{
    const json_t *mode = json_object_get(flags->defaults, "logprobs_mode");
    return flags->command & (GENERATE | SERVE | CONVERSE) ||
           (flags->command == SCORE && isb_json_is(mode, "processed"));
}

const char *config_folder(const loaded_model *loaded)
{
    return loaded->base_folder ? loaded->base_folder : loaded->folder;
}

static void mention_defaults(const loaded_model *loaded, const job_options *flags)
{
    isb_request request = {.size = sizeof request};
    isb_request_init(&request, loaded->model);
    const struct {
        const char *key;
        double value, neutral;
    } settings[] = {
        {"temperature", request.temperature, 1},
        {"top_k", request.top_k, 0},
        {"top_p", request.top_p, 1},
        {"min_p", request.min_p, 0},
        {"repetition_penalty", request.repetition_penalty, 1},
        {"max_tokens", (double)loaded->info->max_new_tokens, 0},
    };
    char taken[256] = "";
    for (size_t i = 0; i < sizeof settings / sizeof *settings; i++) {
        size_t used = strlen(taken);
        if (settings[i].value != settings[i].neutral &&
            !json_object_get(flags->defaults, settings[i].key))
            snprintf(taken + used, sizeof taken - used, ", %s %g", settings[i].key,
                     settings[i].value);
    }
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/generation_config.json", config_folder(loaded));
    const char *source = access(path, F_OK) == 0 ? "generation_config.json"
                         : errno == ENOTDIR      ? "the GGUF file"
                                                 : "config.json";
    if (taken[0])
        report("sampling defaults from %s: %s", source, taken + 2);
}

/* On the model's device, and otherwise as it is. */
static bool load_draft_model(loaded_model *loaded, const job_options *flags, isb_error *err)
{
    if (!flags->draft_model || flags->engine.speculate == ISB_SPECULATE_OFF ||
        flags->command == SCORE)
        return true;
    isb_model_options loading = {sizeof loading,
                                 .device = loaded->info->device,
                                 .random_weights = flags->loading.random_weights,
                                 .progress = show_bytes,
                                 .progress_user = "loading",
                                 .max_context = loaded->info->context_tokens};
    isb_locate_options locating = {sizeof locating, loading.random_weights, show_bytes,
                                   "downloading",   .opening = &loading,    .notice = show_notice};
    char *folder = NULL;
    isb_error cause;
    bool ok = isb_model_locate(flags->draft_model, &locating, &folder, &cause) == ISB_OK &&
              isb_model_open(folder, &loading, &loaded->draft_model, &cause) == ISB_OK;
    isb_free(folder);
    return ok || fail(err, "--draft-model: %s", cause.message);
}

static bool fit_limits(loaded_model *loaded, const job_options *flags, isb_error *err)
{
    const isb_model_info *info = loaded->info;
    loaded->engine = flags->engine;
    loaded->engine.draft_model = loaded->draft_model;
    if (flags->loading.max_context > info->context_tokens)
        return fail(err, "--max-model-len is more than the model's context of %d",
                    info->context_tokens);
    double allowed = flags->gpu_share * (double)info->device_bytes;
    double taken = (double)info->weight_bytes;
    if (loaded->draft_model)
        taken += (double)isb_model_describe(loaded->draft_model)->weight_bytes;
    double left = allowed - taken;
    if (allowed > 0 && left < 1)
        return fail(err, "--gpu-memory-utilization allows %.1f GB, and the weights take %.1f GB",
                    allowed / 1e9, taken / 1e9);
    if (allowed > 0 && !loaded->engine.max_cache_bytes) {
        loaded->engine.max_cache_bytes = (int64_t)left;
        loaded->share_bytes = (int64_t)left + (int64_t)info->weight_bytes;
    }
    return true;
}

bool load_model(loaded_model *loaded, const job_options *flags, input *source, isb_error *err)
{
    bool only_text = flags->command == TOKENIZE;
    /* Fixed now, so that a job that runs past midnight keeps one date. */
    struct tm today;
    strftime(loaded->date, sizeof loaded->date, "%Y-%m-%d",
             localtime_r(&(time_t){time(NULL)}, &today));
    loaded->requests = (request_context){
        .defaults = flags->defaults,
        .date = flags->date ? flags->date : loaded->date,
        .chat = flags->chat,
        .takes_completion = flags->command == SCORE || only_text,
        .digests = flags->digest || flags->command == VERIFY,
    };

    isb_model_options opening = flags->loading;
    opening.tokenizer = flags->tokenizer;
    isb_locate_options locating = {sizeof locating,     only_text || flags->loading.random_weights,
                                   show_bytes,          "downloading",
                                   .opening = &opening, .notice = show_notice};
    bool ok = !flags->adapter || only_text ||
              isb_adapter_locate(flags->adapter, &locating, &loaded->adapter_folder, err) == ISB_OK;
    opening.adapter = loaded->adapter_folder;
    ok = ok && isb_model_locate(flags->model, &locating, &loaded->folder, err) == ISB_OK &&
         isb_model_find_base(loaded->folder, &loaded->base_folder, err) == ISB_OK &&
         locate_tokenizer(loaded, flags, source, err) &&
         (only_text ? open_tokenizer(loaded, flags, err)
                    : reload_model(loaded, flags, NULL, err) &&
                          load_draft_model(loaded, flags, err) && fit_limits(loaded, flags, err));
    clear_progress();
    if (ok && samples(flags))
        mention_defaults(loaded, flags);
    return ok;
}

void unload_model(loaded_model *loaded)
{
    isb_model_destroy(loaded->model);
    isb_model_destroy(loaded->draft_model);
    isb_tokenizer_destroy(loaded->tokenizer);
    isb_free(loaded->folder);
    isb_free(loaded->base_folder);
    isb_free(loaded->adapter_folder);
    isb_free(loaded->tokenizer_folder);
}

void print_model(const loaded_model *loaded, const job_options *flags)
{
    const isb_model_info *info = loaded->info;
    printf("%s: %s, %.4g M parameters, %s on %s (%s), fingerprint %s\n", flags->model, info->family,
           (double)info->n_parameters / 1e6, info->dtype, info->device, info->device_name,
           info->fingerprint);
}

void make_up_prompt(const loaded_model *loaded, uint64_t key, int32_t *ids, size_t n_ids)
{
    uint64_t state = key * 0x9E3779B97F4A7C15U;
    for (size_t i = 0; i < n_ids; i++) {
        state = state * 6364136223846793005U + 1442695040888963407U; /* Knuth's MMIX generator */
        ids[i] = (int32_t)((state >> 33) % (uint64_t)loaded->info->vocab_size);
    }
}
