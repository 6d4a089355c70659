#include "messages.h"

#include "../common/values.h"

#include <stdlib.h>
#include <string.h>

static bool set(json_t *object, const char *key, json_t *value, refusal *why)
{
    return json_object_set_new(object, key, value) == 0 || refuse_memory(why);
}

/* A line apart. */
static bool join_parts(json_t *message, size_t index, refusal *why)
{
    const json_t *parts = member(message, "content");
    size_t n_bytes = 1;
    for (size_t i = 0; i < json_array_size(parts); i++) {
        const json_t *part = json_array_get(parts, i);
        if (!is_text(member(part, "type"), "text") || !json_is_string(member(part, "text")))
            return refuse(why, "messages", "messages[%zu].content[%zu]: only text is supported",
                          index, i);
        n_bytes += json_string_length(member(part, "text")) + 1;
    }
    char *joined = malloc(n_bytes);
    if (!joined)
        return refuse_memory(why);
    n_bytes = 0;
    for (size_t i = 0; i < json_array_size(parts); i++) {
        const json_t *text = member(json_array_get(parts, i), "text");
        if (i > 0)
            joined[n_bytes++] = '\n';
        memcpy(joined + n_bytes, json_string_value(text), json_string_length(text));
        n_bytes += json_string_length(text);
    }
    bool ok = set(message, "content", json_stringn_nocheck(joined, n_bytes), why);
    free(joined);
    return ok;
}

/* Arguments that are no JSON object stay the string they are. */
static bool parse_arguments(json_t *call, refusal *why)
{
    json_t *function = member(call, "function");
    const json_t *text = member(function, "arguments");
    if (!json_is_string(text) || nests_too_deep(json_string_value(text), json_string_length(text)))
        return true;
    json_t *parsed =
        json_loadb(json_string_value(text), json_string_length(text), JSON_ALLOW_NUL, NULL);
    if (json_is_object(parsed))
        return set(function, "arguments", parsed, why);
    json_decref(parsed);
    return true;
}

static bool adapt_message(json_t *message, size_t index, refusal *why)
{
    const json_t *content = member(message, "content");
    const json_t *calls = member(message, "tool_calls");
    if (!json_is_string(member(message, "role")))
        return refuse(why, "messages", "messages[%zu] must be an object with a role", index);
    if (content && !json_is_string(content) && !json_is_array(content))
        return refuse(why, "messages", "messages[%zu].content must be a string or a list", index);
    if (calls && !json_is_array(calls))
        return refuse(why, "messages", "messages[%zu].tool_calls must be a list", index);

    bool ok = json_is_string(content) || join_parts(message, index, why);
    if (ok && is_text(member(message, "role"), "developer"))
        ok = set(message, "role", json_string("system"), why);
    for (size_t i = 0; ok && i < json_array_size(calls); i++)
        ok = parse_arguments(json_array_get(calls, i), why);
    /* Templates ask whether the key is there. */
    if (json_array_size(calls) == 0)
        json_object_del(message, "tool_calls");
    return ok;
}

bool adapt_messages(json_t *messages, refusal *why)
{
    if (json_array_size(messages) == 0)
        return refuse(why, "messages", "messages must be a list of one message or more");
    bool ok = true;
    for (size_t i = 0; ok && i < json_array_size(messages); i++)
        ok = adapt_message(json_array_get(messages, i), i, why);
    return ok;
}

bool check_tools(const json_t *tools, refusal *why)
{
    if (!json_is_array(tools))
        return refuse(why, "tools", "tools must be a list");
    for (size_t i = 0; i < json_array_size(tools); i++) {
        const json_t *tool = json_array_get(tools, i);
        const json_t *function = member(tool, "function");
        if (!is_text(member(tool, "type"), "function") || !json_is_string(member(function, "name")))
            return refuse(why, "tools", "tools[%zu] must be a function with a name", i);
        if (json_is_true(member(function, "strict")))
            return refuse(why, "tools", "tools[%zu].function.strict is not supported", i);
    }
    return true;
}
