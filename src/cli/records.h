/* Cuts a file of requests into records: lines, or the items of a JSON array. */
#ifndef ISB_CLI_RECORDS_H
#define ISB_CLI_RECORDS_H

#include "reader.h"

typedef enum file_layout {
    UNKNOWN_LAYOUT,
    JSON_LINES,
    ARRAY_ITEMS,
    TEXT_LINES,
} file_layout;

/* Starts zeroed. */
typedef struct record_cutter {
    file_layout layout;
    uint64_t n_lines, n_items; /* that have ended */
    size_t n_scanned;          /* of the bytes not yet taken */
    size_t depth;
    bool in_string, follows_backslash;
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
} record;

input_event next_record(record_cutter *cutter, reader *in, bool waits, record *out, isb_error *err);

#endif
