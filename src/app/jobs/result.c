#include "app/jobs/result.h"

#include "answers/message.h"
#include "requests/values.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

/* Reals are written with 17 digits: the float's exact value, read as a float or as a double. */
static json_t *float_json(float value)
{
    return isfinite(value) ? json_real(value) : json_null();
}

static json_t *top_json(const isb_token_value *top, int32_t n_top)
{
    json_t *list = json_array();
    for (int32_t i = 0; i < n_top && top[i].token >= 0; i++)
        list = push(list, json_pack("[io]", top[i].token, float_json(top[i].value)));
    return list;
}

/* Each step is a bijection of the state, so one differing digest always changes the outcome. */
static json_t *digest_json(const uint64_t *digests, size_t n_digests)
{
    uint64_t state = n_digests;
    for (size_t i = 0; i < n_digests; i++) {
        state = (state ^ digests[i]) * 0x9E3779B97F4A7C15U;
        state ^= state >> 32;
    }
    return json_sprintf("%016" PRIx64, state);
}

/* Some of a result's tokens, and the keys that they are written under. */
typedef struct span {
    size_t first, end;
    int32_t n_top;
    const char *ids_key, *logprobs_key, *top_key;
} span;

static json_t *put_span(json_t *object, const isb_result *result, span part)
{
    json_t *logprobs = json_array();
    json_t *tops = json_array();
    for (size_t position = part.first; position < part.end; position++) {
        bool is_reported = position >= result->first_reported;
        size_t index = position - result->first_reported;
        logprobs = push(logprobs, is_reported ? float_json(result->logprobs[index]) : json_null());
        if (part.n_top)
            tops = push(tops, is_reported
                                  ? top_json(result->top_logprobs + index * (size_t)result->n_top,
                                             part.n_top)
                                  : json_null());
    }
    object =
        put(object, part.ids_key, ids_json(result->token_ids + part.first, part.end - part.first));
    object = put(object, part.logprobs_key, logprobs);
    if (part.n_top)
        return put(object, part.top_key, tops);
    json_decref(tops);
    return object;
}

/* The tokens from `first` on, with what was reported of each. */
static json_t *put_tokens(json_t *object, const isb_result *result, size_t first, int32_t n_top)
{
    object =
        put_span(object, result,
                 (span){first, result->n_tokens, n_top, "token_ids", "logprobs", "top_logprobs"});
    if (!result->digests)
        return object;
    size_t n_before = first > result->first_reported ? first - result->first_reported : 0;
    return put(object, "digest",
               digest_json(result->digests + n_before, result->n_reported - n_before));
}

json_t *generation_json(json_t *id, const isb_result *result, int32_t n_completion_top,
                        int32_t n_prompt_top, const char *fingerprint)
{
    json_t *object = json_pack("{sOss%}", "id", id, "text", result->text, result->text_bytes);
    object = put_tokens(object, result, result->n_prompt_tokens, n_completion_top);
    if (n_prompt_top >= 0)
        object = put_span(object, result,
                          (span){0, result->n_prompt_tokens, n_prompt_top, "prompt_token_ids",
                                 "prompt_logprobs", "prompt_top_logprobs"});
    object = put(object, "prompt_tokens", json_integer((json_int_t)result->n_prompt_tokens));
    object =
        put(object, "finish_reason", json_string(result->finish == ISB_STOP ? "stop" : "length"));
    object = put(object, "seed", json_integer(result->seed));
    return put(object, "fingerprint", json_string(fingerprint));
}

json_t *put_parts(json_t *object, const isb_result *result, const chat_format *format,
                  int32_t sample_index)
{
    if (!format->thinking)
        return object;
    isb_answer_parser *parser = create_answer_parser(format, result->seed, sample_index);
    bool ok = parser && feed_answer(parser, (isb_string){result->text, result->text_bytes}, true);
    json_t *parts = ok ? message_news(parser, &(answer_progress){0}, false) : NULL;
    destroy_answer_parser(parser);
    if (!json_object_get(parts, "content"))
        parts = put(parts, "content", json_string(""));
    bool is_plain = json_equal(json_object_get(parts, "content"), json_object_get(object, "text"));
    if (!is_plain && json_object_update(object, parts) != 0) {
        json_decref(object);
        object = NULL;
    }
    json_decref(parts);
    return object;
}

json_t *score_json(json_t *id, const isb_result *result, size_t n_prompt_tokens,
                   const char *fingerprint)
{
    json_t *object = put_tokens(json_pack("{sO}", "id", id), result, 0, result->n_top);
    object = put(object, "prompt_tokens", json_integer((json_int_t)n_prompt_tokens));
    return put(object, "fingerprint", json_string(fingerprint));
}

json_t *tokens_json(json_t *id, const isb_tokenizer *tokenizer, const int32_t *ids, size_t n_ids)
{
    char *text = NULL;
    size_t n_bytes = 0;
    if (isb_tokenizer_decode(tokenizer, ids, n_ids, 0, &text, &n_bytes, NULL) != ISB_OK)
        return NULL;
    json_t *object =
        json_pack("{sOsoss%}", "id", id, "token_ids", ids_json(ids, n_ids), "text", text, n_bytes);
    isb_free(text);
    return object;
}

json_t *put_date(json_t *result, const char *date)
{
    return *date ? put(result, "date", json_string(date)) : result;
}

json_t *error_json(json_t *id, const char *message)
{
    return json_pack("{sOso}", "id", id, "error", message_json(message));
}
