#include "answers/literal.h"

#include <stdio.h>

static sighting read_hex(scanner *text, int n_digits, uint32_t *value)
{
    static const char digits[] = "0123456789abcdef";
    for (; n_digits > 0; n_digits--, text->at++) {
        if (text->at == text->end)
            return UNDECIDED;
        const char *digit = *text->at >= '0' ? strchr(digits, *text->at | 0x20) : NULL;
        if (!digit)
            return ABSENT;
        *value = *value << 4 | (uint32_t)(digit - digits);
    }
    return *value <= 0x10FFFF ? FOUND : ABSENT;
}

static void append_code_point(isb_buffer *out, uint32_t code)
{
    char text[32];
    if (code < 0x10000)
        snprintf(text, sizeof text, "\\u%04x", code);
    else
        snprintf(text, sizeof text, "\\u%04x\\u%04x", 0xD7C0 + (code >> 10), 0xDC00 + code % 0x400);
    append_literal(out, text);
}

static sighting read_escape(const literal_reader *reader, scanner *text, isb_buffer *out)
{
    if (text->end - text->at < 2)
        return UNDECIDED;
    char kind = text->at[1];
    scanner ahead = {text->at + 2, text->end, text->is_last};
    bool is_pythons = reader->is_loose && (kind == 'x' || kind == 'U');
    uint32_t code = 0;
    sighting seen = kind == 'u' || is_pythons
                        ? read_hex(&ahead, kind == 'x' ? 2 : 4 << is_pythons, &code)
                    : kind && strchr("\"\\/bfnrt", kind) ? FOUND
                                                         : ABSENT;
    if (seen == FOUND && is_pythons) {
        append_code_point(out, code);
    } else if (seen == FOUND) {
        isb_buffer_append(out, text->at, (size_t)(ahead.at - text->at));
    } else if (seen == ABSENT && reader->is_loose) { /* Python keeps an unknown one's backslash */
        append_literal(out, kind == '\'' ? "'" : "\\\\");
        ahead.at = text->at + 1 + (kind == '\'');
    } else {
        return seen;
    }
    *text = ahead;
    return FOUND;
}

static sighting read_string(literal_reader *reader, scanner *text, isb_buffer *out)
{
    bool is_raw = reader->quote == reader->raw_quote;
    sighting seen;
    while ((seen = match_exactly(text, reader->quote)) == ABSENT) {
        if (*text->at == '\\' && !is_raw) {
            seen = read_escape(reader, text, out);
            if (seen != FOUND)
                return seen;
        } else if ((unsigned char)*text->at < ' ' && !reader->is_loose) {
            return ABSENT;
        } else {
            append_escaped(out, text->at++, 1);
        }
    }
    if (seen == FOUND) {
        append_literal(out, "\"");
        reader->quote = NULL;
    }
    return seen;
}

static sighting open_string(literal_reader *reader, scanner *text, isb_buffer *out)
{
    const char *quotes[] = {reader->raw_quote, "\"", reader->is_loose ? "'" : NULL};
    for (size_t i = 0; i < ISB_COUNT(quotes); i++) {
        sighting seen = quotes[i] ? match_exactly(text, quotes[i]) : ABSENT;
        if (seen == FOUND) {
            reader->quote = quotes[i];
            append_literal(out, "\"");
        }
        if (seen != ABSENT)
            return seen;
    }
    return ABSENT;
}

static bool skip_digits(const char **at)
{
    size_t n_digits = strspn(*at, "0123456789");
    *at += n_digits;
    return n_digits > 0;
}

static bool is_number(const char *at)
{
    at += *at == '-';
    if (*at == '0')
        at++;
    else if (!skip_digits(&at))
        return false;
    if (*at == '.') {
        at++;
        if (!skip_digits(&at))
            return false;
    }
    if (*at != 'e' && *at != 'E')
        return !*at;
    at += 1 + (at[1] == '+' || at[1] == '-');
    return skip_digits(&at) && !*at;
}

