#include "base/buffer.h"
#include "base/utf8.h"
#include "json/json.h"
#include "json/numbers.h"

#include <stdio.h>
#include <stdlib.h>

typedef struct writer {
    isb_buffer out;
    unsigned flags;
} writer;

static void put(writer *to, const char *text)
{
    isb_buffer_append(&to->out, text, strlen(text));
}

static void put_separator(writer *to, const char *mark)
{
    put(to, mark);
    put(to, to->flags & ISB_JSON_SPACED ? " " : "");
}

/* The exponent has no plus sign and no leading zero. */
static void put_real(writer *to, double real)
{
    char text[40];
    (void)snprintf(text, sizeof text, "%.17g", real);
    char *exponent = strchr(text, 'e');
    if (exponent)
        (void)snprintf(exponent + 1, sizeof "-324", "%hd", (short)strtol(exponent + 1, NULL, 10));
    put(to, text);
    put(to, exponent || strchr(text, '.') ? "" : ".0");
}

static void put_escape(writer *to, uint32_t character)
{
    static const char meanings[] = "\"\\\b\f\n\r\t";
    const char *known = character && character < 0x80 ? strchr(meanings, (int)character) : NULL;
    char text[32];
    if (known)
        (void)snprintf(text, sizeof text, "\\%c", "\"\\bfnrt"[known - meanings]);
    else if (character < 0x10000)
        (void)snprintf(text, sizeof text, "\\u%04X", character);
    else
        (void)snprintf(text, sizeof text, "\\u%04X\\u%04X", 0xD7C0 + (character >> 10),
                       0xDC00 + (character & 0x3FF));
    put(to, text);
}

/* Escapes the character at the start of `text`, and gives its length. */
static size_t put_escaped(writer *to, const char *text, size_t n_bytes)
{
    size_t n_taken = 0;
    bool is_whole = isb_utf8_next(text, n_bytes, &n_taken) == ISB_UTF8_WHOLE;
    if (strncmp(text, ISB_JSON_NUL_IN_KEY, 2) == 0)
        n_taken = 2;
    else if (!is_whole)
        to->out.failed = true;
    uint32_t character = (uint8_t)text[0] & (n_taken == 1 ? 0x7FU : 0x7FU >> n_taken);
    for (size_t i = 1; i < n_taken; i++)
        character = character << 6 | ((uint8_t)text[i] & 0x3FU);
    put_escape(to, character);
    return n_taken;
}

/* `text` is followed by a NUL. Of verbatim text, only what is not ASCII may need escapes. */
static void put_text(writer *to, isb_string text, bool is_verbatim)
{
    for (size_t at = 0; at < text.n_bytes;) {
        size_t end = at;
        for (; end < text.n_bytes; end++) {
            uint8_t byte = (uint8_t)text.text[end];
            if ((byte >= 0x80 && to->flags & ISB_JSON_ASCII) ||
                byte == (uint8_t)ISB_JSON_NUL_IN_KEY[0] ||
                (!is_verbatim && (byte < ' ' || byte == '"' || byte == '\\')))
                break;
        }
        isb_buffer_append(&to->out, text.text + at, end - at);
        at = end < text.n_bytes ? end + put_escaped(to, text.text + end, text.n_bytes - end) : end;
    }
}

static void put_string(writer *to, isb_string text)
{
    put(to, "\"");
    put_text(to, text, false);
    put(to, "\"");
}

static int compare_keys(const void *left, const void *right)
{
    return strcmp(*(const char *const *)left, *(const char *const *)right);
}

static void put_value(writer *to, const json_t *value);

static void put_object(writer *to, json_t *object)
{
    size_t n_keys = 0;
    const char **keys = calloc(json_object_size(object) + 1, sizeof *keys);
    if (!keys) {
        to->out.failed = true;
        return;
    }
    for (void *item = json_object_iter(object); item; item = json_object_iter_next(object, item))
        keys[n_keys++] = json_object_iter_key(item);
    if (to->flags & ISB_JSON_SORTED)
        qsort((void *)keys, n_keys, sizeof *keys, compare_keys);
    put(to, "{");
    for (size_t i = 0; i < n_keys; i++) {
        if (i > 0)
            put_separator(to, ",");
        put_string(to, isb_string_of(keys[i]));
        put_separator(to, ":");
        put_value(to, json_object_get(object, keys[i]));
    }
    put(to, "}");
    free((void *)keys);
}

static void put_list(writer *to, const json_t *list)
{
    put(to, "[");
    for (size_t i = 0; i < json_array_size(list); i++) {
        if (i > 0)
            put_separator(to, ",");
        put_value(to, json_array_get(list, i));
    }
    put(to, "]");
}

static void put_value(writer *to, const json_t *value)
{
    char digits[24];
    if (isb_json_verbatim_text(value).text) {
        put_text(to, isb_json_verbatim_text(value), true);
    } else if (json_is_object(value)) {
        put_object(to, (json_t *)value);
    } else if (json_is_array(value)) {
        put_list(to, value);
    } else if (json_is_string(value)) {
        put_string(to, (isb_string){json_string_value(value), json_string_length(value)});
    } else if (json_is_real(value)) {
        put_real(to, json_real_value(value));
    } else if (json_is_integer(value)) {
        (void)snprintf(digits, sizeof digits, "%lld", (long long)json_integer_value(value));
        put(to, digits);
    } else {
        put(to, json_is_null(value) ? "null" : json_is_true(value) ? "true" : "false");
    }
}

char *isb_json_write(const json_t *value, unsigned flags, size_t *n_bytes)
{
    writer to = {.out.failed = !value, .flags = flags};
    locale_t earlier = isb_enter_c_locale();
    if (value)
        put_value(&to, value);
    isb_leave_c_locale(earlier);
    if (to.out.failed) {
        free(to.out.bytes);
        to.out = (isb_buffer){0};
    }
    if (n_bytes)
        *n_bytes = to.out.n_bytes;
    return to.out.bytes;
}
