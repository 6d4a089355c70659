/* /v1/responses asks for a chat, in a body of another shape. Nothing is stored, so the input holds
 * the whole conversation. */
#include "app/openai/openai.h"
#include "base/names.h"

enum {
    MAX_INPUT_ITEMS = 16384,
};

/* Takes over `value`. A key may hold ISB_JSON_NUL_IN_KEY, which is no UTF-8. */
static bool set(json_t *object, const char *key, json_t *value, refusal *why)
{
    return json_object_set_new_nocheck(object, key, value) == 0 || refuse_memory(why);
}

/* The list under `key`, which is made if it is absent. NULL if memory runs out. */
static json_t *list_in(json_t *message, const char *key)
{
    if (!json_object_get(message, key))
        json_object_set_new(message, key, json_array());
    return json_object_get(message, key);
}

/* The last message if `joins` and it has this role, or else a new one. NULL if memory runs out. */
static json_t *message_of(json_t *messages, const char *role, bool joins)
{
    json_t *last = json_array_get(messages, json_array_size(messages) - 1);
    if (joins && isb_json_is(json_object_get(last, "role"), role))
        return last;
    last = json_pack("{ss}", "role", role);
    return json_array_append_new(messages, last) == 0 ? last : NULL;
}

static bool add_content(json_t *message, json_t *content, size_t index, refusal *why)
{
    if (!json_is_string(content) && !json_is_array(content))
        return refuse(why, "input", "input[%zu] needs text, as a string or a list of parts", index);
    json_t *parts = list_in(message, "content");
    for (size_t i = 0; i < count_strings(content); i++) {
        json_t *part = json_is_array(content) ? json_array_get(content, i) : content;
        bool is_refusal = isb_json_is(json_object_get(part, "type"), "refusal");
        json_t *text =
            json_is_string(part) ? part : json_object_get(part, is_refusal ? "refusal" : "text");
        if (!json_is_string(text))
            return refuse(why, "input", "input[%zu]: only text is supported", index);
        if (json_array_append_new(parts, json_pack("{sssO}", "type", "text", "text", text)) != 0)
            return refuse_memory(why);
    }
    return parts || refuse_memory(why);
}

static bool add_message(json_t *messages, const json_t *item, size_t index, refusal *why)
{
    const json_t *given = isb_json_member(item, "role");
    bool is_system = isb_json_is(given, "system") || isb_json_is(given, "developer");
    if (!is_system && !isb_json_is(given, "user") && !isb_json_is(given, "assistant"))
        return refuse(why, "input", "input[%zu].role must be user, assistant, system or developer",
                      index);
    /* Templates take one system message, and one message for a turn's reasoning, text and calls. */
    const char *role = is_system ? "system" : json_string_value(given);
    return add_content(message_of(messages, role, !isb_json_is(given, "user")),
                       isb_json_member(item, "content"), index, why);
}

static bool add_reasoning(json_t *messages, const json_t *item, refusal *why)
{
    json_t *text = json_object_get(json_array_get(isb_json_member(item, "content"), 0), "text");
    return !json_is_string(text) || set(message_of(messages, "assistant", true),
                                        "reasoning_content", json_incref(text), why);
}

static bool add_call(json_t *messages, const json_t *item, size_t index, refusal *why)
{
    json_t *id = isb_json_member(item, "call_id");
    json_t *name = isb_json_member(item, "name");
    json_t *arguments = isb_json_member(item, "arguments");
    if (!json_is_string(id) || !json_is_string(name) || !json_is_string(arguments))
        return refuse(why, "input", "input[%zu] needs call_id, name and arguments, as strings",
                      index);
    return json_array_append_new(list_in(message_of(messages, "assistant", true), "tool_calls"),
                                 json_pack("{sOsss{sOsO}}", "id", id, "type", "function",
                                           "function", "name", name, "arguments", arguments)) ==
               0 ||
           refuse_memory(why);
}

static bool add_call_output(json_t *messages, const json_t *item, size_t index, refusal *why)
{
    json_t *id = isb_json_member(item, "call_id");
    if (!json_is_string(id))
        return refuse(why, "input", "input[%zu].call_id must be a string", index);
    json_t *message = message_of(messages, "tool", false);
    return set(message, "tool_call_id", json_incref(id), why) &&
           add_content(message, isb_json_member(item, "output"), index, why);
}

