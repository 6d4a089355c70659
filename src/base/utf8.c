#include "base/utf8.h"

#include <stdint.h>

isb_utf8_kind isb_utf8_next(const char *text, size_t n_bytes, size_t *n_taken)
{
    const uint8_t *bytes = (const uint8_t *)text;
    uint8_t lead = bytes[0];
    *n_taken = 1;
    if (lead < 0x80)
        return ISB_UTF8_WHOLE;
    if (lead < 0xC2 || lead > 0xF4)
        return ISB_UTF8_INVALID;

    size_t length = lead < 0xE0 ? 2 : lead < 0xF0 ? 3 : 4;
    /* The second byte's range shuts out overlong forms, surrogates and values past U+10FFFF. */
    uint8_t low = lead == 0xE0 ? 0xA0 : lead == 0xF0 ? 0x90 : 0x80;
    uint8_t high = lead == 0xED ? 0x9F : lead == 0xF4 ? 0x8F : 0xBF;
    for (; *n_taken < length; ++*n_taken, low = 0x80, high = 0xBF) {
        if (*n_taken == n_bytes)
            return ISB_UTF8_UNFINISHED;
        if (bytes[*n_taken] < low || bytes[*n_taken] > high)
            return ISB_UTF8_INVALID;
    }
    return ISB_UTF8_WHOLE;
}

size_t isb_utf8_valid_bytes(const char *text, size_t n_bytes)
{
    size_t at = 0;
    size_t n_taken = 0;
    while (at < n_bytes && isb_utf8_next(text + at, n_bytes - at, &n_taken) == ISB_UTF8_WHOLE)
        at += n_taken;
    return at;
}
