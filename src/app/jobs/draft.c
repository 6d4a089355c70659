#include "app/jobs/draft.h"

#include "app/jobs/durable.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

typedef struct draft_name {
    char text[PATH_MAX + 16];
} draft_name;

static draft_name name_of(const journal *log, const char *ending)
{
    draft_name name;
    snprintf(name.text, sizeof name.text, "%s%s", log->path, ending);
    return name;
}

static bool exists(const journal *log, const char *ending)
{
    return access(name_of(log, ending).text, F_OK) == 0;
}

static bool move(const char *from, const char *to, isb_error *err)
{
    return (rename(from, to) == 0 && sync_folder_of(to)) || fail_on_file(to, err);
}

static bool remove_draft(const journal *log, const char *ending, isb_error *err)
{
    draft_name name = name_of(log, ending);
    return !exists(log, ending) || (unlink(name.text) == 0 && sync_folder_of(name.text)) ||
           fail_on_file(name.text, err);
}

bool recover_draft(const journal *log, isb_error *err)
{
    if (exists(log, ".next") && !exists(log, ".lines"))
        return move(name_of(log, ".next").text, log->path, err);
    return remove_draft(log, ".next", err) && remove_draft(log, ".lines", err) &&
           remove_draft(log, ".draft", err);
}

static bool copy_start(FILE *to, FILE *from, off_t n_bytes)
{
    char block[64 << 10];
    for (off_t at = 0; at < n_bytes;) {
        size_t n_wanted =
            n_bytes - at < (off_t)sizeof block ? (size_t)(n_bytes - at) : sizeof block;
        errno = EIO; /* for a file that has shrunk */
        ssize_t n_read = pread(fileno(from), block, n_wanted, at);
        if (n_read <= 0 || fwrite(block, 1, (size_t)n_read, to) != (size_t)n_read)
            return false;
        at += n_read;
    }
    return true;
}

/* Nobody may read the copy who cannot read the original. */
static bool start_copy(FILE **out, const char *path, FILE *original, off_t n_bytes, isb_error *err)
{
    int descriptor = open(path, O_WRONLY | O_CREAT | O_EXCL | O_APPEND | O_CLOEXEC, 0600);
    *out = descriptor < 0 ? NULL : fdopen(descriptor, "a");
    if (!*out && descriptor >= 0)
        close(descriptor);
    struct stat status;
    if (!*out || fstat(fileno(original), &status) != 0)
        return fail_on_file(path, err);
    bool has_its_group = fchown(descriptor, status.st_uid, status.st_gid) == 0 ||
                         fchown(descriptor, (uid_t)-1, status.st_gid) == 0;
    (void)fchmod(descriptor, status.st_mode & (has_its_group ? 0777 : 0707));
    return copy_start(*out, original, n_bytes) || fail_on_file(path, err);
}

bool draft_entries(draft *next, const journal *log, off_t n_bytes, isb_error *err)
{
    return start_copy(&next->entries, name_of(log, ".draft").text, log->file, n_bytes, err);
}

bool draft_lines(draft *next, const journal *log, FILE *lines, off_t n_bytes, isb_error *err)
{
    if (!start_copy(&next->lines, name_of(log, ".lines").text, lines, n_bytes, err))
        return false;
    (void)flock(fileno(next->lines), LOCK_EX | LOCK_NB);
    return true;
}

bool adopt_draft(draft *next, journal *log, output *out, isb_error *err)
{
    if (!sync_file(next->entries) || (next->lines && !sync_file(next->lines)))
        return fail_on_file(log->real_output_path, err);
    if (!move(name_of(log, ".draft").text, name_of(log, ".next").text, err) ||
        (next->lines && !move(name_of(log, ".lines").text, log->real_output_path, err)) ||
        !move(name_of(log, ".next").text, log->path, err))
        return false;
    close_journal(log);
    log->file = next->entries;
    if (next->lines) {
        (void)fclose(out->file);
        out->file = next->lines;
    }
    *next = (draft){0};
    return true;
}

void discard_draft(draft *next, const journal *log)
{
    if (!next->entries)
        return;
    isb_error left_for_the_next_run;
    (void)recover_draft(log, &left_for_the_next_run);
    (void)fclose(next->entries);
    if (next->lines)
        (void)fclose(next->lines);
    *next = (draft){0};
}
