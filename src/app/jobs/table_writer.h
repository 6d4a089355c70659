/* Results as the rows of a CSV or TSV file. A row may take several lines. */
#ifndef ISB_APP_JOBS_TABLE_WRITER_H
#define ISB_APP_JOBS_TABLE_WRITER_H

#include "app/jobs/options.h"

/* Starts zeroed, which is for results that are no table. */
typedef struct table_writer {
    char delimiter;
    const char *const *keys; /* of a result, in the order of their columns */
    json_t *input_names;     /* NULL, or the columns of a result's `input`, which come first */
    bool has_json_input;     /* otherwise, whether `input` has a column */
    char *header;            /* with its newline */
} table_writer;

/* `input_names` is NULL unless the input is a table whose rows come back. */
bool start_table(table_writer *table, const job_options *flags, char delimiter, json_t *input_names,
                 isb_error *err);
void release_table_writer(table_writer *table);

/* A row to free, without its newline. NULL if memory runs out. */
char *write_row(const table_writer *table, const json_t *result, size_t *n_bytes);

/* Follows a row line by line. Starts zeroed. */
typedef struct row_scan {
    bool is_in_quotes, is_damaged;
} row_scan;

void scan_row(const table_writer *table, row_scan *scan, isb_string line);

/* The cell of the seed or the date in a whole row. */
isb_string plain_cell(const table_writer *table, isb_string row, const char *key);

#endif
