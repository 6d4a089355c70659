#include "model/config.h"

#include "base/memory.h"

#include <float.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* A value as JSON, cut short if it is long. */
typedef struct spelling {
    char text[128];
} spelling;

static spelling spell(const json_t *value)
{
    spelling out = {""};
    char *text = isb_json_write(value, ISB_JSON_SPACED, NULL);
    if (snprintf(out.text, sizeof out.text, "%s", text ? text : "...") >= (int)sizeof out.text)
        memcpy(out.text + sizeof out.text - 4, "...", 4);
    free(text);
    return out;
}

isb_status isb_config_override(const isb_config *config, const char *assignment, isb_error *err)
{
    const char *equals = assignment ? strchr(assignment, '=') : NULL;
    if (!equals || equals == assignment)
        return isb_fail(err, ISB_INVALID, "config override \"%s\" is not KEY=VALUE",
                        assignment ? assignment : "");
    json_t *value = NULL;
    if (isb_json_load(isb_string_of(equals + 1), (isb_json_rules){0}, &value, NULL) ==
        ISB_NO_MEMORY)
        return isb_fail_memory(err);
    if (!value)
        value = json_string(equals + 1);
    size_t key_bytes = (size_t)(equals - assignment);
    if (json_object_setn_new(config->json, assignment, key_bytes, value) != 0 ||
        json_object_setn_new(config->unread, assignment, key_bytes, json_true()) != 0)
        return isb_fail(err, ISB_INVALID, "config override \"%s\" is not valid UTF-8", assignment);
    json_t *text = json_object_get(config->json, ISB_TEXT_CONFIG);
    if (json_is_object(text) && text != value &&
        json_object_setn(text, assignment, key_bytes, value) != 0)
        return isb_fail_memory(err);
    return ISB_OK;
}

json_t *isb_config_get(const isb_config *config, const char *key)
{
    (void)json_object_del(config->unread, key);
    return isb_json_member(config->json, key);
}

bool isb_config_failed(const isb_config *config)
{
    return config->fault->status != ISB_OK;
}

void isb_config_fail(const isb_config *config, isb_status status, const char *format, ...)
{
    if (isb_config_failed(config))
        return;
    char cause[sizeof config->fault->message * 3 / 4];
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(cause, sizeof cause, format, arguments);
    va_end(arguments);
    isb_error_set(config->fault, status, "%s%s%s: %s", config->folder, config->file ? "/" : "",
                  config->file ? config->file : "", cause);
}

static void fail_value(const isb_config *config, const char *key, const char *expected)
{
    const json_t *value = isb_config_get(config, key);
    if (value)
        isb_config_fail(config, ISB_DAMAGED, "%s is %s, but must be %s", key, spell(value).text,
                        expected);
    else
        isb_config_fail(config, ISB_DAMAGED, "%s is missing", key);
}

bool isb_config_has(const isb_config *config, const char *key)
{
    return isb_config_get(config, key) != NULL;
}

const char *isb_config_either(const isb_config *config, const char *key, const char *alias)
{
    return isb_config_has(config, alias) ? alias : key;
}

bool isb_config_flag(const isb_config *config, const char *key, bool fallback)
{
    const json_t *value = isb_config_get(config, key);
    if (value && !json_is_boolean(value))
        fail_value(config, key, "true or false");
    return value ? json_is_true(value) : fallback;
}

bool isb_config_is_on_by_default(const isb_config *config, const char *key)
{
    return isb_config_flag(config, key, !json_is_null(json_object_get(config->json, key)));
}

const char *isb_config_string(const isb_config *config, const char *key, const char *fallback)
{
    const json_t *value = isb_config_get(config, key);
    if (json_is_string(value))
        return json_string_value(value);
    if (value || !fallback)
        fail_value(config, key, "a string");
    return fallback ? fallback : "";
}

static int32_t read_integer(const isb_config *config, const char *key, int32_t fallback,
                            int32_t min, int32_t max)
{
    const json_t *value = isb_config_get(config, key);
    double number = value ? json_number_value(value) : fallback;
    if ((!value || json_is_number(value)) && number >= min && number <= max &&
        number == (int32_t)number)
        return (int32_t)number;
    char expected[64];
    (void)snprintf(expected, sizeof expected, "an integer from %d to %d", min, max);
    fail_value(config, key, expected);
    return min;
}

