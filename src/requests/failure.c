#include "requests/failure.h"

#include <stdarg.h>
#include <stdio.h>

void set_failure(isb_error *err, const char *format, ...)
{
    /* Through a copy, as the old message may be one of the arguments. */
    isb_error fresh = {.status = ISB_INVALID};
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(fresh.message, sizeof fresh.message, format, arguments);
    va_end(arguments);
    *err = fresh;
}
