/* The request reader, for C programs and for Python. */
#include "requests/request.h"

#include <stdlib.h>

typedef struct owned_request {
    isb_parsed_request visible; /* first, so that its address is the whole's */
    parsed_request parsed;
} owned_request;

static bool parse(const isb_model *model, isb_string text, isb_purpose purpose, owned_request *out,
                  isb_error *err)
{
    request_context context = {
        .model = purpose == ISB_TO_TOKENIZE ? NULL : model,
        .tokenizer = isb_model_tokenizer(model),
        .takes_completion = purpose != ISB_TO_GENERATE,
    };
    json_t *object = NULL;
    isb_json_rules rules = {.unique_keys = true, .from_user = true};
    if (isb_json_load(text, rules, &object, err) != ISB_OK) {
        err->status = err->status == ISB_NO_MEMORY ? ISB_NO_MEMORY : ISB_INVALID;
        return false;
    }
    parsed_request *parsed = &out->parsed;
    bool ok = read_request(&context, object, parsed, err);
    json_decref(object);
    if (purpose == ISB_TO_SCORE) {
        parsed->request.score_from = 1;
        parsed->request.max_tokens = 0;
        parsed->n_samples = 1;
    }
    out->visible =
        (isb_parsed_request){&parsed->request,         parsed->n_prompt_tokens,
                             parsed->n_samples,        parsed->date[0] ? parsed->date : NULL,
                             parsed->n_completion_top, parsed->n_prompt_top};
    return ok;
}

isb_status isb_request_parse(const isb_model *model, const char *json, size_t json_bytes,
                             isb_purpose purpose, isb_parsed_request **out, isb_error *err)
{
    isb_error unread;
    err = err ? err : &unread;
    owned_request *owned = calloc(1, sizeof *owned);
    bool ok = (owned || fail_memory(err)) && (model || fail(err, "no model was given")) &&
              parse(model, (isb_string){json, json_bytes}, purpose, owned, err);
    *out = ok ? &owned->visible : NULL;
    if (!ok)
        isb_parsed_request_destroy((isb_parsed_request *)owned);
    return ok ? ISB_OK : err->status;
}

void isb_parsed_request_destroy(isb_parsed_request *parsed)
{
    owned_request *owned = (owned_request *)parsed;
    if (owned)
        release_request(&owned->parsed);
    free(owned);
}

isb_status isb_answer_parser_create(const isb_parsed_request *chat, int64_t seed,
                                    int32_t sample_index, isb_answer_parser **out, isb_error *err)
{
    isb_error unread;
    err = err ? err : &unread;
    const chat_format *format = chat ? &((const owned_request *)chat)->parsed.answers : NULL;
    bool is_chat = format && format->thinking;
    *out = is_chat ? create_answer_parser(format, seed, sample_index) : NULL;
    bool ok = (is_chat || fail(err, "the request has no messages")) && (*out || fail_memory(err));
    return ok ? ISB_OK : err->status;
}

void isb_answer_parser_destroy(isb_answer_parser *parser)
{
    destroy_answer_parser(parser);
}

isb_status isb_answer_parser_feed(isb_answer_parser *parser, const char *text, size_t text_bytes,
                                  bool is_last, isb_error *err)
{
    isb_error unread;
    err = err ? err : &unread;
    bool ok = feed_answer(parser, (isb_string){text, text_bytes}, is_last) || fail_memory(err);
    return ok ? ISB_OK : err->status;
}

const isb_answer_part *isb_answer_parser_part(const isb_answer_parser *parser, size_t index)
{
    return answer_part(parser, index);
}
