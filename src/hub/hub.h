/* From a name to a folder, downloading what is wanted if the name is a hub id. */
#ifndef ISB_HUB_HUB_H
#define ISB_HUB_HUB_H

#include "base/error.h"
#include "json/json.h"

/* Says whether the weights are worth fetching. `opening` may be NULL. */
typedef isb_status isb_hub_check_fn(const char *folder, const isb_model_options *opening,
                                    isb_error *err);

/* As isb_model_locate. `check` is called only if weights are missing from the cache. */
isb_status isb_hub_locate_model(const char *name, const isb_locate_options *options,
                                isb_hub_check_fn *check, char **folder, isb_error *err);

/* As isb_model_locate, but only the tokenizer's files are downloaded. */
isb_status isb_hub_locate_tokenizer(const char *name, const isb_locate_options *options,
                                    char **folder, isb_error *err);

/* Likewise for an adapter's files. */
isb_status isb_hub_locate_adapter(const char *name, const isb_locate_options *options,
                                  char **folder, isb_error *err);

/* If `folder` holds an adapter and no model, locates its base model. Otherwise gives NULL. */
isb_status isb_hub_locate_base(const char *folder, const isb_locate_options *options,
                               isb_hub_check_fn *check, char **base, isb_error *err);

/* `files` is a folder or a repository, and `config` its config.json or NULL. */
typedef bool isb_has_file_fn(const void *files, const char *name);
bool isb_is_only_adapter(isb_has_file_fn *has, const void *files, const json_t *config);

/* One that we cannot read counts too: another's ids would be wrong for its model. */
bool isb_has_tokenizer(const char *folder);

#endif
