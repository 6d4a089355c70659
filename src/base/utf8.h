/* Telling UTF-8 from other bytes. */
#ifndef ISB_BASE_UTF8_H
#define ISB_BASE_UTF8_H

#include <stddef.h>

typedef enum isb_utf8_kind {
    ISB_UTF8_WHOLE,
    ISB_UTF8_UNFINISHED, /* right so far, but the bytes ran out */
    ISB_UTF8_INVALID,
} isb_utf8_kind;

/* Looks at the first character of `text`, which is not empty, and sets how many bytes it takes.
 * An invalid one takes what Unicode replaces by a single U+FFFD. */
isb_utf8_kind isb_utf8_next(const char *text, size_t n_bytes, size_t *n_taken);

/* The length of the longest start of `text` that is whole characters. */
size_t isb_utf8_valid_bytes(const char *text, size_t n_bytes);

#endif
