#include "app/openai/answer.h"

#include "app/openai/logprobs.h"
#include "app/openai/response.h"
#include "requests/values.h"

#include <stdlib.h>
#include <string.h>

static size_t index_of(const choice *one)
{
    return (size_t)(one - one->exchange->choices);
}

/* Empty without a tokenizer. */
static json_t *prompt_text(const choice *one)
{
    const isb_tokenizer *tokenizer = one->exchange->model->requests.tokenizer;
    const isb_request *request = &one->prompt->request;
    char *text = NULL;
    size_t n_bytes = 0;
    if (!tokenizer)
        return json_string("");
    (void)isb_tokenizer_decode(tokenizer, request->prompt, request->n_prompt_tokens, 0, &text,
                               &n_bytes, NULL);
    json_t *made = json_stringn(text, n_bytes);
    isb_free(text);
    return made;
}

static json_t *chat_choice(const update *news, json_t *made)
{
    choice *one = news->choice;
    const openai_request *asked = &one->exchange->asked;
    json_t *gained = message_news(one->parser, &one->told, asked->stream);
    json_t *content = json_object_get(gained, "tool_calls") ? json_null() : json_string("");
    json_t *message = one->has_begun ? json_object()
                                     : json_pack("{sssO}", "role", "assistant", "content", content);
    if (json_object_update(message, gained) != 0) {
        json_decref(message);
        message = NULL;
    }
    json_decref(content);
    json_decref(gained);
    if (!asked->stream)
        message = put(message, "refusal", json_null());
    made = put(made, asked->stream ? "delta" : "message", message);
    return put(made, "logprobs", asked->logprobs ? chat_logprobs_json(news) : json_null());
}

static json_t *joined_json(const json_t *start, isb_string rest)
{
    size_t n_bytes = json_string_length(start);
    char *text = start ? malloc(n_bytes + rest.n_bytes + 1) : NULL;
    if (!text)
        return NULL;
    memcpy(text, json_string_value(start), n_bytes);
    memcpy(text + n_bytes, rest.text, rest.n_bytes);
    json_t *joined = json_stringn(text, n_bytes + rest.n_bytes);
    free(text);
    return joined;
}

static json_t *completion_choice(const update *news, json_t *made)
{
    const choice *one = news->choice;
    const openai_request *asked = &one->exchange->asked;
    bool echoes = asked->echo && !one->has_begun;
    json_t *given = isb_json_member(
        json_array_get(asked->requests, (size_t)(one->prompt - one->exchange->prompts)), "prompt");
    json_t *echoed = !echoes ? NULL : given ? json_incref(given) : prompt_text(one);
    made = put(made, "text",
               echoes ? joined_json(echoed, news->text)
                      : json_stringn(news->text.text, news->text.n_bytes));
    made = put(made, "logprobs",
               asked->logprobs ? completion_logprobs_json(news, echoed) : json_null());
    json_decref(echoed);
    return made;
}

static json_t *tokens_choice(const update *news, json_t *made)
{
    return put(made, "logprobs",
               news->choice->exchange->asked.logprobs ? chat_logprobs_json(news) : json_null());
}

static json_t *finish_json(const update *news)
{
    if (news->finish == ISB_UNFINISHED)
        return json_null();
    return json_string(news->finish == ISB_LENGTH         ? "length"
                       : news->finish == ISB_CANCELLED    ? "abort"
                       : news->choice->told.n_whole_calls ? "tool_calls"
                                                          : "stop");
}

static json_t *stop_reason_json(const update *news)
{
    if (news->stop_index < 0)
        return news->stop_token < 0 ? json_null() : json_integer(news->stop_token);
    isb_string stop = news->choice->prompt->request.stop[news->stop_index];
    return json_stringn(stop.text, stop.n_bytes);
}

bool take_update(const update *news)
{
    choice *one = news->choice;
    exchange *asked = one->exchange;
    const isb_request *request = &one->prompt->request;
    asked->n_completion_tokens += news->n_tokens - news->n_scored;
    if (!one->has_begun && index_of(one) % (size_t)one->prompt->n_samples == 0)
        asked->n_cached_tokens += news->n_cached_tokens;
    one->finish = news->finish;
    if (!(asked->endpoint & (CHAT | RESPONSES)))
        return true;
    if (!one->parser)
        one->parser =
            create_answer_parser(&one->prompt->answers, request->seed, (int32_t)index_of(one));
    return one->parser && feed_answer(one->parser, news->text, news->finish != ISB_UNFINISHED);
}

