#include "app/cli/flags.h"

#define EXAMPLE_MODEL "HuggingFaceTB/SmolLM2-135M-Instruct"

static void print_flag(const char *name, const char *value_name, const char *help)
{
    enum {
        HELP_COLUMN = 32
    };
    int width = printf("  --%s %s", name, value_name);
    int gap = width < HELP_COLUMN ? HELP_COLUMN - width : 1;
    printf("%*s%s\n", *help ? gap : 0, "", help);
}

void print_help(command chosen)
{
    static const char *const value_names[] = {
        [KEY_INTEGER] = "N",    [KEY_NUMBER] = "X",        [KEY_BOOLEAN] = "",
        [KEY_STRINGS] = "TEXT", [KEY_INTEGERS] = "N,N...", [KEY_MODE] = "MODE",
        [KEY_OBJECT] = "JSON",  [KEY_TEXT] = "TEXT",
    };
    unsigned shown = chosen ? chosen : EVERY_COMMAND;
    puts("Inference in which every sequence gets the bits it would get alone.\n\n"
         "Usage: isobatch COMMAND M [FLAG]...\n       isobatch --help | --version\n");
    for (size_t i = 0; i < n_commands; i++)
        if (all_commands[i].command & shown)
            printf("  %-10s%s\n", all_commands[i].name, all_commands[i].help);
    for (size_t i = 0; i < n_flags; i++) {
        if ((all_flags[i].commands & shown) && all_flags[i].kind == HEADING)
            printf("\n%s:\n", all_flags[i].name);
        else if (all_flags[i].commands & shown)
            print_flag(all_flags[i].name, all_flags[i].value_name, all_flags[i].help);
    }
    if (shown & WITH_CHATS) {
        puts(chosen & (SERVE | CONVERSE)
                 ? "\nDefaults for what a request leaves out:"
                 : "\nA request is one line such as "
                   "{\"id\": \"a\", \"prompt\": \"Hi\", \"max_tokens\": 3}, with\n"
                   "prompt, prompt_token_ids or messages. "
                   "These set defaults for its other keys:");
        for (const request_key *key = request_keys; key->name; key++) {
            char name[64];
            spell_as_flag(name, key->name, strlen(key->name));
            print_flag(name, value_names[key->kind], key->help);
        }
    }
    puts("\nFor example:");
    for (size_t i = 0; i < n_commands; i++)
        if (all_commands[i].command & shown)
            printf("  isobatch %s " EXAMPLE_MODEL "%s\n", all_commands[i].name,
                   all_commands[i].example_flags);
    puts("\nExit status: 0 all done; 1 something failed; 2 wrong usage.");
}
