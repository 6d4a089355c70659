#include "base/error.h"

#include "base/utf8.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

/* Messages quote paths and file contents, may be cut short, and end up in JSON. */
static void replace_invalid_bytes(char *message)
{
    size_t n_bytes = strlen(message);
    for (size_t at = 0; (at += isb_utf8_valid_bytes(message + at, n_bytes - at)) < n_bytes;)
        message[at] = '?';
}

void isb_error_set(isb_error *err, isb_status status, const char *format, ...)
{
    if (!err)
        return;
    /* An argument may be the old message. */
    char message[sizeof err->message];
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    replace_invalid_bytes(message);
    err->status = status;
    memcpy(err->message, message, strlen(message) + 1);
}

void isb_error_prefix(isb_error *err, const char *format, ...)
{
    if (!err)
        return;
    char context[sizeof err->message / 2];
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(context, sizeof context, format, arguments);
    va_end(arguments);
    isb_error_set(err, err->status, "%s: %s", context, err->message);
}

isb_status isb_check_count(const char *name, int64_t value, int64_t min, int64_t max,
                           isb_error *err)
{
    if (value >= min && value <= max)
        return ISB_OK;
    return isb_fail(err, ISB_INVALID, "%s is %" PRId64 ", but must be from %" PRId64 " to %" PRId64,
                    name, value, min, max);
}
