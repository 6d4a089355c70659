/* Paths and reading files, with errors that name the file. */
#ifndef ISB_BASE_FILE_H
#define ISB_BASE_FILE_H

#include "base/error.h"

typedef struct isb_path {
    char text[4096];
} isb_path;

ISB_PRINTF(3) isb_status isb_path_format(isb_path *path, isb_error *err, const char *format, ...);

/* Whether `name`, put after a folder, stays inside it: relative, and with no ".." in it. */
bool isb_path_stays_inside(const char *name);

/* True for a dangling link too, so that it is reported rather than taken for an absent file. */
bool isb_path_exists(const char *path);
bool isb_folder_has(const char *folder, const char *name);

/* Reports errno as "<path>: <cause>". */
isb_status isb_fail_errno(isb_error *err, const char *path);

/* Opens a regular file to read. An absent one is ISB_NOT_FOUND. */
isb_status isb_file_open(const char *path, int *descriptor, uint64_t *n_bytes, isb_error *err);

/* Reads exactly `n_bytes` at `offset`. */
isb_status isb_file_read_at(int descriptor, const char *path, uint64_t offset, void *data,
                            size_t n_bytes, isb_error *err);

/* Reads a whole text file of at most `max_bytes`, less any UTF-8 byte-order mark, and adds a NUL.
 * The caller frees `*text`. */
isb_status isb_file_read_text(const char *path, size_t max_bytes, char **text, size_t *n_bytes,
                              isb_error *err);

/* Fails, saying what to do, if a file that starts with these bytes is a Git LFS pointer. */
isb_status isb_refuse_lfs_pointer(const char *path, const char *start, size_t n_bytes,
                                  isb_error *err);

#endif
