/* vLLM's /inference/v1/generate asks for a completion of token ids, in a body of another shape. */
#include "app/openai/openai.h"
#include "base/names.h"

static bool copy_member(json_t *flat, const char *name, json_t *value, refusal *why)
{
    return json_object_set_nocheck(flat, name, value) == 0 || refuse_memory(why);
}

static bool flatten(json_t *body, json_t *flat, refusal *why)
{
    static const char *const copied[] = {"model",          "cache_salt",       "stream",
                                         "stream_options", "return_token_ids", NULL};
    static const char *const read[] = {"token_ids", "sampling_params", "request_id", NULL};
    json_t *params = isb_json_member(body, "sampling_params");
    json_t *ids = isb_json_member(body, "token_ids");
    const json_t *request_id = isb_json_member(body, "request_id");
    if (!json_is_object(params))
        return refuse(why, "sampling_params", "sampling_params must be an object");
    if (!json_is_number(json_array_get(ids, 0)))
        return refuse(why, "token_ids", "token_ids must be a list of one token id or more");
    if (request_id && !json_is_string(request_id))
        return refuse(why, "request_id", "request_id must be a string");
    for (void *item = json_object_iter(params); item; item = json_object_iter_next(params, item)) {
        const char *name = json_object_iter_key(item);
        if (isb_is_among(name, (const char *[]){"prompt", "echo", NULL}))
            return refuse(why, name, "the parameter %s is not supported", name);
        if (!copy_member(flat, name, json_object_iter_value(item), why))
            return false;
    }
    for (void *item = json_object_iter(body); item; item = json_object_iter_next(body, item)) {
        const char *name = json_object_iter_key(item);
        json_t *value = isb_json_member(body, name);
        bool is_neutral =
            strcmp(name, "priority") == 0 && json_is_number(value) && json_number_value(value) == 0;
        if (!value || is_neutral || isb_is_among(name, read))
            continue;
        if (!isb_is_among(name, copied))
            return refuse(why, name, "the parameter %s is not supported", name);
        if (!copy_member(flat, name, value, why))
            return false;
    }
    return copy_member(flat, "prompt", ids, why);
}

bool translate_token_request(json_t *body, openai_request *out, refusal *why)
{
    *out = (openai_request){0};
    json_t *flat = json_object();
    bool ok = (flat || refuse_memory(why)) && flatten(body, flat, why) &&
              translate_openai(COMPLETIONS, flat, out, why);
    out->request_id = json_incref(isb_json_member(body, "request_id"));
    json_decref(flat);
    return ok;
}
