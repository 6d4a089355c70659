#include "model/model.h"

#include "base/file.h"
#include "base/memory.h"
#include "formats/gguf/gguf.h"
#include "hub/gguf_files.h"
#include "hub/hub.h"
#include "model/adapter/adapter.h"
#include "model/families/families.h"
#include "model/quantization.h"
#include "model/rotary.h"
#include "text/tokenizer.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#define XXH_INLINE_ALL
#include <xxhash.h>

#define PASSES_KEY "total_ut_steps"

/* What is needed only while a model is being opened. */
typedef struct opening {
    isb_model_options options;
    bool config_only, asks_device;
    isb_config config;
    isb_quantization stored;
    isb_checkpoint *checkpoint; /* NULL with random weights */
    const char *named_folder;
    char *base_folder;          /* if the named one holds only an adapter */
    const char *adapter_folder; /* this and the next are NULL without an adapter */
    isb_lora_settings *adapter_settings;
} opening;

static isb_status find_adapter(opening *from, isb_error *err)
{
    ISB_TRY(isb_model_find_base(from->named_folder, &from->base_folder, err));
    if (from->base_folder)
        from->config.folder = from->base_folder;
    const char *adapter = from->options.adapter;
    if (from->options.random_weights)
        return adapter ? isb_fail(err, ISB_INVALID, "random weights take no adapter") : ISB_OK;
    const char *folders[] = {from->named_folder, from->base_folder};
    for (size_t i = 0; i < ISB_COUNT(folders); i++) {
        if (!folders[i] || !isb_folder_has(folders[i], ISB_ADAPTER_FILE))
            continue;
        if (adapter && strcmp(adapter, folders[i]) != 0)
            return isb_fail(err, ISB_UNSUPPORTED,
                            "%s has an adapter of its own, so %s cannot be merged into it",
                            folders[i], adapter);
        adapter = folders[i];
    }
    from->adapter_folder = adapter;
    return adapter ? isb_lora_settings_read(adapter, &from->adapter_settings, err) : ISB_OK;
}

static isb_status read_folder_config(isb_config *config, isb_error *err)
{
    isb_status status = isb_json_read(config->folder, config->file, &config->json, err);
    json_t *files = status == ISB_NOT_FOUND ? isb_list_files(config->folder) : NULL;
    isb_gguf_names ggufs = isb_name_ggufs(files);
    json_decref(files);
    if (ggufs.text[0])
        return isb_fail(err, ISB_INVALID, "%s: it has no config.json. Name a GGUF file itself: %s",
                        config->folder, ggufs.text);
    return status;
}

/* A GGUF file gives its checkpoint too. */
static isb_status read_gguf_config(opening *from, isb_error *err)
{
    from->config.file = NULL;
    ISB_TRY(isb_gguf_open(from->config.folder, &from->config.json, &from->checkpoint, err));
    if (from->options.random_weights) {
        isb_checkpoint_destroy(from->checkpoint);
        from->checkpoint = NULL;
    }
    return ISB_OK;
}

static isb_status read_config(opening *from, isb_error *err)
{
    isb_config *config = &from->config;
    ISB_TRY(isb_is_gguf(config->folder) ? read_gguf_config(from, err)
                                        : read_folder_config(config, err));
    config->unread = json_object();
    if (!config->unread)
        return isb_fail_memory(err);
    for (size_t i = 0; i < from->options.n_config_overrides; i++)
        ISB_TRY(isb_config_override(config, from->options.config_overrides[i], err));
    if (from->options.passes == 0)
        return ISB_OK;
    ISB_TRY(isb_check_count("passes", from->options.passes, 1, ISB_MAX_PASSES, err));
    char assignment[64];
    (void)snprintf(assignment, sizeof assignment, PASSES_KEY "=%" PRId64, from->options.passes);
    return isb_config_override(config, assignment, err);
}

static bool keeps_fp32(const opening *from)
{
    return from->options.dtype && strcmp(from->options.dtype, "f32") == 0;
}

