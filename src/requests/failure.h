/* Failures, in the library's own form. */
#ifndef ISB_REQUESTS_FAILURE_H
#define ISB_REQUESTS_FAILURE_H

#include <isobatch/isobatch.h>

#define COUNT(array) (sizeof(array) / sizeof((array)[0]))
#define PRINTF(format_index) __attribute__((format(printf, format_index, (format_index) + 1)))

PRINTF(2) void set_failure(isb_error *err, const char *format, ...);

/* Fills `err` and gives false. A macro, so that static analysis sees the false. */
#define fail(err, ...) (set_failure((err), __VA_ARGS__), false)
#define fail_memory(err) (set_failure((err), "out of memory"), (err)->status = ISB_NO_MEMORY, false)

#endif
