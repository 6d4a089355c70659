#include "openai.h"

#include "../common/request.h"
#include "../common/values.h"
#include "messages.h"

#include <string.h>

enum {
    GENERATING = CHAT | COMPLETIONS,
    TEMPLATED = CHAT | TOKENS_OF_TEXT,
    EVERYWHERE = GENERATING | TOKENS_OF_TEXT | TEXT_OF_TOKENS,
};

typedef enum treatment {
    SETTING, /* one of request_keys */
    SWITCH,
    OTHER,   /* read by name */
    NEUTRAL, /* accepted only with the value that asks for nothing */
} treatment;

static const struct {
    const char *name;
    unsigned endpoints;
    treatment treatment;
    const char *detail; /* a setting's own name if it has another, or the neutral value */
} parameters[] = {
    {"model", EVERYWHERE, OTHER, NULL},
    {"messages", TEMPLATED, OTHER, NULL},
    {"tools", TEMPLATED, OTHER, NULL},
    {"tool_choice", TEMPLATED, OTHER, NULL},
    {"chat_template_kwargs", TEMPLATED, SETTING, NULL},
    {"parse_special", TEMPLATED, SETTING, NULL},
    {"add_generation_prompt", TEMPLATED, SWITCH, NULL},
    {"prompt", COMPLETIONS | TOKENS_OF_TEXT, OTHER, NULL},
    {"add_special_tokens", TOKENS_OF_TEXT, SWITCH, NULL},
    {"tokens", TEXT_OF_TOKENS, OTHER, NULL},
    {"max_tokens", GENERATING, SETTING, NULL},
    {"max_completion_tokens", CHAT, SETTING, "max_tokens"},
    {"temperature", GENERATING, SETTING, NULL},
    {"top_p", GENERATING, SETTING, NULL},
    {"top_k", GENERATING, SETTING, NULL},
    {"min_p", GENERATING, SETTING, NULL},
    {"repetition_penalty", GENERATING, SETTING, NULL},
    {"presence_penalty", GENERATING, SETTING, NULL},
    {"frequency_penalty", GENERATING, SETTING, NULL},
    {"seed", GENERATING, SETTING, NULL},
    {"n", GENERATING, SETTING, NULL},
    {"stop", GENERATING, SETTING, NULL},
    {"stop_token_ids", GENERATING, SETTING, NULL},
    {"ignore_eos", GENERATING, SETTING, NULL},
    {"logit_bias", GENERATING, SETTING, NULL},
    {"logprobs_mode", GENERATING, SETTING, NULL},
    {"logprobs", CHAT, SWITCH, NULL},
    {"top_logprobs", CHAT, SETTING, NULL},
    {"logprobs", COMPLETIONS, SETTING, "top_logprobs"},
    {"echo", COMPLETIONS, SWITCH, NULL},
    {"stream", GENERATING, SWITCH, NULL},
    {"stream_options", GENERATING, OTHER, NULL},
    {"return_token_ids", GENERATING, SWITCH, NULL},
    {"user", GENERATING, OTHER, NULL},
    {"safety_identifier", CHAT, OTHER, NULL},
    {"prompt_cache_key", CHAT, OTHER, NULL},
    {"metadata", CHAT, NEUTRAL, "{}"},
    {"best_of", COMPLETIONS, NEUTRAL, "1"},
    {"suffix", COMPLETIONS, NEUTRAL, "\"\""},
    {"store", CHAT, NEUTRAL, "false"},
    {"parallel_tool_calls", CHAT, NEUTRAL, "true"},
    {"response_format", CHAT, NEUTRAL, "{\"type\": \"text\"}"},
    {"modalities", CHAT, NEUTRAL, "[\"text\"]"},
    {"service_tier", CHAT, NEUTRAL, "\"auto\""},
};

static bool take_setting(const char *name, const char *own_name, json_t *value, json_t *settings,
                         refusal *why)
{
    request_key key = *find_key(own_name);
    key.name = name;
    if (!check_setting(&key, value, &why->cause))
        return refuse_for_cause(why, name);
    const json_t *earlier = member(settings, own_name);
    if (earlier && !json_equal(earlier, value))
        return refuse(why, name, "max_tokens and max_completion_tokens differ");
    return json_object_set(settings, own_name, value) == 0 || refuse_memory(why);
}

static bool check_neutral(const char *name, const json_t *value, const char *neutral, refusal *why)
{
    json_t *wanted = json_loads(neutral, JSON_DECODE_ANY, NULL);
    bool ok = json_equal(value, wanted);
    json_decref(wanted);
    return ok || refuse(why, name, "%s is not supported, except as %s", name, neutral);
}

static bool take_parameter(endpoint to, const char *name, json_t *value, json_t *settings,
                           refusal *why)
{
    for (size_t i = 0; i < COUNT(parameters); i++) {
        if (!(parameters[i].endpoints & to) || strcmp(parameters[i].name, name) != 0)
            continue;
        const char *detail = parameters[i].detail;
        switch (parameters[i].treatment) {
        case SETTING:
            return take_setting(name, detail ? detail : name, value, settings, why);
        case SWITCH:
            return json_is_boolean(value) || refuse(why, name, "%s must be true or false", name);
        case NEUTRAL:
            return check_neutral(name, value, detail, why);
        default:
            return true;
        }
    }
    return refuse(why, name, "the parameter %s is not supported", name);
}