static isb_status apply_adapter(opening *from, isb_error *err)
{
    /* Only the family knows whether the base model's embeddings are tied. */
    isb_network base = {0};
    isb_family_describe(&base, &from->config, from->checkpoint);
    isb_status status = ISB_OK;
    if (!isb_config_failed(&from->config)) {
        isb_adapter adapter = {
            .folder = from->adapter_folder,
            .settings = from->adapter_settings,
            .spelling = &base.weights.spelling,
            .tied = base.head == base.embeddings ? base.embeddings->parts[0].name : NULL,
            .keeps_fp32 = keeps_fp32(from),
        };
        status = isb_adapter_apply(&adapter, from->checkpoint, err);
    }
    isb_network_release(&base);
    return status;
}

static isb_status open_files(opening *from, const isb_tensor_spelling *spelling, const char *named,
                             isb_error *err)
{
    ISB_TRY(isb_checkpoint_open(from->config.folder, named, &from->checkpoint, err));
    ISB_TRY(isb_quantization_apply(&from->stored, from->checkpoint, err));
    return isb_checkpoint_respell(from->checkpoint, spelling, err);
}

static void open_checkpoint(opening *from, isb_error *fault)
{
    isb_tensor_spelling spelling = isb_family_check(&from->config);
    from->stored = isb_quantization_read(&from->config, keeps_fp32(from));
    /* What is left in f16 must not choose f32 for matrices that are widened to bf16. */
    const char *dtype = from->options.dtype;
    if (from->stored.packed.packer && (!dtype || strcmp(dtype, "auto") == 0))
        from->options.dtype = "bf16";
    const char *named = isb_config_has(&from->config, ISB_WEIGHTS_KEY)
                            ? isb_config_string(&from->config, ISB_WEIGHTS_KEY, NULL)
                            : NULL;
    if (from->options.random_weights || from->config_only || isb_config_failed(&from->config))
        return;
    if ((!from->checkpoint && open_files(from, &spelling, named, fault) != ISB_OK) ||
        (from->adapter_folder && apply_adapter(from, fault) != ISB_OK)) {
        isb_checkpoint_destroy(from->checkpoint);
        from->checkpoint = NULL;
    }
}

/* A model that could not be held says so before anyone goes looking for its files. */
static isb_status blame_files(isb_model *model, const opening *from, const isb_error *fault,
                              isb_error *err)
{
    if (isb_place_network(&model->network, &from->options, &model->device, &model->notice, err) ==
        ISB_NO_MEMORY)
        return ISB_NO_MEMORY;
    return isb_fail(err, fault->status, "%s", fault->message);
}

/* The limit enters the config, and so the fingerprint, only if the family reads it. */
static isb_status describe_within_context(isb_model *model, opening *from, isb_error *err)
{
    isb_config *config = &from->config;
    int64_t most = from->options.max_context;
    if (most != 0) {
        char assignment[64];
        ISB_TRY(isb_check_count("max_context", most, 1, INT32_MAX, err));
        (void)snprintf(assignment, sizeof assignment, ISB_CONTEXT_KEY "=%" PRId64, most);
        json_t *offered = json_deep_copy(config->json);
        isb_config trial = *config;
        trial.json = offered;
        isb_status status =
            offered ? isb_config_override(&trial, assignment, err) : isb_fail_memory(err);
        if (status == ISB_OK)
            isb_family_describe(&model->network, &trial, from->checkpoint);
        bool is_read = json_object_del(config->unread, ISB_CONTEXT_KEY) != 0;
        json_decref(is_read ? config->json : offered);
        config->json = is_read ? offered : config->json;
        model->network.context_tokens = (int32_t)ISB_MIN(model->network.context_tokens, most);
        return status;
    }
    isb_family_describe(&model->network, config, from->checkpoint);
    return ISB_OK;
}

