/* Which tokenizer a model uses when its folder has none. */
#include "base/file.h"
#include "base/memory.h"
#include "formats/gguf/gguf.h"
#include "formats/json.h"
#include "hub/hub.h"

#include <stdlib.h>

static const char mamba2_tokenizer[] = "EleutherAI/gpt-neox-20b";

bool isb_has_tokenizer(const char *folder)
{
    static const char *const names[] = {"tokenizer.json", "tokenizer_config.json",
                                        "tokenizer.model", "tiktoken.model", "vocab.json"};
    for (size_t i = 0; i < ISB_COUNT(names); i++)
        if (isb_folder_has(folder, names[i]))
            return true;
    return isb_is_gguf(folder);
}

/* A config that cannot be read is reported when the model is opened. */
static bool is_mamba2(const char *folder)
{
    json_t *config = NULL;
    if (isb_json_read(folder, "config.json", &config, NULL) != ISB_OK)
        return false;
    bool found =
        isb_json_is(json_object_get(config, "model_type"), "mamba2") ||
        isb_json_is(json_object_get(json_object_get(config, "ssm_cfg"), "layer"), "Mamba2");
    json_decref(config);
    return found;
}

isb_status isb_tokenizer_locate(const char *model_folder, const char *name,
                                const isb_locate_options *options, char **folder, isb_error *err)
{
    *folder = NULL;
    if (name)
        return isb_hub_locate_tokenizer(name, options, folder, err);
    if (!model_folder)
        return isb_fail(err, ISB_INVALID, "no model folder was given");
    if (isb_has_tokenizer(model_folder))
        return ISB_OK;
    isb_locate_options cached = {.size = sizeof cached, .skip_weights = true, .offline = true};
    ISB_TRY(isb_hub_locate_base(model_folder, &cached, NULL, folder, err));
    if (*folder && isb_has_tokenizer(*folder))
        return ISB_OK;
    bool borrows = is_mamba2(*folder ? *folder : model_folder);
    free(*folder);
    *folder = NULL;
    if (!borrows)
        return ISB_OK;
    isb_status status = isb_hub_locate_tokenizer(mamba2_tokenizer, options, folder, err);
    if (status != ISB_OK)
        isb_error_prefix(err, "the model has no tokenizer, and cannot borrow one");
    return status;
}
