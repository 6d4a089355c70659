/* Strings as Python sees them: a cell for each character. A cell also says whether the chat's user
 * typed it, so that fact follows the character through every slice, split and join. */
#ifndef ISB_JINJA_CHARS_H
#define ISB_JINJA_CHARS_H

#include "text/jinja/context.h"

#define ISB_TYPED 0x80000000U

typedef struct isb_chars_builder {
    uint32_t *cells;
    size_t n, capacity;
} isb_chars_builder;

typedef struct isb_chars {
    const uint32_t *cells;
    size_t n;
    isb_chars_builder *home; /* NULL, or where it was built: `a = a + b` can go on in place */
} isb_chars;

/* The character at `index`, or -1 past the end. */
static inline int32_t isb_chars_at(isb_chars text, size_t index)
{
    return index < text.n ? (int32_t)(text.cells[index] & ~ISB_TYPED) : -1;
}

static inline isb_chars isb_chars_part(isb_chars text, size_t start, size_t end)
{
    return (isb_chars){start ? text.cells + start : text.cells, end - start, NULL};
}

static inline isb_chars isb_chars_built(const isb_chars_builder *builder)
{
    return (isb_chars){builder->cells, builder->n, NULL};
}

void isb_chars_put(isb_jinja *jinja, isb_chars_builder *out, uint32_t cell);
void isb_chars_append(isb_jinja *jinja, isb_chars_builder *out, isb_chars text);
void isb_chars_append_ascii(isb_jinja *jinja, isb_chars_builder *out, const char *text);
isb_chars isb_chars_concat(isb_jinja *jinja, isb_chars left, isb_chars right);

/* `text` is valid UTF-8, and `mark` is 0 or ISB_TYPED. */
isb_chars isb_chars_decode(isb_jinja *jinja, const char *text, size_t n_bytes, uint32_t mark);
isb_chars isb_chars_of(isb_jinja *jinja, const char *text);

/* As UTF-8 that ends in a NUL. */
const char *isb_chars_encode(isb_jinja *jinja, isb_chars text);

/* Comparisons ignore the marks. */
int isb_chars_compare(isb_jinja *jinja, isb_chars left, isb_chars right);
bool isb_chars_is(isb_chars text, const char *ascii);
bool isb_chars_has_ascii_at(isb_chars text, size_t index, const char *ascii);
bool isb_chars_has_at(isb_jinja *jinja, isb_chars text, size_t index, isb_chars part);

/* The first index of `part` from `from` on, or SIZE_MAX. */
size_t isb_chars_find(isb_jinja *jinja, isb_chars text, isb_chars part, size_t from);

/* Python's str.isspace. */
bool isb_is_python_space(int32_t character);

#endif