static sighting read_word(const literal_reader *reader, scanner *text, isb_buffer *out)
{
    static const char *const constants[][2] = {
        {"true", "True"}, {"false", "False"}, {"null", "None"}};
    isb_string taken;
    sighting seen = take_until(text, " ,)]}", &taken);
    if (seen != FOUND)
        return seen;
    char word[MAX_WORD_BYTES + 1] = "";
    memcpy(word, taken.text, taken.n_bytes);
    const char *spelling = is_number(word) ? word : NULL;
    for (size_t i = 0; i < ISB_COUNT(constants); i++)
        if (strcmp(word, constants[i][0]) == 0 ||
            (reader->is_loose && strcmp(word, constants[i][1]) == 0))
            spelling = constants[i][0];
    if (spelling)
        append_literal(out, spelling);
    return spelling ? FOUND : ABSENT;
}

static sighting read_value(literal_reader *reader, scanner *text, isb_buffer *out)
{
    char first = *text->at;
    if (first == '{' || first == '[' || (first == '(' && reader->is_loose)) {
        if (reader->depth == MAX_LITERAL_DEPTH)
            return ABSENT;
        reader->closers[reader->depth++] = (char)(first == '{' ? '}' : first == '[' ? ']' : ')');
        append_literal(out, first == '{' ? "{" : "[");
        text->at++;
        reader->step = BEFORE_ITEM;
        return FOUND;
    }
    sighting seen = open_string(reader, text, out);
    if (seen == ABSENT)
        seen = read_word(reader, text, out);
    if (seen == FOUND)
        reader->step = AFTER_VALUE;
    return seen;
}

static sighting read_key(literal_reader *reader, scanner *text, isb_buffer *out)
{
    isb_string bare;
    sighting seen = open_string(reader, text, out);
    if (seen == ABSENT && reader->is_loose && (seen = take_until(text, ":{}", &bare)) == FOUND) {
        append_literal(out, "\"");
        append_escaped(out, bare.text, bare.n_bytes);
        append_literal(out, "\"");
    }
    if (seen == FOUND)
        reader->step = BEFORE_COLON;
    return seen;
}

/* Inside a list or an object, where it may go on or end. */
static sighting read_between(literal_reader *reader, scanner *text, isb_buffer *out)
{
    char closer = reader->closers[reader->depth - 1];
    bool follows_comma = reader->follows_comma;
    reader->follows_comma = reader->step == AFTER_VALUE && *text->at == ',';
    if (*text->at == closer && (!follows_comma || reader->is_loose)) {
        append_literal(out, closer == '}' ? "}" : "]");
        text->at++;
        reader->depth--;
        reader->step = AFTER_VALUE;
    } else if (reader->step == BEFORE_ITEM) {
        append_literal(out, follows_comma ? ", " : "");
        reader->step = closer == '}' ? BEFORE_KEY : BEFORE_VALUE;
    } else if (reader->follows_comma) {
        text->at++;
        reader->step = BEFORE_ITEM;
    } else {
        return ABSENT;
    }
    return FOUND;
}

static sighting read_colon(literal_reader *reader, scanner *text, isb_buffer *out)
{
    if (*text->at++ != ':')
        return ABSENT;
    append_literal(out, ": ");
    reader->step = BEFORE_VALUE;
    return FOUND;
}

sighting read_literal(literal_reader *reader, scanner *text, isb_buffer *out)
{
    static sighting (*const readers[])(literal_reader *, scanner *,
                                       isb_buffer *) = {[BEFORE_VALUE] = read_value,
                                                        [BEFORE_ITEM] = read_between,
                                                        [BEFORE_KEY] = read_key,
                                                        [BEFORE_COLON] = read_colon,
                                                        [AFTER_VALUE] = read_between};
    sighting seen = FOUND;
    while (seen == FOUND && (reader->quote || reader->depth > 0 || reader->step != AFTER_VALUE))
        seen = reader->quote       ? read_string(reader, text, out)
               : skip_blanks(text) ? readers[reader->step](reader, text, out)
                                   : UNDECIDED;
    return seen;
}
