#include "journal.h"

#include "../common/terminal.h"
#include "../common/values.h"
#include "output.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>
#include <xxhash.h>

#define SIGNATURE "isobatch resume "
#define FIRST_LINE SIGNATURE "1\n"
#define ADVICE ". Nothing was changed: name another --output, or start again with --overwrite"

enum {
    HASH_BYTES = 17, /* with the space after it */
    VERDICT_AT = 2 * HASH_BYTES,
    ENTRY_BYTES = VERDICT_AT + 2,
};

static bool fail_errno(const char *path, isb_error *err)
{
    return fail(err, "%s: %s", path, strerror(errno));
}

static bool is_wanted(const options *flags)
{
    return is_named(flags->output) && flags->command != TOKENIZE && !writes_text(flags);
}

static bool holds_lines(const char *path)
{
    struct stat status;
    return stat(path, &status) == 0 && S_ISREG(status.st_mode) && status.st_size > 0;
}

/* Beside the file itself, since the output may be a link such as /dev/stdout. */
static void name_journal(journal *log, const options *flags)
{
    char real[PATH_MAX];
    log->output_path = flags->output;
    snprintf(log->path, sizeof log->path, "%s.resume",
             realpath(flags->output, real) ? real : flags->output);
}

bool check_journal(const options *flags, isb_error *err)
{
    if (!is_wanted(flags))
        return true;
    journal log;
    name_journal(&log, flags);
    FILE *file = fopen(log.path, "re");
    if (!file)
        return !flags->resume || !holds_lines(flags->output) ||
               fail(err, "%s cannot be resumed: %s: %s" ADVICE, flags->output, log.path,
                    strerror(errno));
    char start[sizeof SIGNATURE - 1];
    bool is_ours = memcmp(start, SIGNATURE, fread(start, 1, sizeof start, file)) == 0;
    (void)fclose(file);
    return is_ours || fail(err, "%s is in the way of this job's journal: move it", log.path);
}

static bool start_journal(journal *log, const options *flags, const json_t *origin, isb_error *err)
{
    /* A job whose output was moved or deleted may still be writing to the old one. */
    (void)unlink(log->path);
    log->file = fopen(log->path, "we");
    if (!log->file && flags->resume)
        return fail_errno(log->path, err);
    if (!log->file) {
        report("%s: %s: this job cannot be resumed", log->path, strerror(errno));
        return true;
    }
    char *text = json_dumps(origin, 0);
    if (!text)
        return fail_memory(err);
    fprintf(log->file, FIRST_LINE "%s\n", text);
    free(text);
    return flush_journal(log, err);
}

/* NULL on failure. */
static json_t *read_origin(journal *log, isb_error *err)
{
    if (getline(&log->line, &log->line_capacity, log->file) < 0 ||
        strcmp(log->line, FIRST_LINE) != 0) {
        set_failure(err, "%s is damaged, or from a newer isobatch" ADVICE, log->path);
        return NULL;
    }
    json_t *origin = getline(&log->line, &log->line_capacity, log->file) > 0
                         ? json_loads(log->line, JSON_ALLOW_NUL, NULL)
                         : NULL;
    if (json_is_string(member(origin, "date")))
        return origin;
    json_decref(origin);
    set_failure(err, "%s is damaged" ADVICE, log->path);
    return NULL;
}

static bool start_replay(journal *log, const options *flags, json_t *origin, loaded_model *loaded,
                         isb_error *err)
{
    log->file = fopen(log->path, "r+e");
    if (!log->file)
        return fail_errno(log->path, err);
    log->output = fopen(flags->output, "r+e");
    if (!log->output)
        return fail_errno(flags->output, err);
    json_t *earlier = read_origin(log, err);
    if (!earlier)
        return false;
    json_t *date = member(earlier, "date");
    snprintf(loaded->date, sizeof loaded->date, "%s", json_string_value(date));
    log->is_replaying =
        (flags->date || json_object_set(origin, "date", date) == 0 || fail_memory(err)) &&
        (is_same_origin(earlier, origin, err) ||
         fail(err, "%s %s" ADVICE, flags->output, err->message));
    json_decref(earlier);
    return log->is_replaying;
}

bool open_journal(journal *log, const options *flags, FILE *output, const input *source,
                  loaded_model *loaded, isb_error *err)
{
    if (!is_wanted(flags) || !is_regular(output))
        return true;
    /* Again, since a link to a file that was not there yet has only now given it its name. */
    if (!check_journal(flags, err))
        return false;
    name_journal(log, flags);
    json_t *origin = describe_origin(flags, source, loaded, err);
    bool ok = origin && (holds_lines(flags->output) ? start_replay(log, flags, origin, loaded, err)
                                                    : start_journal(log, flags, origin, err));
    json_decref(origin);
    return ok;
}

