#include "formats/zip.h"

#include "base/file.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <zip.h>

struct isb_zip {
    const isb_tensor_file *file;
    FILE *stream; /* the archive's, which closes it */
    zip_t *archive;
    isb_path folder;
};

static isb_status open_archive(isb_zip *zip, isb_error *err)
{
    zip->stream = fopen(zip->file->path, "rbe");
    if (!zip->stream)
        return isb_fail_errno(err, "it cannot be opened");
    zip_error_t cause;
    zip_error_init(&cause);
    zip_source_t *source = zip_source_filep_create(zip->stream, 0, -1, &cause);
    if (source)
        zip->archive = zip_open_from_source(source, ZIP_RDONLY, &cause);
    else
        (void)fclose(zip->stream);

    isb_status status = ISB_OK;
    if (!zip->archive) {
        zip_source_free(source);
        status = isb_fail(err, ISB_DAMAGED,
                          "truncated or damaged: its zip directory cannot be read (%s)",
                          zip_error_strerror(&cause));
    }
    zip_error_fini(&cause);
    return status;
}

static isb_status find_folder(isb_zip *zip, isb_error *err)
{
    const char *first = zip_get_name(zip->archive, 0, ZIP_FL_ENC_RAW);
    const char *slash = first ? strchr(first, '/') : NULL;
    if (!slash)
        return isb_fail(err, ISB_DAMAGED, "the zip archive's members are not in a folder");
    return isb_path_format(&zip->folder, err, "%.*s", (int)(slash - first), first);
}

isb_status isb_zip_open(const isb_tensor_file *file, isb_zip **out, isb_error *err)
{
    *out = NULL;
    isb_zip *zip = calloc(1, sizeof *zip);
    if (!zip)
        return isb_fail_memory(err);
    zip->file = file;
    isb_status status = open_archive(zip, err);
    if (status == ISB_OK)
        status = find_folder(zip, err);
    if (status == ISB_OK)
        *out = zip;
    else
        isb_zip_destroy(zip);
    return status;
}

void isb_zip_destroy(isb_zip *zip)
{
    if (zip && zip->archive)
        zip_discard(zip->archive);
    free(zip);
}

static isb_status describe(const isb_zip *zip, const char *name, zip_stat_t *member, isb_error *err)
{
    isb_path path;
    if (isb_path_format(&path, NULL, "%s/%s", zip->folder.text, name) != ISB_OK ||
        zip_stat(zip->archive, path.text, 0, member) != 0)
        return isb_fail(err, ISB_DAMAGED, "the zip archive has no %s", name);
    return ISB_OK;
}

bool isb_zip_has(const isb_zip *zip, const char *name)
{
    zip_stat_t member;
    return describe(zip, name, &member, NULL) == ISB_OK;
}

/* With `checks_crc`, reads on to the member's end, which is where libzip compares it. */
static isb_status read_start(isb_zip *zip, const zip_stat_t *member, char *bytes, size_t n_bytes,
                             bool checks_crc, isb_error *err)
{
    zip_file_t *reader = zip_fopen_index(zip->archive, member->index, 0);
    if (!reader)
        return isb_fail(err, ISB_DAMAGED, "%s: %s", member->name, zip_strerror(zip->archive));
    char beyond = 0;
    bool whole = zip_fread(reader, bytes, n_bytes) == (zip_int64_t)n_bytes &&
                 (!checks_crc || zip_fread(reader, &beyond, 1) == 0);
    bool has_cause = zip_error_code_zip(zip_file_get_error(reader)) != ZIP_ER_OK;
    isb_status status = whole ? ISB_OK
                              : isb_fail(err, ISB_DAMAGED, "%s is damaged: %s", member->name,
                                         has_cause ? zip_file_strerror(reader) : "wrong size");
    zip_fclose(reader);
    return status;
}

isb_status isb_zip_read(isb_zip *zip, const char *name, size_t max_bytes, char **bytes,
                        size_t *n_bytes, isb_error *err)
{
    *bytes = NULL;
    zip_stat_t member;
    ISB_TRY(describe(zip, name, &member, err));
    if (member.size > max_bytes)
        return isb_fail(err, ISB_UNSUPPORTED, "%s has more than %zu bytes", name, max_bytes);
    *n_bytes = member.size;
    *bytes = calloc(*n_bytes + 1, 1);
    if (!*bytes)
        return isb_fail_memory(err);
    /* PyTorch writes 0 when told to compute none. */
    return read_start(zip, &member, *bytes, *n_bytes, member.crc != 0, err);
}

/* Confirms an offset by the record that follows the member. Every record starts with "PK", and an
 * archive written as a stream, as PyTorch's are, repeats each member's CRC there. */
static bool ends_as_listed(const isb_zip *zip, const zip_stat_t *member, uint64_t offset)
{
    enum {
        FLAGS_OFFSET = 6,
        STREAMED = 8
    };
    const isb_tensor_file *file = zip->file;
    uint8_t flags = 0;
    struct {
        char signature[4];
        uint32_t crc;
    } next;
    if (offset > file->n_bytes || member->size > file->n_bytes - offset ||
        isb_file_read_at(file->descriptor, file->path, FLAGS_OFFSET, &flags, 1, NULL) ||
        isb_file_read_at(file->descriptor, file->path, offset + member->size, &next, sizeof next,
                         NULL))
        return false;
    if (flags & STREAMED)
        return memcmp(next.signature, "PK\7\10", 4) == 0 && next.crc == member->crc;
    return memcmp(next.signature, "PK", 2) == 0;
}

isb_status isb_zip_locate(isb_zip *zip, const char *name, uint64_t *offset, uint64_t *n_bytes,
                          isb_error *err)
{
    zip_stat_t member;
    ISB_TRY(describe(zip, name, &member, err));
    if (member.comp_method != ZIP_CM_STORE)
        return isb_fail(err, ISB_UNSUPPORTED, "%s is compressed, which torch.save never does",
                        name);
    *offset = 0;
    *n_bytes = member.size;
    if (member.size == 0)
        return ISB_OK;

    /* libzip has no call for a member's offset, but reading one byte leaves the stream there. */
    char first = 0;
    ISB_TRY(read_start(zip, &member, &first, 1, false, err));
    *offset = (uint64_t)ftello(zip->stream) - 1;

    if (!ends_as_listed(zip, &member, *offset))
        return isb_fail(err, ISB_DAMAGED, "%s is not where the zip directory puts it", name);
    return ISB_OK;
}
