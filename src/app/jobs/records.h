/* Cuts a file of requests into records: lines, or the items of a JSON array. */
#ifndef ISB_APP_JOBS_RECORDS_H
#define ISB_APP_JOBS_RECORDS_H

#include "app/jobs/reader.h"

enum {
    MAX_RECORD_BYTES = 256 << 20
};

typedef enum file_layout {
    UNKNOWN_LAYOUT,
    JSON_LINES,
    ARRAY_ITEMS,
    TEXT_LINES,
} file_layout;

/* Follows strings and brackets only: the parser judges the rest. */
typedef struct nesting {
    size_t depth;
    bool in_string, follows_backslash;
} nesting;

/* Of a record that cannot be held, an object with only its id. */
typedef struct outline {
    isb_status why; /* ISB_OK while there is none */
    nesting nesting;
    char text[8192];
    size_t n_kept, n_bytes; /* without and with the member that is being read */
} outline;

/* Starts zeroed. */
typedef struct record_cutter {
    file_layout layout;
    uint64_t n_lines, n_items; /* that have ended */
    size_t n_scanned;          /* of the bytes not yet taken */
    nesting nesting;
    outline outline;
} record_cutter;

typedef enum input_event {
    INPUT_REQUEST,
    INPUT_NOT_YET, /* a pipe has no whole record for now */
    INPUT_END,
    INPUT_BROKEN, /* see `err`: nothing more can be read */
} input_event;

typedef struct record {
    isb_string bytes; /* never blank; they last until the next call */
    bool is_text;     /* a prompt, not JSON */
    char place[32];   /* such as "line 7" */
    bool is_outline;  /* it was too long: see `err` */
} record;

input_event next_record(record_cutter *cutter, reader *in, bool waits, record *out, isb_error *err);

/* For another reader of text. The first adds a line to those that are scanned, and gives them all,
 * without a byte-order mark but with their line ends. The second lets them go. */
input_event scan_text_line(record_cutter *cutter, reader *in, bool waits, isb_string *out,
                           isb_error *err);
void take_text_lines(record_cutter *cutter, reader *in);

/* Whether the file begins as JSON requests do, once that can be told: else INPUT_NOT_YET. */
input_event look_for_json(reader *in, bool waits, bool *is_json, isb_error *err);

#endif
