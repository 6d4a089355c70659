#include "requests/values.h"

#include <string.h>

bool nests_too_deep(const char *text, size_t n_bytes)
{
    int depth = 0;
    bool in_string = false;
    for (size_t i = 0; i < n_bytes && depth >= 0 && depth <= MAX_JSON_DEPTH; i++) {
        if (text[i] == '"')
            in_string = !in_string;
        else if (in_string)
            i += text[i] == '\\';
        else
            depth += (text[i] == '[' || text[i] == '{') - (text[i] == ']' || text[i] == '}');
    }
    return depth > MAX_JSON_DEPTH;
}

json_t *member(const json_t *object, const char *key)
{
    json_t *value = json_object_get(object, key);
    return json_is_null(value) ? NULL : value;
}

bool is_text(const json_t *value, const char *text)
{
    return json_is_string(value) && json_string_length(value) == strlen(text) &&
           strcmp(json_string_value(value), text) == 0;
}

json_t *push(json_t *list, json_t *item)
{
    if (json_array_append_new(list, item) == 0)
        return list;
    json_decref(list);
    return NULL;
}

json_t *put(json_t *object, const char *key, json_t *item)
{
    if (json_object_set_new(object, key, item) == 0)
        return object;
    json_decref(object);
    return NULL;
}

json_t *ids_json(const int32_t *ids, size_t n_ids)
{
    json_t *list = json_array();
    for (size_t i = 0; i < n_ids; i++)
        list = push(list, json_integer(ids[i]));
    return list;
}

json_t *message_json(const char *message)
{
    json_t *text = json_string(message);
    if (text)
        return text;
    isb_error ascii;
    set_failure(&ascii, "%s", message);
    for (char *at = ascii.message; *at; at++)
        if ((unsigned char)*at >= 0x80)
            *at = '?';
    return json_string(ascii.message);
}
