#include "text/chat_template.h"

#include "base/memory.h"
#include "base/utf8.h"
#include "formats/json.h"

#include <stdlib.h>
#include <string.h>

enum {
    MAX_TEMPLATE_BYTES = 1 << 20
};

static isb_status parse(isb_chat_template *chat, const char *source, size_t n_bytes,
                        const isb_node **statements)
{
    isb_jinja *jinja = &chat->memory;
    if (statements == &chat->statements && !(chat->source = isb_duplicate(source, n_bytes)))
        return isb_fail_memory(&chat->problem);
    if (n_bytes > MAX_TEMPLATE_BYTES)
        isb_jinja_fail(jinja, ISB_UNSUPPORTED, "longer than %d bytes", MAX_TEMPLATE_BYTES);
    else if (isb_utf8_valid_bytes(source, n_bytes) < n_bytes)
        isb_jinja_fail(jinja, ISB_DAMAGED, "not valid UTF-8");
    else
        *statements = isb_jinja_parse(jinja, isb_chars_decode(jinja, source, n_bytes, 0));
    if (jinja->status != ISB_OK)
        isb_error_prefix(&chat->problem, "%s: chat template", chat->path.text);
    return jinja->status;
}

static isb_status read_file(isb_chat_template *chat, const char *folder, const char *name,
                            const isb_node **statements)
{
    char *source = NULL;
    size_t n_bytes = 0;
    ISB_TRY(isb_path_format(&chat->path, &chat->problem, "%s/%s", folder, name));
    ISB_TRY(
        isb_file_read_text(chat->path.text, MAX_TEMPLATE_BYTES, &source, &n_bytes, &chat->problem));
    isb_status status = parse(chat, source, n_bytes, statements);
    free(source);
    return status;
}

/* The config holds one template, or a list or an object of named ones. */
static const json_t *find_template(const json_t *templates, const char *name)
{
    if (json_is_object(templates))
        return json_object_get(templates, name);
    for (size_t i = 0; i < json_array_size(templates); i++)
        if (isb_json_is(json_object_get(json_array_get(templates, i), "name"), name))
            return json_object_get(json_array_get(templates, i), "template");
    return strcmp(name, "default") == 0 ? templates : NULL;
}

static isb_status parse_both(isb_chat_template *chat, const json_t *plain, const json_t *tools)
{
    if (!json_is_string(plain))
        return isb_fail(&chat->problem, ISB_NOT_FOUND,
                        "the model has no chat template: give a plain prompt");
    if (json_is_string(tools) && !chat->tool_statements)
        ISB_TRY(parse(chat, json_string_value(tools), json_string_length(tools),
                      &chat->tool_statements));
    return parse(chat, json_string_value(plain), json_string_length(plain), &chat->statements);
}

static isb_status read_templates(isb_chat_template *chat, const char *folder, const json_t *config)
{
    isb_status status =
        read_file(chat, folder, "additional_chat_templates/tool_use.jinja", &chat->tool_statements);
    if (status == ISB_OK || status == ISB_NOT_FOUND)
        status = read_file(chat, folder, "chat_template.jinja", &chat->statements);
    if (status != ISB_NOT_FOUND)
        return status;

    ISB_TRY(isb_path_format(&chat->path, &chat->problem, "%s/tokenizer_config.json", folder));
    const json_t *templates = json_object_get(config, "chat_template");
    return parse_both(chat, find_template(templates, "default"),
                      find_template(templates, "tool_use"));
}

static void read_special_tokens(isb_chat_template *chat, json_t *named)
{
    isb_jinja *jinja = &chat->memory;
    const char *name = NULL;
    json_t *token = NULL;
    json_object_foreach(named, name, token)
    {
        isb_string text = isb_token_content(token);
        if (text.text)
            isb_dict_set(jinja, &chat->special_tokens, isb_text(isb_chars_of(jinja, name)),
                         isb_text(isb_chars_decode(jinja, text.text, text.n_bytes, 0)));
    }
}

/* The problem becomes the answer to a request, which must not tell where the model is kept. */
static void hide_folder(isb_error *problem, const char *folder)
{
    size_t length = strlen(folder);
    if (strncmp(problem->message, folder, length) != 0 || problem->message[length] != '/')
        return;
    const char *rest = problem->message + length + 1;
    memmove(problem->message, rest, strlen(rest) + 1);
}

isb_status isb_chat_template_read(isb_chat_template *chat, const char *folder,
                                  const isb_tokenizer_config *config, isb_error *err)
{
    chat->memory.err = &chat->problem;
    read_special_tokens(chat, config->named);
    isb_status status = chat->memory.status;
    if (status == ISB_OK)
        status = read_templates(chat, folder, config->settings);
    chat->problem.status = status;
    hide_folder(&chat->problem, folder);
    return status == ISB_NO_MEMORY ? isb_fail_memory(err) : ISB_OK;
}

isb_status isb_chat_template_replace(isb_chat_template *chat, const char *path, isb_error *err)
{
    char *source = NULL;
    size_t n_bytes = 0;
    ISB_TRY(isb_path_format(&chat->path, err, "%s", path));
    ISB_TRY(isb_file_read_text(path, MAX_TEMPLATE_BYTES, &source, &n_bytes, err));
    free(chat->source);
    chat->source = NULL;
    chat->tool_statements = NULL;
    chat->memory.status = ISB_OK;
    isb_status status = chat->problem.status = parse(chat, source, n_bytes, &chat->statements);
    free(source);
    return status == ISB_OK ? ISB_OK : isb_fail(err, status, "%s", chat->problem.message);
}

isb_status isb_chat_template_take(isb_chat_template *chat, const json_t *plain, const json_t *tools,
                                  json_t *named, isb_error *err)
{
    chat->memory.err = &chat->problem;
    chat->path = (isb_path){"the GGUF file"};
    read_special_tokens(chat, named);
    isb_status status = chat->memory.status;
    chat->problem.status = status = status == ISB_OK ? parse_both(chat, plain, tools) : status;
    return status == ISB_NO_MEMORY ? isb_fail_memory(err) : ISB_OK;
}

void isb_chat_template_release(isb_chat_template *chat)
{
    json_decref(chat->system);
    isb_jinja_release(&chat->memory);
    free(chat->source);
}
