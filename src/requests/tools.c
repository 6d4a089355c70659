#include "requests/tools.h"

#include "requests/probe.h"

#include <stdlib.h>
#include <xxhash.h>

enum {
    /* Enough for a tag and the space after it, though each byte be a token. */
    PROMPT_END_TOKENS = 24,
};

const json_t *tool_name(json_t *tool)
{
    const json_t *name = isb_json_member(function_of(tool), "name");
    return json_is_string(name) ? name : NULL;
}

static bool lists_name(const json_t *tools, const json_t *name)
{
    for (size_t i = 0; i < json_array_size(tools); i++)
        if (json_equal(tool_name(json_array_get(tools, i)), name))
            return true;
    return false;
}

json_t *offered_tools(const json_t *settings)
{
    json_t *tools = isb_json_member(settings, "tools");
    bool are_off = isb_json_is(isb_json_member(settings, "tool_choice"), "none");
    return json_array_size(tools) && !are_off ? tools : NULL;
}

static const json_t *allowed_tools(const json_t *settings, const char *key)
{
    return isb_json_member(
        isb_json_member(isb_json_member(settings, "tool_choice"), "allowed_tools"), key);
}

bool must_call(const json_t *settings)
{
    json_t *choice = isb_json_member(settings, "tool_choice");
    return isb_json_is(choice, "required") || tool_name(choice) ||
           isb_json_is(allowed_tools(settings, "mode"), "required");
}

bool may_call(const json_t *settings, const json_t *name)
{
    const json_t *named = tool_name(isb_json_member(settings, "tool_choice"));
    const json_t *allowed = allowed_tools(settings, "tools");
    return named ? json_equal(named, name) : !allowed || lists_name(allowed, name);
}

static bool check_chosen(const json_t *settings, json_t *tool, isb_error *err)
{
    if (!tool_name(tool))
        return fail(err,
                    "tool_choice must be \"auto\", \"none\", \"required\", "
                    "{\"type\": \"function\", \"function\": {\"name\": ...}} or allowed_tools");
    return lists_name(offered_tools(settings), tool_name(tool)) ||
           fail(err, "tool_choice names \"%s\", which is not among the tools",
                json_string_value(tool_name(tool)));
}

bool check_tool_choice(const json_t *settings, isb_error *err)
{
    json_t *choice = isb_json_member(settings, "tool_choice");
    if (!choice || isb_json_is(choice, "auto") || isb_json_is(choice, "none"))
        return true;
    if (isb_json_is(choice, "required"))
        return offered_tools(settings) || fail(err, "tool_choice \"required\" needs tools");
    const json_t *allowed = allowed_tools(settings, "tools");
    if (!allowed)
        return check_chosen(settings, choice, err);
    if (json_array_size(allowed) == 0 || json_array_size(allowed) > MAX_TOOLS ||
        !(must_call(settings) || isb_json_is(allowed_tools(settings, "mode"), "auto")))
        return fail(err,
                    "tool_choice.allowed_tools needs from 1 to %d tools, and a mode of "
                    "\"auto\" or \"required\"",
                    MAX_TOOLS);
    bool ok = true;
    for (size_t i = 0; ok && i < json_array_size(allowed); i++)
        ok = check_chosen(settings, json_array_get(allowed, i), err);
    return ok;
}

static json_t *parameters_by_name(const json_t *tools)
{
    json_t *by_name = json_object();
    for (size_t i = 0; i < json_array_size(tools); i++) {
        json_t *tool = json_array_get(tools, i);
        json_t *parameters = isb_json_member(function_of(tool), "parameters");
        if (tool_name(tool))
            by_name = put(by_name, json_string_value(tool_name(tool)),
                          parameters ? json_incref(parameters) : json_object());
    }
    return by_name;
}

static json_t *describe_tools(const json_t *tools, const call_syntax *syntax)
{
    char *listed = isb_json_write(tools, ISB_JSON_SPACED, NULL);
    bool is_object = syntax->arguments_key != NULL;
    json_t *text =
        listed ? json_sprintf("You can call these tools:\n%s\n\nWrite a call like this, with its "
                              "ARGUMENTS as a JSON object:\n%s%s%s%s%s%s%s\n",
                              listed, syntax->open_all, syntax->open,
                              is_object ? "{\"name\": \"NAME\", \"" : "NAME",
                              is_object ? syntax->arguments_key : syntax->after_name,
                              is_object ? "\": ARGUMENTS}" : "ARGUMENTS", syntax->close,
                              syntax->close_all)
               : NULL;
    free(listed);
    return text;
}

/* Not as a system message of its own: some templates take none, and others would lose theirs. */
static json_t *put_in_first_message(json_t *messages, json_t *text)
{
    json_t *first = json_array_get(messages, 0);
    json_t *content = isb_json_member(first, "content");
    json_t *parts = push(json_array(), text);
    if (content && !json_is_array(content))
        parts = push(parts, json_incref(content));
    for (size_t i = 0; i < json_array_size(content); i++)
        parts = push(parts, json_incref(json_array_get(content, i)));
    json_t *changed = push(json_array(), put(json_copy(first), "content", parts));
    for (size_t i = 1; i < json_array_size(messages); i++)
        changed = push(changed, json_incref(json_array_get(messages, i)));
    return changed;
}

