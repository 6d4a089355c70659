#include "grammar/characters.h"

#include <stdio.h>
#include <string.h>
#include <utf8proc.h>

bool isb_ranges_hold(const isb_range *ranges, size_t n_ranges, int32_t character)
{
    for (size_t i = 0; i < n_ranges && ranges[i].first <= character; i++)
        if (character <= ranges[i].last)
            return true;
    return false;
}

int32_t isb_next_character(isb_string text, size_t *at)
{
    int32_t character = 0;
    utf8proc_ssize_t n_bytes = utf8proc_iterate((const uint8_t *)text.text + *at,
                                                (utf8proc_ssize_t)(text.n_bytes - *at), &character);
    *at += (size_t)ISB_MAX(n_bytes, 1);
    return character;
}

static bool needs_escape(int32_t character, isb_spelling spelling)
{
    return spelling.escapes &&
           (character < ' ' || character == '\\' || character == spelling.quote);
}

/* What follows the backslash. */
static isb_term escape(isb_terms *terms, int32_t character)
{
    static const char controls[] = "\b\f\n\r\t";
    const char *named = character ? strchr(controls, character) : NULL;
    if (character >= ' ' || named)
        return isb_byte(named ? "bfnrt"[named - controls] : character);
    char text[16];
    return isb_literal(terms,
                       (isb_string){text, (size_t)snprintf(text, sizeof text, "u%04x", character)});
}

/* Pushes characters beyond ASCII, in pieces within which each byte runs over a range of its own. */
static void push_range(isb_terms *terms, int32_t first, int32_t last)
{
    static const int32_t cuts[] = {0x800, 0xD800, 0xE000, 0x10000};
    if (first > last || (first >= 0xD800 && last < 0xE000))
        return;
    int32_t cut = 0;
    for (size_t i = 0; i < ISB_COUNT(cuts) && !cut; i++)
        cut = first < cuts[i] && cuts[i] <= last ? cuts[i] : 0;
    for (int32_t low = 0x3F; low < ISB_LAST_CHARACTER && !cut; low = low << 6 | 0x3F)
        if ((first | low) != (last | low))
            cut = first & low ? (first | low) + 1 : ~last & low ? last & ~low : 0;
    if (cut) {
        push_range(terms, first, cut - 1);
        push_range(terms, cut, last);
        return;
    }
    uint8_t from[4];
    uint8_t to[4];
    utf8proc_encode_char(first, from);
    isb_term term = ISB_EMPTY;
    for (utf8proc_ssize_t i = utf8proc_encode_char(last, to); i-- > 0;)
        term = isb_concat(terms, isb_byte_range(terms, from[i], to[i]), term);
    isb_push(terms, term);
}

isb_term isb_one_of(isb_terms *terms, const isb_range *ranges, size_t n_ranges,
                    isb_spelling spelling)
{
    size_t first = terms->n_stack;
    isb_byte_set ascii = {{0}};
    for (const isb_range *range = ranges; range < ranges + n_ranges; range++) {
        for (int32_t character = range->first; character <= ISB_MIN(range->last, 0x7F); character++)
            if (needs_escape(character, spelling))
                isb_push(terms, escape(terms, character));
            else
                isb_set_bit(ascii.words, (uint32_t)character);
    }
    isb_push(terms, isb_concat(terms, isb_byte('\\'), isb_unite(terms, first)));
    isb_push(terms, isb_bytes(terms, ascii));
    for (const isb_range *range = ranges; range < ranges + n_ranges; range++)
        push_range(terms, ISB_MAX(range->first, 0x80), range->last);
    return isb_unite(terms, first);
}

isb_term isb_any_character(isb_terms *terms, isb_spelling spelling)
{
    return isb_one_of(terms, &(isb_range){0, ISB_LAST_CHARACTER}, 1, spelling);
}

isb_term isb_spelled(isb_terms *terms, isb_string text, isb_spelling spelling)
{
    isb_term term = ISB_EMPTY;
    for (size_t i = text.n_bytes; term && i-- > 0;) {
        int32_t byte = (uint8_t)text.text[i];
        term = needs_escape(byte, spelling)
                   ? ISB_SEQUENCE(terms, isb_byte('\\'), escape(terms, byte), term)
                   : isb_concat(terms, isb_byte(byte), term);
    }
    return term;
}

static isb_term byte_among(isb_terms *terms, const char *bytes)
{
    isb_byte_set set = {{0}};
    for (; *bytes; bytes++)
        isb_set_bit(set.words, (uint8_t)*bytes);
    return isb_bytes(terms, set);
}

isb_term isb_any_spelling(isb_terms *terms, isb_spelling spelling)
{
    isb_term usual = isb_any_character(terms, spelling);
    if (!spelling.escapes)
        return usual;
    isb_term hex = byte_among(terms, "0123456789abcdefABCDEF");
    isb_term d = byte_among(terms, "dD");
    isb_term low_half = ISB_SEQUENCE(terms, isb_byte('\\'), isb_byte('u'), d,
                                     byte_among(terms, "cdefCDEF"), hex, hex);
    isb_term after_d =
        isb_either(terms, ISB_SEQUENCE(terms, byte_among(terms, "01234567"), hex, hex),
                   ISB_SEQUENCE(terms, byte_among(terms, "89abAB"), hex, hex, low_half));
    isb_term code =
        isb_either(terms, isb_concat(terms, d, after_d),
                   ISB_SEQUENCE(terms, byte_among(terms, "0123456789abcefABCEF"), hex, hex, hex));
    isb_term escaped = isb_either(terms, isb_concat(terms, isb_byte('u'), code),
                                  isb_byte(spelling.quote == '"' ? '/' : '"'));
    return isb_either(terms, usual, isb_concat(terms, isb_byte('\\'), escaped));
}
