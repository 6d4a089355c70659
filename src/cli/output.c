#include "output.h"

#include <errno.h>
#include <limits.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

bool is_named(const char *path)
{
    return path && strcmp(path, "-") != 0;
}

static const char *name_of(const options *flags)
{
    return is_named(flags->output) ? flags->output : "standard output";
}

static bool fail_errno(const options *flags, isb_error *err)
{
    return fail(err, "%s: %s", name_of(flags), strerror(errno));
}

/* Whether the path, or without one the stream, is a regular file. */
static bool find_file(const char *path, int stream, struct stat *status)
{
    return (is_named(path) ? stat(path, status) : fstat(stream, status)) == 0 &&
           S_ISREG(status->st_mode);
}

/* Creates nothing, so that a job that fails to start leaves no file. Sets errno. */
static bool may_write(const char *path)
{
    struct stat status;
    if (stat(path, &status) == 0) {
        errno = EISDIR;
        return !S_ISDIR(status.st_mode) && eaccess(path, W_OK) == 0;
    }
    if (errno != ENOENT || !*path)
        return false;
    /* Only opening a link to a new file tells. */
    if (lstat(path, &status) == 0)
        return true;
    const char *slash = strrchr(path, '/');
    char folder[PATH_MAX + 1];
    snprintf(folder, sizeof folder, "%.*s.", slash ? (int)(slash - path) + 1 : 0, path);
    return eaccess(folder, W_OK) == 0;
}

bool check_output(const options *flags, isb_error *err)
{
    struct stat target;
    struct stat source;
    if (is_named(flags->output) && !may_write(flags->output))
        return fail_errno(flags, err);
    if (!find_file(flags->output, STDOUT_FILENO, &target))
        return true;
    if (flags->input && find_file(flags->input, STDIN_FILENO, &source) &&
        source.st_dev == target.st_dev && source.st_ino == target.st_ino)
        return fail(err, "%s is both the input and the output", name_of(flags));
    return !is_named(flags->output) || flags->overwrite || flags->resume || target.st_size == 0 ||
           fail(err, "%s exists: add --overwrite to replace it%s", flags->output,
                flags->command == TOKENIZE || writes_text(flags) ? ""
                                                                 : ", or --resume to carry on");
}

bool is_regular(FILE *file)
{
    struct stat status;
    return fstat(fileno(file), &status) == 0 && S_ISREG(status.st_mode);
}

/* A file system that has no locks is no reason to fail. */
static bool claim(FILE *file, const options *flags, isb_error *err)
{
    if (!is_regular(file))
        return !flags->resume || fail(err, "%s: --resume needs a regular file", flags->output);
    if (flock(fileno(file), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK)
        return fail(err, "%s is being written by another job", flags->output);
    return check_output(flags, err) &&
           (flags->resume || ftruncate(fileno(file), 0) == 0 || fail_errno(flags, err));
}

FILE *open_output(const options *flags, isb_error *err)
{
    if (!is_named(flags->output))
        return stdout;
    FILE *file = fopen(flags->output, "ae");
    if (!file) {
        fail_errno(flags, err);
    } else if (!claim(file, flags, err)) {
        (void)fclose(file);
        return NULL;
    }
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
