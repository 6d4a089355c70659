/* The thinking that may come before an answer that has a rule. */
#include "requests/rule.h"

json_t *text_format(const char *text)
{
    return json_pack("{ssss}", "type", "const_string", "value", text);
}

json_t *regex_format(const char *pattern)
{
    return json_pack("{ssss}", "type", "regex", "pattern", pattern);
}

json_t *optional_format(json_t *format)
{
    return json_pack("{ssso}", "type", "optional", "content", format);
}

json_t *both_formats(json_t *first, json_t *second)
{
    return json_pack("{sss[oo]}", "type", "sequence", "elements", first, second);
}

/* gpt-oss names the channel of each message, that of its answer too. */
json_t *as_content(const parsed_request *parsed, json_t *format)
{
    if (!parsed->answers.thinking->channel_calls || parsed->answers.has_thought)
        return format;
    json_t *kind = optional_format(text_format(" <|constrain|>json"));
    return both_formats(both_formats(text_format(HARMONY_CHANNEL "final"), kind),
                        both_formats(text_format(HARMONY_MESSAGE), format));
}

static bool may_begin_thinking(const request_context *context, const parsed_request *parsed)
{
    const chat_format *answers = &parsed->answers;
    const json_t *variables = isb_json_member(parsed->settings, "chat_template_kwargs");
    const json_t *enabled = isb_json_member(variables, "enable_thinking");
    bool is_off = enabled
                      ? json_is_false(enabled)
                      : isb_json_is(isb_json_member(parsed->settings, "reasoning_effort"), "none");
    bool continues = json_is_true(json_object_get(variables, "continue_final_message")) ||
                     json_is_true(json_object_get(parsed->settings, "continue_final_message"));
    const char *source = isb_tokenizer_chat_template(context->tokenizer);
    return !answers->has_thought &&
           (answers->thinking->channel_calls ||
            (!is_off && !continues && strstr(source, answers->thinking->close)));
}

json_t *after_thinking(const request_context *context, const parsed_request *parsed, json_t *format)
{
    const thinking_syntax *syntax = parsed->answers.thinking;
    bool has_begun = parsed->answers.starts_thinking;
    if (!has_begun && !may_begin_thinking(context, parsed))
        return format;
    bool has_channels = syntax->channel_calls != NULL;
    json_t *thought =
        json_pack("{sss{ss}ss}", "begin", has_begun ? "" : syntax->open, "content", "type",
                  "any_text", "end", has_channels ? HARMONY_END : syntax->close);
    thought =
        both_formats(thought, has_channels ? text_format(HARMONY_TURN) : regex_format("\\n{0,2}"));
    return both_formats(has_begun ? thought : optional_format(thought), format);
}
