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

#endif
