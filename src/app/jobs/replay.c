#include "app/jobs/replay.h"

#include "app/base/terminal.h"
#include "app/jobs/durable.h"
#include "app/jobs/openai_output.h"
#include "json/json.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define LINE_START "{\"id\": "

static const char *output_name(const replay *past)
{
    return past->out->flags->output;
}

static bool take_date(json_t *origin, isb_string date, loaded_model *loaded, isb_error *err)
{
    if (loaded->requests.date != loaded->date) /* --date was given */
        return true;
    snprintf(loaded->date, sizeof loaded->date, "%.*s", (int)date.n_bytes, date.text);
    return json_object_set_new(origin, "date", json_string(loaded->date)) == 0 || fail_memory(err);
}

static bool compare_origins(replay *past, json_t *earlier, json_t *origin, loaded_model *loaded,
                            isb_error *err)
{
    const char *date = json_string_value(isb_json_member(earlier, "date"));
    past->has_origin = past->has_entries = true;
    past->has_same_input = isb_json_member(earlier, "input") && isb_json_member(origin, "input");
    past->has_older_reading = has_older_reading(earlier);
    json_t *vocabulary = isb_json_member(earlier, "vocabulary");
    past->was_read_otherwise =
        vocabulary && !json_equal(vocabulary, isb_json_member(origin, "vocabulary"));
    past->entries_end = ftello(past->log->file);
    return take_date(origin, isb_string_of(date), loaded, err) &&
           (is_same_origin(earlier, origin, err) ||
            fail(err, "%s %s" NOTHING_WAS_CHANGED, output_name(past), err->message));
}

/* The output's next line, or its next row if it is a table; as getline. */
static ssize_t get_record(replay *past)
{
    ssize_t n_read = getline(&past->line, &past->line_capacity, past->lines);
    past->scan = (row_scan){0};
    if (n_read <= 0 || !past->out->table)
        return n_read;
    scan_row(past->out->table, &past->scan, isb_string_of(past->line));
    char *more = NULL;
    size_t capacity = 0;
    for (bool goes_on = strlen(past->line) == (size_t)n_read;
         goes_on && past->scan.is_in_quotes && !past->scan.is_damaged;) {
        ssize_t n_more = getline(&more, &capacity, past->lines);
        char *longer = n_more > 0 ? realloc(past->line, (size_t)(n_read + n_more) + 1) : NULL;
        if (!longer) {
            n_read = n_more < 0 && feof(past->lines) ? n_read : -1;
            break;
        }
        past->line = longer;
        memcpy(longer + n_read, more, (size_t)n_more + 1);
        n_read += n_more;
        past->line_capacity = (size_t)n_read + 1;
        scan_row(past->out->table, &past->scan, isb_string_of(more));
        goes_on = strlen(more) == (size_t)n_more;
    }
    free(more);
    return n_read;
}

/* The text of the seed or the date, without quotes; or {NULL, 0}. */
static isb_string find_plain(const replay *past, isb_string line, const char *key)
{
    if (past->out->table)
        return plain_cell(past->out->table, line, key);
    if (past->out->flags->output_format == OPENAI_FILE)
        line = find_openai_body(line);
    isb_string value = line.text ? isb_json_member_text(line, key) : line;
    return value.text && *value.text == '"' ? (isb_string){value.text + 1, value.n_bytes - 2}
                                            : value;
}

/* Only the results can now say which date the job had. */
static bool restore_origin(replay *past, json_t *origin, loaded_model *loaded, isb_error *err)
{
    isb_string date = {0};
    for (ssize_t n_read = 0; !date.text && (n_read = get_record(past)) > 0;)
        date = find_plain(past, (isb_string){past->line, (size_t)n_read}, "date");
    if (fseeko(past->lines, past->lines_end, SEEK_SET) != 0)
        return fail_on_file(output_name(past), err);
    if (date.n_bytes == strlen("YYYY-MM-DD") && !take_date(origin, date, loaded, err))
        return false;
    return draft_entries(&past->next, past->log, 0, err) &&
           (write_origin(past->next.entries, origin) || fail_memory(err));
}

