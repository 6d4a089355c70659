#include "app/jobs/journal.h"

#include "app/base/terminal.h"
#include "app/jobs/durable.h"
#include "app/jobs/output.h"
#include "json/json.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#include <xxhash.h>

#define SIGNATURE "isobatch resume "
#define FIRST_LINE SIGNATURE "1\n"

enum {
    HASH_BYTES = 17, /* with the space after it */
    VERDICT_AT = 2 * HASH_BYTES,
    ENTRY_BYTES = VERDICT_AT + 2,
};

bool wants_journal(const job_options *flags)
{
    return is_named(flags->output) && flags->command != TOKENIZE && !writes_text(flags);
}

/* Beside the file itself, since the output may be a link such as /dev/stdout. */
void name_journal(journal *log, const job_options *flags)
{
    if (!realpath(flags->output, log->real_output_path))
        snprintf(log->real_output_path, sizeof log->real_output_path, "%s", flags->output);
    snprintf(log->path, sizeof log->path, "%s.resume", log->real_output_path);
}

/* Whether the file begins with `text`, or with as much of it as a power cut left. */
static bool begins_with(FILE *file, const char *text)
{
    char start[sizeof FIRST_LINE] = "";
    size_t n_read = fread(start, 1, strlen(text), file);
    size_t n_left = strlen(start);
    return !ferror(file) && memcmp(start, text, n_left) == 0 &&
           (n_left == n_read || look_past_zeros(file, (off_t)n_left) != OTHER_BYTES_FOLLOW);
}

bool check_journal(const job_options *flags, isb_error *err)
{
    if (!wants_journal(flags))
        return true;
    journal log;
    name_journal(&log, flags);
    FILE *file = fopen(log.path, "re");
    if (!file)
        return !flags->resume || !holds_bytes(flags->output) ||
               fail(err, "%s cannot be resumed: %s: %s" NOTHING_WAS_CHANGED, flags->output,
                    log.path, strerror(errno));
    bool is_ours = begins_with(file, SIGNATURE);
    (void)fclose(file);
    return is_ours || fail(err, "%s is in the way of this job's journal: move it", log.path);
}

bool write_origin(FILE *file, const json_t *origin)
{
    char *text = isb_json_write(origin, ISB_JSON_SPACED, NULL);
    if (!text)
        return false;
    fprintf(file, FIRST_LINE "%s\n", text);
    free(text);
    return true;
}

bool start_journal(journal *log, const job_options *flags, const json_t *origin, isb_error *err)
{
    /* A job whose output was moved or deleted may still be writing to the old one. */
    (void)unlink(log->path);
    log->file = fopen(log->path, "we");
    if (!log->file && flags->resume)
        return fail_on_file(log->path, err);
    if (!log->file) {
        report("%s: %s: this job cannot be resumed", log->path, strerror(errno));
        return true;
    }
    if (!write_origin(log->file, origin))
        return fail_memory(err);
    return (sync_file(log->file) && sync_folder_of(log->path)) || fail_on_file(log->path, err);
}

static bool parse_origin(const journal *log, isb_string text, json_t **origin, isb_error *err)
{
    if (isb_json_load(text, (isb_json_rules){.from_user = true}, origin, err) == ISB_NO_MEMORY)
        return false;
    return json_is_string(isb_json_member(*origin, "date")) ||
           fail(err, "%s is damaged" NOTHING_WAS_CHANGED, log->path);
}

bool reopen_journal(journal *log, json_t **origin, isb_error *err)
{
    *origin = NULL;
    log->file = fopen(log->path, "r+e");
    if (!log->file)
        return fail_on_file(log->path, err);
    if (!begins_with(log->file, FIRST_LINE))
        return fail(err, "%s is damaged, or from a newer isobatch" NOTHING_WAS_CHANGED, log->path);
    char *line = NULL;
    size_t capacity = 0;
    ssize_t n_read = getline(&line, &capacity, log->file);
    bool is_whole = n_read > 0 && strlen(line) == (size_t)n_read && line[n_read - 1] == '\n';
    bool ok = is_whole ? parse_origin(log, (isb_string){line, (size_t)n_read}, origin, err)
                       : n_read > 0 || feof(log->file) || fail_on_file(log->path, err);
    free(line);
    return ok;
}

void close_journal(journal *log)
{
    if (log->file)
        (void)fclose(log->file);
    log->file = NULL;
}

static void format_entry(char text[ENTRY_BYTES + 1], journal_entry entry)
{
    snprintf(text, ENTRY_BYTES + 1, "%016" PRIx64 " %016" PRIx64 " %c\n", entry.request_hash,
             entry.line_hash, (char)entry.verdict);
}

journal_entry read_entry(journal *log)
{
    char stored[ENTRY_BYTES + 1] = "";
    char expected[ENTRY_BYTES + 1];
    bool is_whole = fread(stored, 1, ENTRY_BYTES, log->file) == ENTRY_BYTES;
    journal_entry entry = {strtoull(stored, NULL, 16), strtoull(stored + HASH_BYTES, NULL, 16),
                           (verdict)stored[VERDICT_AT]};
    format_entry(expected, entry);
    return is_whole && memcmp(stored, expected, ENTRY_BYTES) == 0 ? entry : (journal_entry){0};
}

void write_entry(FILE *file, journal_entry entry)
{
    char text[ENTRY_BYTES + 1];
    format_entry(text, entry);
    if (!ferror(file))
        fputs(text, file);
}

uint64_t hash_line(isb_string line)
{
    return XXH3_64bits(line.text, line.n_bytes);
}
