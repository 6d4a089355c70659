#include "formats/safetensors.h"

#include "base/file.h"
#include "base/memory.h"
#include "formats/json.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

/* The header's limit is that of the format's own reader. */
enum {
    LENGTH_BYTES = 8,
    MAX_HEADER_BYTES = 100000000
};

static isb_status read_header(const isb_tensor_file *file, json_t **header, uint64_t *data_offset,
                              isb_error *err)
{
    char start[32] = {0};
    size_t n_start = ISB_MIN(sizeof start, file->n_bytes);
    ISB_TRY(isb_file_read_at(file->descriptor, file->path, 0, start, n_start, err));
    ISB_TRY(isb_refuse_lfs_pointer(file->path, start, n_start, err));
    if (n_start <= LENGTH_BYTES)
        return isb_fail(err, ISB_DAMAGED, "%s: truncated: only %zu bytes", file->path, n_start);

    uint64_t n_bytes = 0;
    memcpy(&n_bytes, start, sizeof n_bytes);
    if (n_bytes > MAX_HEADER_BYTES || start[LENGTH_BYTES] != '{')
        return isb_fail(err, ISB_DAMAGED, "%s: not a safetensors file", file->path);
    *data_offset = LENGTH_BYTES + n_bytes;
    if (*data_offset > file->n_bytes)
        return isb_fail(err, ISB_DAMAGED, "%s: truncated: it ends inside its header", file->path);

    char *text = malloc(n_bytes + 1);
    if (!text)
        return isb_fail_memory(err);
    isb_status status =
        isb_file_read_at(file->descriptor, file->path, LENGTH_BYTES, text, n_bytes, err);
    if (status == ISB_OK)
        status = isb_json_parse(text, n_bytes, file->path, header, err);
    free(text);
    return status;
}

static bool read_counts(const json_t *list, int64_t *counts, size_t max_counts)
{
    if (!json_is_array(list) || json_array_size(list) > max_counts)
        return false;
    for (size_t i = 0; i < json_array_size(list); i++) {
        counts[i] = json_integer_value(json_array_get(list, i));
        if (!json_is_integer(json_array_get(list, i)) || counts[i] < 0)
            return false;
    }
    return true;
}

/* The format has only plain encodings. */
static bool shape_fills_bytes(const isb_tensor *tensor)
{
    uint64_t n_bytes = isb_encoded_bytes(tensor->encoding, 1);
    for (int32_t dim = 0; dim < tensor->n_dims; dim++)
        if (__builtin_mul_overflow(n_bytes, (uint64_t)tensor->dims[dim], &n_bytes))
            return false;
    return n_bytes == tensor->n_bytes;
}

static isb_status read_entry(const json_t *entry, uint64_t data_offset, isb_tensor *tensor,
                             isb_error *err)
{
    const json_t *type = json_object_get(entry, "dtype");
    const json_t *shape = json_object_get(entry, "shape");
    int64_t range[2] = {0, -1};
    if (!json_is_string(type) || !read_counts(shape, tensor->dims, ISB_MAX_DIMS) ||
        !read_counts(json_object_get(entry, "data_offsets"), range, 2) || range[0] > range[1])
        return isb_fail(err, ISB_DAMAGED, "its dtype, shape or data_offsets is malformed");

    tensor->n_dims = (int32_t)json_array_size(shape);
    tensor->offset = data_offset + (uint64_t)range[0];
    tensor->n_bytes = (uint64_t)(range[1] - range[0]);
    (void)snprintf(tensor->type_name, sizeof tensor->type_name, "%s", json_string_value(type));
    tensor->encoding = isb_find_encoding(json_string_value(type));
    if (isb_is_quantised(tensor->encoding))
        tensor->encoding = ISB_NO_ENCODING;
    if (tensor->encoding != ISB_NO_ENCODING && !shape_fills_bytes(tensor))
        return isb_fail(err, ISB_DAMAGED, "its shape does not match its %" PRIu64 " bytes",
                        tensor->n_bytes);
    if (tensor->offset + tensor->n_bytes > tensor->file->n_bytes)
        return isb_fail(err, ISB_DAMAGED,
                        "the file is truncated: it has %" PRIu64 " bytes and this needs %" PRIu64,
                        tensor->file->n_bytes, tensor->offset + tensor->n_bytes);
    return ISB_OK;
}

static int compare_extents(const void *left, const void *right)
{
    const isb_tensor *a = left;
    const isb_tensor *b = right;
    if (a->offset != b->offset)
        return a->offset < b->offset ? -1 : 1;
    return (a->n_bytes > b->n_bytes) - (a->n_bytes < b->n_bytes);
}

static isb_status refuse_overlaps(isb_tensor *tensors, size_t n_tensors, isb_error *err)
{
    qsort(tensors, n_tensors, sizeof *tensors, compare_extents);
    for (size_t i = 1; i < n_tensors; i++)
        if (tensors[i].offset < tensors[i - 1].offset + tensors[i - 1].n_bytes)
            return isb_fail(err, ISB_DAMAGED, "%s: tensors %s and %s overlap",
                            tensors[i].file->path, tensors[i - 1].name, tensors[i].name);
    return ISB_OK;
}

static isb_status read_entries(json_t *header, const isb_tensor_file *file, uint64_t data_offset,
                               isb_checkpoint *checkpoint, isb_error *err)
{
    size_t first = checkpoint->n_tensors;
    if (!ISB_GROW(checkpoint->tensors, checkpoint->tensor_capacity,
                  first + json_object_size(header) + 1))
        return isb_fail_memory(err);

    const char *name = NULL;
    json_t *entry = NULL;
    json_object_foreach(header, name, entry)
    {
        if (strcmp(name, "__metadata__") == 0)
            continue;
        isb_tensor *tensor = &checkpoint->tensors[checkpoint->n_tensors++];
        *tensor = (isb_tensor){.name = strdup(name), .file = file};
        if (!tensor->name)
            return isb_fail_memory(err);
        if (read_entry(entry, data_offset, tensor, err) != ISB_OK) {
            isb_error_prefix(err, "%s: tensor %s", file->path, name);
            return ISB_DAMAGED;
        }
    }
    return refuse_overlaps(checkpoint->tensors + first, checkpoint->n_tensors - first, err);
}

isb_status isb_safetensors_list(const isb_tensor_file *file, isb_checkpoint *checkpoint,
                                isb_error *err)
{
    json_t *header = NULL;
    uint64_t data_offset = 0;
    ISB_TRY(read_header(file, &header, &data_offset, err));
    isb_status status = read_entries(header, file, data_offset, checkpoint, err);
    json_decref(header);
    return status;
}
