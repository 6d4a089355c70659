#include "text/jinja/lexer.h"

#include <string.h>

/* Jinja reads every kind of line end as "\n", and drops the last. */
isb_lexer isb_lexer_start(isb_jinja *jinja, isb_chars source)
{
    isb_chars_builder out = {0};
    for (size_t i = 0; i < source.n; i++) {
        i += isb_chars_has_ascii_at(source, i, "\r\n");
        isb_chars_put(jinja, &out, isb_chars_at(source, i) == '\r' ? '\n' : source.cells[i]);
    }
    if (out.n && out.cells[out.n - 1] == '\n')
        out.n--;
    return (isb_lexer){.jinja = jinja, .source = isb_chars_built(&out), .line = 1};
}

static int32_t peek(const isb_lexer *lexer, size_t ahead)
{
    return isb_chars_at(lexer->source, lexer->at + ahead);
}

static bool is_one_of(int32_t character, const char *choices)
{
    return character > 0 && character < 0x80 && strchr(choices, character);
}

static bool is_digit(int32_t character)
{
    return character >= '0' && character <= '9';
}

static bool is_letter(int32_t character)
{
    return character == '_' || (character >= 'a' && character <= 'z') ||
           (character >= 'A' && character <= 'Z');
}

static void skip_spaces(isb_lexer *lexer)
{
    while (isb_is_python_space(peek(lexer, 0)))
        lexer->at++;
}

static isb_lexeme take(isb_lexer *lexer, isb_lexeme_kind kind, size_t n_chars)
{
    lexer->at += n_chars;
    return (isb_lexeme){.kind = kind,
                        .text = isb_chars_part(lexer->source, lexer->at - n_chars, lexer->at)};
}

static bool at_opener(const isb_lexer *lexer)
{
    return peek(lexer, 0) == '{' && is_one_of(peek(lexer, 1), "{%#");
}

static isb_lexeme read_text(isb_lexer *lexer)
{
    size_t start = lexer->at;
    while (peek(lexer, 0) >= 0 && !at_opener(lexer))
        lexer->at++;
    bool trims_all = at_opener(lexer) && peek(lexer, 2) == '-';
    bool trims_margin = at_opener(lexer) && peek(lexer, 1) != '{' && peek(lexer, 2) != '+';
    size_t end = lexer->at;
    while (end > start && isb_is_python_space(isb_chars_at(lexer->source, end - 1)) &&
           (trims_all || isb_chars_at(lexer->source, end - 1) != '\n'))
        end--;
    bool is_margin = end == 0 || isb_chars_at(lexer->source, end - 1) == '\n';
    if (!trims_all && !(trims_margin && is_margin))
        end = lexer->at;
    return (isb_lexeme){.kind = ISB_LEXEME_TEXT, .text = isb_chars_part(lexer->source, start, end)};
}

/* Takes the closer, if it is next, with the white space that it trims. */
static bool read_closer(isb_lexer *lexer, isb_lexeme *lexeme)
{
    bool is_block = lexer->closer[0] != '}';
    int32_t sign = is_one_of(peek(lexer, 0), is_block ? "-+" : "-") ? peek(lexer, 0) : 0;
    if (!isb_chars_has_ascii_at(lexer->source, lexer->at + (sign != 0), lexer->closer))
        return false;
    lexer->at += sign != 0;
    *lexeme = take(lexer, ISB_LEXEME_SYMBOL, 2);
    lexer->closer = NULL;
    if (sign == '-')
        skip_spaces(lexer);
    else if (is_block && !sign && peek(lexer, 0) == '\n')
        lexer->at++;
    return true;
}

static isb_lexeme read_opener(isb_lexer *lexer)
{
    int32_t second = peek(lexer, 1);
    lexer->closer = second == '{' ? "}}" : second == '%' ? "%}" : "#}";
    isb_lexeme lexeme = take(lexer, ISB_LEXEME_SYMBOL, 2);
    lexer->at += is_one_of(peek(lexer, 0), "-+");
    if (second != '#')
        return lexeme;
    while (!read_closer(lexer, &lexeme)) {
        if (lexer->at++ == lexer->source.n) {
            isb_jinja_fail(lexer->jinja, ISB_DAMAGED, "a comment is not closed");
            break;
        }
    }
    return (isb_lexeme){.kind = ISB_LEXEME_TEXT};
}

static uint32_t read_code(isb_lexer *lexer, uint32_t base, int min_digits, int max_digits)
{
    uint32_t code = 0;
    int n_digits = 0;
    for (; n_digits < max_digits; n_digits++, lexer->at++) {
        int32_t character = peek(lexer, 0);
        if (!is_one_of(character, base == 8 ? "01234567" : "0123456789abcdefABCDEF"))
            break;
        code = code * base +
               (uint32_t)(is_digit(character) ? character - '0' : (character | 0x20) - 'a' + 10);
    }
    if (n_digits >= min_digits && code <= 0x10FFFF && (code < 0xD800 || code > 0xDFFF))
        return code;
    isb_jinja_fail(lexer->jinja, ISB_DAMAGED, "a string has a wrong escape");
    return 0;
}

