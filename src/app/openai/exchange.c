#include "app/openai/exchange.h"

#include <stdlib.h>
#include <string.h>

/* Each choice gets a copy of these lists, and every step reads them. */
enum {
    MAX_STOP_BYTES = 4096,
    MAX_BAD_WORD_BYTES = 8192,
    MAX_LISTED_TOKENS = 16384,
};

served_model describe_served(const char *name, request_context requests)
{
    const isb_model_info *info = isb_model_describe(requests.model);
    return (served_model){name, info->vocab_size, info->context_tokens, requests};
}

static size_t count_bytes(const json_t *strings)
{
    size_t n_bytes = 0;
    for (size_t i = 0; i < count_strings(strings); i++)
        n_bytes += json_string_length(string_at(strings, i));
    return n_bytes;
}

static bool check_lists(const json_t *request, refusal *why)
{
    const struct {
        const char *name, *unit;
        size_t count, limit;
    } lists[] = {
        {"stop", "bytes", count_bytes(isb_json_member(request, "stop")), MAX_STOP_BYTES},
        {"bad_words", "bytes", count_bytes(isb_json_member(request, "bad_words")),
         MAX_BAD_WORD_BYTES},
        {"allowed_token_ids", "ids", json_array_size(isb_json_member(request, "allowed_token_ids")),
         MAX_LISTED_TOKENS},
        {"stop_token_ids", "ids", json_array_size(isb_json_member(request, "stop_token_ids")),
         MAX_LISTED_TOKENS},
        {"logit_bias", "ids", json_object_size(isb_json_member(request, "logit_bias")),
         MAX_LISTED_TOKENS},
    };
    for (size_t i = 0; i < COUNT(lists); i++)
        if (lists[i].count > lists[i].limit)
            return refuse_as(why, STATUS_TOO_LARGE, lists[i].name,
                             "%s has %zu %s, and the limit is %zu", lists[i].name, lists[i].count,
                             lists[i].unit, lists[i].limit);
    return true;
}

void name_exchange(exchange *asked, const uint32_t unique[3])
{
    snprintf(asked->id, sizeof asked->id, "%s%08x%08x%08x",
             asked->endpoint == CHAT        ? "chatcmpl-"
             : asked->endpoint == RESPONSES ? "resp_"
                                            : "cmpl-",
             unique[0], unique[1], unique[2]);
}

static void adjust(exchange *asked, parsed_request *parsed)
{
    isb_request *request = &parsed->request;
    complete_openai(asked->endpoint, &asked->asked, asked->model->requests.model, parsed);
    if (asked->asked.stream || asked->endpoint == RESPONSES) /* these came from a flag */
        parsed->n_prompt_top = -1;
    if (asked->endpoint == RESPONSES)
        parsed->n_samples = 1;
    if (!asked->asked.logprobs)
        parsed->n_completion_top = 0;
    request->top_logprobs = parsed->n_prompt_top > parsed->n_completion_top
                                ? parsed->n_prompt_top
                                : parsed->n_completion_top;
    request->score_from = (asked->asked.echo && asked->asked.logprobs) || parsed->n_prompt_top >= 0;
}

static bool parse_next_prompt(exchange *asked, const request_context *context)
{
    isb_error *err = &asked->refusal.cause;
    json_t *object = json_array_get(asked->asked.requests, asked->n_prompts);
    const parsed_request *first = asked->prompts;
    parsed_request *parsed = &asked->prompts[asked->n_prompts++];
    if (parsed == first)
        return parse_request(context, object, parsed, err);
    return parse_sibling(context, first, object, parsed, err);
}

/* The parameter with which the request reader's message begins, or "". */
static const char *blamed_parameter(const exchange *asked)
{
    static const char *const names[][2] = {
        {"messages", "input"},
        {"tools", "tools"},
        {"tool_choice", "tool_choice"},
        {"response_format", "text.format"},
        {"structured_outputs", "structured_outputs"},
    };
    for (size_t i = 0; i < COUNT(names); i++)
        if (strncmp(asked->refusal.cause.message, names[i][0], strlen(names[i][0])) == 0)
            return names[i][asked->endpoint == RESPONSES];
    return "";
}

