#include "text/jinja/chars.h"

#include "text/unicode.h"

#include <utf8proc.h>

enum {
    CHARS_PER_STEP = 16
};

/* Old cells stay where they were, so strings that point to them live on. */
static bool reserve(isb_jinja *jinja, isb_chars_builder *out, size_t n_more)
{
    size_t n_needed = out->n + n_more;
    if (n_needed <= out->capacity)
        return true;
    if (n_needed > ISB_JINJA_MAX_CHARS) {
        isb_jinja_fail(jinja, ISB_INVALID, "makes a text of more than %d characters",
                       ISB_JINJA_MAX_CHARS);
        return false;
    }
    size_t capacity = ISB_MIN(n_needed + out->capacity + 8, (size_t)ISB_JINJA_MAX_CHARS);
    uint32_t *cells = isb_jinja_allocate(jinja, capacity * sizeof *cells);
    if (!cells)
        return false;
    if (out->n)
        memcpy(cells, out->cells, out->n * sizeof *cells);
    out->cells = cells;
    out->capacity = capacity;
    return true;
}

void isb_chars_put(isb_jinja *jinja, isb_chars_builder *out, uint32_t cell)
{
    if (reserve(jinja, out, 1))
        out->cells[out->n++] = cell;
}

void isb_chars_append(isb_jinja *jinja, isb_chars_builder *out, isb_chars text)
{
    if (text.n == 0 || !reserve(jinja, out, text.n))
        return;
    memcpy(out->cells + out->n, text.cells, text.n * sizeof *text.cells);
    out->n += text.n;
}

void isb_chars_append_ascii(isb_jinja *jinja, isb_chars_builder *out, const char *text)
{
    for (; *text; text++)
        isb_chars_put(jinja, out, (uint8_t)*text);
}

isb_chars isb_chars_concat(isb_jinja *jinja, isb_chars left, isb_chars right)
{
    isb_chars_builder *home = left.home;
    if (!home || home->n != left.n) {
        home = isb_jinja_allocate(jinja, sizeof *home);
        if (!home || !reserve(jinja, home, left.n + right.n))
            return left;
        isb_chars_append(jinja, home, left);
    }
    isb_chars_append(jinja, home, right);
    return (isb_chars){home->cells, home->n, home};
}

isb_chars isb_chars_decode(isb_jinja *jinja, const char *text, size_t n_bytes, uint32_t mark)
{
    isb_chars_builder out = {0};
    reserve(jinja, &out, ISB_MIN(n_bytes, (size_t)ISB_JINJA_MAX_CHARS));
    isb_span span = {text, NULL, n_bytes};
    for (size_t at = 0; at < n_bytes && jinja->status == ISB_OK;)
        isb_chars_put(jinja, &out, (uint32_t)isb_char_next(span, &at) | mark);
    return isb_chars_built(&out);
}

isb_chars isb_chars_of(isb_jinja *jinja, const char *text)
{
    return isb_chars_decode(jinja, text, strlen(text), 0);
}

const char *isb_chars_encode(isb_jinja *jinja, isb_chars text)
{
    uint8_t *bytes = isb_jinja_allocate(jinja, 4 * text.n + 1);
    if (!bytes)
        return "";
    uint8_t *end = bytes;
    for (size_t i = 0; i < text.n; i++)
        end += utf8proc_encode_char(isb_chars_at(text, i), end);
    return (const char *)bytes;
}

int isb_chars_compare(isb_jinja *jinja, isb_chars left, isb_chars right)
{
    size_t at = 0;
    while (at < left.n && isb_chars_at(left, at) == isb_chars_at(right, at))
        at++;
    isb_jinja_spend(jinja, at / CHARS_PER_STEP);
    return isb_chars_at(left, at) - isb_chars_at(right, at);
}

bool isb_chars_has_ascii_at(isb_chars text, size_t index, const char *ascii)
{
    for (; *ascii; ascii++, index++)
        if (isb_chars_at(text, index) != *ascii)
            return false;
    return true;
}

bool isb_chars_is(isb_chars text, const char *ascii)
{
    return isb_chars_has_ascii_at(text, 0, ascii) && text.n == strlen(ascii);
}

bool isb_chars_has_at(isb_jinja *jinja, isb_chars text, size_t index, isb_chars part)
{
    return index <= text.n && part.n <= text.n - index &&
           isb_chars_compare(jinja, isb_chars_part(text, index, index + part.n), part) == 0;
}

size_t isb_chars_find(isb_jinja *jinja, isb_chars text, isb_chars part, size_t from)
{
    for (size_t at = from; at + part.n <= text.n; at++) {
        if (isb_chars_has_at(jinja, text, at, part))
            return at;
        if (at % CHARS_PER_STEP == 0 && !isb_jinja_spend(jinja, 1))
            break;
    }
    return SIZE_MAX;
}

bool isb_is_python_space(int32_t character)
{
    return isb_char_is_space(character) || (character >= 0x1C && character <= 0x1F);
}
