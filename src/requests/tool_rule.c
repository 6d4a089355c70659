/* The rule that enforces tool_choice, strict and parallel_tool_calls, in the model's own syntax. */
#include "requests/rule.h"
#include "requests/tools.h"

#include <stdlib.h>

typedef struct rule_maker {
    const parsed_request *parsed;
    const call_syntax *syntax;
    bool enforces_all; /* the schemas of tools that are not strict, too */
} rule_maker;

static bool is_strict(json_t *tool)
{
    return json_is_true(isb_json_member(function_of(tool), "strict"));
}

static bool wants_one_call(const json_t *settings)
{
    return json_is_false(isb_json_member(settings, "parallel_tool_calls")) ||
           tool_name(isb_json_member(settings, "tool_choice"));
}

static bool binds_calls(const json_t *settings)
{
    const json_t *tools = offered_tools(settings);
    bool binds = must_call(settings) || wants_one_call(settings) ||
                 json_is_object(isb_json_member(settings, "tool_choice"));
    for (size_t i = 0; i < json_array_size(tools); i++)
        binds |= is_strict(json_array_get(tools, i));
    return tools && binds;
}

bool asks_for_tool_rule(const parsed_request *parsed)
{
    return binds_calls(parsed->settings) ||
           (parsed->answers.calls && parsed->answers.is_structured);
}

static json_t *put_constants(json_t *notation)
{
    notation = put(notation, "true", json_pack("[ss]", "true", "True"));
    notation = put(notation, "false", json_pack("[ss]", "false", "False"));
    return put(notation, "null", json_pack("[ss]", "null", "None"));
}

static json_t *notation_of(const argument_syntax *form)
{
    if (form->values == JSON_VALUES)
        return json_object();
    json_t *notation =
        json_pack("{sssssssssssssbsb}", "open", form->open, "comma", form->comma, "close",
                  form->close, "before_key", form->before_key, "after_key", form->before_value,
                  "after_value", form->after_value, "bare_keys", true, "spaces", false);
    bool is_bare = form->values == BARE_VALUES;
    if (is_bare || (form->raw_quote && !form->only_arguments_are_raw)) {
        notation = put(notation, "quotes", json_pack("[s]", is_bare ? "" : form->raw_quote));
        notation = put(notation, "escapes", json_false());
        if (!is_bare) /* Gemma's template sorts the keys, in the tools and in the calls */
            return put(notation, "sorted", json_true());
    } else if (!form->raw_quote) { /* a raw string could not hold an apostrophe */
        notation = put(notation, "quotes", json_pack("[ss]", "\"", "'"));
    }
    return put(put_constants(notation), "nested",
               put_constants(json_pack("{s[ss]}", "quotes", "\"", "'")));
}

/* A function takes an object, and no argument that it does not list. */
static json_t *schema_of(const rule_maker *maker, json_t *tool)
{
    static const char *const widening[] = {
        "additionalProperties", "patternProperties", "$ref", "allOf", "anyOf", "oneOf"};
    json_t *given = isb_json_member(function_of(tool), "parameters");
    if (!maker->enforces_all && !is_strict(tool))
        return json_pack("{ss}", "type", "object");
    json_t *schema =
        put(json_is_object(given) && !isb_json_verbatim_text(given).text ? json_copy(given)
                                                                         : json_object(),
            "type", json_string("object"));
    bool is_closed = !given || json_object_get(given, "properties");
    for (size_t i = 0; i < COUNT(widening); i++)
        is_closed &= !json_object_get(given, widening[i]);
    return is_closed ? put(schema, "additionalProperties", json_false()) : schema;
}

static json_t *pattern_format(const char *pattern)
{
    const char *word = strchr(pattern, ANY_WORD[0]);
    if (!word)
        return text_format(pattern);
    json_t *start =
        json_pack("{ssss%}", "type", "const_string", "value", pattern, (size_t)(word - pattern));
    return both_formats(start,
                        both_formats(regex_format("[0-9A-Za-z]{1,9}"), text_format(word + 1)));
}

static json_t *call_format(const rule_maker *maker, const call_syntax *syntax, json_t *tool)
{
    const char *key = syntax->arguments_key;
    char *quoted = isb_json_write(tool_name(tool), 0, NULL);
    json_t *begin = !quoted ? NULL
                    : key   ? json_sprintf("%s{\"name\": %s, \"%s\": ", syntax->open, quoted, key)
                          : json_sprintf("%s%s", syntax->open, json_string_value(tool_name(tool)));
    free(quoted);
    json_t *arguments =
        json_pack("{sssoso}", "type", "json_schema", "json_schema", schema_of(maker, tool),
                  "notation", notation_of(syntax->arguments));
    return json_pack("{sososo}", "begin", begin, "content",
                     both_formats(pattern_format(syntax->after_name), arguments), "end",
                     json_sprintf("%s%s", key ? "}" : "", syntax->close));
}

static bool has_one_call(const rule_maker *maker)
{
    return maker->syntax->is_single || wants_one_call(maker->parsed->settings);
}