static void read_escape(isb_lexer *lexer, isb_chars_builder *out)
{
    static const char letters[] = "abfnrtv\\'\"";
    int32_t letter = peek(lexer, 0);
    uint32_t character = '\\'; /* an unknown escape stays as it is */
    lexer->at += is_one_of(letter, letters) || is_one_of(letter, "xuU\n");
    if (letter == '\n')
        return;
    if (is_one_of(letter, letters)) {
        character = (uint32_t) "\a\b\f\n\r\t\v\\'\""[strchr(letters, letter) - letters];
    } else if (is_one_of(letter, "xuU")) {
        int n_digits = letter == 'x' ? 2 : letter == 'u' ? 4 : 8;
        character = read_code(lexer, 16, n_digits, n_digits);
    } else if (is_one_of(letter, "01234567")) {
        character = read_code(lexer, 8, 1, 3);
    }
    isb_chars_put(lexer->jinja, out, character);
}

static isb_value read_string(isb_lexer *lexer)
{
    int32_t quote = peek(lexer, 0);
    isb_chars_builder out = {0};
    for (lexer->at++; lexer->jinja->status == ISB_OK;) {
        int32_t character = isb_chars_at(lexer->source, lexer->at++);
        if (character == quote)
            break;
        if (character < 0)
            isb_jinja_fail(lexer->jinja, ISB_DAMAGED, "a string is not closed");
        else if (character == '\\')
            read_escape(lexer, &out);
        else
            isb_chars_put(lexer->jinja, &out, (uint32_t)character);
    }
    return isb_text(isb_chars_built(&out));
}

static size_t skip_digits(const isb_lexer *lexer, size_t ahead)
{
    while (is_digit(peek(lexer, ahead)))
        ahead++;
    return ahead;
}

static isb_value read_number(isb_lexer *lexer)
{
    size_t n = skip_digits(lexer, 0);
    bool is_index = isb_chars_at(lexer->source, lexer->at - 1) == '.'; /* as in rows.0.1 */
    if (!is_index && peek(lexer, n) == '.' && is_digit(peek(lexer, n + 1)))
        n = skip_digits(lexer, n + 1);
    size_t exponent = n + 1 + is_one_of(peek(lexer, n + 1), "-+");
    if (is_one_of(peek(lexer, n), "eE") && is_digit(peek(lexer, exponent)))
        n = skip_digits(lexer, exponent);

    const char *digits = isb_chars_encode(lexer->jinja, take(lexer, ISB_LEXEME_LITERAL, n).text);
    isb_value number = isb_value_from_digits(lexer->jinja, digits);
    if (number.kind == ISB_UNDEFINED || (number.kind == ISB_REAL && number.digits))
        isb_jinja_fail(lexer->jinja, ISB_DAMAGED, "%s is no number that fits 64 bits", digits);
    return number;
}

static isb_lexeme read_in_tag(isb_lexer *lexer)
{
    isb_lexeme lexeme = {.kind = ISB_LEXEME_LITERAL};
    int32_t character = peek(lexer, 0);
    if (lexer->n_open_braces == 0 && read_closer(lexer, &lexeme))
        return lexeme;
    if (is_one_of(character, "'\"") || is_digit(character)) {
        size_t start = lexer->at;
        lexeme.value = is_digit(character) ? read_number(lexer) : read_string(lexer);
        lexeme.text = isb_chars_part(lexer->source, start, ISB_MIN(lexer->at, lexer->source.n));
        return lexeme;
    }
    size_t n = 1;
    if (is_letter(character)) {
        while (is_letter(peek(lexer, n)) || is_digit(peek(lexer, n)))
            n++;
        return take(lexer, ISB_LEXEME_NAME, n);
    }
    lexer->n_open_braces += (character == '{') - (character == '}');
    n += (is_one_of(character, "=!<>") && peek(lexer, 1) == '=') ||
         (is_one_of(character, "/*") && peek(lexer, 1) == character);
    return take(lexer, ISB_LEXEME_SYMBOL, n);
}

isb_lexeme isb_lexer_next(isb_lexer *lexer)
{
    if (lexer->closer)
        skip_spaces(lexer);
    for (; lexer->counted_to < lexer->at; lexer->counted_to++)
        lexer->line += isb_chars_at(lexer->source, lexer->counted_to) == '\n';
    lexer->jinja->line = lexer->line;

    isb_lexeme lexeme = {.kind = ISB_LEXEME_END};
    if (peek(lexer, 0) >= 0 && lexer->jinja->status == ISB_OK)
        lexeme = lexer->closer      ? read_in_tag(lexer)
                 : at_opener(lexer) ? read_opener(lexer)
                                    : read_text(lexer);
    lexeme.line = lexer->line;
    return lexeme;
}
