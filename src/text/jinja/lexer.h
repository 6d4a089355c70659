/* Cutting a template into tokens, with Jinja's trim_blocks and lstrip_blocks on. */
#ifndef ISB_JINJA_LEXER_H
#define ISB_JINJA_LEXER_H

#include "text/jinja/value.h"

typedef enum isb_lexeme_kind {
    ISB_LEXEME_END,
    ISB_LEXEME_TEXT,    /* outside any tag */
    ISB_LEXEME_SYMBOL,  /* an operator, a bracket, or {{ }} {% %} without their - or + */
    ISB_LEXEME_NAME,    /* keywords too */
    ISB_LEXEME_LITERAL, /* a string or a number, in `value` */
} isb_lexeme_kind;

typedef struct isb_lexeme {
    isb_lexeme_kind kind;
    int line;
    isb_chars text;
    isb_value value;
} isb_lexeme;

typedef struct isb_lexer {
    isb_jinja *jinja;
    isb_chars source;
    size_t at;
    size_t counted_to; /* `line` is the line of this position */
    int line;
    const char *closer; /* what ends the open tag; NULL outside one */
    int n_open_braces;
} isb_lexer;

isb_lexer isb_lexer_start(isb_jinja *jinja, isb_chars source);

/* Gives ISB_LEXEME_END at the end, and after any failure. */
isb_lexeme isb_lexer_next(isb_lexer *lexer);

#endif