void close_journal(journal *log)
{
    if (log->file)
        (void)fclose(log->file);
    if (log->output)
        (void)fclose(log->output);
    free(log->line);
}

static void format_entry(char text[ENTRY_BYTES + 1], journal_entry entry, isb_string line)
{
    snprintf(text, ENTRY_BYTES + 1, "%016" PRIx64 " %016" PRIx64 " %c\n", entry.request_hash,
             (uint64_t)XXH3_64bits(line.text, line.n_bytes), (char)entry.verdict);
}

/* Drops the last `n_bytes` that were read, and all that follows. */
static bool cut_back(FILE *file, size_t n_bytes, const char *path, isb_error *err)
{
    off_t end = ftello(file) - (off_t)n_bytes;
    return (ftruncate(fileno(file), end) == 0 && fseeko(file, end, SEEK_SET) == 0) ||
           fail_errno(path, err);
}

static bool read_seed(isb_string line, int64_t *seed, isb_error *err)
{
    json_t *result = json_loadb(line.text, line.n_bytes, JSON_ALLOW_NUL, NULL);
    if (!result)
        return fail_memory(err);
    *seed = json_integer_value(member(result, "seed"));
    json_decref(result);
    return true;
}

/* A pipe that broke inside a request leaves a good output with one bad line at its end. */
static bool fail_request(const journal *log, const char *place, isb_error *err)
{
    set_failure(err, "%s was made from other input or another tokenizer: %s differs",
                log->output_path, place);
    if (log->n_kept == 0)
        return fail(err, "%s" ADVICE, err->message);
    return fail(err,
                "%s. Nothing was changed: name another --output, or keep only its lines before "
                "line %" PRIu64 ", and resume again",
                err->message, log->n_kept + 1);
}

bool replay_line(journal *log, const char *place, journal_entry *entry, int64_t *seed,
                 isb_error *err)
{
    char stored[ENTRY_BYTES] = "";
    size_t n_stored = fread(stored, 1, sizeof stored, log->file);
    ssize_t n_read = getline(&log->line, &log->line_capacity, log->output);
    if (ferror(log->file) || (n_read < 0 && !feof(log->output)) || ferror(log->output))
        return fail_errno(ferror(log->file) ? log->path : log->output_path, err);
    size_t n_bytes = n_read > 0 ? (size_t)n_read : 0;
    bool is_whole = n_bytes > 0 && log->line[n_bytes - 1] == '\n';
    isb_string line = {log->line, n_bytes - is_whole};

    char expected[ENTRY_BYTES + 1];
    format_entry(expected, (journal_entry){entry->request_hash, stored[VERDICT_AT]}, line);
    if (n_bytes > 0 && n_stored == ENTRY_BYTES && memcmp(stored, expected, HASH_BYTES) != 0)
        return fail_request(log, place, err);
    if ((n_bytes > 0 && n_stored < ENTRY_BYTES) ||
        (is_whole && memcmp(stored, expected, ENTRY_BYTES) != 0))
        return fail(err,
                    "%s: line %" PRIu64 " is not as the job wrote it. Nothing was changed: keep "
                    "only the lines before it, and resume again",
                    log->output_path, log->n_kept + 1);
    if (!is_whole) {
        log->is_replaying = false;
        return cut_back(log->output, n_bytes, log->output_path, err) &&
               cut_back(log->file, n_stored, log->path, err);
    }
    log->n_kept++;
    entry->verdict = (verdict)stored[VERDICT_AT];
    return !seed || entry->verdict != ANSWERED || read_seed(line, seed, err);
}

bool finish_replay(journal *log, isb_error *err)
{
    return !log->is_replaying || fgetc(log->output) == EOF ||
           fail(err, "%s has more than the %" PRIu64 " lines that answer this input" ADVICE,
                log->output_path, log->n_kept);
}

void record_line(journal *log, journal_entry entry, isb_string line)
{
    char text[ENTRY_BYTES + 1];
    format_entry(text, entry, line);
    if (!ferror(log->file))
        fputs(text, log->file);
}

bool flush_journal(journal *log, isb_error *err)
{
    return (fflush(log->file) == 0 && !ferror(log->file)) || fail_errno(log->path, err);
}
