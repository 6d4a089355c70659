#include "app/jobs/result.h"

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

/* The tokens from `first` on, with what was reported of each. */
static json_t *put_tokens(json_t *object, const isb_result *result, size_t first)
{
    json_t *logprobs = json_array();
    json_t *tops = json_array();
    for (size_t position = first; position < result->n_tokens; position++) {
        bool is_reported = position >= result->first_reported;
        size_t index = position - result->first_reported;
        logprobs = push(logprobs, is_reported ? float_json(result->logprobs[index]) : json_null());
        if (result->n_top)
            tops = push(tops, is_reported
                                  ? top_json(result->top_logprobs + index * (size_t)result->n_top,
                                             result->n_top)
                                  : json_null());
    }
    object =
        put(object, "token_ids", ids_json(result->token_ids + first, result->n_tokens - first));
    object = put(object, "logprobs", logprobs);
    if (result->n_top)
        object = put(object, "top_logprobs", tops);
    else
        json_decref(tops);
    if (result->digests)
        object = put(object, "digest", digest_json(result->digests, result->n_reported));
    return object;
}

json_t *generation_json(json_t *id, const isb_result *result, const char *fingerprint)
{
    json_t *object = json_pack("{sOss%}", "id", id, "text", result->text, result->text_bytes);
    object = put_tokens(object, result, result->n_prompt_tokens);
    object = put(object, "prompt_tokens", json_integer((json_int_t)result->n_prompt_tokens));
    object =
        put(object, "finish_reason", json_string(result->finish == ISB_STOP ? "stop" : "length"));
    object = put(object, "seed", json_integer(result->seed));
    return put(object, "fingerprint", json_string(fingerprint));
}

json_t *score_json(json_t *id, const isb_result *result, size_t n_prompt_tokens,
                   const char *fingerprint)
{
    json_t *object = put_tokens(json_pack("{sO}", "id", id), result, 0);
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
