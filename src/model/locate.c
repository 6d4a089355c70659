/* No weights are downloaded for a model that its config already shows we cannot run. */
#include "base/file.h"
#include "base/memory.h"
#include "hub/hub.h"
#include "model/adapter/settings.h"
#include "model/model.h"

#include <stdlib.h>

static isb_status check_adapter(const char *folder, isb_error *err)
{
    isb_lora_settings *settings = NULL;
    ISB_TRY(isb_lora_settings_read(folder, &settings, err));
    isb_lora_settings_destroy(settings);
    return ISB_OK;
}

static isb_status fetch_base(const char *folder, const isb_locate_options *options, isb_error *err)
{
    isb_locate_options ours = {0};
    ISB_TRY(isb_read_sized(&ours, sizeof ours, options, "isb_locate_options", err));
    if (!ours.skip_weights && isb_folder_has(folder, ISB_ADAPTER_FILE))
        ISB_TRY(check_adapter(folder, err));
    char *base = NULL;
    ISB_TRY(isb_hub_locate_base(folder, options, isb_model_check_config, &base, err));
    free(base);
    return ISB_OK;
}

static isb_status keep_if_ok(isb_status status, char **folder)
{
    if (status != ISB_OK) {
        free(*folder);
        *folder = NULL;
    }
    return status;
}

isb_status isb_model_locate(const char *name, const isb_locate_options *options, char **folder,
                            isb_error *err)
{
    ISB_TRY(isb_hub_locate_model(name, options, isb_model_check_config, folder, err));
    return keep_if_ok(fetch_base(*folder, options, err), folder);
}

isb_status isb_adapter_locate(const char *name, const isb_locate_options *options, char **folder,
                              isb_error *err)
{
    ISB_TRY(isb_hub_locate_adapter(name, options, folder, err));
    return keep_if_ok(check_adapter(*folder, err), folder);
}

isb_status isb_model_find_base(const char *folder, char **base, isb_error *err)
{
    *base = NULL;
    if (!folder)
        return isb_fail(err, ISB_INVALID, "no model folder was given");
    isb_locate_options cached = {.size = sizeof cached, .skip_weights = true, .offline = true};
    return isb_hub_locate_base(folder, &cached, NULL, base, err);
}
