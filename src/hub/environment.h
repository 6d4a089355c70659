/* The environment variables of huggingface_hub, read as it reads them. */
#ifndef ISB_HUB_ENVIRONMENT_H
#define ISB_HUB_ENVIRONMENT_H

#include "base/file.h"

/* The name of the variable that forbids the network, or NULL. */
const char *isb_hub_offline_variable(void);

const char *isb_hub_endpoint(void);
isb_status isb_hub_find_cache(isb_path *root, isb_error *err);

/* It is empty if there is none to send. */
isb_status isb_hub_find_token(isb_path *token, isb_error *err);

#endif
