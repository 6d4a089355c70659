/* Python's changes of case, in which one character may become up to three. */
#include "text/jinja/builtins.h"

#include <utf8proc.h>

enum {
    DOTTED_CAPITAL_I = 0x130,
    DOT_ABOVE = 0x307,
    IOTA_BELOW = 0x345,
    CAPITAL_SIGMA = 0x3A3,
    SMALL_IOTA = 0x3B9,
    FINAL_SIGMA = 0x3C2,
    LONGEST_FOLD = 3,
};

typedef enum letter_case {
    LOWER,
    UPPER,
    SENTENCE,
    TITLE,
} letter_case;

static bool is_cased(int32_t character)
{
    /* Besides the letters: ordinals, and raised, lowered and enclosed letters. */
    static const int32_t others[][2] = {
        {0xAA, 0xAA},       {0xBA, 0xBA},       {0x2B0, 0x2B8},     {0x2C0, 0x2C1},
        {0x2E0, 0x2E4},     {0x37A, 0x37A},     {0x1D2C, 0x1D6A},   {0x1D78, 0x1D78},
        {0x1D9B, 0x1DBF},   {0x2071, 0x2071},   {0x207F, 0x207F},   {0x2090, 0x209C},
        {0x2C7C, 0x2C7D},   {0xA69C, 0xA69D},   {0xA770, 0xA770},   {0xA7F8, 0xA7F9},
        {0xAB5C, 0xAB5F},   {0x10780, 0x10780}, {0x10783, 0x10785}, {0x10787, 0x107B0},
        {0x107B2, 0x107BA}, {0x1F130, 0x1F149}, {0x1F150, 0x1F169}, {0x1F170, 0x1F189}};
    for (size_t i = 0; i < ISB_COUNT(others) && character >= others[i][0]; i++)
        if (character <= others[i][1])
            return true;
    utf8proc_category_t category = utf8proc_category(character);
    return (category >= UTF8PROC_CATEGORY_LU && category <= UTF8PROC_CATEGORY_LT) ||
           utf8proc_toupper(character) != utf8proc_tolower(character);
}

static bool is_case_ignorable(int32_t character)
{
    static const int32_t inside_words[] = {'\'',   '.',    ':',    0xB7,   0x387,  0x55F,
                                           0x5F4,  0x2018, 0x2019, 0x2024, 0x2027, 0xFE13,
                                           0xFE52, 0xFE55, 0xFF07, 0xFF0E, 0xFF1A};
    for (size_t i = 0; i < ISB_COUNT(inside_words); i++)
        if (character == inside_words[i])
            return true;
    utf8proc_category_t category = utf8proc_category(character);
    return category == UTF8PROC_CATEGORY_MN || category == UTF8PROC_CATEGORY_ME ||
           category == UTF8PROC_CATEGORY_CF || category == UTF8PROC_CATEGORY_LM ||
           category == UTF8PROC_CATEGORY_SK;
}

static bool ends_word(isb_chars text, size_t index)
{
    size_t start = index;
    size_t end = index + 1;
    while (start > 0 && is_case_ignorable(isb_chars_at(text, start - 1)))
        start--;
    while (end < text.n && is_case_ignorable(isb_chars_at(text, end)))
        end++;
    return start > 0 && is_cased(isb_chars_at(text, start - 1)) &&
           (end == text.n || !is_cased(isb_chars_at(text, end)));
}

/* Each of these fills `out` and returns how many characters it holds. */
static size_t to_lower(isb_chars text, size_t index, int32_t out[LONGEST_FOLD])
{
    int32_t character = isb_chars_at(text, index);
    out[0] = character == CAPITAL_SIGMA && ends_word(text, index) ? FINAL_SIGMA
                                                                  : utf8proc_tolower(character);
    out[1] = DOT_ABOVE;
    return character == DOTTED_CAPITAL_I ? 2 : 1;
}

/* A letter such as ß has no capital of its own, and takes those of the letters it folds to. */
static size_t to_capital(int32_t character, bool only_first, int32_t out[LONGEST_FOLD])
{
    size_t n = utf8proc_category(character) == UTF8PROC_CATEGORY_LU
                   ? 1
                   : (size_t)utf8proc_decompose_char(character, out, LONGEST_FOLD,
                                                     UTF8PROC_CASEFOLD, NULL);
    bool has_iota_below = n > 1 && out[n - 1] == SMALL_IOTA;
    bool has_own_title = utf8proc_category(utf8proc_totitle(character)) == UTF8PROC_CATEGORY_LT;
    if (n == 1 || (only_first && has_own_title)) {
        out[0] = only_first ? utf8proc_totitle(character) : utf8proc_toupper(character);
        return 1;
    }
    for (size_t i = 0; i < n; i++) {
        int32_t capital = utf8proc_toupper(out[i]);
        bool is_first = capital != out[i];
        out[i] = capital;
        if (only_first && is_first)
            break;
    }
    if (only_first && has_iota_below)
        out[n - 1] = IOTA_BELOW;
    return n;
}

static isb_value change_case(isb_jinja *jinja, isb_chars text, letter_case wanted)
{
    isb_chars_builder out = {0};
    for (size_t i = 0; i < text.n && jinja->status == ISB_OK; i++) {
        bool starts_word = i == 0 || (wanted == TITLE && !is_cased(isb_chars_at(text, i - 1)));
        int32_t changed[LONGEST_FOLD];
        size_t n = wanted == UPPER || (wanted != LOWER && starts_word)
                       ? to_capital(isb_chars_at(text, i), wanted != UPPER, changed)
                       : to_lower(text, i, changed);
        for (size_t at = 0; at < n; at++)
            isb_chars_put(jinja, &out, (uint32_t)changed[at] | (text.cells[i] & ISB_TYPED));
    }
    return isb_text(isb_chars_built(&out));
}

ISB_BUILTIN(isb_string_lower)
{
    return change_case(jinja, isb_value_print(jinja, self), LOWER);
}

ISB_BUILTIN(isb_string_upper)
{
    return change_case(jinja, isb_value_print(jinja, self), UPPER);
}

ISB_BUILTIN(isb_string_capitalize)
{
    return change_case(jinja, isb_value_print(jinja, self), SENTENCE);
}

ISB_BUILTIN(isb_string_title)
{
    return change_case(jinja, isb_value_print(jinja, self), TITLE);
}
