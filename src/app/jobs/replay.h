/* Going through an earlier run's output, line by line, beside the requests.
 *
 * A line that the journal vouches for is kept. One that the journal lost is computed again, and
 * must come out the same. One that failed for lack of memory is replaced. Neither file changes
 * until every line has passed. */
#ifndef ISB_APP_JOBS_REPLAY_H
#define ISB_APP_JOBS_REPLAY_H

#include "app/jobs/draft.h"
#include "app/jobs/origin.h"

typedef enum line_fate {
    NO_LINE,
    KEEP,
    COMPARE,
    REPLACE,
} line_fate;

typedef struct earlier_line {
    line_fate fate;
    isb_string text;     /* without its newline; it lasts until the next is recalled */
    journal_entry entry; /* for COMPARE, only the line's hash */
} earlier_line;

/* Starts zeroed. */
typedef struct replay {
    bool is_active;
    bool is_spent; /* no line is left to recall */
    journal *log;
    output *out;
    bool has_origin, has_entries, has_same_input, has_older_reading;
    bool was_read_otherwise; /* some line was, and is kept all the same */
    FILE *lines;
    char *line;
    size_t line_capacity;
    row_scan scan; /* of `line`, in a table */
    bool lacks_newline;
    off_t lines_end, entries_end; /* of what has been recalled */
    uint64_t n_recalled, n_passed, n_replaced;
    draft next;
} replay;

/* Starts a journal for an empty output. Otherwise it compares the earlier run with this job, which
 * takes that run's date, and makes `past` active. Close `past` whether or not this succeeds. */
bool open_job_files(replay *past, journal *log, output *out, const input *source,
                    loaded_model *loaded, isb_error *err);
void close_replay(replay *past);

/* The next line, which must answer the request at `place`. */
bool recall_line(replay *past, const char *place, request_hashes asked, earlier_line *out,
                 isb_error *err);

/* Negative if the line reports none. */
int64_t seed_of(const replay *past, const earlier_line *line);

/* From the first line that is not kept, every line must be given back to pass_line, in order. */
bool wants_lines_back(const replay *past);
bool pass_line(replay *past, const earlier_line *earlier, journal_entry entry, isb_string line,
               isb_error *err);

/* For when all that was recalled has passed: readies both files for new lines. If the input ended
 * before the output did, it fails. */
bool finish_replay(replay *past, isb_error *err);

#endif