int32_t isb_config_count(const isb_config *config, const char *key, int32_t fallback, int32_t max)
{
    return read_integer(config, key, fallback, 1, max);
}

int32_t isb_config_index(const isb_config *config, const char *key, int32_t fallback, int32_t max)
{
    return read_integer(config, key, fallback, 0, max);
}

double isb_config_number(const isb_config *config, const char *key, double fallback, double min,
                         double max)
{
    const json_t *value = isb_config_get(config, key);
    double number = value ? json_number_value(value) : fallback;
    if ((!value || json_is_number(value)) && number >= min && number <= max)
        return number;
    char expected[64];
    (void)snprintf(expected, sizeof expected, "a number from %g to %g", min, max);
    fail_value(config, key, expected);
    return max;
}

double isb_config_positive(const isb_config *config, const char *key, double fallback)
{
    return isb_config_number(config, key, fallback, FLT_MIN, FLT_MAX);
}

bool isb_config_lists(const isb_config *config, const char *key, int32_t layer)
{
    const json_t *layers = isb_config_get(config, key);
    bool valid = !layers || json_is_array(layers);
    bool listed = false;
    for (size_t i = 0; i < json_array_size(layers); i++) {
        valid &= json_is_integer(json_array_get(layers, i));
        listed |= json_integer_value(json_array_get(layers, i)) == layer;
    }
    if (!valid)
        isb_config_fail(config, ISB_DAMAGED, "%s must be a list of layer numbers", key);
    return listed;
}

isb_config isb_config_section(const isb_config *config, const char *key)
{
    isb_config section = *config;
    section.unread = NULL;
    section.json = isb_config_get(config, key);
    if (section.json && !json_is_object(section.json))
        fail_value(config, key, "an object");
    return section;
}

static bool is_spelled(const json_t *value, const char *only)
{
    if (json_is_number(value))
        return only[0] >= '0' && only[0] <= '9' &&
               json_number_value(value) == (double)strtol(only, NULL, 10);
    if (json_is_boolean(value))
        return strcmp(only, json_is_true(value) ? "true" : "false") == 0;
    size_t length = json_string_length(value);
    return json_is_string(value) && only[0] == '"' && strlen(only) == length + 2 &&
           memcmp(only + 1, json_string_value(value), length) == 0;
}

void isb_config_only(const isb_config *config, const char *key, const char *only)
{
    const json_t *value = isb_config_get(config, key);
    size_t n_items = json_is_array(value) ? json_array_size(value) : value != NULL;
    for (size_t i = 0; i < n_items; i++) {
        const json_t *item = json_is_array(value) ? json_array_get(value, i) : value;
        if (!is_spelled(item, only))
            isb_config_fail(config, ISB_UNSUPPORTED, "%s %s is not supported, only %s", key,
                            spell(item).text, only);
    }
}

int32_t isb_config_choice(const isb_config *config, const char *key, int32_t index,
                          const char *const *choices)
{
    const json_t *list = isb_config_get(config, key);
    if (!list)
        return -1;
    const json_t *item = json_array_get(list, (size_t)index);
    for (int32_t i = 0; item && choices[i]; i++)
        if (is_spelled(item, choices[i]))
            return i;
    if (item)
        isb_config_fail(config, ISB_UNSUPPORTED, "%s %s is not supported", key, spell(item).text);
    else
        isb_config_fail(config, ISB_DAMAGED, "%s must be a list with an entry for layer %d", key,
                        index);
    return 0;
}

void isb_config_refuse(const isb_config *config, const char *key)
{
    if (isb_config_has(config, key))
        isb_config_fail(config, ISB_UNSUPPORTED, "%s is not supported", key);
}

void isb_config_refuse_others(const isb_config *config, const char *const *known)
{
    const char *key = NULL;
    json_t *value = NULL;
    json_object_foreach(config->json, key, value)
    {
        const char *const *match = known;
        while (*match && strcmp(*match, key) != 0)
            match++;
        if (!*match)
            isb_config_refuse(config, key);
    }
}
