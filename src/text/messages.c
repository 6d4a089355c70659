#include "text/messages.h"

#include "base/buffer.h"
#include "base/memory.h"

#include <stdlib.h>

enum {
    MAX_ARGUMENTS_DEPTH = 64
};

/* Takes over `value`. */
static isb_status set(json_t *object, const char *key, json_t *value, isb_error *err)
{
    return json_object_set_new(object, key, value) == 0 ? ISB_OK : isb_fail_memory(err);
}

static void drop_nulls(json_t *object)
{
    for (void *item = json_object_iter(object), *next = NULL; item; item = next) {
        next = json_object_iter_next(object, item);
        if (json_is_null(json_object_iter_value(item)))
            json_object_del(object, json_object_iter_key(item));
    }
}

/* NULL unless the part is text. */
static const json_t *text_of_part(const json_t *part)
{
    const json_t *type = json_object_get(part, "type");
    if (isb_json_is(type, "refusal"))
        part = json_object_get(part, "refusal");
    else if (isb_json_is(type, "text") || isb_json_is(type, "input_text") ||
             isb_json_is(type, "output_text"))
        part = json_object_get(part, "text");
    return json_is_string(part) ? part : NULL;
}

/* JavaScript makes such strings by cutting text inside a character. */
static isb_status refuse_half_pair(const json_t *text, size_t index, isb_error *err)
{
    const char *verbatim = isb_json_verbatim_text(text).text;
    return verbatim && verbatim[0] == '"'
               ? isb_fail(err, ISB_INVALID, "messages[%zu].content holds half of a surrogate pair",
                          index)
               : ISB_OK;
}

static isb_status refuse_part(size_t index, size_t part, isb_error *err)
{
    return isb_fail(err, ISB_INVALID, "messages[%zu].content[%zu]: only text is supported", index,
                    part);
}

/* A line apart. */
static isb_status join_parts(json_t *message, size_t index, isb_error *err)
{
    const json_t *parts = json_object_get(message, "content");
    for (size_t i = 0; i < json_array_size(parts); i++) {
        ISB_TRY(refuse_half_pair(json_object_get(json_array_get(parts, i), "text"), index, err));
        if (!text_of_part(json_array_get(parts, i)))
            return refuse_part(index, i, err);
    }
    isb_buffer joined = {0};
    isb_buffer_append(&joined, "", 0);
    for (size_t i = 0; i < json_array_size(parts); i++) {
        const json_t *text = text_of_part(json_array_get(parts, i));
        isb_buffer_append(&joined, "\n", i > 0);
        isb_buffer_append(&joined, json_string_value(text), json_string_length(text));
    }
    json_t *content = joined.failed ? NULL : json_stringn_nocheck(joined.bytes, joined.n_bytes);
    free(joined.bytes);
    return set(message, "content", content, err);
}

/* A part that templates turn into the tokens of an image or a sound. Some need no type for that. */
static bool is_media(const json_t *part)
{
    static const char *const kinds[] = {"image", "image_url", "video", "audio"};
    for (size_t i = 0; i < ISB_COUNT(kinds); i++)
        if (isb_json_is(json_object_get(part, "type"), kinds[i]) ||
            (json_object_size(part) == 1 && json_object_get(part, kinds[i])))
            return true;
    return false;
}

static isb_status refuse_media(const json_t *message, size_t index, isb_error *err)
{
    if (json_array_size(json_object_get(message, "images")) > 0) /* Ollama's form */
        return isb_fail(err, ISB_INVALID, "messages[%zu].images: only text is supported", index);
    const json_t *parts = json_object_get(message, "content");
    for (size_t i = 0; i < json_array_size(parts); i++)
        if (is_media(json_array_get(parts, i)))
            return refuse_part(index, i, err);
    return ISB_OK;
}

/* A tool may answer with any JSON, which some templates print. */
static bool is_tool_data(const json_t *message, const json_t *content)
{
    const json_t *role = json_object_get(message, "role");
    if (!isb_json_is(role, "tool") && !isb_json_is(role, "ipython"))
        return false;
    return !json_is_array(content) || !json_object_get(json_array_get(content, 0), "type");
}

static isb_status adapt_content(json_t *message, size_t index, isb_error *err)
{
    json_t *content = json_object_get(message, "content");
    json_t *refusal = json_object_get(message, "refusal");
    if (!content)
        return set(message, "content",
                   json_is_string(refusal) ? json_incref(refusal) : json_string(""), err);
    ISB_TRY(refuse_half_pair(content, index, err));
    if (json_is_string(content) || is_tool_data(message, content))
        return ISB_OK;
    if (!json_is_array(content))
        return isb_fail(err, ISB_INVALID, "messages[%zu].content must be a string or a list",
                        index);
    return join_parts(message, index, err);
}

