#include "output.h"

#include <errno.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

static bool is_named(const char *path)
{
    return path && strcmp(path, "-") != 0;
}

static bool fail_errno(const options *flags, isb_error *err)
{
    return fail(err, "%s: %s", is_named(flags->output) ? flags->output : "standard output",
                strerror(errno));
}

bool check_output(const options *flags, isb_error *err)
{
    struct stat target;
    struct stat source;
    if (!is_named(flags->output) || stat(flags->output, &target) != 0 || !S_ISREG(target.st_mode))
        return true;
    if (flags->input &&
        (is_named(flags->input) ? stat(flags->input, &source) : fstat(STDIN_FILENO, &source)) ==
            0 &&
        source.st_dev == target.st_dev && source.st_ino == target.st_ino)
        return fail(err, "%s is both the input and the output", flags->output);
    return flags->overwrite || target.st_size == 0 ||
           fail(err, "%s exists: add --overwrite to replace it", flags->output);
}

FILE *open_output(const options *flags, isb_error *err)
{
    if (!is_named(flags->output))
        return stdout;
    if (!check_output(flags, err))
        return NULL;
    FILE *file = fopen(flags->output, "we");
    if (!file)
        fail_errno(flags, err);
    return file;
}

bool flush_output(FILE *file, const options *flags, isb_error *err)
{
    return (fflush(file) == 0 && !ferror(file)) || fail_errno(flags, err);
}

bool close_output(FILE *file, const options *flags, isb_error *err)
{
    bool flushed = flush_output(file, flags, err);
    return (file == stdout || fclose(file) == 0 || fail_errno(flags, err)) && flushed;
}
