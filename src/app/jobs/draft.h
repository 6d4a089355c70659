/* A new journal, and perhaps a new output, that replace a job's files at once or not at all.
 *
 * The journal is drafted as FILE.resume.draft and the output as FILE.resume.lines. When the disk
 * holds both, three renames follow: .draft to .next, .lines to FILE, and .next to FILE.resume. So
 * a .next with no .lines beside it is the journal of FILE, and any other draft is worthless. */
#ifndef ISB_APP_JOBS_DRAFT_H
#define ISB_APP_JOBS_DRAFT_H

#include "app/jobs/journal.h"
#include "app/jobs/output.h"

/* Starts zeroed. */
typedef struct draft {
    FILE *entries;
    FILE *lines; /* NULL while the output needs no change */
} draft;

/* Finishes or removes what a job that died has left. The caller holds the output's lock. */
bool recover_draft(const journal *log, isb_error *err);

/* Each starts with the first `n_bytes` of the file that it will replace. */
bool draft_entries(draft *next, const journal *log, off_t n_bytes, isb_error *err);
bool draft_lines(draft *next, const journal *log, FILE *lines, off_t n_bytes, isb_error *err);

/* `log` and `out` go on with the new files. */
bool adopt_draft(draft *next, journal *log, output *out, isb_error *err);

/* Does nothing if it was adopted. */
void discard_draft(draft *next, const journal *log);

#endif
