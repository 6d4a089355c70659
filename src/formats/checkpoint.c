#include "formats/checkpoint.h"

#include "base/file.h"
#include "base/memory.h"
#include "base/names.h"
#include "formats/fp8.h"
#include "formats/json.h"
#include "formats/merge.h"
#include "formats/mxfp4.h"
#include "formats/packed.h"
#include "formats/pytorch.h"
#include "formats/safetensors.h"
#include "formats/spelling.h"

#include <stdlib.h>
#include <unistd.h>

const isb_checkpoint_layout isb_checkpoint_layouts[] = {
    {"model.safetensors", false, isb_safetensors_list},
    {"model.safetensors.index.json", true, isb_safetensors_list},
    {"pytorch_model.bin", false, isb_pytorch_list},
    {"pytorch_model.bin.index.json", true, isb_pytorch_list},
    {NULL, false, NULL},
};

const isb_checkpoint_layout isb_adapter_layouts[] = {
    {"adapter_model.safetensors", false, isb_safetensors_list},
    {"adapter_model.bin", false, isb_pytorch_list},
    {NULL, false, NULL},
};

/* `checkpoint->files` has room, and never moves: tensors point into it. */
static isb_status add_file(isb_checkpoint *checkpoint, const isb_checkpoint_layout *layout,
                           const char *folder, const char *name, isb_error *err)
{
    isb_path path;
    ISB_TRY(isb_path_format(&path, err, "%s/%s", folder, name));
    for (size_t i = 0; i < checkpoint->n_files; i++)
        if (strcmp(checkpoint->files[i].path, path.text) == 0)
            return ISB_OK;

    isb_tensor_file *file = &checkpoint->files[checkpoint->n_files++];
    *file = (isb_tensor_file){.path = strdup(path.text), .descriptor = -1};
    if (!file->path)
        return isb_fail_memory(err);
    ISB_TRY(isb_file_open(file->path, &file->descriptor, &file->n_bytes, err));
    return layout->list(file, checkpoint, err);
}

static isb_status add_shards(isb_checkpoint *checkpoint, const isb_checkpoint_layout *layout,
                             const char *folder, json_t *weight_map, isb_error *err)
{
    if (json_object_size(weight_map) == 0)
        return isb_fail(err, ISB_DAMAGED, "%s: no weight_map", checkpoint->path);
    checkpoint->files = calloc(json_object_size(weight_map), sizeof *checkpoint->files);
    if (!checkpoint->files)
        return isb_fail_memory(err);

    const char *tensor = NULL;
    json_t *shard = NULL;
    json_object_foreach(weight_map, tensor, shard)
    {
        if (!json_is_string(shard) || !isb_path_stays_inside(json_string_value(shard)))
            return isb_fail(err, ISB_DAMAGED, "%s: tensor %s is not in a file of this folder",
                            checkpoint->path, tensor);
        if (!isb_is_beside_text(tensor))
            ISB_TRY(add_file(checkpoint, layout, folder, json_string_value(shard), err));
    }
    return ISB_OK;
}

isb_status isb_checkpoint_name_layout(const char *name, isb_checkpoint_layout *out, isb_error *err)
{
    *out = (isb_checkpoint_layout){name, isb_ends_with(name, ".safetensors.index.json"),
                                   isb_safetensors_list};
    if ((!out->is_index && !isb_ends_with(name, ".safetensors")) || !isb_path_stays_inside(name))
        return isb_fail(err, ISB_DAMAGED,
                        "config.json: " ISB_WEIGHTS_KEY
                        " \"%s\" is no safetensors file or index in the model's folder",
                        name);
    return ISB_OK;
}

static isb_status choose_layout(const char *folder, const char *named, isb_checkpoint_layout *out,
                                isb_error *err)
{
    if (named)
        return isb_checkpoint_name_layout(named, out, err);
    for (const isb_checkpoint_layout *layout = isb_checkpoint_layouts; layout->name; layout++) {
        *out = *layout;
        if (isb_folder_has(folder, layout->name))
            return ISB_OK;
    }
    return isb_fail(err, ISB_NOT_FOUND,
                    "%s: no weights: neither model.safetensors nor pytorch_model.bin is there, "
                    "whole or with an index of shards",
                    folder);
}

