/* Reads the rows of a CSV or TSV file, through libcsv.
 *
 * The header is the first row that has the prompt's column, and the delimiter is the one that makes
 * it so. That passes over a title or Excel's "sep=" line. */
#ifndef ISB_APP_JOBS_TABLE_READER_H
#define ISB_APP_JOBS_TABLE_READER_H

#include "app/jobs/records.h"

#include <csv.h>
#include <jansson.h>

#define ADVICE_ON_UTF8 "not valid UTF-8: save the table as \"CSV UTF-8\""

/* Starts zeroed. */
typedef struct table_reader {
    json_t *names; /* of the columns, each distinct; NULL until the header is found */
    char delimiter;
    uint64_t n_title_lines; /* above the header, and not blank */

    struct csv_parser parser;
    record_cutter lines;
    json_t *cells; /* of the row that is being read; null for one that is no UTF-8 */
    bool is_row_whole, lacks_memory;
    uint64_t first_line;
    size_t n_row_bytes;
    isb_error first_row; /* for the message if no header is found */
} table_reader;

void release_table_reader(table_reader *table);

/* A row that is not blank. */
typedef struct table_row {
    json_t *cells;     /* by the columns' names; the caller releases it */
    const char *fault; /* NULL, or why it cannot be answered */
    uint64_t line;
} table_row;

/* `prompt_key` may be NULL: the header then has one of a request's own keys for its prompt. */
input_event read_header(table_reader *table, reader *in, const char *prompt_key, bool waits,
                        isb_error *err);
input_event read_row(table_reader *table, reader *in, bool waits, table_row *out, isb_error *err);

/* Whether a column or key has this name, in any letter case and but for spaces around it. */
bool is_same_name(const char *given, const char *wanted);

#endif
