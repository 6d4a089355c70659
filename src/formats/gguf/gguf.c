/* Opening a GGUF file as a model, and what its steps share. */
#include "formats/gguf/architecture.h"
#include "formats/gguf/container.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

enum {
    MAX_COUNT = 1 << 30
};

void isb_gguf_fail(isb_gguf_model *model, isb_status status, const char *format, ...)
{
    if (model->fault.status != ISB_OK)
        return;
    char cause[sizeof model->fault.message * 3 / 4];
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(cause, sizeof cause, format, arguments);
    va_end(arguments);
    isb_error_set(&model->fault, status, "%s: %s", model->checkpoint->path, cause);
}

json_t *isb_gguf_get(const isb_gguf_model *model, const char *key)
{
    char whole[128];
    (void)snprintf(whole, sizeof whole, "%s.%s", model->architecture->name, key);
    return json_object_get(model->metadata, whole);
}

json_int_t isb_gguf_count(isb_gguf_model *model, const char *key)
{
    json_int_t count = json_integer_value(isb_gguf_get(model, key));
    if (count >= 1 && count <= MAX_COUNT)
        return count;
    isb_gguf_fail(model, ISB_DAMAGED, "%s.%s must be an integer from 1 to %d",
                  model->architecture->name, key, MAX_COUNT);
    return 1;
}

void isb_gguf_set(isb_gguf_model *model, json_t *object, const char *key, json_t *value)
{
    if (json_object_set_new(object, key, value) != 0)
        isb_gguf_fail(model, ISB_NO_MEMORY, "out of memory");
}

const isb_tensor *isb_gguf_find(const isb_gguf_model *model, json_int_t block, const char *name)
{
    char whole[128];
    (void)snprintf(whole, sizeof whole, "blk.%" JSON_INTEGER_FORMAT ".%s", block, name);
    return isb_checkpoint_find(model->checkpoint, whole);
}

static void find_architecture(isb_gguf_model *model)
{
    const json_t *type = json_object_get(model->metadata, "general.type");
    const json_t *name = json_object_get(model->metadata, "general.architecture");
    if (json_is_string(type) && !isb_json_is(type, "model"))
        isb_gguf_fail(model, ISB_UNSUPPORTED, "general.type \"%s\" is not supported, only a model",
                      json_string_value(type));
    if (!json_is_string(name))
        isb_gguf_fail(model, ISB_DAMAGED, "general.architecture is missing");
    /* Such a file has the usual tensors, but their inputs must be rotated first. */
    if (json_object_get(model->metadata, "prism.hadamard.version"))
        isb_gguf_fail(model, ISB_UNSUPPORTED, "prism.hadamard is not supported");
    char known[256] = "";
    for (const isb_gguf_architecture *one = isb_gguf_architectures; one->name; one++) {
        if (isb_json_is(name, one->name))
            model->architecture = one;
        (void)snprintf(known + strlen(known), sizeof known - strlen(known), ", %s", one->name);
    }
    if (!model->architecture && json_is_string(name))
        isb_gguf_fail(model, ISB_UNSUPPORTED, "architecture \"%.64s\" is not supported, only%s",
                      json_string_value(name), known + 1);
}

isb_status isb_gguf_open(const char *path, json_t **config, isb_checkpoint **checkpoint,
                         isb_error *err)
{
    static void (*const steps[])(isb_gguf_model *) = {
        find_architecture, isb_gguf_unfuse_tensors, isb_gguf_make_config, isb_gguf_rename_tensors};
    *config = NULL;
    *checkpoint = NULL;
    isb_gguf_model model = {.checkpoint = calloc(1, sizeof *model.checkpoint)};
    if (!model.checkpoint)
        return isb_fail_memory(err);
    json_t *metadata = NULL;
    model.fault.status = isb_gguf_list(path, &metadata, model.checkpoint, &model.fault);
    model.metadata = metadata;
    for (size_t i = 0; i < sizeof steps / sizeof *steps && model.fault.status == ISB_OK; i++)
        steps[i](&model);
    json_decref(metadata);
    if (model.fault.status != ISB_OK) {
        json_decref(model.config);
        isb_checkpoint_destroy(model.checkpoint);
        return isb_fail(err, model.fault.status, "%s", model.fault.message);
    }
    *config = model.config;
    *checkpoint = model.checkpoint;
    return ISB_OK;
}
