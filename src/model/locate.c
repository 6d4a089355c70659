/* No weights are downloaded for a model that its config already shows we cannot run. */
#include "hub/hub.h"
#include "model/model.h"

isb_status isb_model_locate(const char *name, const isb_locate_options *options, char **folder,
                            isb_error *err)
{
    return isb_hub_locate_model(name, options, isb_model_check_config, folder, err);
}
