/* Messages to ids. */
#include "text/tokenizer.h"

#include <stdlib.h>

static isb_status read_date(const char *date, struct tm *now, isb_error *err)
{
    if (!date) {
        localtime_r(&(time_t){time(NULL)}, now);
        return ISB_OK;
    }
    const char *end = strptime(date, "%Y-%m-%d", now);
    int day = now->tm_mday;
    /* timegm fills in the weekday, and moves February 30 to March. */
    if (!end || *end || strlen(date) != strlen("YYYY-MM-DD") || timegm(now) == -1 ||
        now->tm_mday != day)
        return isb_fail(err, ISB_INVALID, "the date \"%.40s\" is no day written YYYY-MM-DD", date);
    return ISB_OK;
}

static isb_value parse_json(isb_jinja *jinja, const char *name, const char *text, uint32_t mark)
{
    isb_error cause;
    json_t *json = NULL;
    if (isb_json_load(isb_string_of(text), (isb_json_rules){.from_user = true}, &json, &cause)) {
        isb_jinja_fail(jinja, cause.status == ISB_NO_MEMORY ? ISB_NO_MEMORY : ISB_INVALID, "%s: %s",
                       name, cause.message);
        return isb_undefined();
    }
    isb_value value = isb_value_from_json(jinja, json, mark);
    json_decref(json);
    return value;
}

static isb_value *member(isb_jinja *jinja, const isb_list *dict, const char *key)
{
    return isb_dict_find(jinja, dict, isb_text(isb_chars_of(jinja, key)));
}

static void define(isb_jinja *jinja, isb_list *dict, const char *key, isb_value value)
{
    isb_dict_set(jinja, dict, isb_text(isb_chars_of(jinja, key)), value);
}

/* Some templates build a special token from the role, as in '<|' + role + '|>'. */
static void trust_plain_role(isb_jinja *jinja, isb_chars *role)
{
    for (size_t i = 0; i < role->n; i++)
        if (!isb_char_is_word(isb_chars_at(*role, i)))
            return;
    *role = isb_chars_of(jinja, isb_chars_encode(jinja, *role));
}

static isb_value read_messages(isb_jinja *jinja, const char *text, uint32_t mark)
{
    isb_value messages = parse_json(jinja, "messages", text ? text : "null", mark);
    if (messages.kind != ISB_LIST || messages.list->n == 0) {
        isb_jinja_fail(jinja, ISB_INVALID, "messages must be a list of one message or more");
        return messages;
    }
    for (size_t i = 0; i < messages.list->n && jinja->status == ISB_OK; i++) {
        isb_value message = messages.list->items[i];
        isb_value *role = message.kind == ISB_DICT ? member(jinja, message.list, "role") : NULL;
        if (role && role->kind == ISB_STRING)
            trust_plain_role(jinja, &role->text);
        else
            isb_jinja_fail(jinja, ISB_INVALID, "messages[%zu] must be an object with a role", i);
    }
    return messages;
}

static void define_all(isb_jinja *jinja, isb_list *dict, const isb_list *pairs)
{
    for (size_t i = 0; i + 1 < pairs->n && jinja->status == ISB_OK; i += 2)
        isb_dict_set(jinja, dict, pairs->items[i], pairs->items[i + 1]);
}

static isb_list gather_variables(isb_jinja *jinja, const isb_chat_template *source,
                                 const isb_chat *chat)
{
    uint32_t mark = chat->parse_special ? 0 : ISB_TYPED;
    isb_list variables = {0};
    define_all(jinja, &variables, &source->special_tokens);
    define(jinja, &variables, "add_generation_prompt", isb_boolean(true));
    define(jinja, &variables, "tools", (isb_value){.kind = ISB_NONE});
    define(jinja, &variables, "documents", (isb_value){.kind = ISB_NONE});
    if (chat->variables_json) {
        isb_value more = parse_json(jinja, "the template's variables", chat->variables_json, mark);
        if (more.kind == ISB_DICT)
            define_all(jinja, &variables, more.list);
        else
            isb_jinja_fail(jinja, ISB_INVALID, "the template's variables must be an object");
    }
    define(jinja, &variables, "messages", read_messages(jinja, chat->messages_json, mark));
    return variables;
}

static isb_status render(isb_jinja *jinja, const isb_chat_template *source, const isb_chat *chat,
                         isb_chars *prompt)
{
    ISB_TRY(read_date(chat->date, &jinja->now, jinja->err));
    isb_list variables = gather_variables(jinja, source, chat);
    const isb_value *tools = member(jinja, &variables, "tools");
    ISB_TRY(jinja->status);
    bool uses_tools = source->tool_statements && tools && isb_is_given(*tools);
    *prompt = isb_jinja_render(jinja, uses_tools ? source->tool_statements : source->statements,
                               variables);
    if (jinja->status != ISB_OK)
        isb_error_prefix(jinja->err, "chat template");
    return jinja->status;
}

static isb_status encode_prompt(const isb_tokenizer *tokenizer, isb_chars prompt, int32_t **ids,
                                size_t *n_ids, isb_error *err)
{
    isb_buffer text = {0};
    isb_buffer typed = {0};
    for (size_t i = 0; i < prompt.n; i++) {
        size_t start = text.n_bytes;
        isb_char_append(&text, isb_chars_at(prompt, i));
        isb_buffer_append(&typed, prompt.cells[i] & ISB_TYPED ? "\1\1\1\1" : "\0\0\0\0",
                          text.n_bytes - start);
    }
    /* Bare, as the template writes any BOS itself. */
    isb_span span = {text.bytes, typed.bytes, text.n_bytes};
    isb_status status =
        text.failed || typed.failed
            ? isb_fail_memory(err)
            : isb_tokenizer_encode_span(tokenizer, span, ISB_ENCODE_BARE, ids, n_ids, err);
    free(text.bytes);
    free(typed.bytes);
    return status;
}

isb_status isb_tokenizer_encode_chat(const isb_tokenizer *tokenizer, const isb_chat *chat,
                                     int32_t **ids, size_t *n_ids, isb_error *err)
{
    *ids = NULL;
    *n_ids = 0;
    isb_chat ours = {0};
    ISB_TRY(isb_tokenizer_require(tokenizer, err));
    ISB_TRY(isb_read_sized(&ours, sizeof ours, chat, "isb_chat", err));
    const isb_chat_template *source = &tokenizer->chat;
    if (source->problem.status != ISB_OK)
        return isb_fail(err, source->problem.status, "%s", source->problem.message);

    isb_jinja jinja = {.err = err};
    isb_chars prompt = {0};
    isb_status status = render(&jinja, source, &ours, &prompt);
    if (status == ISB_OK)
        status = encode_prompt(tokenizer, prompt, ids, n_ids, err);
    isb_jinja_release(&jinja);
    return status;
}
