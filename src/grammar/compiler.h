/* What the parts that turn a rule into a term share. After a refusal all terms are ISB_NOTHING. */
#ifndef ISB_GRAMMAR_COMPILER_H
#define ISB_GRAMMAR_COMPILER_H

#include "grammar/token_index.h"
#include "json/json.h"

typedef struct isb_compiler {
    isb_terms *terms;
    const isb_token_index *index;
    isb_error *err;
    json_t *patterns; /* those compiled so far */
} isb_compiler;

/* Only the first refusal counts. Gives ISB_NOTHING. */
ISB_PRINTF(2) isb_term isb_refuse(isb_compiler *compiler, const char *format, ...);

static inline isb_string isb_text_of(const json_t *string)
{
    return (isb_string){json_is_string(string) ? json_string_value(string) : "",
                        json_string_length(string)};
}

/* ---- Regular expressions (regex.c) ----------------------------------------------------------- */

/* JavaScript, Python and Rust disagree about \w, \s, `.` and `$` beyond ASCII. */
typedef enum isb_reading {
    ISB_NARROW, /* what all of them match */
    ISB_WIDE,   /* what any of them matches, for taking away */
} isb_reading;

typedef struct isb_pattern_use {
    isb_spelling spelling;
    bool searches; /* it may match any part of the text, as in JSON Schema */
    uint8_t reading;
} isb_pattern_use;

isb_term isb_pattern(isb_compiler *compiler, isb_string pattern, isb_pattern_use use);

/* The pattern for a `format` of JSON Schema, or NULL (string_formats.c). */
const char *isb_format_pattern(const char *format);

/* ---- Text with special tokens (markup.c) ----------------------------------------------------- */

/* This text, in which a special token's name stands for that token. */
isb_term isb_markup(isb_compiler *compiler, isb_string text);

/* The same, or the same spelled out in ordinary tokens. ISB_NOTHING if it is empty. */
isb_term isb_mention(isb_compiler *compiler, isb_string text);

/* Any text and special tokens, in which nothing matches `unwanted`. */
isb_term isb_free_text(isb_compiler *compiler, isb_term unwanted);

/* Any such text in which something matches `part`. */
isb_term isb_text_holding(isb_compiler *compiler, isb_term part);

/* ---- Schemas (schema_values.c) --------------------------------------------------------------- */

/* `notation` may be NULL, for JSON. */
isb_term isb_schema(isb_compiler *compiler, json_t *schema, json_t *notation);

#endif
