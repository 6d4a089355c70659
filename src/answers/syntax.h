/* How each family of models writes its thinking and its tool calls.
 *
 * The strings are as the family's chat template writes them, and a rule enforces just those. The
 * parser is more lenient: see `match`. */
#ifndef ISB_ANSWERS_SYNTAX_H
#define ISB_ANSWERS_SYNTAX_H

#include <stdbool.h>

/* Stands in a pattern for a word that the model chooses, such as a call's id. */
#define ANY_WORD "\1"

typedef enum value_style {
    JSON_VALUES,
    LOOSE_VALUES, /* also Python's literals, and keys without quotes */
    BARE_VALUES,  /* text up to `after_value`: only the schema tells 1 from "1" */
} value_style;

/* open, then for each argument: before_key KEY before_value VALUE after_value, then close. */
typedef struct argument_syntax {
    value_style values;
    const char *open, *before_key, *before_value, *after_value, *comma, *close;
    /* NULL, or what stands on both sides of a string in which nothing is escaped. */
    const char *raw_quote;
    bool only_arguments_are_raw; /* and not the strings inside a list or an object */
} argument_syntax;

/* open_all, then for each call: open NAME after_name ARGUMENTS close, then close_all. */
typedef struct call_syntax {
    const char *open_all, *open, *after_name, *close, *between, *close_all;
    const argument_syntax *arguments;
    /* If set, a call is the object {"name": NAME, arguments_key: ARGUMENTS}. */
    const char *arguments_key;
    const char *end_token; /* NULL, or what ends a turn of calls, though no config may say so */
    const struct call_syntax *other_form; /* NULL, or one that a rule allows as well */
    bool is_single;                       /* an answer has one call at most */
    bool has_short_ids;                   /* the template insists on nine letters or digits */
} call_syntax;

typedef struct thinking_syntax {
    const char *mark; /* a template that holds this uses the syntax */
    const char *open, *close;
    /* Harmony: an answer is a series of messages, each with a header that names its channel. */
    const call_syntax *channel_calls;
} thinking_syntax;

#define HARMONY_START "<|start|>"
#define HARMONY_CHANNEL "<|channel|>"
#define HARMONY_MESSAGE "<|message|>"
#define HARMONY_END "<|end|>"
#define HARMONY_TURN HARMONY_START "assistant"

/* Ends in NULL `arguments`. The first is Qwen's JSON, which most other models have learnt too. */
extern const call_syntax call_syntaxes[];

/* By the source of a chat template. One that names no tags gets <think>. */
const thinking_syntax *find_thinking_syntax(const char *source);

/* What begins the calls: empty if they are bare JSON, which counts only at an answer's start. */
static inline const char *opening_of(const call_syntax *syntax)
{
    return syntax->open_all[0] ? syntax->open_all : syntax->open;
}

#endif
