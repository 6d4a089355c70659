/* From a name to a folder, downloading what is wanted if the name is a hub id. */
#ifndef ISB_FORMATS_HUB_H
#define ISB_FORMATS_HUB_H

#include "base/error.h"

/* As isb_model_locate, but only the tokenizer's files are downloaded. */
isb_status isb_hub_locate_tokenizer(const char *name, const isb_locate_options *options,
                                    char **folder, isb_error *err);

#endif
