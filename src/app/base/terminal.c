#include "app/base/terminal.h"

#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <sys/ioctl.h>
#include <time.h>
#include <unistd.h>

enum {
    BAR_COLUMNS = 20,
    LINE_BYTES = 200
};

static const double redraw_seconds = 0.25;
static const double log_seconds = 5;

static volatile sig_atomic_t caught_signal;

static struct {
    bool silent, on_screen;
    double last_time;
} progress;

double seconds_now(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

static void on_signal(int number)
{
    caught_signal = number;
}

void catch_interruptions(void)
{
    struct sigaction action = {.sa_handler = on_signal, .sa_flags = SA_RESETHAND | SA_RESTART};
    sigaction(SIGINT, &action, NULL);
    sigaction(SIGTERM, &action, NULL);
    /* So that a limit on a file's size is reported as a full disk is. */
    sigaction(SIGXFSZ, &(struct sigaction){.sa_handler = SIG_IGN}, NULL);
}

int interruption(void)
{
    return caught_signal;
}

void forget_interruption(void)
{
    caught_signal = 0;
    catch_interruptions();
}

void clear_progress(void)
{
    if (progress.on_screen)
        fputs("\r\033[K", stderr);
    progress.on_screen = false;
}

void silence_progress(void)
{
    clear_progress();
    progress.silent = true;
}

void report(const char *format, ...)
{
    clear_progress();
    va_list arguments;
    va_start(arguments, format);
    fputs("isobatch: ", stderr);
    vfprintf(stderr, format, arguments);
    fputc('\n', stderr);
    va_end(arguments);
}

void show_progress(const char *format, ...)
{
    double now = seconds_now();
    if (progress.last_time == 0)
        progress.last_time = now;
    if (progress.silent || now - progress.last_time < redraw_seconds)
        return;
    struct winsize window;
    bool is_terminal = ioctl(STDERR_FILENO, TIOCGWINSZ, &window) == 0;
    if (!is_terminal && now - progress.last_time < log_seconds)
        return;
    progress.last_time = now;

    char line[LINE_BYTES];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(line, sizeof line, format, arguments);
    va_end(arguments);
    if (is_terminal)
        fprintf(stderr, "\r%.*s\033[K", window.ws_col ? window.ws_col - 1 : LINE_BYTES, line);
    else
        fprintf(stderr, "%s\n", line);
    progress.on_screen = is_terminal;
}

bool show_bytes(void *user, const char *what, uint64_t done, uint64_t total)
{
    static const char bar[BAR_COLUMNS + 1] = "====================";
    const char *verb = user;
    if (total == 0)
        show_progress("%s: %s", verb, what);
    else
        show_progress("%s [%-*.*s] %.0f of %.0f MB: %s", verb, BAR_COLUMNS,
                      (int)(done * BAR_COLUMNS / total), bar, (double)done / 1e6,
                      (double)total / 1e6, what);
    return !interruption();
}
