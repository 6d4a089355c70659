#include "requests/values.h"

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
