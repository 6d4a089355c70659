#include "formats/json.h"

#include "base/buffer.h"
#include "base/file.h"
#include "base/memory.h"

#include <stdlib.h>
#include <string.h>

enum {
    MAX_FILE_BYTES = 256 << 20,
    MAX_INTEGER_DIGITS = 18
};

static bool is_word_byte(char c)
{
    return (c >= '0' && c <= '9') || (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || c == '-' ||
           c == '+' || c == '.';
}

/* The length of the string, bare word or single other byte at the start of `text`. */
static size_t token_bytes(const char *text, size_t n_bytes)
{
    size_t at = 1;
    if (text[0] == '"') {
        while (at < n_bytes && text[at] != '"')
            at += text[at] == '\\' ? 2 : 1;
        return ISB_MIN(at + 1, n_bytes);
    }
    while (is_word_byte(text[0]) && at < n_bytes && is_word_byte(text[at]))
        at++;
    return at;
}

static bool is_special_float(const char *token, size_t n_bytes)
{
    static const char *const words[] = {"Infinity", "-Infinity", "NaN"};
    for (size_t i = 0; i < ISB_COUNT(words); i++)
        if (n_bytes == strlen(words[i]) && memcmp(token, words[i], n_bytes) == 0)
            return true;
    return false;
}

static bool is_huge_integer(const char *token, size_t n_bytes)
{
    size_t first = token[0] == '-';
    for (size_t at = first; at < n_bytes; at++)
        if (token[at] < '0' || token[at] > '9')
            return false;
    return n_bytes - first > MAX_INTEGER_DIGITS;
}

static void rewrite_python_numbers(isb_buffer *out, const char *text, size_t n_bytes)
{
    static const char wrapper[] = "{\"__float__\":\"";
    for (size_t at = 0, length = 0; at < n_bytes; at += length) {
        length = token_bytes(text + at, n_bytes - at);
        bool special = is_special_float(text + at, length);
        if (special)
            isb_buffer_append(out, wrapper, sizeof wrapper - 1);
        isb_buffer_append(out, text + at, length);
        if (special)
            isb_buffer_append(out, "\"}", 2);
        else if (is_huge_integer(text + at, length))
            isb_buffer_append(out, ".0", 2);
    }
}

isb_status isb_json_parse(const char *text, size_t n_bytes, const char *name, json_t **out,
                          isb_error *err)
{
    *out = NULL;
    if (n_bytes == 0)
        return isb_fail(err, ISB_DAMAGED, "%s: empty", name);
    if (n_bytes >= 2 && (memcmp(text, "\xFF\xFE", 2) == 0 || memcmp(text, "\xFE\xFF", 2) == 0 ||
                         !text[0] != !text[1]))
        return isb_fail(err, ISB_DAMAGED, "%s: looks like UTF-16: save it as UTF-8", name);

    json_error_t cause;
    *out = json_loadb(text, n_bytes, JSON_ALLOW_NUL, &cause);
    if (*out)
        return ISB_OK;

    isb_buffer rewritten = {0};
    rewrite_python_numbers(&rewritten, text, n_bytes);
    if (!rewritten.failed)
        *out = json_loadb(rewritten.bytes, rewritten.n_bytes, JSON_ALLOW_NUL, &cause);
    free(rewritten.bytes);
    if (*out)
        return ISB_OK;
    if (rewritten.failed || !cause.text[0] || json_error_code(&cause) == json_error_out_of_memory)
        return isb_fail(err, ISB_NO_MEMORY, "%s: out of memory", name);
    return isb_fail(err, ISB_DAMAGED, "%s: not valid JSON: line %d: %s", name, cause.line,
                    cause.text);
}

isb_status isb_json_read(const char *folder, const char *name, json_t **out, isb_error *err)
{
    *out = NULL;
    isb_path path;
    char *text = NULL;
    size_t n_bytes = 0;
    ISB_TRY(isb_path_format(&path, err, "%s/%s", folder, name));
    ISB_TRY(isb_file_read_text(path.text, MAX_FILE_BYTES, &text, &n_bytes, err));
    isb_status status = isb_json_parse(text, n_bytes, path.text, out, err);
    free(text);
    if (status != ISB_OK || json_is_object(*out))
        return status;
    json_decref(*out);
    *out = NULL;
    return isb_fail(err, ISB_DAMAGED, "%s: not a JSON object", path.text);
}

isb_status isb_json_read_optional(const char *folder, const char *name, json_t **out,
                                  isb_error *err)
{
    isb_status status = isb_json_read(folder, name, out, err);
    if (status != ISB_NOT_FOUND)
        return status;
    *out = json_object();
    return *out ? ISB_OK : isb_fail_memory(err);
}

json_t *isb_json_member(const json_t *object, const char *key)
{
    json_t *value = json_object_get(object, key);
    return json_is_null(value) ? NULL : value;
}

bool isb_json_is(const json_t *value, const char *text)
{
    return json_is_string(value) && json_string_length(value) == strlen(text) &&
           strcmp(json_string_value(value), text) == 0;
}
