/* The model that an adapter's folder stands on. */
#include "base/file.h"
#include "formats/checkpoint.h"
#include "formats/json.h"
#include "hub/hub.h"

#include <stdlib.h>

bool isb_is_only_adapter(isb_has_file_fn *has, const void *files, const json_t *config)
{
    if (!has(files, ISB_ADAPTER_FILE))
        return false;
    if (!has(files, "config.json"))
        return true;
    /* Some trainers save the base model's config beside an adapter. */
    for (const isb_checkpoint_layout *layout = isb_checkpoint_layouts; layout->name; layout++)
        if (has(files, layout->name))
            return false;
    for (const isb_checkpoint_layout *layout = isb_adapter_layouts; layout->name; layout++)
        if (has(files, layout->name))
            return !json_object_get(config, ISB_WEIGHTS_KEY);
    return false;
}

static bool folder_has(const void *folder, const char *name)
{
    return isb_folder_has(folder, name);
}

static isb_status name_base(const char *folder, const json_t *settings, isb_path *name,
                            isb_error *err)
{
    const char *base = json_string_value(json_object_get(settings, "base_model_name_or_path"));
    const char *revision = json_string_value(json_object_get(settings, "revision"));
    if (!base || !*base)
        return isb_fail(err, ISB_INVALID,
                        "%s/" ISB_ADAPTER_FILE ": it has no base_model_name_or_path: name the base "
                        "as the model, and this as its adapter",
                        folder);
    bool is_pinned = revision && !isb_path_exists(base);
    return isb_path_format(name, err, "%s%s%s", base, is_pinned ? "@" : "",
                           is_pinned ? revision : "");
}

isb_status isb_hub_locate_base(const char *folder, const isb_locate_options *options,
                               isb_hub_check_fn *check, char **base, isb_error *err)
{
    *base = NULL;
    if (!isb_folder_has(folder, ISB_ADAPTER_FILE))
        return ISB_OK;
    json_t *json = NULL;
    /* A config that cannot be read is reported when the model is opened. */
    if (isb_json_read(folder, "config.json", &json, NULL) == ISB_NO_MEMORY)
        return isb_fail_memory(err);
    bool has_base = isb_is_only_adapter(folder_has, folder, json);
    json_decref(json);
    if (!has_base)
        return ISB_OK;

    isb_path name;
    ISB_TRY(isb_json_read(folder, ISB_ADAPTER_FILE, &json, err));
    isb_status status = name_base(folder, json, &name, err);
    json_decref(json);
    ISB_TRY(status);
    status = isb_hub_locate_model(name.text, options, check, base, err);
    if (status != ISB_OK)
        isb_error_prefix(err, "%s: the adapter's base model", folder);
    return status;
}