json_t *choice_json(const update *news)
{
    choice *one = news->choice;
    const exchange *asked = one->exchange;
    const isb_request *request = &one->prompt->request;
    size_t n_new = news->n_tokens - news->n_scored;
    if (!take_update(news))
        return NULL;
    json_t *made = json_pack("{sI}", "index", (json_int_t)index_of(one));
    made = asked->endpoint == CHAT               ? chat_choice(news, made)
           : asked->endpoint == TOKENS_OF_TOKENS ? tokens_choice(news, made)
                                                 : completion_choice(news, made);
    made = put(made, "finish_reason", finish_json(news));
    made = put(made, "stop_reason", stop_reason_json(news));
    if (one->prompt->n_prompt_top >= 0 && (!scores_prompt_once(asked) || index_of(one) == 0))
        made = put(made, "prompt_logprobs", prompt_logprobs_json(news));
    if (request->seed != asked->prompts[0].request.seed)
        made = put(made, "seed", json_integer(request->seed));
    if (asked->asked.return_token_ids || asked->endpoint == TOKENS_OF_TOKENS)
        made = put(made, "token_ids",
                   ids_json(n_new ? news->token_ids + news->n_scored : NULL, n_new));
    if (asked->asked.return_token_ids && !one->has_begun)
        made = put(made, "prompt_token_ids", ids_json(request->prompt, request->n_prompt_tokens));
    one->has_begun = true;
    return made;
}

size_t count_prompt_tokens(const exchange *asked)
{
    size_t n_tokens = 0;
    for (size_t i = 0; i < asked->n_prompts; i++)
        n_tokens += asked->prompts[i].request.n_prompt_tokens;
    return n_tokens;
}

/* vLLM gives a chat's beside the choices, and a completion's in each. */
static json_t *lift_prompt_logprobs(json_t *answer)
{
    json_t *first = json_array_get(json_object_get(answer, "choices"), 0);
    json_t *scores = json_incref(json_object_get(first, "prompt_logprobs"));
    if (!scores)
        return answer;
    json_object_del(first, "prompt_logprobs");
    return put(answer, "prompt_logprobs", scores);
}

json_t *answer_json(const exchange *asked, json_t *choices, bool with_usage)
{
    const char *kind = asked->endpoint != CHAT ? "text_completion"
                       : asked->asked.stream   ? "chat.completion.chunk"
                                               : "chat.completion";
    json_t *answer = json_pack(
        "{sssssIsosssIso}", "id", asked->id, "object", kind, "created", (json_int_t)asked->created,
        "model", message_json(asked->model->name), "system_fingerprint", asked->fingerprint, "seed",
        (json_int_t)asked->prompts[0].request.seed, "choices", choices);
    if (asked->endpoint == TOKENS_OF_TOKENS)
        answer = put(answer, "request_id",
                     asked->asked.request_id ? json_incref(asked->asked.request_id)
                                             : json_string(asked->id));
    if (scores_prompt_once(asked))
        answer = lift_prompt_logprobs(answer);
    if (asked->prompts[0].date[0])
        answer = put(answer, "date", json_string(asked->prompts[0].date));
    if (!with_usage)
        return asked->asked.include_usage ? put(answer, "usage", json_null()) : answer;
    json_int_t n_prompt = (json_int_t)count_prompt_tokens(asked);
    json_int_t n_completion = (json_int_t)asked->n_completion_tokens;
    return put(answer, "usage",
               json_pack("{sIsIsIs{sI}}", "prompt_tokens", n_prompt, "completion_tokens",
                         n_completion, "total_tokens", n_prompt + n_completion,
                         "prompt_tokens_details", "cached_tokens",
                         (json_int_t)asked->n_cached_tokens));
}

bool keep_choice(const update *news)
{
    exchange *asked = news->choice->exchange;
    if (asked->endpoint == RESPONSES)
        return take_update(news);
    if (!asked->finished_choices) {
        asked->finished_choices = json_array();
        for (size_t i = 0; i < asked->n_choices; i++)
            asked->finished_choices = push(asked->finished_choices, json_null());
    }
    return json_array_set_new(asked->finished_choices, (size_t)(news->choice - asked->choices),
                              choice_json(news)) == 0;
}

json_t *whole_answer_json(const exchange *asked)
{
    return asked->endpoint == RESPONSES
               ? response_json(asked)
               : answer_json(asked, json_incref(asked->finished_choices), true);
}
