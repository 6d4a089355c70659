/* Where results go. */
#ifndef ISB_APP_JOBS_OUTPUT_H
#define ISB_APP_JOBS_OUTPUT_H

#include "app/jobs/table_writer.h"

#include <sys/stat.h>

/* Starts zeroed. */
typedef struct output {
    const job_options *flags;
    const table_writer *table; /* NULL unless the results are one */
    FILE *file;
    bool is_own_file;     /* a regular file that --output names, which the job has locked */
    struct stat measured; /* before the job wrote to it */
    off_t n_bytes;        /* that it should hold */
    double next_look_time, next_sync_time;
    bool is_synced;
} output;

/* Whether a path is given, and is not "-". */
bool is_named(const char *path);

/* Whether it is a regular file that is not empty. */
bool holds_bytes(const char *path);

/* Fills `err` from errno, and gives false. */
bool fail_on_file(const char *path, isb_error *err);

/* Says early, before a model is loaded, whether open_output would fail or refuse. */
bool check_output(const job_options *flags, isb_error *err);

/* Changes nothing in a file that exists. Close `out` whether or not this succeeds. */
bool open_output(output *out, const job_options *flags, isb_error *err);
bool empty_output(output *out, isb_error *err);

/* Takes the file as it is now for what the job has written. */
bool measure_output(output *out, isb_error *err);

/* Fails if anyone has changed the file since it was measured. */
bool is_output_untouched(output *out, isb_error *err);

/* Fails if the file was replaced, cut or added to. It looks a few times a second at most. */
bool watch_output(output *out, isb_error *err);

/* Writes nothing once a write has failed, since the file would have a gap. */
void write_output(output *out, const char *bytes, size_t n_bytes);

/* Reports any write that failed. */
bool flush_output(FILE *file, const job_options *flags, isb_error *err);

/* Sends the journal, which may be NULL, and then the output to the disk: at most once a second, and
 * so seldom that it takes under a hundredth of the job's time. */
bool sync_output_if_due(output *out, FILE *journal_file, isb_error *err);

/* Flushes, syncs and looks a last time. Standard output is left open. */
bool close_output(output *out, FILE *journal_file, isb_error *err);

#endif
