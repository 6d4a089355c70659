#include "app/jobs/durable.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <string.h>
#include <unistd.h>

enum {
    SECTOR_BYTES = 512,
};

/* A file system that cannot sync is no reason to fail. */
static bool is_synced(int result)
{
    return result == 0 || errno == EINVAL || errno == ENOTSUP || errno == ENOSYS;
}

bool sync_file(FILE *file)
{
    return fflush(file) == 0 && !ferror(file) && is_synced(fdatasync(fileno(file)));
}

bool sync_folder_of(const char *path)
{
    const char *slash = strrchr(path, '/');
    char name[PATH_MAX + 1];
    snprintf(name, sizeof name, "%.*s.", slash ? (int)(slash - path) + 1 : 0, path);
    int folder = open(name, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (folder < 0)
        return errno == EACCES; /* one may be allowed to write in a folder, and not to read it */
    bool ok = is_synced(fsync(folder));
    close(folder);
    return ok;
}

after_zeros look_past_zeros(FILE *file, off_t offset)
{
    char block[16 * SECTOR_BYTES];
    ssize_t n_read = 0;
    while ((n_read = pread(fileno(file), block, sizeof block, offset)) > 0)
        for (ssize_t i = 0; i < n_read; i++, offset++)
            if (block[i])
                return offset % SECTOR_BYTES ? OTHER_BYTES_FOLLOW : A_BLOCK_FOLLOWS;
    return n_read == 0 ? NOTHING_FOLLOWS : OTHER_BYTES_FOLLOW;
}
