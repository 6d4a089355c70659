/* Files that outlast a power cut. Each function that fails sets errno. */
#ifndef ISB_APP_JOBS_DURABLE_H
#define ISB_APP_JOBS_DURABLE_H

#include <stdbool.h>
#include <stdio.h>
#include <sys/types.h>

/* Flushes the file, and waits until the disk holds it. */
bool sync_file(FILE *file);

/* Likewise for the names in the folder that holds `path`. */
bool sync_folder_of(const char *path);

/* What follows the run of zeros that begins at `offset`. */
typedef enum after_zeros {
    NOTHING_FOLLOWS,
    A_BLOCK_FOLLOWS, /* a power cut lost some of the disk's blocks, and not a later one */
    OTHER_BYTES_FOLLOW,
} after_zeros;

after_zeros look_past_zeros(FILE *file, off_t offset);

#endif
