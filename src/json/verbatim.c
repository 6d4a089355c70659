#include "json/json.h"
#include "json/numbers.h"

#include <stdlib.h>

/* No UTF-8, so no text can give an object this key. */
static const char mark[] = "\xFF";

json_t *isb_json_verbatim(isb_string text)
{
    char *line = malloc(text.n_bytes + 1);
    if (!line)
        return NULL;
    for (size_t i = 0; i < text.n_bytes; i++)
        line[i] = (char)(text.text[i] == '\n' || text.text[i] == '\r' ? ' ' : text.text[i]);
    json_t *value = json_object();
    if (json_object_set_new_nocheck(value, mark, json_stringn_nocheck(line, text.n_bytes)) != 0) {
        json_decref(value);
        value = NULL;
    }
    free(line);
    return value;
}

isb_string isb_json_verbatim_text(const json_t *value)
{
    const json_t *text = json_object_size(value) == 1 ? json_object_get(value, mark) : NULL;
    return (isb_string){json_string_value(text), json_string_length(text)};
}

bool isb_json_number(const json_t *value, double *out)
{
    const char *text = isb_json_verbatim_text(value).text;
    *out = json_number_value(value);
    if (!text)
        return json_is_number(value);
    char *end = NULL;
    locale_t earlier = isb_enter_c_locale();
    *out = strtod(text, &end);
    isb_leave_c_locale(earlier);
    return end != text;
}
