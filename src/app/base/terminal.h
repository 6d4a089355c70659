/* Messages and progress on standard error, the clock, and Ctrl-C. */
#ifndef ISB_APP_BASE_TERMINAL_H
#define ISB_APP_BASE_TERMINAL_H

#include "requests/failure.h"

double seconds_now(void);

/* After this the first SIGINT or SIGTERM only sets a flag, and a second one ends the process. */
void catch_interruptions(void);

/* The signal that came, or 0. */
int interruption(void);
/* Goes on as if none had. */
void forget_interruption(void);

/* Writes "isobatch: <message>". */
PRINTF(1) void report(const char *format, ...);

/* On a terminal, redraws one line. Elsewhere writes a line now and then. Short jobs show nothing.
 */
PRINTF(1) void show_progress(const char *format, ...);
void clear_progress(void);
void silence_progress(void);

/* An isb_progress_fn, whose `user` is a verb such as "loading". */
bool show_bytes(void *user, const char *what, uint64_t done, uint64_t total);

#endif
