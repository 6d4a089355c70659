#include "app/jobs/rows.h"

#include "app/jobs/table_reader.h"

#include <ctype.h>
#include <stdlib.h>

static json_t *parse(const char *text)
{
    json_t *value = NULL;
    (void)isb_json_load(isb_string_of(text), (isb_json_rules){.from_user = true}, &value, NULL);
    return value;
}

json_t *setting_json(const request_key *key, const char *text)
{
    if (key->kind == KEY_STRINGS)
        return json_pack("[s]", text);
    if (key->kind == KEY_MODE || key->kind == KEY_TEXT)
        return json_string(text);
    if (key->kind == KEY_NUMBER) { /* JSON would refuse ".5" */
        char *end = NULL;
        double number = strtod(text, &end);
        return end == text || *end ? NULL : json_real(number);
    }
    json_t *list = key->kind == KEY_INTEGERS && text[0] != '[' ? json_sprintf("[%s]", text) : NULL;
    json_t *value = parse(list ? json_string_value(list) : text);
    json_decref(list);
    return value;
}

/* What cannot be read stays text, for the request's own check to name. */
static json_t *value_of_cell(const char *name, json_t *cell)
{
    const char *text = json_string_value(cell);
    const request_key *key = find_key(name);
    json_t *value = NULL;
    if (key && key->kind == KEY_BOOLEAN &&
        (is_same_name(text, "true") || is_same_name(text, "false")))
        value = json_boolean(is_same_name(text, "true"));
    else if (key && key->kind != KEY_TEXT)
        value = setting_json(key, text);
    else if (!strcmp(name, "messages") || strstr(name, "_token_ids"))
        value = parse(text);
    return value ? value : json_incref(cell);
}

/* Keys are ASCII, in lower case. */
static void spell_as_key(char key[64], const char *name)
{
    size_t length = 0;
    for (name += strspn(name, " "); *name && length < 63; name++)
        key[length++] = (char)(*name == ' ' || *name == '-' ? '_' : tolower((unsigned char)*name));
    while (length > 0 && key[length - 1] == '_')
        length--;
    key[length] = '\0';
}

json_t *request_of_cells(json_t *cells, isb_error *err)
{
    json_t *request = json_object();
    const char *name = NULL;
    json_t *cell = NULL;
    json_object_foreach(cells, name, cell)
    {
        char key[64];
        spell_as_key(key, name);
        if (json_string_length(cell) == 0)
            continue;
        if (json_object_get(request, key)) {
            json_decref(request);
            set_failure(err, "two columns give %s", key);
            return NULL;
        }
        request = put(request, strlen(name) < sizeof key ? key : name, value_of_cell(key, cell));
    }
    if (!request)
        (void)fail_memory(err);
    return request;
}

json_t *find_member(json_t *row, const char *name)
{
    json_t *found = json_object_get(row, name);
    if (found)
        return found;
    const char *key = NULL;
    json_t *value = NULL;
    json_object_foreach(row, key, value)
    {
        if (!is_same_name(key, name))
            continue;
        if (found)
            return NULL;
        found = value;
    }
    return found;
}

json_t *request_of_member(json_t *row, const char *prompt_key, isb_error *err)
{
    json_t *prompt = find_member(row, prompt_key);
    json_t *request = NULL;
    if (!prompt)
        set_failure(err, "--prompt-key: there is no key \"%s\", or several", prompt_key);
    else if (json_is_null(prompt) || isb_json_is(prompt, ""))
        set_failure(err, "\"%s\" is empty", prompt_key);
    else if (!json_is_string(prompt) && !json_is_array(prompt))
        set_failure(err, "\"%s\" must be a text, or a list of messages", prompt_key);
    else if (!(request = json_pack("{sO}", json_is_array(prompt) ? "messages" : "prompt", prompt)))
        (void)fail_memory(err);
    return request;
}