static isb_status describe_network(isb_model *model, opening *from, isb_error *err)
{
    /* A config that is refused says more than the files it lacks, so it is reported first. */
    isb_error checkpoint_fault = {ISB_OK, ""};
    open_checkpoint(from, &checkpoint_fault);
    ISB_TRY(describe_within_context(model, from, err));
    isb_generation_read(&from->config, &model->network, !from->options.no_sampling_defaults,
                        &model->generation, &model->notice);
    if (isb_config_failed(&from->config))
        return isb_fail(err, from->config.fault->status, "%s", from->config.fault->message);
    /* Without its files, a model is refused for its size only if it cannot fit at best. */
    if (!from->checkpoint && !from->options.random_weights && !from->options.quantize &&
        from->stored.smallest != ISB_NO_ENCODING)
        isb_weights_assume(&model->network.weights, from->stored.smallest);
    if (checkpoint_fault.status != ISB_OK)
        return blame_files(model, from, &checkpoint_fault, err);
    if (from->options.passes > 0 && json_object_get(from->config.unread, PASSES_KEY))
        return isb_fail(err, ISB_INVALID, "passes is set, but a %s model does not loop",
                        model->network.family);
    const char *ignored = json_object_iter_key(json_object_iter(from->config.unread));
    if (ignored)
        isb_notice_add(&model->notice,
                       "the override of %s does nothing: this model does not read it", ignored);
    if (!from->checkpoint)
        return ISB_OK;

    ISB_TRY(isb_weights_match(&model->network.weights, from->checkpoint, err));
    const char *name = NULL;
    size_t n_unused = isb_weights_count_unused(&model->network.weights, from->checkpoint, &name);
    /* A GGUF file holds only what llama.cpp uses, so without it the result would be another. */
    if (n_unused > 0 && !from->config.file && from->options.n_config_overrides == 0)
        return isb_fail(err, ISB_UNSUPPORTED, "%s: a %s model has no use for its tensor %s",
                        from->config.folder, model->network.family, name);
    if (n_unused > 0)
        isb_notice_add(&model->notice, "the config leaves %zu of the tensors unused, such as %s",
                       n_unused, name);
    return ISB_OK;
}

static isb_status open_tokenizer(isb_model *model, const opening *from, isb_error *err)
{
    const char *named = from->options.tokenizer;
    const char *own =
        isb_has_tokenizer(from->named_folder) ? from->named_folder : from->config.folder;
    isb_status status = isb_tokenizer_open(named ? named : own, &model->tokenizer, err);
    ISB_TRY(status == ISB_NOT_FOUND && !named ? ISB_OK : status);
    return isb_tokenizer_set_chat(model->tokenizer, from->options.chat_template,
                                  from->options.system, err);
}

/* A folder with no tokenizer borrows GPT-NeoX's. Whether that is at hand must change no result. */
static int32_t find_padding(const isb_model *model)
{
    enum {
        NEOX_TOKENS = 50277,
        NEOX_PADDED = 50432
    };
    int32_t n_tokens = model->tokenizer ? model->tokenizer->n_own_ids : NEOX_TOKENS;
    int32_t vocab_size = model->network.vocab_size;
    bool is_another = n_tokens == NEOX_TOKENS && vocab_size > NEOX_PADDED;
    return is_another || n_tokens >= vocab_size ? 0 : n_tokens;
}

/* Fingerprints rest on these ids, so tokens that other files add cannot move them. */
static void take_padding(isb_model *model)
{
    int32_t first = model->network.first_padding_id = find_padding(model);
    if (first > 0 && model->tokenizer && isb_tokenizer_size(model->tokenizer) > first)
        isb_notice_add(&model->notice,
                       "token ids from %d on are not in tokenizer.json, so this model never "
                       "generates them: add them to its added_tokens",
                       first);
}

static isb_status hash_config(isb_model *model, const json_t *config, isb_error *err)
{
    char *config_text = isb_json_write(config, ISB_JSON_SORTED, NULL);
    if (!config_text)
        return isb_fail_memory(err);
    XXH128_hash_t config_hash = XXH3_128bits(config_text, strlen(config_text));
    free(config_text);
    model->config_hash[0] = config_hash.low64;
    model->config_hash[1] = config_hash.high64;
    return ISB_OK;
}

