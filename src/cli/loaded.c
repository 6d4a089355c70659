#include "loaded.h"

#include "terminal.h"

#include <time.h>

static bool open_weights(loaded_model *loaded, const options *flags, const char *isa,
                         isb_error *err)
{
    isb_model_options loading = flags->loading;
    loading.isa = isa;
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
    return true;
}

bool load_model(loaded_model *loaded, const options *flags, const char *isa, isb_error *err)
{
    bool only_text = flags->command == TOKENIZE;
    isb_locate_options locating = {sizeof locating, only_text || flags->loading.random_weights,
                                   show_bytes, "downloading"};
    if (!loaded->folder && isb_model_locate(flags->model, &locating, &loaded->folder, err))
        return false;
    if (only_text ? isb_tokenizer_open(loaded->folder, &loaded->tokenizer, err) != ISB_OK
                  : !open_weights(loaded, flags, isa, err))
        return false;
    clear_progress();

    /* Fixed now, so that a job that runs past midnight keeps one date. */
    struct tm today;
    strftime(loaded->date, sizeof loaded->date, "%Y-%m-%d",
             localtime_r(&(time_t){time(NULL)}, &today));
    loaded->requests = (request_context){
        .model = loaded->model,
        .tokenizer = only_text ? loaded->tokenizer : isb_model_tokenizer(loaded->model),
        .defaults = flags->defaults,
        .date = flags->date ? flags->date : loaded->date,
        .chat = flags->chat,
        .takes_completion = flags->command == SCORE || only_text,
        .digests = flags->digest || flags->command == VERIFY,
    };
    return true;
}

void unload_model(loaded_model *loaded)
{
    isb_model_destroy(loaded->model);
    isb_tokenizer_destroy(loaded->tokenizer);
    isb_free(loaded->folder);
}

void print_model(const loaded_model *loaded, const options *flags)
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
