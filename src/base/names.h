/* Comparing names. */
#ifndef ISB_BASE_NAMES_H
#define ISB_BASE_NAMES_H

#include <stdbool.h>
#include <string.h>

/* `names` ends with NULL. */
static inline bool isb_is_among(const char *name, const char *const *names)
{
    while (*names && strcmp(*names, name) != 0)
        names++;
    return *names != NULL;
}

static inline bool isb_ends_with(const char *name, const char *end)
{
    return strlen(name) >= strlen(end) && strcmp(name + strlen(name) - strlen(end), end) == 0;
}

/* What follows the prefix, or `name` itself if it has another start. */
static inline const char *isb_skip_prefix(const char *name, const char *prefix)
{
    return strncmp(name, prefix, strlen(prefix)) == 0 ? name + strlen(prefix) : name;
}

#endif
