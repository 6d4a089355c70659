/* RFC 8259, by recursive descent. */
#include "base/buffer.h"
#include "base/utf8.h"
#include "json/json.h"
#include "json/numbers.h"

#include <errno.h>
#include <math.h>
#include <stdlib.h>

/* About what Jansson and malloc take for each, besides its text. */
enum {
    OBJECT_BYTES = 256,
    LIST_BYTES = 144,
    STRING_BYTES = 80,
    NUMBER_BYTES = 40,
    MEMBER_BYTES = 96,
};

enum {
    FREE_BYTES = 16 << 20,
    BYTES_PER_TEXT_BYTE = 16,
    MAX_PYTHON_DIGITS = 18,
};

typedef struct reader {
    const char *start, *at, *end;
    isb_json_rules rules;
    int depth;
    size_t budget_bytes;
    isb_buffer decoded; /* a stack: the keys of the open objects, then the token being read */
    isb_status status;
    isb_error *err;
} reader;

static json_t *reject(reader *in, const char *cause)
{
    size_t line = 1;
    const char *line_start = in->start;
    for (const char *at = in->start; at < in->at; at++) {
        line += *at == '\n';
        line_start = *at == '\n' ? at + 1 : line_start;
    }
    size_t column = (size_t)(in->at - line_start) + 1;
    const char *where = in->at == in->end ? ", where the text ends" : "";
    in->status = line > 1
                     ? isb_fail(in->err, ISB_DAMAGED, "not valid JSON: line %zu, byte %zu: %s%s",
                                line, column, cause, where)
                     : isb_fail(in->err, ISB_DAMAGED, "not valid JSON: byte %zu: %s%s", column,
                                cause, where);
    return NULL;
}

static json_t *run_out_of_memory(reader *in)
{
    in->status = isb_fail_memory(in->err);
    return NULL;
}

/* Charges for a value that has just been made, or NULL if that failed. */
static json_t *made(reader *in, json_t *value, size_t cost_bytes)
{
    if (!value)
        return run_out_of_memory(in);
    if (cost_bytes <= in->budget_bytes) {
        in->budget_bytes -= cost_bytes;
        return value;
    }
    json_decref(value);
    in->status = isb_fail(in->err, ISB_UNSUPPORTED,
                          "the JSON has too many values: they would take over %d times its size",
                          BYTES_PER_TEXT_BYTE);
    return NULL;
}

static json_t *keep_verbatim(reader *in, const char *start, const char *cause)
{
    size_t n_bytes = (size_t)(in->at - start);
    if (in->rules.from_user)
        return made(in, isb_json_verbatim((isb_string){start, n_bytes}),
                    OBJECT_BYTES + MEMBER_BYTES + STRING_BYTES + n_bytes);
    in->at = start;
    return reject(in, cause);
}

static int peek(const reader *in)
{
    return in->at < in->end ? (unsigned char)*in->at : -1;
}

static int skip_space(reader *in)
{
    while (peek(in) == ' ' || peek(in) == '\n' || peek(in) == '\r' || peek(in) == '\t')
        in->at++;
    return peek(in);
}

static bool take(reader *in, const char *word)
{
    size_t n_bytes = strlen(word);
    bool found = (size_t)(in->end - in->at) >= n_bytes && memcmp(in->at, word, n_bytes) == 0;
    in->at += found ? n_bytes : 0;
    return found;
}

static bool take_digits(reader *in)
{
    const char *start = in->at;
    while (peek(in) >= '0' && peek(in) <= '9')
        in->at++;
    return in->at > start;
}

/* The value of the four digits after "\u", or -1. */
static int32_t take_hex(reader *in)
{
    int32_t value = 0;
    for (int i = 0; i < 4; i++, in->at++) {
        int digit = peek(in);
        int letter = digit | 0x20;
        if (digit >= '0' && digit <= '9')
            value = 16 * value + digit - '0';
        else if (letter >= 'a' && letter <= 'f')
            value = 16 * value + letter - 'a' + 10;
        else
            return -1;
    }
    return value;
}

/* What follows a backslash: a character, half of a surrogate pair, or -1. */
static int32_t take_escape(reader *in)
{
    static const char names[] = "\"\\/bfnrt";
    static const char meanings[] = "\"\\/\b\f\n\r\t";
    const char *name = peek(in) > 0 ? strchr(names, peek(in)) : NULL;
    if (name) {
        in->at++;
        return meanings[name - names];
    }
    int32_t first = take(in, "u") ? take_hex(in) : -1;
    const char *after_first = in->at;
    int32_t second = first >> 10 == 0xD800 >> 10 && take(in, "\\u") ? take_hex(in) : -1;
    if (second >> 10 == 0xDC00 >> 10)
        return 0x10000 + ((first & 0x3FF) << 10) + (second & 0x3FF);
    in->at = after_first;
    return first;
}

