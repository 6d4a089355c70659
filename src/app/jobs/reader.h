/* The bytes of a file or pipe, as UTF-8, a piece at a time. */
#ifndef ISB_APP_JOBS_READER_H
#define ISB_APP_JOBS_READER_H

#include "requests/failure.h"

#include <sys/stat.h>

#define ADVICE_ON_PARQUET                                                                      \
    "Parquet: in Python, give pandas.read_parquet(PATH)[COLUMN].tolist() to LLM.generate and " \
    "save with to_parquet, or use isobatch.ray"

typedef enum encoding {
    UNKNOWN_ENCODING,
    UTF8,
    UTF16_LITTLE,
    UTF16_BIG,
} encoding;

typedef struct reader {
    const char *path;
    int descriptor;
    struct stat opened;
    char *bytes; /* read but not yet taken: from `start` to `end` */
    size_t start, end, capacity;
    bool ended;
    bool keeps_taken; /* so that `start` may go back to 0 */
    encoding encoding;
    const char *foreign_format; /* what the file is instead, so that every read fails alike */
    uint8_t undecoded[4];
    size_t n_undecoded;
} reader;

/* "-" is standard input. Close `in` whether or not this succeeds. */
bool open_reader(reader *in, const char *path, isb_error *err);
void close_reader(reader *in);

/* Whether read_more would return at once. With `waits`, gives a slow pipe a moment. */
bool is_readable(const reader *in, bool waits);

/* May move the bytes. What is no UTF-16 in such a file becomes a byte that is no UTF-8. Fails if a
 * regular file has changed since it was opened. */
bool read_more(reader *in, isb_error *err);

#endif
