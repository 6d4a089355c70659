#include "app/jobs/openai_batch.h"

#include <string.h>

static bool read_envelope(json_t *line, endpoint *to, isb_error *err)
{
    for (void *item = json_object_iter(line); item; item = json_object_iter_next(line, item)) {
        const char *key = json_object_iter_key(item);
        if (strcmp(key, "custom_id") != 0 && strcmp(key, "method") != 0 &&
            strcmp(key, "url") != 0 && strcmp(key, "body") != 0)
            return fail(err, "unknown key \"%s\" in a line of an OpenAI batch", key);
    }
    if (isb_json_member(line, "method") && !isb_json_is(isb_json_member(line, "method"), "POST"))
        return fail(err, "method must be \"POST\"");
    const json_t *url = isb_json_member(line, "url");
    *to = isb_json_is(url, "/v1/completions") ? COMPLETIONS
          : isb_json_is(url, "/v1/responses") ? RESPONSES
                                              : CHAT;
    return *to != CHAT || isb_json_is(url, "/v1/chat/completions") ||
           fail(err,
                "url must be \"/v1/chat/completions\", \"/v1/completions\" or \"/v1/responses\"");
}

bool translate_batch_line(json_t *line, endpoint *to, openai_request *out, refusal *why)
{
    *out = (openai_request){0};
    if (!read_envelope(line, to, &why->cause))
        return refuse_for_cause(why, "");
    return translate_openai(*to, isb_json_member(line, "body"), out, why) &&
           (!out->stream || refuse(why, "stream", "stream is not supported in a batch"));
}

/* In results of our own form. */
static bool check_answerable(const openai_request *asked, isb_error *err)
{
    if (asked->echo || asked->only_scores)
        return fail(err, "echo and max_tokens 0 are not supported in a batch: use score");
    return json_array_size(asked->requests) == 1 ||
           fail(err, "a line of a batch may hold only one prompt");
}

bool parse_any_request(const request_context *context, json_t *object, parsed_request *out,
                       isb_error *err)
{
    if (!json_object_get(object, "custom_id") && !json_object_get(object, "body"))
        return parse_request(context, object, out, err);
    *out = (parsed_request){0};
    endpoint to = CHAT;

    /* The url says whether this is a chat, whatever --chat says. */
    request_context plain = *context;
    plain.chat = false;
    openai_request asked;
    refusal why;
    bool ok = translate_batch_line(object, &to, &asked, &why);
    if (!ok)
        *err = why.cause;
    ok = ok && check_answerable(&asked, err) &&
         parse_request(&plain, json_array_get(asked.requests, 0), out, err);
    if (ok)
        complete_openai(to, &asked, context->model, out);
    release_openai(&asked);
    return ok;
}