static void append_character(isb_buffer *out, uint32_t character, bool in_key)
{
    size_t n_bytes = character >= 0x10000                          ? 4
                     : character >= 0x800                          ? 3
                     : character >= 0x80 || (in_key && !character) ? 2
                                                                   : 1;
    char *bytes = isb_buffer_extend(out, n_bytes);
    if (!bytes)
        return;
    for (size_t i = n_bytes - 1; i > 0; i--, character >>= 6)
        bytes[i] = (char)(0x80 | (character & 0x3F));
    bytes[0] = (char)(n_bytes == 1 ? character : character | 0xF00U >> n_bytes);
}

/* Up to the next quote, backslash or control character. */
static isb_string take_plain_run(reader *in)
{
    const char *start = in->at;
    while (peek(in) >= ' ' && peek(in) != '"' && peek(in) != '\\')
        in->at++;
    in->at = start + isb_utf8_valid_bytes(start, (size_t)(in->at - start));
    return (isb_string){start, (size_t)(in->at - start)};
}

/* Decodes a string onto in->decoded, from after its opening quote. */
static bool decode_string(reader *in, bool is_key, bool *has_half)
{
    for (;;) {
        isb_string run = take_plain_run(in);
        isb_buffer_append(&in->decoded, run.text, run.n_bytes);
        if (take(in, "\""))
            return !in->decoded.failed || run_out_of_memory(in);
        if (!take(in, "\\"))
            return reject(in, peek(in) < 0     ? "a string is not closed"
                              : peek(in) < ' ' ? "a control character or line end in a string"
                                               : "not valid UTF-8");
        int32_t character = take_escape(in);
        if (character < 0)
            return reject(in, "a wrong escape in a string");
        *has_half |= character >> 11 == 0xD800 >> 11;
        append_character(&in->decoded, (uint32_t)character, is_key);
    }
}

static json_t *make_string(reader *in, const char *text, size_t n_bytes)
{
    return made(in, json_stringn_nocheck(text, n_bytes), STRING_BYTES + n_bytes);
}

static json_t *read_string(reader *in)
{
    const char *quote = in->at++;
    isb_string run = take_plain_run(in);
    if (take(in, "\""))
        return make_string(in, run.text, run.n_bytes);
    in->at = quote + 1;
    size_t base = in->decoded.n_bytes;
    bool has_half = false;
    if (!decode_string(in, false, &has_half))
        return NULL;
    size_t n_bytes = in->decoded.n_bytes - base;
    in->decoded.n_bytes = base;
    return has_half ? keep_verbatim(in, quote, "a string holds half of a surrogate pair")
                    : make_string(in, in->decoded.bytes + base, n_bytes);
}

static json_t *convert_number(reader *in, const char *start, bool is_integer)
{
    /* The text need not end in a NUL, and strtod wants one. */
    size_t base = in->decoded.n_bytes;
    isb_buffer_append(&in->decoded, start, (size_t)(in->at - start));
    if (in->decoded.failed)
        return run_out_of_memory(in);
    in->decoded.n_bytes = base;
    const char *text = in->decoded.bytes + base;
    if (is_integer) {
        errno = 0;
        long long integer = strtoll(text, NULL, 10);
        return errno ? keep_verbatim(in, start, "an integer does not fit 64 bits")
                     : made(in, json_integer(integer), NUMBER_BYTES);
    }
    double real = strtod(text, NULL);
    return isinf(real) ? keep_verbatim(in, start, "a number is too large")
                       : made(in, json_real(real), NUMBER_BYTES);
}

static json_t *read_number(reader *in)
{
    const char *start = in->at;
    take(in, "-");
    const char *digits = in->at;
    if (take(in, "Infinity") || (digits == start && take(in, "NaN"))) {
        size_t n_bytes = (size_t)(in->at - start);
        if (in->rules.python_numbers)
            return made(in, json_pack("{ss%}", "__float__", start, n_bytes), OBJECT_BYTES);
        in->at = start;
        return reject(in, "JSON has no NaN or Infinity");
    }
    if (!take(in, "0") && !take_digits(in))
        return reject(in, "a value was expected");
    const char *fraction = in->at;
    bool ok = !take(in, ".") || take_digits(in);
    if (ok && (take(in, "e") || take(in, "E"))) {
        (void)(take(in, "+") || take(in, "-"));
        ok = take_digits(in);
    }
    if (!ok)
        return reject(in, "a digit was expected");
    bool is_long = in->rules.python_numbers && fraction - digits > MAX_PYTHON_DIGITS;
    return convert_number(in, start, in->at == fraction && !is_long);
}

static json_t *read_value(reader *in);

static bool read_item(reader *in, json_t *list)
{
    json_t *item = read_value(in);
    return item && (json_array_append_new(list, item) == 0 || run_out_of_memory(in));
}