static isb_status add_files(isb_checkpoint *checkpoint, const char *folder,
                            const isb_checkpoint_layout *layout, isb_error *err)
{
    isb_path path;
    ISB_TRY(isb_path_format(&path, err, "%s/%s", folder, layout->name));
    checkpoint->path = strdup(path.text);
    if (!checkpoint->path)
        return isb_fail_memory(err);

    if (!layout->is_index) {
        checkpoint->files = calloc(1, sizeof *checkpoint->files);
        return checkpoint->files ? add_file(checkpoint, layout, folder, layout->name, err)
                                 : isb_fail_memory(err);
    }
    json_t *index = NULL;
    ISB_TRY(isb_json_read(folder, layout->name, &index, err));
    isb_status status =
        add_shards(checkpoint, layout, folder, json_object_get(index, "weight_map"), err);
    json_decref(index);
    return status;
}

static int compare_names(const void *left, const void *right)
{
    return strcmp(((const isb_tensor *)left)->name, ((const isb_tensor *)right)->name);
}

isb_status isb_checkpoint_sort(isb_checkpoint *checkpoint, isb_error *err)
{
    isb_tensor *tensors = checkpoint->tensors;
    if (checkpoint->n_tensors == 0)
        return isb_fail(err, ISB_DAMAGED, "%s: holds no tensors", checkpoint->path);
    qsort(tensors, checkpoint->n_tensors, sizeof *tensors, compare_names);
    for (size_t i = 1; i < checkpoint->n_tensors; i++)
        if (compare_names(&tensors[i - 1], &tensors[i]) == 0)
            return isb_fail(err, ISB_DAMAGED, "tensor %s is in both %s and %s", tensors[i].name,
                            tensors[i - 1].file->path, tensors[i].file->path);
    return ISB_OK;
}

static isb_status open_layout(const char *folder, const isb_checkpoint_layout *layout,
                              isb_checkpoint **out, isb_error *err)
{
    isb_checkpoint *checkpoint = calloc(1, sizeof *checkpoint);
    if (!checkpoint)
        return isb_fail_memory(err);
    isb_status status = add_files(checkpoint, folder, layout, err);
    if (status == ISB_OK)
        status = isb_checkpoint_sort(checkpoint, err);
    if (status == ISB_OK)
        *out = checkpoint;
    else
        isb_checkpoint_destroy(checkpoint);
    return status;
}

isb_status isb_checkpoint_open(const char *folder, const char *named, isb_checkpoint **out,
                               isb_error *err)
{
    *out = NULL;
    isb_checkpoint_layout layout;
    ISB_TRY(choose_layout(folder, named, &layout, err));
    return open_layout(folder, &layout, out, err);
}

isb_status isb_checkpoint_open_adapter(const char *folder, isb_checkpoint **out, isb_error *err)
{
    *out = NULL;
    for (const isb_checkpoint_layout *layout = isb_adapter_layouts; layout->name; layout++)
        if (isb_folder_has(folder, layout->name))
            return open_layout(folder, layout, out, err);
    return isb_fail(err, ISB_NOT_FOUND,
                    "%s: neither adapter_model.safetensors nor adapter_model.bin is there", folder);
}

static void release_tensor(isb_tensor *tensor)
{
    free(tensor->name);
    free(tensor->scales);
    free(tensor->packing);
    free(tensor->merge);
}

void isb_checkpoint_drop(isb_checkpoint *checkpoint, const bool *dropped)
{
    size_t n_kept = 0;
    for (size_t i = 0; i < checkpoint->n_tensors; i++) {
        if (dropped[i])
            release_tensor(&checkpoint->tensors[i]);
        else
            checkpoint->tensors[n_kept++] = checkpoint->tensors[i];
    }
    checkpoint->n_tensors = n_kept;
}

static void destroy_one(isb_checkpoint *checkpoint)
{
    if (!checkpoint)
        return;
    for (size_t i = 0; i < checkpoint->n_tensors; i++)
        release_tensor(&checkpoint->tensors[i]);
    for (size_t i = 0; i < checkpoint->n_files; i++) {
        if (checkpoint->files[i].descriptor >= 0)
            close(checkpoint->files[i].descriptor);
        free(checkpoint->files[i].path);
    }
    free(checkpoint->tensors);
    free(checkpoint->files);
    free(checkpoint->path);
    free(checkpoint);
}

