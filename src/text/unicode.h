/* The little Unicode that tokenizers and templates need. */
#ifndef ISB_TEXT_UNICODE_H
#define ISB_TEXT_UNICODE_H

#include "base/buffer.h"

/* Valid UTF-8. `typed` is NULL, or has a nonzero byte for each byte that a chat's user typed. */
typedef struct isb_span {
    const char *bytes;
    const char *typed;
    size_t n_bytes;
} isb_span;

static inline isb_span isb_span_part(isb_span span, size_t start, size_t end)
{
    return (isb_span){span.bytes + start, span.typed ? span.typed + start : NULL, end - start};
}

/* Reads the character at `*at` and moves past it, or the one before `*at` and moves back. */
int32_t isb_char_next(isb_span span, size_t *at);
int32_t isb_char_previous(isb_span span, size_t *at);

void isb_char_append(isb_buffer *out, int32_t character);

/* Unicode's White_Space, and \w of regular expressions. */
bool isb_char_is_space(int32_t character);
bool isb_char_is_word(int32_t character);

/* Appends `raw` with U+FFFD for what is no UTF-8, and returns how many bytes it took: all, unless
 * more may follow and they end in an unfinished character. */
size_t isb_append_repaired(isb_buffer *out, const char *raw, size_t n_bytes, bool more_may_follow);

/* Appends the NFC form of `text` to `out` and, if it has any, its marks to `out_typed`. */
isb_status isb_append_nfc(isb_buffer *out, isb_buffer *out_typed, isb_span text, isb_error *err);

#endif
