/* Looking at text that has not all arrived. */
#ifndef ISB_ANSWERS_SCAN_H
#define ISB_ANSWERS_SCAN_H

#include "base/buffer.h"

enum {
    /* Of a name, a key, a number, or the white space in a pattern. It bounds how far the parser
     * looks ahead, and so the work for each piece of text. */
    MAX_WORD_BYTES = 512,
};

typedef struct scanner {
    const char *at, *end;
    bool is_last; /* no more text will come */
} scanner;

typedef enum sighting {
    ABSENT,
    FOUND,
    UNDECIDED, /* the text ends too soon to tell */
} sighting;

static inline bool is_blank(char byte)
{
    return byte == ' ' || byte == '\t' || byte == '\r' || byte == '\n';
}

static inline bool is_word_byte(char byte)
{
    return (unsigned char)byte >= 0x80 || (byte >= '0' && byte <= '9') ||
           ((byte | 0x20) >= 'a' && (byte | 0x20) <= 'z') || byte == '_' || byte == '-' ||
           byte == '.';
}

/* Whether any text is left after the white space. */
bool skip_blanks(scanner *text);

/* Each of these moves past what it has FOUND, and otherwise stays. */
sighting match_exactly(scanner *text, const char *literal);

/* Any white space, or none, may stand before the pattern, after a tag in it, and where it has some.
 * White space at its end is left unread. */
sighting match(scanner *text, const char *pattern);

/* The patterns in turn, up to a NULL. */
sighting match_all(scanner *text, const char *const *patterns);

/* One byte or more, up to a control character or one of `ends`, and without spaces around it. */
sighting take_until(scanner *text, const char *ends, isb_string *word);

static inline void append_literal(isb_buffer *out, const char *text)
{
    isb_buffer_append(out, text, strlen(text));
}

/* As the inside of a JSON string. */
void append_escaped(isb_buffer *out, const char *text, size_t n_bytes);

#endif