void isb_model_take_fingerprint(isb_model *model)
{
    char facts[256];
    const uint64_t *weight_hash = model->network.weights.hash;
    (void)snprintf(facts, sizeof facts,
                   "%" PRIx64 " %" PRIx64 " %" PRIx64 " %" PRIx64 " %s %s %d %d", weight_hash[0],
                   weight_hash[1], model->config_hash[0], model->config_hash[1], model->info.dtype,
                   model->device->kind, model->network.first_padding_id, isb_numerics_version());
    XXH128_hash_t hash = XXH3_128bits(facts, strlen(facts));
    (void)snprintf(model->fingerprint, sizeof model->fingerprint, "%016" PRIx64 "%016" PRIx64,
                   hash.high64, hash.low64);
}

isb_status isb_model_fill_info(isb_model *model, isb_error *err)
{
    const isb_network *network = &model->network;
    const isb_device *device = model->device;
    isb_network_needs needs;
    ISB_TRY(isb_network_measure(network, device, 1, &needs, err));
    model->info = (isb_model_info){
        .fingerprint = model->fingerprint,
        .family = network->family,
        .device = device->id,
        .device_name = device->name,
        .dtype = device->dtype == ISB_BF16 ? "bf16" : "f32",
        .notice = model->notice.text[0] ? model->notice.text : NULL,
        .vocab_size = network->vocab_size,
        .context_tokens = network->context_tokens,
        .max_new_tokens = model->generation.max_new_tokens,
        .n_parameters = network->weights.n_parameters,
        .weight_bytes = network->weights.n_bytes,
        .step_weight_bytes = needs.step_weight_bytes,
        .window_tokens = needs.window,
        .window_bytes_per_token = needs.window_page_bytes / (uint64_t)device->page_tokens,
        .cache_bytes_per_token = needs.page_bytes / (uint64_t)device->page_tokens,
        .state_bytes_per_sequence = needs.slot_bytes,
        .device_bytes = device->own_bytes,
        .hidden_size = network->hidden_size,
        .n_layers = network->n_layers * network->n_passes,
        .n_token_experts = needs.n_token_experts,
        .n_sampled_ids =
            network->first_padding_id ? network->first_padding_id : network->vocab_size,
    };
    return ISB_OK;
}

static isb_status fill_model(isb_model *model, opening *from, isb_error *err)
{
    const isb_model_options *options = &from->options;
    ISB_TRY(find_adapter(from, err));
    ISB_TRY(read_config(from, err));
    ISB_TRY(describe_network(model, from, err));
    if (options->quantize)
        ISB_TRY(isb_weights_quantise(&model->network.weights, options->quantize,
                                     model->network.embeddings, model->network.head, err));
    if (from->asks_device)
        ISB_TRY(isb_place_network(&model->network, options, &model->device, &model->notice, err));
    if (from->config_only)
        return from->asks_device && !options->tokenizer ? open_tokenizer(model, from, err) : ISB_OK;
    ISB_TRY(open_tokenizer(model, from, err));
    isb_generation_add_end(&model->generation,
                           isb_tokenizer_named_token(model->tokenizer, "eos_token"));
    if (model->network.padded_to_tokenizer)
        take_padding(model);
    ISB_TRY(isb_weights_load(&model->network.weights, model->device, from->checkpoint,
                             (isb_progress){options->progress, options->progress_user}, err));
    ISB_TRY(isb_model_fill_info(model, err));
    model->config = json_incref(from->config.json);
    ISB_TRY(hash_config(model, model->config, err));
    isb_model_take_fingerprint(model);
    return ISB_OK;
}