/* Passes a table's header. The first row follows it only if all of it is there. */
static bool read_table_header(replay *past, bool *is_whole, isb_error *err)
{
    const char *header = past->out->table ? past->out->table->header : "";
    int byte = 0;
    while (header[past->lines_end] &&
           (byte = fgetc(past->lines)) == (unsigned char)header[past->lines_end])
        past->lines_end++;
    *is_whole = !header[past->lines_end];
    return *is_whole || (byte == EOF && !ferror(past->lines)) ||
           (byte == 0 && look_past_zeros(past->lines, past->lines_end) != OTHER_BYTES_FOLLOW) ||
           fail(err, "%s does not begin with this job's header" NOTHING_WAS_CHANGED,
                output_name(past));
}

/* Leaves `past` inactive if the output holds nothing but the start of a header. */
static bool start_replay(replay *past, json_t *origin, loaded_model *loaded, isb_error *err)
{
    past->lines = fopen(output_name(past), "re");
    if (!past->lines)
        return fail_on_file(output_name(past), err);
    bool has_header = false;
    if (!read_table_header(past, &has_header, err))
        return false;
    if (!has_header)
        return true;
    json_t *earlier = NULL;
    past->is_active = reopen_journal(past->log, &earlier, err) &&
                      (earlier ? compare_origins(past, earlier, origin, loaded, err)
                               : restore_origin(past, origin, loaded, err));
    json_decref(earlier);
    return past->is_active;
}

bool open_job_files(replay *past, journal *log, output *out, const input *source,
                    loaded_model *loaded, isb_error *err)
{
    const job_options *flags = out->flags;
    past->log = log;
    past->out = out;
    if (!wants_journal(flags) || !out->is_own_file)
        return empty_output(out, err);
    /* Again, since a link to a file that was not there yet has only now given it its name. */
    if (!check_journal(flags, err))
        return false;
    name_journal(log, flags);
    json_t *origin = describe_origin(flags, source, loaded, err);
    bool ok =
        origin && recover_draft(log, err) &&
        (!flags->resume || out->n_bytes == 0 || start_replay(past, origin, loaded, err)) &&
        (past->is_active || (empty_output(out, err) && start_journal(log, flags, origin, err)));
    json_decref(origin);
    return ok;
}

void close_replay(replay *past)
{
    discard_draft(&past->next, past->log);
    if (past->lines)
        (void)fclose(past->lines);
    free(past->line);
    *past = (replay){0};
}

static bool fail_edited(const replay *past, isb_error *err)
{
    return fail(err,
                "%s: line %" PRIu64 " is not as the job wrote it. Nothing was changed: keep "
                "only the lines before it, and resume again",
                output_name(past), past->n_recalled + 1);
}

/* A pipe that broke inside a request leaves a good output with one bad line at its end. */
static bool fail_request(const replay *past, const char *place, isb_error *err)
{
    set_failure(err, "%s was made from other input or another tokenizer: %s differs",
                output_name(past), place);
    if (past->n_recalled == 0)
        return fail(err, "%s" NOTHING_WAS_CHANGED, err->message);
    return fail(err,
                "%s. Nothing was changed: name another --output, or keep only its lines before "
                "line %" PRIu64 ", and resume again",
                err->message, past->n_recalled + 1);
}

static bool is_whole_object(isb_string text)
{
    json_t *value = NULL;
    isb_error cause;
    bool is_whole =
        text.n_bytes > 0 && text.text[text.n_bytes - 1] == '}' &&
        (isb_json_member_text(text, "fingerprint").text ||
         isb_json_load(text, (isb_json_rules){.from_user = true}, &value, &cause) == ISB_OK);
    json_decref(value);
    return is_whole;
}

/* `text` ends at a zero or at the end of the file. Unless it lacks only its newline, it must be
 * what a job that died could have left. */