static bool add_item(json_t *messages, const json_t *item, size_t index, refusal *why)
{
    const json_t *type = isb_json_member(item, "type");
    if (!type || isb_json_is(type, "message"))
        return add_message(messages, item, index, why);
    if (isb_json_is(type, "reasoning"))
        return add_reasoning(messages, item, why);
    if (isb_json_is(type, "function_call"))
        return add_call(messages, item, index, why);
    if (isb_json_is(type, "function_call_output"))
        return add_call_output(messages, item, index, why);
    if (isb_json_is(type, "item_reference"))
        return refuse(why, "input",
                      "input[%zu] refers to an item, but none is stored: send the item itself",
                      index);
    return refuse(why, "input",
                  "input[%zu].type must be message, reasoning, function_call or "
                  "function_call_output",
                  index);
}

static bool read_input(const json_t *body, json_t *chat, refusal *why)
{
    json_t *instructions = isb_json_member(body, "instructions");
    json_t *input = isb_json_member(body, "input");
    json_t *messages = list_in(chat, "messages");
    if (instructions && !check_text("instructions", instructions, &why->cause))
        return refuse_for_cause(why, "instructions");
    if (instructions && !add_content(message_of(messages, "system", false), instructions, 0, why))
        return false;
    if (json_is_string(input))
        return add_content(message_of(messages, "user", false), input, 0, why);
    if (json_array_size(input) == 0)
        return refuse(why, "input", "input must be a string, or a list of one item or more");
    if (json_array_size(input) > MAX_INPUT_ITEMS)
        return refuse_as(why, STATUS_TOO_LARGE, "input", "input has %zu items, and the limit is %d",
                         json_array_size(input), MAX_INPUT_ITEMS);
    bool ok = true;
    for (size_t i = 0; ok && i < json_array_size(input); i++)
        ok = add_item(messages, json_array_get(input, i), i, why);
    return ok;
}

/* A chat has these members of `flat` one level down, under the name of its type. */
static json_t *nest(const json_t *flat, const char *type, const char *const *keys)
{
    json_t *inner = json_object();
    for (; *keys; keys++)
        if (isb_json_member(flat, *keys))
            inner = put(inner, *keys, json_incref(isb_json_member(flat, *keys)));
    return json_pack("{ssso}", "type", type, type, inner);
}

static bool read_tools(json_t *tools, json_t *chat, refusal *why)
{
    static const char *const keys[] = {"name", "description", "parameters", "strict", NULL};
    if (!json_is_array(tools))
        return refuse(why, "tools", "tools must be a list");
    for (size_t i = 0; i < json_array_size(tools); i++) {
        const json_t *tool = json_array_get(tools, i);
        if (!isb_json_is(isb_json_member(tool, "type"), "function"))
            return refuse(why, "tools", "tools[%zu]: only the type \"function\" is supported", i);
        if (json_array_append_new(list_in(chat, "tools"), nest(tool, "function", keys)) != 0)
            return refuse_memory(why);
    }
    return true;
}

static bool read_tool_choice(json_t *choice, json_t *chat, refusal *why)
{
    bool lists = isb_json_is(isb_json_member(choice, "type"), "allowed_tools");
    return set(chat, "tool_choice",
               lists ? nest(choice, "allowed_tools", (const char *[]){"mode", "tools", NULL})
                     : json_incref(choice),
               why);
}

static bool read_text(json_t *text, json_t *chat, refusal *why)
{
    static const char *const keys[] = {"name", "description", "schema", "strict", NULL};
    json_t *format = isb_json_member(text, "format");
    json_t *verbosity = isb_json_member(text, "verbosity");
    bool has_schema = isb_json_is(isb_json_member(format, "type"), "json_schema");
    if (!json_is_object(text) ||
        json_object_size(text) >
            (size_t) !!json_object_get(text, "format") + !!json_object_get(text, "verbosity"))
        return refuse(why, "text", "text must be an object of format and verbosity");
    return (!verbosity || set(chat, "verbosity", json_incref(verbosity), why)) &&
           (!format ||
            set(chat, "response_format",
                has_schema ? nest(format, "json_schema", keys) : json_incref(format), why));
}