static bool parse_prompts(exchange *asked)
{
    refusal *why = &asked->refusal;
    request_context context = asked->model->requests;
    if (asked->endpoint == TOKENS_OF_TEXT) /* so that any length passes */
        context.model = NULL;
    size_t n_prompts = json_array_size(asked->asked.requests);
    asked->prompts = calloc(n_prompts, sizeof *asked->prompts);
    if (!asked->prompts)
        return refuse_memory(why);
    while (asked->n_prompts < n_prompts) {
        if (!parse_next_prompt(asked, &context))
            return refuse_for_cause(why, blamed_parameter(asked));
        adjust(asked, &asked->prompts[asked->n_prompts - 1]);
    }
    return !asked->asked.has_tools || asked->prompts->answers.calls || !context.model ||
           refuse(why, "tools",
                  "tools are not supported: this model writes its calls in a syntax that isobatch "
                  "cannot parse");
}

static bool make_choices(exchange *asked)
{
    refusal *why = &asked->refusal;
    size_t n_samples = (size_t)asked->prompts[0].n_samples;
    size_t n_choices = asked->n_prompts * n_samples;
    size_t n_scored = 0;
    for (size_t i = 0; i < asked->n_prompts; i++) {
        const isb_request *request = &asked->prompts[i].request;
        n_scored +=
            request->score_from * request->n_prompt_tokens * (size_t)(request->top_logprobs + 1);
    }
    if (n_choices > MAX_CHOICES)
        return refuse_as(why, STATUS_TOO_LARGE, "n", "prompts times n is %zu, and the limit is %d",
                         n_choices, MAX_CHOICES);
    if (n_scored * n_samples > MAX_LOGPROBS)
        return refuse_as(
            why, STATUS_TOO_LARGE, "logprobs", "%s asks for %zu logprobs, and the limit is %d",
            asked->asked.echo ? "echo" : "prompt_logprobs", n_scored * n_samples, MAX_LOGPROBS);
    asked->choices = calloc(n_choices + 1, sizeof *asked->choices);
    asked->n_choices = asked->choices ? n_choices : 0;
    for (size_t i = 0; i < asked->n_choices; i++)
        asked->choices[i] = (choice){.exchange = asked, .prompt = &asked->prompts[i / n_samples]};
    return asked->choices || refuse_memory(why);
}

bool prepare_exchange(exchange *asked)
{
    bool generates = asked->endpoint & (CHAT | RESPONSES | COMPLETIONS | TOKENS_OF_TOKENS);
    return check_lists(json_array_get(asked->asked.requests, 0), &asked->refusal) &&
           parse_prompts(asked) && (!generates || make_choices(asked));
}

void release_exchange(exchange *done)
{
    for (size_t i = 0; i < done->n_prompts; i++)
        release_request(&done->prompts[i]);
    for (size_t i = 0; i < done->n_choices; i++)
        destroy_answer_parser(done->choices[i].parser);
    release_openai(&done->asked);
    json_decref(done->finished_choices);
    free(done->prompts);
    free(done->choices);
}

isb_request request_of_choice(choice *one)
{
    size_t index = (size_t)(one - one->exchange->choices);
    isb_request request = one->prompt->request;
    request.user = one;
    request.sample_index = (int32_t)(index % (size_t)one->prompt->n_samples);
    if (scores_prompt_once(one->exchange) && index > 0) {
        request.score_from = 0;
        request.top_logprobs = one->prompt->n_completion_top;
    }
    return request;
}

update next_update(const isb_result *result)
{
    choice *one = result->user;
    size_t first = one->n_sent_tokens;
    update news = {
        .choice = one,
        .finish = result->finish,
        .n_cached_tokens = result->n_cached_tokens,
        .n_tokens = result->n_reported - first,
        .n_scored = first ? 0 : result->n_prompt_tokens - result->first_reported,
        .n_top = result->n_top,
        .stop_index = result->stop_index,
        .stop_token = result->stop_token,
        .token_ids = result->token_ids + result->first_reported + first,
        .logprobs = result->logprobs + first,
        .top = result->n_top ? result->top_logprobs + first * (size_t)result->n_top : NULL,
        .text = {result->text + one->n_sent_bytes, result->text_bytes - one->n_sent_bytes},
    };
    one->n_sent_tokens = result->n_reported;
    one->n_sent_bytes = result->text_bytes;
    one->has_ended = result->finish != ISB_UNFINISHED;
    return news;
}

/* A sequence that has outgrown the cache would do so again, so its client must not retry. */
bool refuse_result(isb_engine *engine, const isb_result *result, refusal *why)
{
    bool has_outgrown = (int64_t)result->n_tokens > isb_engine_describe(engine)->cache_tokens;
    why->cause = *result->error;
    set_refusal(why, has_outgrown ? STATUS_BAD_REQUEST : status_of(result->error), "");
    return false;
}