/* Arguments that are no JSON object stay the string they are. They go last, as models write them:
 * OpenAI's own client puts them before the name. */
static isb_status adapt_function(json_t *function, isb_error *err)
{
    drop_nulls(function);
    json_t *given = json_object_get(function, "arguments");
    if (!given)
        return ISB_OK;
    isb_string text = {json_string_value(given), json_string_length(given)};
    isb_json_rules rules = {.max_depth = MAX_ARGUMENTS_DEPTH, .from_user = true};
    json_t *arguments = NULL;
    if (text.text && isb_json_load(text.n_bytes ? text : isb_string_of("{}"), rules, &arguments,
                                   NULL) == ISB_NO_MEMORY)
        return isb_fail_memory(err);
    if (!json_is_object(arguments) || isb_json_verbatim_text(arguments).text) {
        json_decref(arguments);
        arguments = json_incref(given);
    }
    json_object_del(function, "arguments");
    return set(function, "arguments", arguments, err);
}

static isb_status adapt_calls(json_t *message, size_t index, isb_error *err)
{
    const json_t *calls = json_object_get(message, "tool_calls");
    if (calls && !json_is_array(calls))
        return isb_fail(err, ISB_INVALID, "messages[%zu].tool_calls must be a list", index);
    if (json_object_get(message, "function_call"))
        return isb_fail(err, ISB_INVALID,
                        "messages[%zu].function_call is not supported: give tool_calls", index);
    for (size_t i = 0; i < json_array_size(calls); i++) {
        json_t *call = json_array_get(calls, i);
        drop_nulls(call);
        json_t *function = json_object_get(call, "function");
        ISB_TRY(adapt_function(function ? function : call, err));
    }
    if (json_array_size(calls) == 0)
        json_object_del(message, "tool_calls");
    return ISB_OK;
}

static isb_status adapt_message(json_t *message, size_t index, isb_error *err)
{
    drop_nulls(message);
    const json_t *role = json_object_get(message, "role");
    if (!json_is_string(role))
        return isb_fail(err, ISB_INVALID, "messages[%zu] must be an object with a role", index);
    if (isb_json_is(role, "developer"))
        ISB_TRY(set(message, "role", json_string("system"), err));
    json_t *reasoning = json_object_get(message, "reasoning");
    if (json_is_string(reasoning) && !json_object_get(message, "reasoning_content"))
        ISB_TRY(set(message, "reasoning_content", json_incref(reasoning), err));
    ISB_TRY(refuse_media(message, index, err));
    ISB_TRY(adapt_content(message, index, err));
    return adapt_calls(message, index, err);
}

isb_status isb_messages_adapt(json_t *messages, isb_error *err)
{
    if (json_array_size(messages) == 0)
        return isb_fail(err, ISB_INVALID, "messages must be a list of one message or more");
    for (size_t i = 0; i < json_array_size(messages); i++)
        ISB_TRY(adapt_message(json_array_get(messages, i), i, err));
    return ISB_OK;
}

bool isb_messages_have_calls(const json_t *messages)
{
    for (size_t i = 0; i < json_array_size(messages); i++)
        if (json_object_get(json_array_get(messages, i), "tool_calls"))
            return true;
    return false;
}

static isb_status reshape_call(json_t *call, unsigned wishes, isb_error *err)
{
    json_t *function = json_object_get(call, "function");
    bool unwraps = (wishes & ISB_UNWRAPPED_CALLS) && json_is_object(function);
    json_incref(function); /* it may have a member of its own name */
    bool failed = unwraps && json_object_update(call, function) != 0;
    json_decref(function);
    return failed ? isb_fail_memory(err) : ISB_OK;
}

isb_status isb_messages_reshape(json_t *messages, unsigned wishes, isb_error *err)
{
    for (size_t i = 0; i < json_array_size(messages); i++) {
        json_t *message = json_array_get(messages, i);
        const json_t *calls = json_object_get(message, "tool_calls");
        json_t *reasoning = json_object_get(message, "reasoning_content");
        /* gpt-oss's refuses a call that has both. */
        bool has_room = !calls || isb_json_is(json_object_get(message, "content"), "");
        if ((wishes & ISB_THINKING_KEY) && reasoning && has_room &&
            !json_object_get(message, "thinking"))
            ISB_TRY(set(message, "thinking", json_incref(reasoning), err));
        if ((wishes & ISB_NO_CONTENT) && calls)
            ISB_TRY(set(message, "content", json_null(), err));
        for (size_t j = 0; j < json_array_size(calls); j++)
            ISB_TRY(reshape_call(json_array_get(calls, j), wishes, err));
    }
    return ISB_OK;
}
