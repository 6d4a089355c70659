/* From a name to a folder, downloading what is wanted if the name is a hub id. */
#ifndef ISB_HUB_HUB_H
#define ISB_HUB_HUB_H

#include "base/error.h"

/* Says whether the weights are worth fetching. `opening` may be NULL. */
typedef isb_status isb_hub_check_fn(const char *folder, const isb_model_options *opening,
                                    isb_error *err);

/* As isb_model_locate. `check` is called only if weights are missing from the cache. */
isb_status isb_hub_locate_model(const char *name, const isb_locate_options *options,
                                isb_hub_check_fn *check, char **folder, isb_error *err);

/* As isb_model_locate, but only the tokenizer's files are downloaded. */
isb_status isb_hub_locate_tokenizer(const char *name, const isb_locate_options *options,
                                    char **folder, isb_error *err);

#endif