static isb_status open_model(const char *folder, const isb_model_options *options, bool config_only,
                             isb_model **out, isb_error *err)
{
    *out = NULL;
    if (!folder)
        return isb_fail(err, ISB_INVALID, "no model folder was given");
    isb_error config_fault = {ISB_OK, ""};
    opening from = {.config_only = config_only,
                    .named_folder = folder,
                    .asks_device = options || !config_only,
                    .config = {NULL, folder, "config.json", &config_fault, NULL}};
    ISB_TRY(isb_read_sized(&from.options, sizeof from.options, options, "isb_model_options", err));
    isb_model *model = calloc(1, sizeof *model);
    if (!model)
        return isb_fail_memory(err);

    isb_status status = fill_model(model, &from, err);
    model->rulebook = isb_rulebook_create(model->tokenizer, model->network.vocab_size);
    if (status == ISB_OK && !model->rulebook)
        status = isb_fail_memory(err);
    json_decref(from.config.json);
    json_decref(from.config.unread);
    isb_checkpoint_destroy(from.checkpoint);
    isb_lora_settings_destroy(from.adapter_settings);
    free(from.base_folder);
    if (status == ISB_OK)
        *out = model;
    else
        isb_model_destroy(model);
    return status;
}

isb_status isb_model_open(const char *folder, const isb_model_options *options, isb_model **out,
                          isb_error *err)
{
    return open_model(folder, options, false, out, err);
}

isb_status isb_model_check_config(const char *folder, const isb_model_options *options,
                                  isb_error *err)
{
    isb_model *model = NULL;
    isb_status status = open_model(folder, options, true, &model, err);
    isb_model_destroy(model);
    return status;
}

void isb_model_destroy(isb_model *model)
{
    if (!model)
        return;
    json_decref(model->config);
    isb_rulebook_destroy(model->rulebook);
    isb_tokenizer_destroy(model->tokenizer);
    isb_network_release(&model->network);
    if (model->device)
        model->device->ops->close(model->device);
    free(model);
}

isb_status isb_model_check_awake(const isb_model *model, isb_error *err)
{
    if (!model)
        return isb_fail(err, ISB_INVALID, "no model was given");
    return model->asleep ? isb_fail(err, ISB_INVALID, "the model is asleep: wake it first")
                         : ISB_OK;
}

isb_status isb_model_check_whole(const isb_model *model, isb_error *err)
{
    const isb_weights *weights = &model->network.weights;
    if (weights->n_missing == 0)
        return ISB_OK;
    return isb_fail(err, ISB_INVALID,
                    "the weights were discarded in sleep, and no update has yet given %d of them, "
                    "such as %s",
                    weights->n_missing, weights->first_missing);
}

static void fall_asleep(isb_model *model)
{
    model->asleep = true;
    model->n_changes++;
    model->n_sleeps++;
}

isb_status isb_model_sleep(isb_model *model, isb_error *err)
{
    ISB_TRY(isb_weights_park(&model->network.weights, err));
    fall_asleep(model);
    return ISB_OK;
}

void isb_model_discard(isb_model *model)
{
    /* No update could bring these back. If they cannot be parked either, they stay where they are.
     */
    if (isb_weights_find_fixed(&model->network.weights))
        (void)isb_weights_park(&model->network.weights, NULL);
    else
        isb_weights_discard(&model->network.weights);
    isb_model_take_fingerprint(model);
    fall_asleep(model);
}

isb_status isb_model_wake(isb_model *model, isb_error *err)
{
    ISB_TRY(isb_weights_unpark(&model->network.weights, err));
    model->asleep = false;
    return ISB_OK;
}

const isb_model_info *isb_model_describe(const isb_model *model)
{
    return &model->info;
}

isb_status isb_model_config(const isb_model *model, char **json, isb_error *err)
{
    *json = isb_json_write(model->config, 0, NULL);
    return *json ? ISB_OK : isb_fail_memory(err);
}

const isb_tokenizer *isb_model_tokenizer(const isb_model *model)
{
    return model->tokenizer;
}

void isb_request_init(isb_request *request, const isb_model *model)
{
    size_t size = request->size;
    memset(request, 0, size);
    memcpy(request, &model->generation.defaults, ISB_MIN(size, sizeof *request));
    request->size = size;
}
