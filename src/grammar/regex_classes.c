/* The parts of a regular expression that match one character. */
#include "grammar/regex.h"

#include <ctype.h>
#include <stdlib.h>
#include <utf8proc.h>

enum {
    NO_CHARACTER = -1, /* an escape stood for a class */
};

typedef struct ranges {
    isb_range *items;
    size_t n, room;
} ranges;

typedef struct class
{
    ranges readings[2];
} class;

static void add_range(isb_regex_parser *parser, ranges *to, int32_t first, int32_t last)
{
    if (first <= last && isb_terms_spend(parser->terms, 1) &&
        isb_terms_check(parser->terms, ISB_GROW(to->items, to->room, to->n + 1)))
        to->items[to->n++] = (isb_range){first, last};
}

static void add_to_both(isb_regex_parser *parser, class *to, int32_t first, int32_t last)
{
    add_range(parser, &to->readings[ISB_NARROW], first, last);
    add_range(parser, &to->readings[ISB_WIDE], first, last);
}

static int compare_ranges(const void *a, const void *b)
{
    return ((const isb_range *)a)->first - ((const isb_range *)b)->first;
}

static void merge(ranges *set)
{
    if (set->n == 0)
        return;
    qsort(set->items, set->n, sizeof *set->items, compare_ranges);
    isb_range *last = set->items;
    for (const isb_range *next = last + 1; next < set->items + set->n; next++)
        if (next->first > last->last + 1)
            *++last = *next;
        else
            last->last = ISB_MAX(last->last, next->last);
    set->n = (size_t)(last - set->items) + 1;
}

/* Adds `part` or its complement, and frees it. What is surely outside a class is what is not
 * possibly inside, so a complement swaps the readings. */
static void add_class(isb_regex_parser *parser, class *to, class *part, bool complement)
{
    for (int reading = ISB_NARROW; reading <= ISB_WIDE; reading++) {
        ranges *from = &part->readings[reading ^ complement];
        merge(from);
        int32_t next = 0;
        for (size_t i = 0; i < from->n; next = from->items[i++].last + 1)
            add_range(parser, &to->readings[reading], complement ? next : from->items[i].first,
                      complement ? from->items[i].first - 1 : from->items[i].last);
        if (complement)
            add_range(parser, &to->readings[reading], next, ISB_LAST_CHARACTER);
        free(from->items);
    }
}

static void add_spaces(isb_regex_parser *parser, class *to)
{
    static const isb_range disputed[] = {
        {0x1C, 0x1F},     {0x85, 0x85},     {0xA0, 0xA0},     {0x1680, 0x1680},
        {0x180E, 0x180E}, {0x2000, 0x200A}, {0x2028, 0x2029}, {0x202F, 0x202F},
        {0x205F, 0x205F}, {0x3000, 0x3000}, {0xFEFF, 0xFEFF},
    };
    add_to_both(parser, to, '\t', '\r');
    add_to_both(parser, to, ' ', ' ');
    for (size_t i = 0; i < ISB_COUNT(disputed); i++)
        add_range(parser, &to->readings[ISB_WIDE], disputed[i].first, disputed[i].last);
}

static void add_digits(isb_regex_parser *parser, class *to, bool and_letters)
{
    add_to_both(parser, to, '0', '9');
    /* No other script has digits before the Arabic ones, nor between these two blocks. */
    add_range(parser, &to->readings[ISB_WIDE], and_letters ? 0xAA : 0x660, 0x1FFF);
    add_range(parser, &to->readings[ISB_WIDE], and_letters ? 0x2000 : 0xA620, ISB_LAST_CHARACTER);
    if (!and_letters)
        return;
    add_to_both(parser, to, 'A', 'Z');
    add_to_both(parser, to, 'a', 'z');
    add_to_both(parser, to, '_', '_');
}

/* \p{L}, \p{Lu} and so on. Characters newer than our tables count in the wide reading. */
static void add_category(isb_regex_parser *parser, class *to)
{
    char name[3] = "";
    bool is_braced = isb_regex_take(parser, "{");
    for (size_t i = 0; i < 1U + is_braced && parser->at < parser->pattern.n_bytes &&
                       parser->pattern.text[parser->at] != '}';)
        name[i++] = parser->pattern.text[parser->at++];
    if (!name[0] || (is_braced && !isb_regex_take(parser, "}")))
        name[0] = '?';
    size_t n_letters = strlen(name);
    int32_t first = 0;
    int kind = 0; /* of the run from `first`: how many of the readings have it */
    for (int32_t character = 0;
         character <= ISB_LAST_CHARACTER + 1 && isb_terms_spend(parser->terms, character % 8 == 0);
         character++) {
        const char *category =
            character > ISB_LAST_CHARACTER ? "" : utf8proc_category_string(character);
        int next = strncmp(category, name, n_letters) == 0 ? 2 : strcmp(category, "Cn") == 0;
        if (next == kind)
            continue;
        for (int i = 0; i < kind; i++)
            add_range(parser, &to->readings[ISB_WIDE - i], first, character - 1);
        first = character;
        kind = next;
    }
    if (to->readings[ISB_NARROW].n == 0)
        isb_regex_refuse(parser, "\\p", "takes only a general category, such as \\p{Lu}");
}

