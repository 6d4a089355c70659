/* Replacing all of a model's weights with those in a folder. Every tensor is read before any is
 * written, so that even a disk that fails half way changes nothing. */
#include "base/file.h"
#include "base/memory.h"
#include "formats/gguf/gguf.h"
#include "model/model.h"

#include <stdlib.h>

typedef struct folder_update {
    isb_model_options options;
    isb_config config; /* its json is NULL if the folder has none */
    isb_checkpoint *checkpoint;
    /* One for each of the checkpoint's tensors. Those that are wanted have a name. */
    isb_named_tensor *tensors;
    const isb_named_tensor **listed;
    size_t n_listed;
} folder_update;

/* Trainers rewrite these keys, and no logit depends on them. The last is compared by itself. */
static bool is_incidental(const char *key)
{
    static const char *const keys[] = {
        "transformers_version", "dtype",         "torch_dtype",  "use_cache",    "architectures",
        "_name_or_path",        "auto_map",      "bos_token_id", "eos_token_id", "pad_token_id",
        ISB_WEIGHTS_KEY,        "vision_config", "audio_config", ISB_TEXT_CONFIG};
    for (size_t i = 0; i < ISB_COUNT(keys); i++)
        if (strcmp(key, keys[i]) == 0)
            return true;
    return false;
}

/* 10000 and 10000.0 are the same, and so is a key that one of them leaves out. */
static bool agree(json_t *own, json_t *theirs)
{
    if (!own || !theirs || json_is_null(own) || json_is_null(theirs))
        return true;
    if (json_is_number(own) && json_is_number(theirs))
        return json_number_value(own) == json_number_value(theirs);
    return json_equal(own, theirs);
}

static isb_status compare_configs(const isb_config *config, json_t *own, json_t *theirs,
                                  isb_error *err)
{
    const char *key = NULL;
    json_t *value = NULL;
    json_object_foreach(theirs, key, value)
    {
        if (!is_incidental(key) && !agree(json_object_get(own, key), value))
            return isb_fail(err, ISB_INVALID, "%s/%s differs from the model's in %s",
                            config->folder, config->file, key);
    }
    return ISB_OK;
}

static isb_status check_config(const isb_model *model, folder_update *job, isb_error *err)
{
    isb_config *config = &job->config;
    if (!isb_folder_has(config->folder, config->file))
        return ISB_OK;
    ISB_TRY(isb_json_read(config->folder, config->file, &config->json, err));
    config->unread = json_object();
    if (!config->unread)
        return isb_fail_memory(err);
    for (size_t i = 0; i < job->options.n_config_overrides; i++)
        ISB_TRY(isb_config_override(config, job->options.config_overrides[i], err));
    if (job->options.passes > 0 &&
        json_object_set_new(config->json, "total_ut_steps", json_integer(job->options.passes)) != 0)
        return isb_fail_memory(err);
    ISB_TRY(compare_configs(config, model->config, config->json, err));
    return compare_configs(config, json_object_get(model->config, ISB_TEXT_CONFIG),
                           json_object_get(config->json, ISB_TEXT_CONFIG), err);
}

static void want(folder_update *job, const isb_tensor *tensor)
{
    job->tensors[tensor - job->checkpoint->tensors].name = tensor->name;
}

static isb_status choose_tensors(const isb_weights *weights, folder_update *job, isb_error *err)
{
    const isb_checkpoint *files = job->checkpoint;
    for (const isb_weight *weight = weights->first; weight; weight = weight->next) {
        for (int32_t part = 0; part < weight->n_parts; part++) {
            const char *name = weight->parts[part].name;
            const isb_tensor *tensor = isb_checkpoint_find(files, name);
            if (!tensor)
                return isb_fail(err, ISB_DAMAGED, "%s: tensor %s is missing", files->path, name);
            ISB_TRY(isb_weight_check_shape(weight, part, tensor, files->path, ISB_DAMAGED, err));
            want(job, tensor);
        }
    }
    /* Only a config shows that other tensors are not those of a larger model. A head is passed on
     * so that it is compared with the embeddings that it is tied to. */
    for (const isb_tensor *one = files->tensors; one < files->tensors + files->n_tensors; one++)
        if (strcmp(one->name, "lm_head.weight") == 0 ||
            (!job->config.json && !isb_weights_skip(weights, one->name)))
            want(job, one);
    return ISB_OK;
}