/* The reasoning itself is returned, so there is no need for a summary. */
static bool read_reasoning(json_t *reasoning, json_t *chat, refusal *why)
{
    json_t *effort = isb_json_member(reasoning, "effort");
    if (!json_is_object(reasoning))
        return refuse(why, "reasoning", "reasoning must be an object");
    return !effort || set(chat, "reasoning_effort", json_incref(effort), why);
}

static bool read_include(json_t *include, json_t *chat, refusal *why)
{
    (void)chat;
    for (size_t i = 0; i < count_strings(include); i++)
        if (!isb_json_is(string_at(include, i), "reasoning.encrypted_content"))
            return refuse(why, "include", "include may hold only reasoning.encrypted_content");
    return true;
}

static bool read_max_tokens(json_t *most, json_t *chat, refusal *why)
{
    request_key key = *find_key("max_tokens");
    key.name = "max_output_tokens";
    return (check_setting(&key, most, &why->cause) || refuse_for_cause(why, key.name)) &&
           set(chat, "max_tokens", json_incref(most), why);
}

static bool read_parameter(const char *name, json_t *value, json_t *chat, refusal *why)
{
    static const struct {
        const char *name;
        bool (*read)(json_t *value, json_t *chat, refusal *why);
    } readers[] = {
        {"tools", read_tools},         {"tool_choice", read_tool_choice},
        {"text", read_text},           {"include", read_include},
        {"reasoning", read_reasoning}, {"max_output_tokens", read_max_tokens},
    };
    static const request_key neutral[] = {
        {"background", KEY_NEUTRAL, 0, 0, "false"},
        {"truncation", KEY_NEUTRAL, 0, 0, "\"disabled\""},
        {"top_logprobs", KEY_NEUTRAL, 0, 0, "0"},
        {"n", KEY_NEUTRAL, 0, 0, "1"},
    };
    static const char *const only_of_chats[] = {
        "messages",        "max_tokens",       "max_completion_tokens",
        "response_format", "reasoning_effort", "logprobs",
        "prompt_logprobs", "return_token_ids", NULL};
    for (size_t i = 0; i < COUNT(readers); i++)
        if (strcmp(name, readers[i].name) == 0)
            return readers[i].read(value, chat, why);
    for (size_t i = 0; i < COUNT(neutral); i++)
        if (strcmp(name, neutral[i].name) == 0)
            return check_setting(&neutral[i], value, &why->cause) || refuse_for_cause(why, name);
    if (isb_is_among(name, (const char *[]){"previous_response_id", "conversation", NULL}))
        return refuse(why, name,
                      "%s is not supported, since nothing is stored: send the earlier input and "
                      "output items in input",
                      name);
    if (isb_is_among(name, only_of_chats))
        return refuse(why, name, "the parameter %s is not supported", name);
    return isb_is_among(name, (const char *[]){"input", "instructions", NULL}) ||
           set(chat, name, json_incref(value), why);
}

/* The parameters that a response repeats, with their defaults. */
static json_t *echo_of(const json_t *body)
{
    json_t *echo = json_pack("{snsns{}sbsns{s{ss}}sss[]}", "instructions", "max_output_tokens",
                             "metadata", "parallel_tool_calls", true, "reasoning", "text", "format",
                             "type", "text", "tool_choice", "auto", "tools");
    for (void *item = json_object_iter(echo); item; item = json_object_iter_next(echo, item))
        if (isb_json_member(body, json_object_iter_key(item)))
            json_object_iter_set(echo, item, isb_json_member(body, json_object_iter_key(item)));
    return echo;
}

bool translate_responses(json_t *body, openai_request *out, refusal *why)
{
    *out = (openai_request){0};
    if (!json_is_object(body) || isb_json_verbatim_text(body).text)
        return refuse(why, "", "the body must be a JSON object");
    json_t *chat = json_object();
    bool ok = chat || refuse_memory(why);
    for (void *item = json_object_iter(body); ok && item;
         item = json_object_iter_next(body, item)) {
        const char *name = json_object_iter_key(item);
        if (isb_json_member(body, name))
            ok = read_parameter(name, isb_json_member(body, name), chat, why);
    }
    ok = ok && read_input(body, chat, why) && translate_openai(CHAT, chat, out, why);
    json_decref(chat);
    out->echoed = ok ? echo_of(body) : NULL;
    return ok && (out->echoed || refuse_memory(why));
}
