#include "base/file.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

isb_status isb_path_format(isb_path *path, isb_error *err, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    int length = vsnprintf(path->text, sizeof path->text, format, arguments);
    va_end(arguments);
    if (length < 0 || (size_t)length >= sizeof path->text)
        return isb_fail(err, ISB_INVALID, "%.200s...: the path is too long", path->text);
    return ISB_OK;
}

bool isb_path_stays_inside(const char *name)
{
    for (const char *part = name;; part++) {
        size_t length = strcspn(part, "/");
        if (length == 0 || (length == 2 && memcmp(part, "..", 2) == 0))
            return false;
        part += length;
        if (!*part)
            return true;
    }
}

bool isb_path_exists(const char *path)
{
    struct stat status;
    return lstat(path, &status) == 0;
}

bool isb_folder_has(const char *folder, const char *name)
{
    isb_path path;
    return isb_path_format(&path, NULL, "%s/%s", folder, name) == ISB_OK &&
           isb_path_exists(path.text);
}

isb_status isb_fail_errno(isb_error *err, const char *path)
{
    int code = errno;
    char cause[128];
    isb_status status = code == ENOENT || code == ENOTDIR ? ISB_NOT_FOUND
                        : code == ENOMEM                  ? ISB_NO_MEMORY
                                                          : ISB_IO;
    return isb_fail(err, status, "%s: %s", path, strerror_r(code, cause, sizeof cause));
}

isb_status isb_file_open(const char *path, int *descriptor, uint64_t *n_bytes, isb_error *err)
{
    *n_bytes = 0;
    /* Without O_NONBLOCK a named pipe would wait for a writer. */
    *descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (*descriptor < 0) {
        isb_status status = isb_fail_errno(err, path);
        if (status == ISB_NOT_FOUND && isb_path_exists(path))
            return isb_fail(err, ISB_DAMAGED, "%s: a link to a file that is missing", path);
        return status;
    }
    struct stat status;
    if (fstat(*descriptor, &status) != 0 || !S_ISREG(status.st_mode)) {
        close(*descriptor);
        *descriptor = -1;
        return isb_fail(err, ISB_INVALID, "%s: not a regular file", path);
    }
    *n_bytes = (uint64_t)status.st_size;
    return ISB_OK;
}

isb_status isb_file_read_at(int descriptor, const char *path, uint64_t offset, void *data,
                            size_t n_bytes, isb_error *err)
{
    for (size_t done = 0; done < n_bytes;) {
        ssize_t got =
            pread(descriptor, (char *)data + done, n_bytes - done, (off_t)(offset + done));
        if (got < 0 && errno != EINTR)
            return isb_fail_errno(err, path);
        if (got == 0)
            return isb_fail(err, ISB_DAMAGED, "%s: truncated: it ends before byte %" PRIu64, path,
                            offset + n_bytes);
        if (got > 0)
            done += (size_t)got;
    }
    return ISB_OK;
}

isb_status isb_refuse_lfs_pointer(const char *path, const char *start, size_t n_bytes,
                                  isb_error *err)
{
    static const char signature[] = "version https://git-lfs";
    if (n_bytes < sizeof signature - 1 || memcmp(start, signature, sizeof signature - 1) != 0)
        return ISB_OK;
    return isb_fail(err, ISB_DAMAGED, "%s: a Git LFS pointer, not the file: run `git lfs pull`",
                    path);
}

isb_status isb_file_read_text(const char *path, size_t max_bytes, char **text, size_t *n_bytes,
                              isb_error *err)
{
    *text = NULL;
    *n_bytes = 0;
    int descriptor = -1;
    uint64_t size = 0;
    ISB_TRY(isb_file_open(path, &descriptor, &size, err));

    char *data = size <= max_bytes ? calloc(size + 1, 1) : NULL;
    isb_status status = ISB_OK;
    if (size > max_bytes)
        status = isb_fail(err, ISB_UNSUPPORTED, "%s: %" PRIu64 " bytes is over the limit of %zu",
                          path, size, max_bytes);
    else if (!data)
        status = isb_fail(err, ISB_NO_MEMORY, "%s: out of memory", path);
    else
        status = isb_file_read_at(descriptor, path, 0, data, size, err);
    close(descriptor);
    if (status == ISB_OK)
        status = isb_refuse_lfs_pointer(path, data, size, err);
    if (status != ISB_OK) {
        free(data);
        return status;
    }
    if (size >= 3 && memcmp(data, "\xEF\xBB\xBF", 3) == 0) {
        size -= 3;
        memmove(data, data + 3, size + 1);
    }
    *text = data;
    *n_bytes = size;
    return ISB_OK;
}
