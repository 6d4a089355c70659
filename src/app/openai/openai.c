#include "app/openai/openai.h"

#include "requests/tools.h"

#include <openssl/evp.h>

enum {
    GENERATING = CHAT | COMPLETIONS,
    TEMPLATED = CHAT | TOKENS_OF_TEXT,
    EVERYWHERE = GENERATING | TOKENS_OF_TEXT | TEXT_OF_TOKENS,
};

typedef enum treatment {
    SETTING, /* one that the request reader knows */
    SWITCH,
    OTHER,   /* read by name, or of no effect */
    NEUTRAL, /* accepted only with the value that asks for nothing */
} treatment;

/* Any other key of the request reader is a setting of the two endpoints that generate. */
static const struct {
    const char *name;
    unsigned endpoints;
    treatment treatment;
    const char *detail; /* a setting's own name if it has another, or the neutral value */
} parameters[] = {
    {"model", EVERYWHERE, OTHER, NULL},
    {"messages", TEMPLATED, OTHER, NULL},
    {"tools", TEMPLATED, SETTING, NULL},
    {"tool_choice", TEMPLATED, SETTING, NULL},
    {"parallel_tool_calls", TEMPLATED, SETTING, NULL},
    {"reasoning_effort", TEMPLATED, SETTING, NULL},
    {"chat_template_kwargs", TEMPLATED, SETTING, NULL},
    {"parse_special", TEMPLATED, SETTING, NULL},
    {"add_generation_prompt", TEMPLATED, SETTING, NULL},
    {"continue_final_message", TEMPLATED, SETTING, NULL},
    {"date", TEMPLATED, SETTING, NULL},
    {"prompt", COMPLETIONS | TOKENS_OF_TEXT, OTHER, NULL},
    {"add_special_tokens", GENERATING | TOKENS_OF_TEXT, SETTING, NULL},
    {"tokens", TEXT_OF_TOKENS, OTHER, NULL},
    {"max_completion_tokens", CHAT, SETTING, "max_tokens"},
    {"logprobs", CHAT, SWITCH, NULL},
    {"top_logprobs", CHAT, SETTING, NULL},
    {"logprobs", COMPLETIONS, SETTING, "top_logprobs"},
    {"echo", COMPLETIONS, SWITCH, NULL},
    {"echo", CHAT, NEUTRAL, "false"},
    {"stream", GENERATING, SWITCH, NULL},
    {"stream_options", GENERATING, OTHER, NULL},
    {"return_token_ids", GENERATING, SWITCH, NULL},
    {"user", GENERATING, OTHER, NULL},
    {"safety_identifier", GENERATING, OTHER, NULL},
    {"prompt_cache_key", GENERATING, OTHER, NULL},
    {"prompt_cache_retention", GENERATING, OTHER, NULL},
    {"metadata", GENERATING, OTHER, NULL},
    {"service_tier", GENERATING, OTHER, NULL},
    {"suffix", COMPLETIONS, NEUTRAL, "\"\""},
    {"store", CHAT, NEUTRAL, "false"},
    {"modalities", CHAT, NEUTRAL, "[\"text\"]"},
    {"verbosity", CHAT, NEUTRAL, "\"medium\""},
    {"functions", CHAT, NEUTRAL, "[]"},
    {"function_call", CHAT, NEUTRAL, "\"none\""},
};

static bool take_setting(const char *name, const char *own_name, json_t *value, json_t *settings,
                         refusal *why)
{
    request_key key = *find_key(own_name);
    key.name = name;
    if (!check_setting(&key, value, &why->cause))
        return refuse_for_cause(why, name);
    const json_t *earlier = isb_json_member(settings, own_name);
    if (earlier && !json_equal(earlier, value))
        return refuse(why, name, "max_tokens and max_completion_tokens differ");
    return json_object_set(settings, own_name, value) == 0 || refuse_memory(why);
}

static bool take_parameter(endpoint to, const char *name, json_t *value, json_t *settings,
                           refusal *why)
{
    bool is_listed = false;
    for (size_t i = 0; i < COUNT(parameters); i++) {
        bool matches = strcmp(parameters[i].name, name) == 0;
        is_listed |= matches;
        if (!matches || !(parameters[i].endpoints & to))
            continue;
        const char *detail = parameters[i].detail;
        request_key key = {name, detail ? KEY_NEUTRAL : KEY_BOOLEAN, 0, 0, detail};
        if (parameters[i].treatment == SETTING)
            return take_setting(name, detail ? detail : name, value, settings, why);
        return parameters[i].treatment == OTHER || check_setting(&key, value, &why->cause) ||
               refuse_for_cause(why, name);
    }
    if (!is_listed && (to & GENERATING) && find_key(name))
        return take_setting(name, name, value, settings, why);
    return refuse(why, name, "the parameter %s is not supported", name);
}