static bool read_last_line(replay *past, isb_string text, bool has_zeros, isb_string *line,
                           isb_error *err)
{
    after_zeros after = has_zeros
                            ? look_past_zeros(past->lines, past->lines_end + (off_t)text.n_bytes)
                            : NOTHING_FOLLOWS;
    bool is_known = past->has_origin || past->n_recalled > 0;
    if (after == OTHER_BYTES_FOLLOW || (after == A_BLOCK_FOLLOWS && !is_known))
        return fail_edited(past, err);
    if (past->out->table)
        return true;
    past->lacks_newline = is_whole_object(text);
    if (past->lacks_newline)
        *line = text;
    size_t n_compared = text.n_bytes < strlen(LINE_START) ? text.n_bytes : strlen(LINE_START);
    return past->lacks_newline || memcmp(text.text, LINE_START, n_compared) == 0 ||
           fail_edited(past, err);
}

/* `line->text` stays NULL if no whole line is left. */
static bool read_line(replay *past, isb_string *line, isb_error *err)
{
    if (past->lacks_newline)
        return true;
    ssize_t n_read = get_record(past);
    if (ferror(past->lines) || (n_read < 0 && !feof(past->lines)))
        return fail_on_file(output_name(past), err);
    if (n_read <= 0)
        return true;
    isb_string text = isb_string_of(past->line);
    bool has_zeros = text.n_bytes < (size_t)n_read;
    if (past->scan.is_damaged)
        return fail_edited(past, err);
    if (has_zeros || text.text[n_read - 1] != '\n' || past->scan.is_in_quotes)
        return read_last_line(past, text, has_zeros, line, err);
    *line = (isb_string){text.text, text.n_bytes - 1};
    return true;
}

static bool answers(replay *past, journal_entry entry, request_hashes asked)
{
    /* A request that could not be held has no hash to compare. */
    if (entry.request_hash == asked.as_encoded || entry.verdict == REFUSED_FOR_MEMORY)
        return true;
    bool is_same_request = past->has_same_input || entry.request_hash == asked.as_given;
    if (is_same_request && entry.verdict == REFUSED)
        return true;
    past->was_read_otherwise = true;
    return is_same_request && past->has_older_reading;
}

static bool ends_with(isb_string text, const char *end)
{
    size_t n_bytes = strlen(end);
    return text.n_bytes >= n_bytes && memcmp(text.text + text.n_bytes - n_bytes, end, n_bytes) == 0;
}

/* The first release's journal does not say why a line failed. Its message does. */
static verdict with_cause(verdict given, isb_string line)
{
    if (!ends_with(line, ": raise cache_tokens\"}") && !ends_with(line, ": out of memory\"}"))
        return given;
    if (given == REFUSED)
        return REFUSED_FOR_MEMORY;
    return given == FAILED ? FAILED_FOR_MEMORY : given;
}

static line_fate fate_of(verdict given)
{
    if (given == NOT_WRITTEN)
        return COMPARE;
    return given == FAILED_FOR_MEMORY || given == REFUSED_FOR_MEMORY ? REPLACE : KEEP;
}

static bool start_drafts(replay *past, line_fate fate, isb_error *err)
{
    draft *next = &past->next;
    if (fate != KEEP && !next->entries && !draft_entries(next, past->log, past->entries_end, err))
        return false;
    return fate != REPLACE || next->lines ||
           draft_lines(next, past->log, past->lines, past->lines_end, err);
}

