/* FILE.resume, which lets a job carry on with the output FILE. Version 1 is these lines:
 *
 *     isobatch resume 1
 *     the origin, as one JSON object
 *     for each line of the output: its request's hash, its own hash and its verdict
 *
 * An entry is written before its line. Neither file changes until every line has been checked. */
#ifndef ISB_CLI_JOURNAL_H
#define ISB_CLI_JOURNAL_H

#include "origin.h"

#include <limits.h>

typedef enum verdict {
    NOT_WRITTEN = 0,
    ANSWERED = 'a',
    FAILED = 'f',
    REFUSED = 'r', /* this one line stands for all the request's remaining samples */
} verdict;

typedef struct journal_entry {
    uint64_t request_hash;
    verdict verdict;
} journal_entry;

/* Starts zeroed. */
typedef struct journal {
    FILE *file; /* NULL if the job keeps none */
    char path[PATH_MAX + 8];
    const char *output_path;

    /* While an earlier run's lines are being checked. */
    bool is_replaying;
    FILE *output; /* for reading */
    char *line;
    size_t line_capacity;
    uint64_t n_kept;
} journal;

/* Says early, before a model is loaded, if the journal is missing or its name is another file's. */
bool check_journal(const options *flags, isb_error *err);

/* Starts one for an empty output, or compares an earlier run's with this job, which takes that
 * run's date. Close `log` whether or not this succeeds. */
bool open_journal(journal *log, const options *flags, FILE *output, const input *source,
                  loaded_model *loaded, isb_error *err);
void close_journal(journal *log);

/* Checks that the next line answers the request in `entry`, and gives its verdict and, unless
 * `seed` is NULL, its seed. With no whole line left, it readies both files for new ones. */
bool replay_line(journal *log, const char *place, journal_entry *entry, int64_t *seed,
                 isb_error *err);

/* For when the input has ended: fails if the output has not. */
bool finish_replay(journal *log, isb_error *err);

/* `line` is without its newline. */
void record_line(journal *log, journal_entry entry, isb_string line);
bool flush_journal(journal *log, isb_error *err);

#endif
