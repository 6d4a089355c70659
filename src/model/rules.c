/* Rules for structured output, over a model's vocabulary. */
#include "model/model.h"

isb_status isb_rule_compile(const isb_model *model, const char *json, size_t json_bytes,
                            isb_rule **out, isb_error *err)
{
    *out = NULL;
    if (!model || !json)
        return isb_fail(err, ISB_INVALID, "no %s was given", model ? "rule" : "model");
    return isb_rulebook_compile(model->rulebook, (isb_string){json, json_bytes}, out, err);
}
