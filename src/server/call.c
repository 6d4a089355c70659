#include "call.h"

#include "../common/values.h"

#include <stdlib.h>
#include <string.h>

/* Each choice gets a copy of these lists, and every step reads them. */
enum {
    MAX_STOP_BYTES = 4096,
    MAX_LISTED_TOKENS = 16384,
};

/* A template that knows nothing of tools writes the same prompt with them as without. */
static bool takes_tools(const isb_tokenizer *tokenizer)
{
    static const char *const variables[] = {
        NULL, "{\"tools\": [{\"type\": \"function\", \"function\": {\"name\": \"f\", "
              "\"description\": \"f\", "
              "\"parameters\": {\"type\": \"object\", \"properties\": {}}}}]}"};
    size_t n_ids[2] = {0, 0};
    for (size_t i = 0; i < COUNT(variables); i++) {
        isb_chat chat = {sizeof chat, "[{\"role\": \"user\", \"content\": \"?\"}]", variables[i],
                         NULL, false};
        int32_t *ids = NULL;
        (void)isb_tokenizer_encode_chat(tokenizer, &chat, &ids, &n_ids[i], NULL);
        isb_free(ids);
    }
    return n_ids[0] == 0 || n_ids[0] != n_ids[1];
}

served_model describe_served(const char *name, request_context requests)
{
    return (served_model){name, isb_model_describe(requests.model), requests,
                          takes_tools(requests.tokenizer)};
}

static bool check_lists(const json_t *request, refusal *why)
{
    const json_t *stop = member(request, "stop");
    size_t stop_bytes = json_string_length(stop);
    for (size_t i = 0; i < json_array_size(stop); i++)
        stop_bytes += json_string_length(json_array_get(stop, i));
    const struct {
        const char *name, *unit;
        size_t count, limit;
    } lists[] = {
        {"stop", "bytes", stop_bytes, MAX_STOP_BYTES},
        {"stop_token_ids", "ids", json_array_size(member(request, "stop_token_ids")),
         MAX_LISTED_TOKENS},
        {"logit_bias", "ids", json_object_size(member(request, "logit_bias")), MAX_LISTED_TOKENS},
    };
    for (size_t i = 0; i < COUNT(lists); i++)
        if (lists[i].count > lists[i].limit)
            return refuse_as(why, STATUS_TOO_LARGE, lists[i].name,
                             "%s has %zu %s, and the limit is %zu", lists[i].name, lists[i].count,
                             lists[i].unit, lists[i].limit);
    return true;
}

static bool translate(call *asked)
{
    refusal *why = &asked->refusal;
    const served_model *model = asked->model;
    if (nests_too_deep(asked->body, asked->body_bytes))
        return refuse_as(why, STATUS_TOO_LARGE, "", "the body's JSON nests more than %d deep",
                         MAX_JSON_DEPTH);
    json_error_t error;
    json_t *body =
        json_loadb(asked->body, asked->body_bytes, JSON_ALLOW_NUL | JSON_DECODE_ANY, &error);
    if (!body)
        return refuse(why, "", "the body is no JSON: %s, at byte %d", error.text, error.position);
    bool ok = translate_openai(asked->endpoint, body, model->requests.defaults, &asked->asked, why);
    json_decref(body);
    if (ok && asked->asked.model && !is_text(asked->asked.model, model->name))
        return refuse_as(why, STATUS_NOT_FOUND, "model",
                         "the model \"%s\" is not served here: \"%s\" is",
                         json_string_value(asked->asked.model), model->name);
    if (ok && asked->asked.has_tools && !model->takes_tools)
        return refuse(why, "tools",
                      "tools are not supported: the model's chat template ignores them");
    return ok && check_lists(json_array_get(asked->asked.requests, 0), why);
}

void lift_default_limit(const isb_model *model, parsed_request *chat)
{
    if (!member(chat->settings, "max_tokens") && !isb_model_describe(model)->max_new_tokens)
        chat->request.max_tokens = INT32_MAX;
}

static void adjust(const call *asked, parsed_request *parsed)
{
    isb_request *request = &parsed->request;
    if (asked->endpoint == CHAT)
        lift_default_limit(asked->model->requests.model, parsed);
    if (asked->asked.only_scores)
        request->max_tokens = 0;
    if (!asked->asked.logprobs)
        request->top_logprobs = 0;
    request->score_from = asked->asked.echo && asked->asked.logprobs;
    request->seed = asked->prompts[0].request.seed; /* so that one number repeats the call */
}

static bool parse_prompts(call *asked)
{
    refusal *why = &asked->refusal;
    size_t n_prompts = json_array_size(asked->asked.requests);
    asked->prompts = calloc(n_prompts, sizeof *asked->prompts);
    if (!asked->prompts)
        return refuse_memory(why);
    while (asked->n_prompts < n_prompts) {
        json_t *object = json_array_get(asked->asked.requests, asked->n_prompts);
        parsed_request *parsed = &asked->prompts[asked->n_prompts++];
        if (!parse_request(&asked->model->requests, object, parsed, &why->cause))
            return refuse_for_cause(why, "");
        adjust(asked, parsed);
    }
    return true;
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
                        "echo asks for %zu logprobs, and the limit is %d", n_scored * n_samples,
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

static json_t *tokens_reply(const call *asked, const int32_t *ids, size_t n_ids)
{
    return json_pack("{sIsiso}", "count", (json_int_t)n_ids, "max_model_len",
                     asked->model->info->context_tokens, "tokens", ids_json(ids, n_ids));
}

static bool reply_without_engine(call *asked)
{
    refusal *why = &asked->refusal;
    const isb_tokenizer *tokenizer = asked->model->requests.tokenizer;
    const isb_request *request = &asked->prompts[0].request;
    const json_t *prompt = member(json_array_get(asked->asked.requests, 0), "prompt");
    int32_t *ids = NULL;
    char *text = NULL;
    size_t n = 0;
    if (asked->endpoint == TEXT_OF_TOKENS) {
        if (isb_tokenizer_decode(tokenizer, request->prompt, request->n_prompt_tokens, 0, &text, &n,
                                 &why->cause))
            return refuse_for_cause(why, "");
        asked->reply = json_pack("{ss%}", "prompt", text, n);
    } else if (prompt && asked->asked.adds_no_special_tokens) {
        if (isb_tokenizer_encode(tokenizer, json_string_value(prompt), json_string_length(prompt),
                                 ISB_ENCODE_BARE, &ids, &n, &why->cause))
            return refuse_for_cause(why, "");
        asked->reply = tokens_reply(asked, ids, n);
    } else {
        asked->reply = tokens_reply(asked, request->prompt, request->n_prompt_tokens);
    }
    isb_free(ids);
    isb_free(text);
    return asked->reply || refuse_memory(why);
}

void read_call(call *asked)
{
    bool ok = translate(asked) && parse_prompts(asked);
    free(asked->body);
    asked->body = NULL;
    if (ok && (asked->endpoint == CHAT || asked->endpoint == COMPLETIONS))
        make_choices(asked);
    else if (ok)
        (void)reply_without_engine(asked);
}

void destroy_call(call *done)
{
    for (size_t i = 0; i < done->n_prompts; i++)
        release_request(&done->prompts[i]);
    for (size_t i = 0; i < done->n_choices; i++)
        release_parts(&done->choices[i].parts);
    release_openai(&done->asked);
    json_decref(done->reply);
    json_decref(done->finished_choices);
    free(done->prompts);
    free(done->choices);
    free(done->body);
    free(done);
}