void isb_checkpoint_destroy(isb_checkpoint *checkpoint)
{
    destroy_one(checkpoint ? checkpoint->adapter : NULL);
    destroy_one(checkpoint);
}

isb_status isb_checkpoint_alias(isb_checkpoint *checkpoint, const isb_tensor *tensor,
                                const char *name, isb_error *err)
{
    isb_tensor source = *tensor;
    if (!ISB_GROW(checkpoint->tensors, checkpoint->tensor_capacity, checkpoint->n_tensors + 1))
        return isb_fail_memory(err);
    isb_tensor *alias = &checkpoint->tensors[checkpoint->n_tensors++];
    *alias = (isb_tensor){.name = strdup(name), .encoding = source.encoding};
    if (!alias->name)
        return isb_fail_memory(err);
    ISB_TRY(isb_merge_attach(alias, &source, 0, err));
    return isb_checkpoint_sort(checkpoint, err);
}

const isb_tensor *isb_checkpoint_find(const isb_checkpoint *checkpoint, const char *name)
{
    isb_tensor key = {.name = (char *)name};
    return bsearch(&key, checkpoint->tensors, checkpoint->n_tensors, sizeof key, compare_names);
}

isb_status isb_tensor_read_stored(const isb_tensor *tensor, uint64_t first_byte, void *data,
                                  size_t n_bytes, isb_error *err)
{
    first_byte += tensor->skipped_bytes;
    if (tensor->exponents_file)
        return isb_mxfp4_read(tensor, first_byte, data, n_bytes, err);
    if (tensor->packing)
        return isb_packed_read(tensor, first_byte, data, n_bytes, err);
    if (tensor->scales)
        return isb_fp8_read(tensor, first_byte, data, n_bytes, err);
    return isb_shuffle_read(tensor, first_byte, data, n_bytes, err);
}

isb_status isb_tensor_read(const isb_tensor *tensor, uint64_t first_byte, void *data,
                           size_t n_bytes, isb_error *err)
{
    if (!tensor->merge)
        return isb_tensor_read_stored(tensor, first_byte, data, n_bytes, err);
    size_t value_bytes = isb_encoded_bytes(tensor->encoding, 1);
    return isb_merge_read(tensor, first_byte / value_bytes, data, n_bytes / value_bytes, err);
}

bool isb_tensor_is_fp8(const isb_tensor *tensor)
{
    if (tensor->encoding != ISB_ENCODING_BF16 || tensor->merge || tensor->is_transposed ||
        tensor->dims[1] % ISB_FP8_VALUES != 0)
        return false;
    return tensor->packing ? isb_packed_is_fp8(tensor)
                           : tensor->scales && isb_fp8_has_blocks(tensor);
}

isb_status isb_tensor_read_fp8(const isb_tensor *tensor, uint64_t first_value,
                               isb_fp8_block *blocks, size_t n_values, isb_error *err)
{
    isb_tensor stored = *tensor;
    stored.encoding = ISB_ENCODING_FP8_128;
    stored.n_bytes = isb_encoded_bytes(stored.encoding, tensor->n_bytes / sizeof(uint16_t));
    return isb_tensor_read_stored(&stored, isb_encoded_bytes(stored.encoding, first_value), blocks,
                                  isb_encoded_bytes(stored.encoding, n_values), err);
}

isb_status isb_tensor_refuse_scale(const isb_tensor *tensor, float scale, isb_error *err)
{
    return isb_fail(err, ISB_DAMAGED, "%s: tensor %s has the scale %g", tensor->file->path,
                    tensor->name, scale);
}

isb_status isb_tensor_equal(const isb_tensor *a, const isb_tensor *b, bool *equal, isb_error *err)
{
    char from_a[16384];
    char from_b[sizeof from_a];
    *equal = a->n_bytes == b->n_bytes;
    if (a->file == b->file && a->offset == b->offset && !a->merge && !b->merge)
        return ISB_OK;
    for (uint64_t at = 0; *equal && at < a->n_bytes; at += sizeof from_a) {
        size_t n_bytes = ISB_MIN(sizeof from_a, a->n_bytes - at);
        ISB_TRY(isb_tensor_read(a, at, from_a, n_bytes, err));
        ISB_TRY(isb_tensor_read(b, at, from_b, n_bytes, err));
        *equal = memcmp(from_a, from_b, n_bytes) == 0;
    }
    return ISB_OK;
}
