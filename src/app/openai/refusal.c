#include "app/openai/refusal.h"

#include "requests/values.h"

void set_refusal(refusal *why, int status, const char *param)
{
    why->status = status;
    snprintf(why->param, sizeof why->param, "%s", param);
}

int status_of(const isb_error *cause)
{
    return cause->status == ISB_NO_MEMORY || cause->status == ISB_DEVICE ? STATUS_INTERNAL
                                                                         : STATUS_BAD_REQUEST;
}

static const char *code_of(const refusal *why)
{
    switch (why->status) {
    case STATUS_UNAUTHORIZED:
        return "invalid_api_key";
    case STATUS_NOT_FOUND:
        return why->param[0] ? "model_not_found" : "unknown_url";
    case STATUS_TOO_MANY:
        return "rate_limit_exceeded";
    default:
        return NULL;
    }
}

json_t *refusal_json(const refusal *why)
{
    const char *type = why->status >= STATUS_INTERNAL   ? "server_error"
                       : why->status == STATUS_TOO_MANY ? "rate_limit_error"
                                                        : "invalid_request_error";
    return json_pack("{s{sosssoss?}}", "error", "message", message_json(why->cause.message), "type",
                     type, "param", why->param[0] ? message_json(why->param) : json_null(), "code",
                     code_of(why));
}
