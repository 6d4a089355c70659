#include "app/jobs/output.h"

#include "app/base/terminal.h"
#include "app/jobs/durable.h"

#include <errno.h>
#include <limits.h>
#include <string.h>
#include <sys/file.h>
#include <unistd.h>

static const double look_seconds = 0.1;
static const double least_sync_seconds = 1;
static const double work_per_sync = 100; /* in the time that the last sync took */

bool is_named(const char *path)
{
    return path && strcmp(path, "-") != 0;
}

static const char *name_of(const job_options *flags)
{
    return is_named(flags->output) ? flags->output : "standard output";
}

bool holds_bytes(const char *path)
{
    struct stat status;
    return stat(path, &status) == 0 && S_ISREG(status.st_mode) && status.st_size > 0;
}

bool fail_on_file(const char *path, isb_error *err)
{
    return fail(err, "%s: %s", path, strerror(errno));
}

static bool fail_errno(const job_options *flags, isb_error *err)
{
    return fail_on_file(name_of(flags), err);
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

bool check_output(const job_options *flags, isb_error *err)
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

bool measure_output(output *out, isb_error *err)
{
    if (fstat(fileno(out->file), &out->measured) != 0)
        return fail_errno(out->flags, err);
    out->n_bytes = out->measured.st_size;
    return true;
}

static bool fail_changed(const output *out, const char *how, isb_error *err)
{
    return fail(err, "%s was %s while the job ran, so it does not hold all the answers",
                name_of(out->flags), how);
}

static bool look_at_output(const output *out, struct stat *now, isb_error *err)
{
    const struct stat *before = &out->measured;
    if (!out->is_own_file)
        return !S_ISREG(before->st_mode) || before->st_nlink == 0 ||
               fstat(fileno(out->file), now) != 0 || now->st_nlink > 0 ||
               fail_changed(out, "deleted or replaced", err);
    if (stat(out->flags->output, now) != 0)
        return errno == ENOENT ? fail_changed(out, "moved or deleted", err)
                               : fail_errno(out->flags, err);
    if (now->st_dev != before->st_dev || now->st_ino != before->st_ino)
        return fail_changed(out, "replaced", err);
    return now->st_size == out->n_bytes || fail_changed(out, "changed by another program", err);
}

bool is_output_untouched(output *out, isb_error *err)
{
    struct stat now = out->measured;
    return look_at_output(out, &now, err) &&
           (memcmp(&now.st_mtim, &out->measured.st_mtim, sizeof now.st_mtim) == 0 ||
            fail_changed(out, "changed by another program", err));
}

bool watch_output(output *out, isb_error *err)
{
    double time = seconds_now();
    if (time < out->next_look_time)
        return true;
    out->next_look_time = time + look_seconds;
    struct stat now;
    return flush_output(out->file, out->flags, err) && look_at_output(out, &now, err);
}

/* A file system that has no locks is no reason to fail. */
static bool claim(output *out, isb_error *err)
{
    const job_options *flags = out->flags;
    if (!S_ISREG(out->measured.st_mode))
        return !flags->resume || fail(err, "%s: --resume needs a regular file", flags->output);
    if (flock(fileno(out->file), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK)
        return fail(err, "%s is being written by another job", flags->output);
    out->is_own_file = true;
    return check_output(flags, err) && measure_output(out, err) && watch_output(out, err);
}

bool open_output(output *out, const job_options *flags, isb_error *err)
{
    *out = (output){.flags = flags,
                    .file = is_named(flags->output) ? fopen(flags->output, "ae") : stdout,
                    .next_sync_time = seconds_now() + least_sync_seconds,
                    .is_synced = true};
    if (!out->file)
        return fail_errno(flags, err);
    return measure_output(out, err) && (out->file == stdout || claim(out, err));
}

/* Synced, so that a power cut cannot leave the old lines beside a new journal. */
bool empty_output(output *out, isb_error *err)
{
    if (!out->is_own_file || out->n_bytes == 0)
        return true;
    if (ftruncate(fileno(out->file), 0) != 0 || !sync_file(out->file))
        return fail_errno(out->flags, err);
    return measure_output(out, err);
}

void write_output(output *out, const char *bytes, size_t n_bytes)
{
    if (n_bytes == 0 || ferror(out->file))
        return;
    out->n_bytes += (off_t)fwrite(bytes, 1, n_bytes, out->file);
    out->is_synced = false;
}

bool flush_output(FILE *file, const job_options *flags, isb_error *err)
{
    return (fflush(file) == 0 && !ferror(file)) || fail_errno(flags, err);
}

static bool sync_output(output *out, FILE *journal_file, isb_error *err)
{
    if (!out->is_own_file || out->is_synced)
        return true;
    out->is_synced = true;
    if (journal_file && !sync_file(journal_file))
        return fail(err, "the journal of %s: %s", name_of(out->flags), strerror(errno));
    return sync_file(out->file) || fail_errno(out->flags, err);
}

bool sync_output_if_due(output *out, FILE *journal_file, isb_error *err)
{
    double start = seconds_now();
    if (out->is_synced || start < out->next_sync_time)
        return true;
    bool ok = sync_output(out, journal_file, err);
    double end = seconds_now();
    double pause = work_per_sync * (end - start);
    out->next_sync_time = end + (pause > least_sync_seconds ? pause : least_sync_seconds);
    return ok;
}

bool close_output(output *out, FILE *journal_file, isb_error *err)
{
    if (!out->file)
        return true;
    struct stat now;
    bool ok = flush_output(out->file, out->flags, err) && sync_output(out, journal_file, err) &&
              look_at_output(out, &now, err);
    /* Starting a journal has synced the folder already. */
    if (ok && out->is_own_file && !journal_file && !sync_folder_of(out->flags->output))
        ok = fail_errno(out->flags, err);
    if (out->file != stdout && fclose(out->file) != 0 && ok)
        ok = fail_errno(out->flags, err);
    return ok;
}
