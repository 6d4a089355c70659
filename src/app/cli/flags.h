/* The commands and their flags, as tables. A request's keys are flags too: see requests/settings.h.
 */
#ifndef ISB_APP_CLI_FLAGS_H
#define ISB_APP_CLI_FLAGS_H

#include "app/cli/options.h"

enum {
    WITH_REQUESTS = GENERATE | SCORE | TOKENIZE | VERIFY,
    WITH_RESULTS = GENERATE | SCORE | TOKENIZE,
    WITH_WEIGHTS = GENERATE | SCORE | VERIFY | BENCH | SERVE | CONVERSE,
    WITH_CHATS = WITH_REQUESTS | SERVE | CONVERSE,
    EVERY_COMMAND = WITH_CHATS | BENCH,
};

typedef struct named_command {
    command command;
    const char *name, *help, *example_flags;
} named_command;

typedef enum flag_kind {
    HEADING,
    SWITCH,
    WORD,
    CHOICE, /* one of the words in `value_name` */
    WORDS,
    COUNT_32,
    COUNT_64,
    PORT,
    SHARE,
} flag_kind;

typedef struct flag {
    const char *name, *value_name;
    flag_kind kind;
    unsigned commands;
    size_t offset; /* in options */
    const char *help;
} flag;

extern const named_command all_commands[];
extern const flag all_flags[];
extern const size_t n_commands, n_flags;

/* With "-" for "_". */
void spell_as_flag(char name[64], const char *text, size_t length);

/* `choices` has "|" between them. */
bool is_choice(const char *value, const char *choices);

#endif
