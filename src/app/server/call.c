#include "app/server/call.h"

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

static bool load_body(call *asked, json_t **body)
{
    refusal *why = &asked->refusal;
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
    refusal *why = &asked->refusal;
    const served_model *model = asked->model;
    json_t *body = NULL;
    if (!load_body(asked, &body))
        return false;
    bool ok = translate_openai(asked->endpoint, body, &asked->asked, why);
    json_decref(body);
    if (ok && asked->asked.model && !isb_json_is(asked->asked.model, model->name))
        return refuse_as(why, STATUS_NOT_FOUND, "model",
                         "the model \"%s\" is not served here: \"%s\" is",
                         json_string_value(asked->asked.model), model->name);
    return ok && check_lists(json_array_get(asked->asked.requests, 0), why);
}

static void adjust(call *asked, parsed_request *parsed)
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

static bool parse_next_prompt(call *asked, const request_context *context)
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
static const char *blamed_parameter(const call *asked)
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

static bool parse_prompts(call *asked)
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

static void make_choices(call *asked)
{
    size_t n_samples = (size_t)asked->prompts[0].n_samples;
    size_t n_choices = asked->n_prompts * n_samples;
    size_t n_scored = 0;
    for (size_t i = 0; i < asked->n_prompts; i++) {
        const isb_request *request = &asked->prompts[i].request;
        n_scored +=
            request->score_from * request->n_prompt_tokens * (size_t)(request->top_logprobs + 1);
    }
    if (n_choices > MAX_CHOICES) {
        (void)refuse_as(&asked->refusal, STATUS_TOO_LARGE, "n",
                        "prompts times n is %zu, and the limit is %d", n_choices, MAX_CHOICES);
    } else if (n_scored * n_samples > MAX_LOGPROBS) {
        (void)refuse_as(&asked->refusal, STATUS_TOO_LARGE, "logprobs",
                        "%s asks for %zu logprobs, and the limit is %d",
                        asked->asked.echo ? "echo" : "prompt_logprobs", n_scored * n_samples,
                        MAX_LOGPROBS);
    } else {
        asked->choices = calloc(n_choices + 1, sizeof *asked->choices);
        asked->n_choices = asked->choices ? n_choices : 0;
        for (size_t i = 0; i < asked->n_choices; i++)
            asked->choices[i] = (choice){.call = asked, .prompt = &asked->prompts[i / n_samples]};
        if (!asked->choices)
            (void)refuse_memory(&asked->refusal);
    }
}

static bool reply_without_engine(call *asked)
{
    refusal *why = &asked->refusal;
    const isb_request *request = &asked->prompts[0].request;
    char *text = NULL;
    size_t n_bytes = 0;
    if (asked->endpoint == TOKENS_OF_TEXT)
        asked->reply = json_pack("{sIsiso}", "count", (json_int_t)request->n_prompt_tokens,
                                 "max_model_len", asked->model->context_tokens, "tokens",
                                 ids_json(request->prompt, request->n_prompt_tokens));
    else if (isb_tokenizer_decode(asked->model->requests.tokenizer, request->prompt,
                                  request->n_prompt_tokens, 0, &text, &n_bytes, &why->cause))
        return refuse_for_cause(why, "");
    else
        asked->reply = json_pack("{ss%}", "prompt", text, n_bytes);
    isb_free(text);
    if (asked->prompts[0].date[0])
        asked->reply = put(asked->reply, "date", json_string(asked->prompts[0].date));
    return asked->reply || refuse_memory(why);
}

void read_call(call *asked)
{
    if (asked->order.kind) {
        json_t *body = NULL;
        if (asked->body_bytes == 0 || load_body(asked, &body))
            (void)read_order(&asked->order, asked->query, body, &asked->refusal);
        json_decref(body);
        return;
    }
    bool ok = translate(asked) && parse_prompts(asked);
    free(asked->body);
    asked->body = NULL;
    if (ok && (asked->endpoint & (CHAT | RESPONSES | COMPLETIONS | TOKENS_OF_TOKENS)))
        make_choices(asked);
    else if (ok)
        (void)reply_without_engine(asked);
}

void destroy_call(call *done)
{
    for (size_t i = 0; i < done->n_prompts; i++)
        release_request(&done->prompts[i]);
    for (size_t i = 0; i < done->n_choices; i++)
        destroy_answer_parser(done->choices[i].parser);
    release_openai(&done->asked);
    json_decref(done->reply);
    json_decref(done->finished_choices);
    free(done->prompts);
    free(done->choices);
    json_decref(done->order.folder);
    free(done->body);
    free(done->query);
    free(done);
}