static isb_status read_tensor(isb_tensor *tensor, isb_named_tensor *named, isb_error *err)
{
    isb_element element = ISB_BF16;
    while (element < ISB_F32 && isb_plain_encoding(element) != tensor->encoding)
        element++;
    if (isb_plain_encoding(element) != tensor->encoding)
        return isb_fail(err, ISB_UNSUPPORTED,
                        "%s: tensor %s is %s, and an update takes BF16, F16 or F32",
                        tensor->file->path, tensor->name, tensor->type_name);
    if (tensor->is_transposed) { /* it is given as it is stored */
        int64_t n_outputs = tensor->dims[0];
        tensor->dims[0] = tensor->dims[1];
        tensor->dims[1] = n_outputs;
    }
    void *data = malloc(ISB_MAX(tensor->n_bytes, 1));
    *named = (isb_named_tensor){.size = sizeof *named,
                                .name = tensor->name,
                                .data = data,
                                .element = element,
                                .n_dims = tensor->n_dims,
                                .dims = tensor->dims};
    return data ? isb_tensor_read(tensor, 0, data, tensor->n_bytes, err) : isb_fail_memory(err);
}

static isb_status read_folder(const isb_model *model, folder_update *job, isb_error *err)
{
    const char *folder = job->config.folder;
    if (isb_is_gguf(folder))
        return isb_fail(err, ISB_UNSUPPORTED, "%s: an update takes a folder, not a GGUF file",
                        folder);
    if (isb_folder_has(folder, ISB_ADAPTER_FILE))
        return isb_fail(err, ISB_UNSUPPORTED, "%s holds an adapter: an update takes whole weights",
                        folder);
    ISB_TRY(check_config(model, job, err));
    const char *named = json_string_value(isb_json_member(job->config.json, ISB_WEIGHTS_KEY));
    ISB_TRY(isb_checkpoint_open(folder, named, &job->checkpoint, err));
    ISB_TRY(isb_checkpoint_respell(job->checkpoint, &model->network.weights.spelling, err));
    size_t n_tensors = job->checkpoint->n_tensors;
    job->tensors = calloc(n_tensors + 1, sizeof *job->tensors);
    job->listed = (const isb_named_tensor **)calloc(n_tensors + 1, sizeof(void *));
    if (!job->tensors || !job->listed)
        return isb_fail_memory(err);
    ISB_TRY(choose_tensors(&model->network.weights, job, err));
    for (size_t i = 0; i < n_tensors; i++) {
        if (!job->tensors[i].name)
            continue;
        job->listed[job->n_listed++] = &job->tensors[i];
        ISB_TRY(read_tensor(&job->checkpoint->tensors[i], &job->tensors[i], err));
    }
    return ISB_OK;
}

isb_status isb_model_update_from(isb_model *model, const char *folder,
                                 const isb_model_options *options, isb_error *err)
{
    ISB_TRY(isb_model_check_updatable(model, err));
    if (!folder || !folder[0])
        return isb_fail(err, ISB_INVALID, "no folder of weights was given");
    folder_update job = {.config = {.folder = folder, .file = "config.json"}};
    ISB_TRY(isb_read_sized(&job.options, sizeof job.options, options, "isb_model_options", err));
    isb_status status = read_folder(model, &job, err);
    if (status == ISB_OK)
        status = isb_model_update(model, job.listed, job.n_listed, err);
    for (size_t i = 0; job.tensors && i < job.checkpoint->n_tensors; i++)
        free((void *)job.tensors[i].data);
    free((void *)job.listed);
    free(job.tensors);
    isb_checkpoint_destroy(job.checkpoint);
    json_decref(job.config.json);
    json_decref(job.config.unread);
    return status;
}
