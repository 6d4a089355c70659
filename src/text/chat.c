/* Messages to ids. */
#include "text/jinja/builtins.h"
#include "text/messages.h"
#include "text/tokenizer.h"

#include <stdlib.h>

/* Put after a message that is to be continued, to find its end in the prompt. transformers does the
 * same, and so learns whether the template trims spaces. */
static const char end_mark[] = "CONTINUE_FINAL_MESSAGE_TAG ";

/* Always at midnight, so that the day alone repeats a prompt. */
static isb_status read_date(const char *date, struct tm *now, isb_error *err)
{
    char today[ISB_DATE_BYTES];
    if (!date) {
        struct tm local;
        (void)strftime(today, sizeof today, "%Y-%m-%d", localtime_r(&(time_t){time(NULL)}, &local));
        date = today;
    }
    const char *end = strptime(date, "%Y-%m-%d", now);
    int day = now->tm_mday;
    /* timegm fills in the weekday, and moves February 30 to March. */
    if (!end || *end || strlen(date) != strlen("YYYY-MM-DD") || timegm(now) == -1 ||
        now->tm_mday != day)
        return isb_fail(err, ISB_INVALID, "the date \"%.40s\" is no day written YYYY-MM-DD", date);
    return ISB_OK;
}

static isb_status load(const char *name, const char *text, json_t **out, isb_error *err)
{
    isb_error cause;
    if (isb_json_load(isb_string_of(text), (isb_json_rules){.from_user = true}, out, &cause))
        return isb_fail(err, cause.status == ISB_NO_MEMORY ? ISB_NO_MEMORY : ISB_INVALID, "%s: %s",
                        name, cause.message);
    return ISB_OK;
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

static isb_value convert_messages(isb_jinja *jinja, json_t *given, uint32_t mark, bool continues)
{
    isb_value messages = isb_value_from_json(jinja, given, mark);
    for (size_t i = 0; jinja->status == ISB_OK && i < messages.list->n; i++) {
        const isb_list *message = messages.list->items[i].list;
        isb_value *role = member(jinja, message, "role");
        isb_value *content = member(jinja, message, "content");
        if (role)
            trust_plain_role(jinja, &role->text);
        if (content && continues && i + 1 == messages.list->n)
            *content = isb_text(isb_chars_concat(jinja, isb_need_text(jinja, *content),
                                                 isb_chars_of(jinja, end_mark)));
    }
    return messages;
}

static isb_value *member_of(isb_jinja *jinja, const isb_value *dict, const char *key)
{
    return dict && dict->kind == ISB_DICT ? member(jinja, dict->list, key) : NULL;
}

static void write_arguments_as_text(isb_jinja *jinja, const isb_list *messages)
{
    for (size_t i = 0; i < messages->n; i++) {
        const isb_value *calls = member_of(jinja, &messages->items[i], "tool_calls");
        for (size_t j = 0; calls && calls->kind == ISB_LIST && j < calls->list->n; j++) {
            isb_value *arguments =
                member_of(jinja, member_of(jinja, &calls->list->items[j], "function"), "arguments");
            if (arguments && arguments->kind == ISB_DICT)
                *arguments = isb_value_to_json(jinja, *arguments, &(isb_arguments){0});
        }
    }
}

static void define_all(isb_jinja *jinja, isb_list *dict, const isb_list *pairs)
{
    for (size_t i = 0; i + 1 < pairs->n && jinja->status == ISB_OK; i += 2)
        isb_dict_set(jinja, dict, pairs->items[i], pairs->items[i + 1]);
}

static isb_list gather_variables(isb_jinja *jinja, const isb_chat_template *source,
                                 json_t *messages, json_t *more, uint32_t mark)
{
    bool continues = json_is_true(json_object_get(more, "continue_final_message"));
    if (continues && json_is_true(json_object_get(more, "add_generation_prompt")))
        isb_jinja_fail(jinja, ISB_INVALID,
                       "continue_final_message and add_generation_prompt exclude each other");
    isb_list variables = {0};
    define_all(jinja, &variables, &source->special_tokens);
    define(jinja, &variables, "add_generation_prompt", isb_boolean(!continues));
    define(jinja, &variables, "tools", (isb_value){.kind = ISB_NONE});
    define(jinja, &variables, "documents", (isb_value){.kind = ISB_NONE});
    isb_value given = isb_value_from_json(jinja, more, mark);
    if (given.kind == ISB_DICT)
        define_all(jinja, &variables, given.list);
    else
        isb_jinja_fail(jinja, ISB_INVALID, "the template's variables must be an object");
    define(jinja, &variables, "messages", convert_messages(jinja, messages, mark, continues));
    return variables;
}

static isb_chars cut_at_end_mark(isb_jinja *jinja, isb_chars prompt)
{
    isb_chars word = isb_chars_of(jinja, end_mark);
    word.n -= word.n > 0;
    size_t end = SIZE_MAX;
    for (size_t at = 0; (at = isb_chars_find(jinja, prompt, word, at)) != SIZE_MAX; at++)
        end = at;
    if (end == SIZE_MAX) {
        isb_jinja_fail(jinja, ISB_INVALID, "continue_final_message: that message is left out");
        return prompt;
    }
    bool is_trimmed = isb_chars_at(prompt, end + word.n) != ' ';
    while (is_trimmed && end > 0 && isb_is_python_space(isb_chars_at(prompt, end - 1)))
        end--;
    return isb_chars_part(prompt, 0, end);
}

/* `messages` are adapted. */
static isb_status render(isb_jinja *jinja, const isb_chat_template *source, const isb_chat *chat,
                         json_t *messages, unsigned wishes, json_t *more, isb_chars *prompt)
{
    ISB_TRY(isb_messages_reshape(messages, wishes, jinja->err));
    ISB_TRY(read_date(chat->date, &jinja->now, jinja->err));
    isb_list variables =
        gather_variables(jinja, source, messages, more, chat->parse_special ? 0 : ISB_TYPED);
    const isb_value *tools = member(jinja, &variables, "tools");
    const isb_value *converted = member(jinja, &variables, "messages");
    ISB_TRY(jinja->status);
    if (wishes & ISB_ARGUMENTS_AS_TEXT)
        write_arguments_as_text(jinja, converted->list);
    bool uses_tools = source->tool_statements && tools && isb_is_given(*tools);
    *prompt = isb_jinja_render(jinja, uses_tools ? source->tool_statements : source->statements,
                               variables);
    if (json_is_true(json_object_get(more, "continue_final_message")))
        *prompt = cut_at_end_mark(jinja, *prompt);
    if (jinja->status != ISB_OK)
        isb_error_prefix(jinja->err, "chat template");
    if (chat->date_used && jinja->asked_for_date)
        (void)strftime(chat->date_used, ISB_DATE_BYTES, "%Y-%m-%d", &jinja->now);
    return jinja->status;
}

/* Whether the template shows an earlier call's arguments, given it in this shape. */
static isb_status try_shape(const isb_chat_template *source, unsigned wishes, bool *shows,
                            isb_error *err)
{
    static const char talk[] =
        "[{\"role\": \"user\", \"content\": \"?\"}, {\"role\": \"assistant\", \"content\": \"\", "
        "\"tool_calls\": [{\"id\": \"123456789\", \"type\": \"function\", \"function\": "
        "{\"name\": \"f\", \"arguments\": {\"probed_key\": 1}}}]}]";
    isb_jinja jinja = {.err = err};
    isb_chars prompt = {0};
    json_t *messages = NULL;
    json_t *more = json_object();
    isb_status status = more ? load("messages", talk, &messages, err) : isb_fail_memory(err);
    if (status == ISB_OK)
        status = render(&jinja, source, &(isb_chat){.date = "2000-01-01"}, messages, wishes, more,
                        &prompt);
    *shows = status == ISB_OK &&
             isb_chars_find(&jinja, prompt, isb_chars_of(&jinja, "probed_key"), 0) != SIZE_MAX;
    bool lacks_memory = status == ISB_NO_MEMORY || jinja.status == ISB_NO_MEMORY;
    json_decref(messages);
    json_decref(more);
    isb_jinja_release(&jinja);
    return lacks_memory ? ISB_NO_MEMORY : ISB_OK;
}

static isb_status fit_messages(const isb_chat_template *source, json_t *messages, unsigned *wishes,
                               isb_error *err)
{
    static const unsigned shapes[] = {0, ISB_ARGUMENTS_AS_TEXT, ISB_UNWRAPPED_CALLS,
                                      ISB_ARGUMENTS_AS_TEXT | ISB_NO_CONTENT};
    ISB_TRY(isb_messages_adapt(messages, err));
    if (source->system &&
        !isb_json_is(json_object_get(json_array_get(messages, 0), "role"), "system") &&
        json_array_insert_new(
            messages, 0,
            json_pack("{ssso}", "role", "system", "content", json_copy(source->system))) != 0)
        return isb_fail_memory(err);
    *wishes = strstr(source->source, "message.thinking") ? ISB_THINKING_KEY : 0;
    bool is_settled = !isb_messages_have_calls(messages) || source->tool_statements;
    for (size_t i = 0; !is_settled && i < ISB_COUNT(shapes); i++) {
        ISB_TRY(try_shape(source, shapes[i], &is_settled, err));
        *wishes |= is_settled ? shapes[i] : 0;
    }
    return ISB_OK;
}

/* The prompt's bytes, and for each of them whether a user typed it. The caller frees both. */
typedef struct rendered {
    isb_buffer text, typed;
} rendered;

static isb_status write_out(isb_chars prompt, rendered *out, isb_error *err)
{
    isb_buffer_append(&out->text, "", 0);
    for (size_t i = 0; i < prompt.n; i++) {
        size_t start = out->text.n_bytes;
        isb_char_append(&out->text, isb_chars_at(prompt, i));
        isb_buffer_append(&out->typed, prompt.cells[i] & ISB_TYPED ? "\1\1\1\1" : "\0\0\0\0",
                          out->text.n_bytes - start);
    }
    return out->text.failed || out->typed.failed ? isb_fail_memory(err) : ISB_OK;
}

static isb_status render_chat(const isb_tokenizer *tokenizer, const isb_chat *given, rendered *out,
                              isb_error *err)
{
    isb_chat chat = {0};
    ISB_TRY(isb_tokenizer_require(tokenizer, err));
    ISB_TRY(isb_read_sized(&chat, sizeof chat, given, "isb_chat", err));
    if (chat.date_used)
        chat.date_used[0] = '\0';
    const isb_chat_template *source = &tokenizer->chat;
    if (source->problem.status != ISB_OK)
        return isb_fail(err, source->problem.status, "%s", source->problem.message);

    json_t *messages = NULL;
    json_t *more = NULL;
    isb_jinja jinja = {.err = err};
    isb_chars prompt = {0};
    unsigned wishes = 0;
    isb_status status =
        load("messages", chat.messages_json ? chat.messages_json : "null", &messages, err);
    if (status == ISB_OK)
        status = load("the template's variables", chat.variables_json ? chat.variables_json : "{}",
                      &more, err);
    if (status == ISB_OK)
        status = fit_messages(source, messages, &wishes, err);
    if (status == ISB_OK)
        status = render(&jinja, source, &chat, messages, wishes, more, &prompt);
    json_decref(messages);
    json_decref(more);
    if (status == ISB_OK)
        status = write_out(prompt, out, err);
    isb_jinja_release(&jinja);
    return status;
}

isb_status isb_tokenizer_render_chat(const isb_tokenizer *tokenizer, const isb_chat *chat,
                                     char **text, size_t *text_bytes, isb_error *err)
{
    rendered prompt = {0};
    isb_status status = render_chat(tokenizer, chat, &prompt, err);
    free(prompt.typed.bytes);
    if (status != ISB_OK)
        free(prompt.text.bytes);
    *text = status == ISB_OK ? prompt.text.bytes : NULL;
    *text_bytes = status == ISB_OK ? prompt.text.n_bytes : 0;
    return status;
}

isb_status isb_tokenizer_encode_chat(const isb_tokenizer *tokenizer, const isb_chat *chat,
                                     int32_t **ids, size_t *n_ids, isb_error *err)
{
    *ids = NULL;
    *n_ids = 0;
    rendered prompt = {0};
    isb_status status = render_chat(tokenizer, chat, &prompt, err);
    /* Bare, as the template writes any BOS itself. */
    isb_span span = {prompt.text.bytes, prompt.typed.bytes, prompt.text.n_bytes};
    if (status == ISB_OK)
        status = isb_tokenizer_encode_span(tokenizer, span, ISB_ENCODE_BARE, ids, n_ids, err);
    free(prompt.text.bytes);
    free(prompt.typed.bytes);
    return status;
}