static bool read_member(reader *in, json_t *object)
{
    size_t base = in->decoded.n_bytes;
    bool has_half = false;
    if (skip_space(in) != '"')
        return reject(in, "a key in double quotes was expected");
    in->at++;
    if (!decode_string(in, true, &has_half))
        return false;
    if (has_half)
        return reject(in, "a key holds half of a surrogate pair");
    if (in->rules.unique_keys && json_object_get(object, in->decoded.bytes + base)) {
        in->status =
            isb_fail(in->err, ISB_DAMAGED, "duplicate key \"%.80s\"", in->decoded.bytes + base);
        return false;
    }
    if (skip_space(in) != ':')
        return reject(in, "':' was expected");
    in->at++;
    size_t key_bytes = ++in->decoded.n_bytes - base; /* so that its NUL stays */
    json_t *value = read_value(in);
    value = value ? made(in, value, MEMBER_BYTES + key_bytes) : NULL;
    in->decoded.n_bytes = base;
    return value && (json_object_set_new_nocheck(object, in->decoded.bytes + base, value) == 0 ||
                     run_out_of_memory(in));
}

static json_t *read_container(reader *in)
{
    bool is_object = *in->at++ == '{';
    int closer = is_object ? '}' : ']';
    if (++in->depth > in->rules.max_depth) {
        in->status = isb_fail(in->err, ISB_UNSUPPORTED, "the JSON nests more than %d deep",
                              in->rules.max_depth);
        return NULL;
    }
    json_t *container =
        is_object ? made(in, json_object(), OBJECT_BYTES) : made(in, json_array(), LIST_BYTES);
    bool ok = container != NULL;
    for (bool more = skip_space(in) != closer; ok && more; in->at += more) {
        ok = is_object ? read_member(in, container) : read_item(in, container);
        more = ok && skip_space(in) == ',';
    }
    if (ok && peek(in) != closer)
        ok = reject(in, is_object ? "',' or '}' was expected" : "',' or ']' was expected");
    if (!ok) {
        json_decref(container);
        return NULL;
    }
    in->at++;
    in->depth--;
    return container;
}

static json_t *read_value(reader *in)
{
    int first = skip_space(in);
    if (first == '{' || first == '[')
        return read_container(in);
    if (first == '"')
        return read_string(in);
    if (first == 't' && take(in, "true"))
        return json_true();
    if (first == 'f' && take(in, "false"))
        return json_false();
    return first == 'n' && take(in, "null") ? json_null() : read_number(in);
}

static reader start_reading(isb_string text)
{
    const char *start = text.n_bytes ? text.text : "";
    return (reader){.start = start, .at = start, .end = start + text.n_bytes};
}

isb_status isb_json_load(isb_string text, isb_json_rules rules, json_t **out, isb_error *err)
{
    reader in = start_reading(text);
    in.err = err;
    in.rules = rules;
    in.rules.max_depth = rules.max_depth ? rules.max_depth : ISB_JSON_MAX_DEPTH;
    in.budget_bytes = rules.from_user ? FREE_BYTES + BYTES_PER_TEXT_BYTE * text.n_bytes : SIZE_MAX;
    locale_t earlier = isb_enter_c_locale();
    *out = read_value(&in);
    isb_leave_c_locale(earlier);
    free(in.decoded.bytes);
    if (*out && skip_space(&in) >= 0) {
        json_decref(*out);
        *out = reject(&in, "more follows the value");
    }
    return in.status;
}

/* Follows only strings and brackets, up to one of `ends` outside them. */
static isb_string skip_until(reader *in, const char *ends)
{
    skip_space(in);
    const char *start = in->at;
    const char *last = in->at; /* after the last byte that is not space */
    size_t depth = 0;
    for (bool in_string = false; in->at < in->end;) {
        char byte = *in->at;
        if (!in_string && depth == 0 && byte && strchr(ends, byte))
            break;
        in->at += in_string && byte == '\\' && in->at + 1 < in->end ? 2 : 1;
        last = byte == ' ' || byte == '\t' || byte == '\r' || byte == '\n' ? last : in->at;
        in_string ^= byte == '"';
        if (!in_string && (byte == '[' || byte == '{'))
            depth++;
        else if (!in_string && depth > 0 && (byte == ']' || byte == '}'))
            depth--;
    }
    return (isb_string){start, (size_t)(last - start)};
}

isb_string isb_json_member_text(isb_string text, const char *key)
{
    const isb_json_rules rules = {.from_user = true};
    reader in = start_reading(text);
    skip_space(&in);
    for (bool more = take(&in, "{"); more; more = take(&in, ",")) {
        json_t *value = NULL;
        (void)isb_json_load(skip_until(&in, ":,}"), rules, &value, NULL);
        bool is_wanted = isb_json_is(value, key);
        json_decref(value);
        if (!take(&in, ":"))
            break;
        isb_string member = skip_until(&in, ",}");
        if (!is_wanted)
            continue;
        /* Where the text ends, the member may have been cut short. */
        if (in.at == in.end || isb_json_load(member, rules, &value, NULL) != ISB_OK)
            break;
        json_decref(value);
        return member;
    }
    return (isb_string){NULL, 0};
}