bool recall_line(replay *past, const char *place, request_hashes asked, earlier_line *out,
                 isb_error *err)
{
    *out = (earlier_line){.fate = NO_LINE};
    if (!read_line(past, &out->text, err))
        return false;
    past->is_spent = !out->text.text;
    if (past->is_spent)
        return true;
    if (past->has_entries)
        out->entry = read_entry(past->log);
    if (ferror(past->log->file))
        return fail_on_file(past->log->path, err);
    if (past->has_older_reading)
        out->entry.verdict = with_cause(out->entry.verdict, out->text);
    out->fate = fate_of(out->entry.verdict);
    past->has_entries = out->fate != COMPARE;
    if (out->fate == COMPARE)
        out->entry.line_hash = hash_line(out->text);
    else if (!answers(past, out->entry, asked))
        return fail_request(past, place, err);
    else if (out->entry.line_hash != hash_line(out->text))
        return fail_edited(past, err);
    if (!start_drafts(past, out->fate, err))
        return false;

    past->lines_end += (off_t)out->text.n_bytes + !past->lacks_newline;
    past->n_recalled++;
    past->n_replaced += out->fate == REPLACE;
    if (!wants_lines_back(past)) {
        past->entries_end = ftello(past->log->file);
        past->n_passed++;
    }
    return true;
}

int64_t seed_of(const replay *past, const earlier_line *line)
{
    isb_string seed = find_plain(past, line->text, "seed");
    return seed.text ? strtoll(seed.text, NULL, 10) : -1;
}

bool wants_lines_back(const replay *past)
{
    return past->next.entries != NULL;
}

bool pass_line(replay *past, const earlier_line *earlier, journal_entry entry, isb_string line,
               isb_error *err)
{
    past->n_passed += earlier->fate != NO_LINE;
    if (earlier->fate == COMPARE && earlier->entry.line_hash != entry.line_hash)
        return fail(err,
                    "%s: line %" PRIu64 " is missing from the journal, and is not what this job "
                    "gives. Nothing was changed: resume with the input and flags that made it, or "
                    "keep only the lines before it",
                    output_name(past), past->n_passed);
    draft *next = &past->next;
    write_entry(next->entries, entry);
    if (next->lines) {
        fwrite(line.text, 1, line.n_bytes, next->lines);
        fputc('\n', next->lines);
    }
    return (!ferror(next->entries) && !(next->lines && ferror(next->lines))) ||
           fail_on_file(output_name(past), err);
}

/* The disk must forget what was cut, or a later power cut could set it beside new lines. */
static bool cut(FILE *file, off_t n_bytes)
{
    return ftruncate(fileno(file), n_bytes) == 0 && fseeko(file, n_bytes, SEEK_SET) == 0 &&
           sync_file(file);
}

static bool mend_output(replay *past, isb_error *err)
{
    FILE *file = past->out->file;
    return ((past->lines_end == past->out->n_bytes || cut(file, past->lines_end)) &&
            (!past->lacks_newline || (fputc('\n', file) != EOF && sync_file(file)))) ||
           fail_on_file(output_name(past), err);
}

bool finish_replay(replay *past, isb_error *err)
{
    if (!past->is_active)
        return true;
    if (!past->is_spent && look_past_zeros(past->lines, past->lines_end) != NOTHING_FOLLOWS)
        return fail(err,
                    "%s has more than the %" PRIu64
                    " lines that answer this input" NOTHING_WAS_CHANGED,
                    output_name(past), past->n_recalled);
    if (!is_output_untouched(past->out, err) || (!past->next.lines && !mend_output(past, err)))
        return false;
    if (past->lines_end < past->out->n_bytes)
        report("%s: dropped the %jd bytes after line %" PRIu64 ", which were not written whole",
               output_name(past), (intmax_t)(past->out->n_bytes - past->lines_end),
               past->n_recalled);
    bool ok = wants_lines_back(past)
                  ? adopt_draft(&past->next, past->log, past->out, err)
                  : cut(past->log->file, past->entries_end) || fail_on_file(past->log->path, err);
    if (ok && past->was_read_otherwise)
        report("%s: an earlier isobatch made some of its first %" PRIu64
               " lines from other prompts, or with another tokenizer. They are kept as they are",
               output_name(past), past->n_recalled);
    if (ok && past->n_replaced)
        report("%s: lines that had failed for lack of memory and were tried again: %" PRIu64,
               output_name(past), past->n_replaced);
    ok = ok && measure_output(past->out, err);
    close_replay(past);
    return ok;
}
