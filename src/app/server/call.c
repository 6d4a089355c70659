#include "app/server/call.h"

#include <stdlib.h>
#include <string.h>

static bool load_body(call *asked, json_t **body)
{
    refusal *why = &asked->api.refusal;
    isb_error cause;
    isb_json_rules rules = {.max_depth = MAX_JSON_DEPTH, .unique_keys = true, .from_user = true};
    switch (isb_json_load((isb_string){asked->body, asked->body_bytes}, rules, body, &cause)) {
    case ISB_OK:
        return true;
    case ISB_NO_MEMORY:
        return refuse_memory(why);
    case ISB_UNSUPPORTED:
        return refuse_as(why, STATUS_TOO_LARGE, "", "%s", cause.message);
    default:
        return refuse(why, "", "the body is no JSON request: %s", cause.message);
    }
}

static bool translate(call *asked)
{
    refusal *why = &asked->api.refusal;
    const served_model *model = asked->api.model;
    json_t *body = NULL;
    if (!load_body(asked, &body))
        return false;
    bool ok = translate_openai(asked->api.endpoint, body, &asked->api.asked, why);
    json_decref(body);
    if (ok && asked->api.asked.model && !isb_json_is(asked->api.asked.model, model->name))
        return refuse_as(why, STATUS_NOT_FOUND, "model",
                         "the model \"%s\" is not served here: \"%s\" is",
                         json_string_value(asked->api.asked.model), model->name);
    return ok;
}

static bool reply_without_engine(call *asked)
{
    refusal *why = &asked->api.refusal;
    const isb_request *request = &asked->api.prompts[0].request;
    char *text = NULL;
    size_t n_bytes = 0;
    if (asked->api.endpoint == TOKENS_OF_TEXT)
        asked->reply = json_pack("{sIsiso}", "count", (json_int_t)request->n_prompt_tokens,
                                 "max_model_len", asked->api.model->context_tokens, "tokens",
                                 ids_json(request->prompt, request->n_prompt_tokens));
    else if (isb_tokenizer_decode(asked->api.model->requests.tokenizer, request->prompt,
                                  request->n_prompt_tokens, 0, &text, &n_bytes, &why->cause))
        return refuse_for_cause(why, "");
    else
        asked->reply = json_pack("{ss%}", "prompt", text, n_bytes);
    isb_free(text);
    if (asked->api.prompts[0].date[0])
        asked->reply = put(asked->reply, "date", json_string(asked->api.prompts[0].date));
    return asked->reply || refuse_memory(why);
}

void read_call(call *asked)
{
    if (asked->order.kind) {
        json_t *body = NULL;
        if (asked->body_bytes == 0 || load_body(asked, &body))
            (void)read_order(&asked->order, asked->query, body, &asked->api.refusal);
        json_decref(body);
        return;
    }
    bool ok = translate(asked) && prepare_exchange(&asked->api);
    free(asked->body);
    asked->body = NULL;
    if (ok && asked->api.n_choices == 0)
        (void)reply_without_engine(asked);
}

void destroy_call(call *done)
{
    release_exchange(&done->api);
    json_decref(done->reply);
    json_decref(done->order.folder);
    free(done->body);
    free(done->query);
    free(done);
}