static json_t *calls_format(const rule_maker *maker)
{
    const json_t *settings = maker->parsed->settings;
    const json_t *tools = offered_tools(settings);
    json_t *tags = json_array();
    for (size_t i = 0; i < json_array_size(tools); i++) {
        json_t *tool = json_array_get(tools, i);
        if (!may_call(settings, tool_name(tool)))
            continue;
        for (const call_syntax *form = maker->syntax; form; form = form->other_form)
            tags = push(tags, call_format(maker, form, tool));
    }
    json_t *calls = json_pack("{sssosssbsb}", "type", "tags_with_separator", "tags", tags,
                              "separator", maker->syntax->between, "at_least_one", true,
                              "stop_after_first", has_one_call(maker));
    return both_formats(text_format(maker->syntax->open_all),
                        both_formats(calls, text_format(maker->syntax->close_all)));
}

static json_t *either_format(json_t *first, json_t *second)
{
    return json_pack("{sss[oo]}", "type", "or", "elements", first, second);
}

/* Takes over the list. */
static json_t *text_without(json_t *excluded)
{
    return json_pack("{ssso}", "type", "any_text", "excludes", excluded);
}

/* Bare JSON is a call only at the start, and only if it has arguments. */
static json_t *bare_call_or_text(const rule_maker *maker)
{
    json_t *keys =
        json_pack("[os]", json_sprintf("\"%s\"", maker->syntax->arguments_key), "\"arguments\"");
    json_t *text = either_format(regex_format("\\s*[^\\s{][\\s\\S]*"), text_without(keys));
    json_t *mark = optional_format(text_format("<|python_tag|>")); /* which no text shows */
    return either_format(both_formats(mark, calls_format(maker)), text);
}

/* The model may say what it is about to do, in a message of its own. */
static json_t *channel_call_or_text(const rule_maker *maker)
{
    json_t *text = text_without(json_pack("[ss]", HARMONY_END, HARMONY_START));
    json_t *preamble = json_pack("{sssOss}", "begin", HARMONY_CHANNEL "commentary" HARMONY_MESSAGE,
                                 "content", text, "end", maker->parsed->answers.thinking->close);
    return both_formats(optional_format(preamble),
                        either_format(calls_format(maker), as_content(maker->parsed, text)));
}

static json_t *calls_amid_text(const rule_maker *maker)
{
    const char *opening = opening_of(maker->syntax);
    if (maker->parsed->answers.thinking->channel_calls)
        return channel_call_or_text(maker);
    if (!opening[0])
        return bare_call_or_text(maker);
    json_t *text = text_without(json_pack("[s%]", opening, strcspn(opening, ">]") + 1));
    json_t *calls = calls_format(maker);
    return both_formats(text, has_one_call(maker)
                                  ? optional_format(calls)
                                  : json_pack("{ssso}", "type", "star", "content",
                                              both_formats(calls, json_incref(text))));
}

static bool try_rule(const request_context *context, parsed_request *parsed, bool enforces_all,
                     isb_error *err)
{
    rule_maker maker = {parsed, parsed->answers.calls, enforces_all};
    json_t *format = must_call(parsed->settings) ? calls_format(&maker)
                     : parsed->answers.is_structured
                         ? either_format(calls_format(&maker),
                                         as_content(parsed, answer_format(parsed->settings)))
                         : calls_amid_text(&maker);
    format = after_thinking(context, parsed, format);
    bool ok = set_rule(context, parsed, format, err);
    json_decref(format);
    return ok;
}

static bool check_names(const parsed_request *parsed, isb_error *err)
{
    const json_t *tools = offered_tools(parsed->settings);
    for (size_t i = 0; i < json_array_size(tools); i++) {
        const json_t *name = tool_name(json_array_get(tools, i));
        isb_string text = {json_string_value(name), json_string_length(name)};
        if (!can_name_call(parsed->answers.calls, text))
            return fail(err, "tools[%zu] needs a name of letters, digits, _ and -", i);
    }
    return true;
}

bool read_tool_rule(const request_context *context, parsed_request *parsed, isb_error *err)
{
    if (!context->model)
        return true;
    if (!parsed->answers.calls)
        return fail(err, "tools cannot be enforced: this model writes its calls in a syntax that "
                         "isobatch does not know");
    if (asks_for_rule(parsed->settings) && !parsed->answers.is_structured)
        return fail(err, "tools cannot be enforced beside a structural_tag");
    if (!check_names(parsed, err))
        return false;
    parsed->answers.has_ruled_calls = true;
    /* Nobody was promised the schema of a tool that is not strict, so one that cannot be enforced
     * refuses nothing. */
    if (try_rule(context, parsed, true, err) ||
        (err->status != ISB_NO_MEMORY && try_rule(context, parsed, false, err)))
        return true;
    isb_error cause = *err;
    if (cause.status != ISB_NO_MEMORY)
        set_failure(err, "tools%s: %s",
                    parsed->answers.is_structured ? " or the answer's format" : "", cause.message);
    return false;
}