static bool read_stream_options(json_t *body, openai_request *out, refusal *why)
{
    json_t *options = member(body, "stream_options");
    if (!options)
        return true;
    if (!out->stream || !json_is_object(options))
        return refuse(why, "stream_options", "stream_options must be an object, and needs stream");
    for (void *item = json_object_iter(options); item;
         item = json_object_iter_next(options, item)) {
        const char *name = json_object_iter_key(item);
        const json_t *value = json_object_iter_value(item);
        if (json_is_true(value) && strcmp(name, "include_usage") == 0)
            out->include_usage = true;
        else if (!json_is_false(value) && !json_is_null(value))
            return refuse(why, "stream_options",
                          "stream_options.%s is not supported with that value", name);
    }
    return true;
}

static bool add_request(openai_request *out, json_t *settings, const char *key, json_t *prompt,
                        refusal *why)
{
    out->requests = push(out->requests, put(json_copy(settings), key, json_incref(prompt)));
    return out->requests || refuse_memory(why);
}

static bool add_prompt(openai_request *out, json_t *settings, json_t *prompt, refusal *why)
{
    if (!json_is_string(prompt) && !json_is_array(prompt))
        return refuse(why, "prompt",
                      "prompt must be a string, a list of token ids, or a list of either");
    return add_request(out, settings, json_is_string(prompt) ? "prompt" : "prompt_token_ids",
                       prompt, why);
}

static bool add_prompts(openai_request *out, json_t *settings, json_t *prompts, refusal *why)
{
    if (json_array_size(prompts) == 0 || json_is_number(json_array_get(prompts, 0)))
        return add_prompt(out, settings, prompts, why);
    if (json_array_size(prompts) > MAX_CHOICES)
        return refuse_as(why, STATUS_TOO_LARGE, "prompt",
                         "there are %zu prompts, and the limit is %d", json_array_size(prompts),
                         MAX_CHOICES);
    bool ok = true;
    for (size_t i = 0; ok && i < json_array_size(prompts); i++)
        ok = add_prompt(out, settings, json_array_get(prompts, i), why);
    return ok;
}

/* The template's variables: the command line's, then the request's, then the tools. */
static bool gather_variables(json_t *body, const json_t *defaults, json_t *settings,
                             openai_request *out, refusal *why)
{
    static const char key[] = "chat_template_kwargs";
    json_t *tools = member(body, "tools");
    const json_t *choice = member(body, "tool_choice");
    if (choice && !is_text(choice, "auto") && !is_text(choice, "none"))
        return refuse(why, "tool_choice",
                      "tool_choice is not supported, except as \"auto\" or \"none\"");
    if (tools && !check_tools(tools, why))
        return false;
    out->has_tools = json_array_size(tools) > 0 && !is_text(choice, "none");

    json_t *variables =
        member(defaults, key) ? json_deep_copy(member(defaults, key)) : json_object();
    bool ok = !member(settings, key) || json_object_update(variables, member(settings, key)) == 0;
    if (out->has_tools)
        variables = put(variables, "tools", json_incref(tools));
    if (json_is_false(member(body, "add_generation_prompt")))
        variables = put(variables, "add_generation_prompt", json_false());
    return (json_object_set_new(settings, key, variables) == 0 && ok) || refuse_memory(why);
}

static bool add_input(endpoint to, json_t *body, const json_t *defaults, json_t *settings,
                      openai_request *out, refusal *why)
{
    json_t *messages = member(body, "messages");
    json_t *prompt = member(body, "prompt");
    if (to == COMPLETIONS)
        return add_prompts(out, settings, prompt, why);
    if (to == TEXT_OF_TOKENS)
        return json_is_array(member(body, "tokens"))
                   ? add_prompt(out, settings, member(body, "tokens"), why)
                   : refuse(why, "tokens", "tokens must be a list of token ids");
    if (prompt)
        return json_is_string(prompt) && !messages && !member(body, "tools")
                   ? add_prompt(out, settings, prompt, why)
                   : refuse(why, "prompt", "prompt must be a string, without messages or tools");
    return adapt_messages(messages, why) && gather_variables(body, defaults, settings, out, why) &&
           add_request(out, settings, "messages", messages, why);
}

bool translate_openai(endpoint to, json_t *body, const json_t *defaults, openai_request *out,
                      refusal *why)
{
    const json_t *max_tokens = member(body, "max_tokens");
    const json_t *logprobs = member(body, "logprobs");
    *out = (openai_request){
        .requests = json_array(),
        .model = json_incref(member(body, "model")),
        .stream = json_is_true(member(body, "stream")),
        .echo = json_is_true(member(body, "echo")),
        .logprobs = logprobs && !json_is_false(logprobs),
        .return_token_ids = json_is_true(member(body, "return_token_ids")),
        .only_scores =
            to == COMPLETIONS && json_is_number(max_tokens) && json_number_value(max_tokens) == 0,
        .adds_no_special_tokens = json_is_false(member(body, "add_special_tokens")),
    };
    if (!json_is_object(body))
        return refuse(why, "", "the body must be a JSON object");
    if (out->model && !json_is_string(out->model))
        return refuse(why, "model", "model must be a string");
    if (json_number_value(member(body, "top_logprobs")) > 0 && to == CHAT && !out->logprobs)
        return refuse(why, "top_logprobs", "top_logprobs needs logprobs to be true");

    json_t *settings = json_object();
    bool ok = settings || refuse_memory(why);
    for (void *item = json_object_iter(body); ok && item;
         item = json_object_iter_next(body, item)) {
        const char *name = json_object_iter_key(item);
        if (member(body, name) && !(out->only_scores && strcmp(name, "max_tokens") == 0))
            ok = take_parameter(to, name, member(body, name), settings, why);
    }
    ok = ok && read_stream_options(body, out, why) &&
         add_input(to, body, defaults, settings, out, why);
    json_decref(settings);
    return ok;
}

void release_openai(openai_request *translated)
{
    json_decref(translated->requests);
    json_decref(translated->model);
    *translated = (openai_request){0};
}
