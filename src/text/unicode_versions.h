/* Where the `tokenizers` library and our libraries know different versions of Unicode. Its patterns
 * know 16 and PCRE2 10.42 knows 14; it normalizes by 9 and utf8proc 2.8 by 15.
 * tests/text/test_tokenizer.py compares every character. */
#ifndef ISB_TEXT_UNICODE_VERSIONS_H
#define ISB_TEXT_UNICODE_VERSIONS_H

#include <stdbool.h>
#include <stdint.h>

/* For a character that PCRE2 may not know, an old one of the same category and length in UTF-8.
 * Otherwise the character itself. */
int32_t isb_char_stand_in(int32_t character);

/* Whether `tokenizers` neither moves nor composes a character, although utf8proc would. */
bool isb_char_escapes_nfc(int32_t character);

#endif
