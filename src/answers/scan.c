#include "answers/scan.h"

#include "answers/syntax.h"

#include <stdio.h>

bool skip_blanks(scanner *text)
{
    while (text->at < text->end && is_blank(*text->at))
        text->at++;
    return text->at < text->end;
}

sighting match_exactly(scanner *text, const char *literal)
{
    const char *at = text->at;
    for (; *literal; literal++, at++) {
        if (at == text->end)
            return UNDECIDED;
        if (*at != *literal)
            return ABSENT;
    }
    text->at = at;
    return FOUND;
}

static sighting skip_run(scanner *text, bool (*belongs)(char))
{
    for (size_t n = 0; text->at < text->end; n++, text->at++) {
        if (!belongs(*text->at))
            return FOUND;
        if (n == MAX_WORD_BYTES)
            return ABSENT;
    }
    return UNDECIDED;
}

sighting match(scanner *text, const char *pattern)
{
    scanner ahead = *text;
    bool has_gap = true;
    for (; *pattern; pattern++) {
        if (is_blank(*pattern)) {
            has_gap = true;
            continue;
        }
        sighting seen = has_gap ? skip_run(&ahead, is_blank) : FOUND;
        if (seen == FOUND)
            seen = *pattern == ANY_WORD[0] ? skip_run(&ahead, is_word_byte)
                                           : match_exactly(&ahead, (char[]){*pattern, '\0'});
        if (seen != FOUND)
            return seen;
        has_gap = *pattern == '>' || *pattern == ']';
    }
    *text = ahead;
    return FOUND;
}

sighting match_all(scanner *text, const char *const *patterns)
{
    scanner ahead = *text;
    for (; *patterns; patterns++) {
        sighting seen = match(&ahead, *patterns);
        if (seen != FOUND)
            return seen;
    }
    *text = ahead;
    return FOUND;
}

sighting take_until(scanner *text, const char *ends, isb_string *word)
{
    scanner ahead = *text;
    sighting seen = skip_run(&ahead, is_blank);
    if (seen != FOUND)
        return seen;
    const char *start = ahead.at;
    for (; ahead.at < ahead.end; ahead.at++) {
        if ((unsigned char)*ahead.at < ' ' || strchr(ends, *ahead.at))
            break;
        if (ahead.at - start == MAX_WORD_BYTES)
            return ABSENT;
    }
    if (ahead.at == ahead.end && !ahead.is_last)
        return UNDECIDED;
    if (ahead.at == start)
        return ABSENT;
    *text = ahead;
    while (ahead.at[-1] == ' ')
        ahead.at--;
    *word = (isb_string){start, (size_t)(ahead.at - start)};
    return FOUND;
}

void append_escaped(isb_buffer *out, const char *text, size_t n_bytes)
{
    static const char special[] = "\"\\\n\r\t";
    for (size_t i = 0; i < n_bytes; i++) {
        const char *found = text[i] ? strchr(special, text[i]) : NULL;
        char escape[sizeof "\\u0000"];
        if (found)
            isb_buffer_append(out, (char[]){'\\', "\"\\nrt"[found - special]}, 2);
        else if ((unsigned char)text[i] < ' ')
            isb_buffer_append(out, escape,
                              (size_t)snprintf(escape, sizeof escape, "\\u%04x", text[i] & 0x1F));
        else
            isb_buffer_append(out, text + i, 1);
    }
}
