/* Filling the caller's isb_error. */
#ifndef ISB_BASE_ERROR_H
#define ISB_BASE_ERROR_H

#include <isobatch/isobatch.h>

#ifdef __cplusplus
extern "C" {
#endif

#define ISB_PRINTF(format_index) __attribute__((format(printf, format_index, (format_index) + 1)))

/* `err` may be NULL. The message is always valid UTF-8, whatever went into it. */
ISB_PRINTF(3) void isb_error_set(isb_error *err, isb_status status, const char *format, ...);

/* Puts "<context>: " before the message. */
ISB_PRINTF(2) void isb_error_prefix(isb_error *err, const char *format, ...);

/* Refuses a caller's value outside min to max, by name. */
isb_status isb_check_count(const char *name, int64_t value, int64_t min, int64_t max,
                           isb_error *err);

/* Macros, so that static analysis sees which status comes back. `status` is evaluated twice. */
#define isb_fail(err, status, ...) (isb_error_set((err), (status), __VA_ARGS__), (status))
#define isb_fail_memory(err) isb_fail((err), ISB_NO_MEMORY, "out of memory")

/* Returns a failed status to the caller. Only for functions with nothing to clean up. */
#define ISB_TRY(call)               \
    do {                            \
        isb_status tried_ = (call); \
        if (tried_ != ISB_OK)       \
            return tried_;          \
    } while (0)

#ifdef __cplusplus
}
#endif

#endif