static bool read_stream_options(json_t *body, openai_request *out, refusal *why)
{
    json_t *options = isb_json_member(body, "stream_options");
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

/* Only the first request holds the settings. */
static bool add_request(openai_request *out, json_t *settings, const char *key, json_t *prompt,
                        refusal *why)
{
    json_t *request = json_array_size(out->requests) ? json_object() : json_incref(settings);
    out->requests = push(out->requests, put(request, key, json_incref(prompt)));
    return out->requests || refuse_memory(why);
}

static bool add_prompt(openai_request *out, json_t *settings, json_t *prompt, refusal *why)
{
    bool is_one_text = json_is_string(prompt) || isb_json_verbatim_text(prompt).text;
    if (!is_one_text && !json_is_array(prompt))
        return refuse(why, "prompt",
                      "prompt must be a string, a list of token ids, or a list of either");
    return add_request(out, settings, is_one_text ? "prompt" : "prompt_token_ids", prompt, why);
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

static bool check_functions(const json_t *settings, openai_request *out, refusal *why)
{
    const json_t *tools = isb_json_member(settings, "tools");
    for (size_t i = 0; i < json_array_size(tools); i++) {
        const json_t *tool = json_array_get(tools, i);
        if (!isb_json_is(isb_json_member(tool, "type"), "function") ||
            !json_is_string(isb_json_member(isb_json_member(tool, "function"), "name")))
            return refuse(why, "tools", "tools[%zu] must be a function with a name", i);
    }
    out->has_tools = offered_tools(settings) != NULL;
    return true;
}

static bool hash_identity(const json_t *body, openai_request *out, refusal *why)
{
    json_t *identity = json_pack(
        "[O?O?O?O?]", isb_json_member(body, "user"), isb_json_member(body, "safety_identifier"),
        isb_json_member(body, "prompt_cache_key"), isb_json_member(body, "cache_salt"));
    size_t n_bytes = 0;
    char *text = isb_json_write(identity, 0, &n_bytes);
    bool ok = text && EVP_Digest(text, n_bytes, out->identity_hash, NULL, EVP_sha256(), NULL);
    free(text);
    json_decref(identity);
    return ok || refuse_memory(why);
}

static bool add_input(endpoint to, json_t *body, json_t *settings, openai_request *out,
                      refusal *why)
{
    json_t *messages = isb_json_member(body, "messages");
    json_t *prompt = isb_json_member(body, "prompt");
    if (to == COMPLETIONS)
        return add_prompts(out, settings, prompt, why);
    if (to == TEXT_OF_TOKENS)
        return json_is_array(isb_json_member(body, "tokens"))
                   ? add_prompt(out, settings, isb_json_member(body, "tokens"), why)
                   : refuse(why, "tokens", "tokens must be a list of token ids");
    if (prompt)
        return json_is_string(prompt) && !messages && !isb_json_member(body, "tools")
                   ? add_prompt(out, settings, prompt, why)
                   : refuse(why, "prompt", "prompt must be a string, without messages or tools");
    if (!messages)
        return refuse(why, "messages", "messages must be a list of one message or more");
    return check_functions(settings, out, why) &&
           add_request(out, settings, "messages", messages, why);
}

bool translate_openai(endpoint to, json_t *body, openai_request *out, refusal *why)
{
    if (to == RESPONSES)
        return translate_responses(body, out, why);
    if (to == TOKENS_OF_TOKENS)
        return translate_token_request(body, out, why);
    const json_t *max_tokens = isb_json_member(body, "max_tokens");
    const json_t *logprobs = isb_json_member(body, "logprobs");
    *out = (openai_request){
        .requests = json_array(),
        .model = json_incref(isb_json_member(body, "model")),
        .stream = json_is_true(isb_json_member(body, "stream")),
        .echo = json_is_true(isb_json_member(body, "echo")),
        .logprobs = logprobs && !json_is_false(logprobs),
        .return_token_ids = json_is_true(isb_json_member(body, "return_token_ids")),
        .only_scores =
            to == COMPLETIONS && json_is_number(max_tokens) && json_number_value(max_tokens) == 0,
    };
    if (!json_is_object(body))
        return refuse(why, "", "the body must be a JSON object");
    if (out->model && !json_is_string(out->model))
        return refuse(why, "model", "model must be a string");
    if (json_number_value(isb_json_member(body, "top_logprobs")) > 0 && to == CHAT &&
        !out->logprobs)
        return refuse(why, "top_logprobs", "top_logprobs needs logprobs to be true");
    if (out->stream && isb_json_member(body, "prompt_logprobs"))
        return refuse(why, "prompt_logprobs", "prompt_logprobs cannot be streamed");

    json_t *settings = json_object();
    bool ok = settings || refuse_memory(why);
    for (void *item = json_object_iter(body); ok && item;
         item = json_object_iter_next(body, item)) {
        const char *name = json_object_iter_key(item);
        bool is_read = (out->only_scores && strcmp(name, "max_tokens") == 0) ||
                       (json_is_false(logprobs) && strcmp(name, "logprobs") == 0);
        if (isb_json_member(body, name) && !is_read)
            ok = take_parameter(to, name, isb_json_member(body, name), settings, why);
    }
    ok = ok && read_stream_options(body, out, why) && add_input(to, body, settings, out, why) &&
         hash_identity(body, out, why);
    json_decref(settings);
    return ok;
}

void complete_openai(endpoint to, const openai_request *asked, const isb_model *model,
                     parsed_request *parsed)
{
    isb_request *request = &parsed->request;
    if ((to & (CHAT | RESPONSES | TOKENS_OF_TOKENS)) && model &&
        !isb_json_member(parsed->settings, "max_tokens") &&
        !isb_model_describe(model)->max_new_tokens)
        request->max_tokens = INT32_MAX;
    if (asked->only_scores) {
        request->max_tokens = 0;
        request->completion_from = 1;
    }
}

void release_openai(openai_request *translated)
{
    json_decref(translated->requests);
    json_decref(translated->model);
    json_decref(translated->request_id);
    json_decref(translated->echoed);
    *translated = (openai_request){0};
}