/* With `n_digits` 0, it reads up to a closing brace. */
static int32_t read_hex(isb_regex_parser *parser, int n_digits)
{
    int32_t value = 0;
    int n_read = 0;
    for (; n_read < (n_digits ? n_digits : 6) && parser->at < parser->pattern.n_bytes &&
           isxdigit((uint8_t)parser->pattern.text[parser->at]);
         n_read++) {
        int digit = (uint8_t)parser->pattern.text[parser->at++];
        value = 16 * value + (digit <= '9' ? digit - '0' : (digit | ' ') - 'a' + 10);
    }
    if (n_read < ISB_MAX(n_digits, 1) || (!n_digits && !isb_regex_take(parser, "}")) ||
        value > ISB_LAST_CHARACTER)
        isb_regex_refuse(parser, "a character's code", "is malformed");
    return ISB_MIN(value, ISB_LAST_CHARACTER);
}

static int32_t read_code(isb_regex_parser *parser, int n_digits)
{
    int32_t code = read_hex(parser, isb_regex_take(parser, "{") ? 0 : n_digits);
    size_t at = parser->at;
    if (code >> 10 != 0xD800 >> 10 || !isb_regex_take(parser, "\\u"))
        return code;
    int32_t low = read_hex(parser, 4);
    if (low >> 10 == 0xDC00 >> 10)
        return 0x10000 + ((code & 0x3FF) << 10 | (low & 0x3FF));
    parser->at = at;
    return code;
}

static int32_t read_raw(isb_regex_parser *parser)
{
    if (parser->at < parser->pattern.n_bytes)
        return isb_next_character(parser->pattern, &parser->at);
    isb_regex_refuse(parser, "an escape or a class", "is not closed");
    return ']';
}

/* Gives a character, or adds a class to `to` and gives NO_CHARACTER. */
static int32_t read_member(isb_regex_parser *parser, class *to, bool in_class)
{
    static const char letters[] = "fnrtv";
    if (!isb_regex_take(parser, "\\"))
        return read_raw(parser);
    int32_t letter = read_raw(parser);
    int32_t lower = letter | ' ';
    if (!(lower >= 'a' && lower <= 'z') && !(letter >= '0' && letter <= '9'))
        return letter;
    if (strchr(letters, letter))
        return "\f\n\r\t\v"[strchr(letters, letter) - letters];
    if (letter == 'x' || letter == 'u')
        return read_code(parser, letter == 'x' ? 2 : 4);
    if (letter == 'b' && in_class)
        return '\b';
    class part = {0};
    if (lower == 'd' || lower == 'w')
        add_digits(parser, &part, lower == 'w');
    else if (lower == 's')
        add_spaces(parser, &part);
    else if (lower == 'p')
        add_category(parser, &part);
    else
        isb_regex_refuse(parser, (char[]){'\\', (char)letter, 0}, "is not supported");
    add_class(parser, to, &part, letter != lower);
    return NO_CHARACTER;
}

static void read_class(isb_regex_parser *parser, class *to)
{
    class inside = {0};
    bool complement = isb_regex_take(parser, "^");
    if (isb_regex_take(parser, "]"))
        isb_regex_refuse(parser, "a class that begins with ]", "is ambiguous: write \\]");
    while (parser->terms->status == ISB_OK && !isb_regex_take(parser, "]")) {
        if (isb_regex_take(parser, "[:"))
            isb_regex_refuse(parser, "a POSIX class", "is not supported");
        int32_t first = read_member(parser, &inside, true);
        int32_t last = first;
        if (isb_regex_take(parser, "-]")) {
            add_to_both(parser, &inside, '-', '-');
            parser->at--;
        } else if (first != NO_CHARACTER && isb_regex_take(parser, "-")) {
            last = read_member(parser, &inside, true);
        }
        if (last < first)
            isb_regex_refuse(parser, "a range", "runs backwards, or ends in a class");
        if (first != NO_CHARACTER)
            add_to_both(parser, &inside, first, last);
    }
    add_class(parser, to, &inside, complement);
}

static void add_dot(isb_regex_parser *parser, class *to)
{
    class line_ends = {0};
    add_to_both(parser, &line_ends, '\n', '\n');
    add_range(parser, &line_ends.readings[ISB_WIDE], '\r', '\r');
    add_range(parser, &line_ends.readings[ISB_WIDE], 0x2028, 0x2029);
    add_class(parser, to, &line_ends, true);
}

void isb_regex_characters(isb_regex_parser *parser, isb_term out[2])
{
    class set = {0};
    int32_t character = NO_CHARACTER;
    if (isb_regex_take(parser, "["))
        read_class(parser, &set);
    else if (isb_regex_take(parser, "."))
        add_dot(parser, &set);
    else
        character = read_member(parser, &set, false);
    if (character != NO_CHARACTER)
        add_to_both(parser, &set, character, character);
    for (int reading = ISB_NARROW; reading <= ISB_WIDE; reading++) {
        ranges *read = &set.readings[reading];
        merge(read);
        out[reading] = read->n ? isb_one_of(parser->terms, read->items, read->n, parser->spelling)
                               : ISB_NOTHING;
        free(read->items);
    }
}
