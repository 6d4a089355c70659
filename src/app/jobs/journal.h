/* FILE.resume, which lets a job carry on with the output FILE. Version 1 is these lines:
 *
 *     isobatch resume 1
 *     the origin, as one JSON object
 *     for each line of the output: its request's hash, its own hash and its verdict
 *
 * An entry is written before its line. After a power cut either file may be the shorter. */
#ifndef ISB_APP_JOBS_JOURNAL_H
#define ISB_APP_JOBS_JOURNAL_H

#include "app/jobs/options.h"

#include <limits.h>

#define NOTHING_WAS_CHANGED \
    ". Nothing was changed: name another --output, or start again with --overwrite"

/* A refusal's one line stands for all the request's remaining samples. */
typedef enum verdict {
    NOT_WRITTEN = 0,
    ANSWERED = 'a',
    FAILED = 'f',
    REFUSED = 'r',
    FAILED_FOR_MEMORY = 'F',
    REFUSED_FOR_MEMORY = 'R',
} verdict;

typedef struct journal_entry {
    uint64_t request_hash, line_hash;
    verdict verdict;
} journal_entry;

/* Starts zeroed. */
typedef struct journal {
    FILE *file; /* NULL if the job keeps none */
    char path[PATH_MAX + 8];
    char real_output_path[PATH_MAX]; /* with links resolved */
} journal;

bool wants_journal(const job_options *flags);

/* Says early, before a model is loaded, if the journal is missing or its name is another file's. */
bool check_journal(const job_options *flags, isb_error *err);

void name_journal(journal *log, const job_options *flags);

/* For an empty output. When it returns, the disk holds the origin. */
bool start_journal(journal *log, const job_options *flags, const json_t *origin, isb_error *err);

/* Reads up to the first entry. `*origin` is NULL if a power cut took it. */
bool reopen_journal(journal *log, json_t **origin, isb_error *err);

void close_journal(journal *log);

/* Its verdict is NOT_WRITTEN unless a whole entry is there. */
journal_entry read_entry(journal *log);

/* False without memory. Flushing `file` shows whether these two could write. */
bool write_origin(FILE *file, const json_t *origin);
void write_entry(FILE *file, journal_entry entry);

/* `line` is without its newline. */
uint64_t hash_line(isb_string line);

#endif