bool prepare_chat(const isb_tokenizer *tokenizer, json_t *messages, parsed_request *out,
                  json_t **rendered, isb_error *err)
{
    const char *source = isb_tokenizer_chat_template(tokenizer);
    const json_t *tools = offered_tools(out->settings);
    template_habits habits = {.lists_tools = true};
    *rendered = NULL;
    if (source && tools && !probe_template(tokenizer, &habits, err))
        return false;
    /* With a template that knows nothing of tools, only a rule can make the model call one. */
    bool can_describe = habits.calls && habits.calls->arguments->values == JSON_VALUES &&
                        (habits.writes_calls || must_call(out->settings));
    if (!habits.lists_tools && !can_describe)
        return fail(err, "tools are not supported: the model's chat template ignores them");
    out->answers = (chat_format){find_thinking_syntax(source ? source : ""), habits.calls,
                                 .tools = tools ? parameters_by_name(tools) : NULL};
    *rendered = habits.lists_tools || !json_object_get(json_array_get(messages, 0), "role")
                    ? json_incref(messages)
                    : put_in_first_message(messages, describe_tools(tools, habits.calls));
    return (*rendered && (out->answers.tools || !tools)) || fail_memory(err);
}

static bool append_if_one_token(const isb_tokenizer *tokenizer, isb_string text, int32_t **list,
                                size_t *n_listed, isb_error *err)
{
    int32_t *ids = NULL;
    size_t n_ids = 0;
    if (isb_tokenizer_encode(tokenizer, text.text, text.n_bytes, ISB_ENCODE_BARE, &ids, &n_ids,
                             err))
        return false;
    int32_t *grown = n_ids == 1 ? realloc(*list, (*n_listed + 1) * sizeof **list) : NULL;
    if (grown) {
        grown[(*n_listed)++] = ids[0];
        *list = grown;
    }
    isb_free(ids);
    return grown || n_ids != 1 || fail_memory(err);
}

static bool show_tags(const isb_tokenizer *tokenizer, const char *const *patterns,
                      size_t n_patterns, parsed_request *out, isb_error *err)
{
    bool ok = true;
    for (size_t i = 0; i < n_patterns; i++) {
        for (const char *at = patterns[i]; ok && at && (at = strpbrk(at, "<[")); at++) {
            const char *end = strchr(at, *at == '<' ? '>' : ']');
            ok = !end ||
                 append_if_one_token(tokenizer, (isb_string){at, (size_t)(end + 1 - at)},
                                     &out->shown_token_ids, &out->request.n_shown_token_ids, err);
        }
    }
    out->request.shown_token_ids = out->shown_token_ids;
    return ok;
}

static bool expect_calls(const isb_tokenizer *tokenizer, const call_syntax *calls,
                         parsed_request *out, isb_error *err)
{
    const argument_syntax *form = calls->arguments;
    const char *patterns[] = {
        calls->open_all,  calls->open,        calls->after_name, calls->close, calls->close_all,
        form->before_key, form->before_value, form->after_value, form->close,  form->raw_quote};
    isb_request *request = &out->request;
    bool ok = show_tags(tokenizer, patterns, COUNT(patterns), out, err) &&
              (!calls->end_token || request->ignore_eos ||
               append_if_one_token(tokenizer, isb_string_of(calls->end_token), &out->stop_token_ids,
                                   &request->n_stop_token_ids, err));
    request->stop_token_ids = out->stop_token_ids;
    return ok;
}

static bool ends_in(const char *text, size_t n_bytes, const char *tag)
{
    while (n_bytes > 0 && is_space(text[n_bytes - 1]))
        n_bytes--;
    return n_bytes >= strlen(tag) && memcmp(text + n_bytes - strlen(tag), tag, strlen(tag)) == 0;
}

bool expect_answers(const isb_tokenizer *tokenizer, parsed_request *out, isb_error *err)
{
    chat_format *format = &out->answers;
    const thinking_syntax *thinking = format->thinking;
    size_t n_ids = out->request.n_prompt_tokens;
    size_t n_last = n_ids < PROMPT_END_TOKENS ? n_ids : PROMPT_END_TOKENS;
    char *end = NULL;
    size_t n_bytes = 0;
    if (isb_tokenizer_decode(tokenizer, out->token_ids + n_ids - n_last, n_last, 0, &end, &n_bytes,
                             err))
        return false;
    format->starts_thinking = ends_in(end, n_bytes, thinking->open);
    format->has_thought = thinking->channel_calls ? !ends_in(end, n_bytes, HARMONY_TURN)
                                                  : ends_in(end, n_bytes, thinking->close);
    format->prompt_hash = XXH3_64bits(out->token_ids, n_ids * sizeof *out->token_ids);
    isb_free(end);
    const char *patterns[] = {thinking->open, thinking->close};
    return show_tags(tokenizer, patterns, COUNT(patterns), out, err) &&
           (!format->calls || expect_calls(tokenizer, format->calls, out, err));
}
