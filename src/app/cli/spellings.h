/* Other engines' flags, and guesses at mistyped ones. Names have no dashes before them. */
#ifndef ISB_APP_CLI_SPELLINGS_H
#define ISB_APP_CLI_SPELLINGS_H

#include <stdbool.h>
#include <stddef.h>

/* Ours for another engine's name of a flag, or of its value; otherwise what is given. */
const char *own_flag_name(const char *name);
const char *own_flag_value(const char *own_name, const char *value);

/* For a flag with one dash. NULL if there is none. */
const char *long_flag_name(const char *letters);

/* A flag of vLLM's that has nothing to change here. */
typedef struct idle_flag {
    const char *name;
    bool takes_value;
    const char *values; /* those that ask for nothing, between bars; NULL: all */
} idle_flag;

/* NULL if there is none. */
const idle_flag *find_idle_flag(const char *name);

/* Starts zeroed but for `typed`. */
typedef struct guess {
    const char *typed;
    char best[64]; /* empty unless a name was close enough */
    size_t distance;
} guess;

void consider_name(guess *closest, const char *name);
void consider_other_engines(guess *closest);

#endif
