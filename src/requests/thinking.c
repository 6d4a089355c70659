/* The thinking that may come before an answer that has a rule. */
#include "requests/rule.h"

enum {
    TAIL_TOKENS = 32,
};

/* A chat template that has one of these ends belongs to a model that thinks so. */
static const struct {
    const char *begin, *end;
} tags[] = {
    {"<think>", "</think>"},
    {"[THINK]", "[/THINK]"},
    {"<|channel>thought", "<channel|>"},
};

static json_t *literal(const char *text)
{
    return json_pack("{ssss}", "type", "const_string", "value", text);
}

static json_t *optional(json_t *format)
{
    return json_pack("{ssso}", "type", "optional", "content", format);
}

static json_t *then(json_t *first, json_t *second)
{
    return json_pack("{sss[oo]}", "type", "sequence", "elements", first, second);
}

static json_t *thought(const char *begin, const char *end)
{
    return json_pack("{sss{ss}ss}", "begin", begin, "content", "type", "any_text", "end", end);
}

static bool ends_with(const char *text, const char *end)
{
    size_t n_bytes = strlen(text);
    while (n_bytes > 0 && is_space(text[n_bytes - 1]))
        n_bytes--;
    return n_bytes >= strlen(end) && memcmp(text + n_bytes - strlen(end), end, strlen(end)) == 0;
}

/* gpt-oss names the channel of each message, that of its answer too. */
static json_t *after_analysis(json_t *format)
{
    json_t *analysis =
        then(thought("<|channel|>analysis<|message|>", "<|end|>"), literal("<|start|>assistant"));
    json_t *header = then(literal("<|channel|>final"),
                          then(optional(literal(" <|constrain|>json")), literal("<|message|>")));
    return then(optional(analysis), then(header, format));
}

static json_t *after_tags(const char *source, const char *tail, bool may_begin, json_t *format)
{
    for (size_t i = 0; i < COUNT(tags); i++) {
        bool has_begun = ends_with(tail, tags[i].begin);
        if (!has_begun &&
            (!may_begin || !strstr(source, tags[i].end) || ends_with(tail, tags[i].end)))
            continue;
        json_t *thinking = then(thought(has_begun ? "" : tags[i].begin, tags[i].end),
                                json_pack("{ssss}", "type", "regex", "pattern", "\\n{0,2}"));
        return then(has_begun ? thinking : optional(thinking), format);
    }
    return format;
}

json_t *after_thinking(const request_context *context, const parsed_request *parsed, json_t *format)
{
    const char *source =
        context->tokenizer ? isb_tokenizer_chat_template(context->tokenizer) : NULL;
    if (!source)
        return format;
    const json_t *variables = isb_json_member(parsed->settings, "chat_template_kwargs");
    bool may_begin = !json_is_false(json_object_get(variables, "enable_thinking")) &&
                     !json_is_true(json_object_get(variables, "continue_final_message")) &&
                     !json_is_true(json_object_get(parsed->settings, "continue_final_message"));
    size_t n_tail = parsed->n_prompt_tokens < TAIL_TOKENS ? parsed->n_prompt_tokens : TAIL_TOKENS;
    char *tail = NULL;
    size_t n_bytes = 0;
    if (isb_tokenizer_decode(context->tokenizer,
                             parsed->token_ids + parsed->n_prompt_tokens - n_tail, n_tail, 0, &tail,
                             &n_bytes, NULL) != ISB_OK) {
        json_decref(format);
        return NULL;
    }
    const char *last = tail + n_bytes;
    while (last > tail && last[-1]) /* a message may hold NUL */
        last--;
    format = ends_with(last, "<|start|>assistant") ? after_analysis(format)
                                                   : after_tags(source, last, may_begin, format);
    isb_free(tail);
    return format;
}
