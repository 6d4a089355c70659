#include "formats/pytorch.h"

#include "base/file.h"
#include "base/memory.h"
#include "formats/pickle.h"
#include "formats/zip.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
    MAX_PICKLE_BYTES = 32 << 20,
    MAX_TENSORS = 1 << 17
};

typedef isb_pickle_value value;

static const char rebuild_tensor[] = "torch._utils._rebuild_tensor_v2";
static const char rebuild_parameter[] = "torch._utils._rebuild_parameter";
static const char rebuild_parameter_with_state[] = "torch._utils._rebuild_parameter_with_state";

typedef struct storage_type {
    const char *global, *name;
    uint64_t element_bytes;
} storage_type;

/* Those that cannot be weights still appear, as masks and counters that nothing reads. */
static const storage_type storage_types[] = {
    {"torch.BFloat16Storage", "BF16", 2}, {"torch.HalfStorage", "F16", 2},
    {"torch.FloatStorage", "F32", 4},     {"torch.DoubleStorage", "F64", 8},
    {"torch.LongStorage", "I64", 8},      {"torch.IntStorage", "I32", 4},
    {"torch.ShortStorage", "I16", 2},     {"torch.CharStorage", "I8", 1},
    {"torch.ByteStorage", "U8", 1},       {"torch.BoolStorage", "BOOL", 1},
};

typedef struct storage {
    const storage_type *type;
    uint64_t offset, n_elements;
} storage;

static const storage_type *find_storage_type(const char *global)
{
    for (size_t i = 0; i < ISB_COUNT(storage_types); i++)
        if (strcmp(global, storage_types[i].global) == 0)
            return &storage_types[i];
    return NULL;
}

static bool is_known(const char *global)
{
    return find_storage_type(global) || strcmp(global, rebuild_tensor) == 0 ||
           strcmp(global, rebuild_parameter) == 0 ||
           strcmp(global, rebuild_parameter_with_state) == 0;
}

/* NULL unless `call` calls that function with some. */
static const value *arguments_of(const value *call, const char *function)
{
    bool matches = call->kind == ISB_PICKLE_CALL && strcmp(call->items[0]->text, function) == 0;
    return matches && call->items[1]->n_items > 0 ? call->items[1] : NULL;
}

static bool is_count(const value *number)
{
    return number->kind == ISB_PICKLE_INT && number->integer >= 0;
}

static bool are_counts(const value *tuple)
{
    if (tuple->kind != ISB_PICKLE_TUPLE || tuple->n_items > ISB_MAX_DIMS)
        return false;
    for (size_t i = 0; i < tuple->n_items; i++)
        if (!is_count(tuple->items[i]))
            return false;
    return true;
}

static isb_status find_storage(isb_zip *zip, const value *reference, storage *out, isb_error *err)
{
    enum {
        TAG,
        TYPE,
        KEY,
        DEVICE,
        N_ELEMENTS,
        N_FIELDS
    };
    const value *id = reference->kind == ISB_PICKLE_PERSISTENT ? reference->items[0] : NULL;
    bool has_fields = id && id->kind == ISB_PICKLE_TUPLE && id->n_items == N_FIELDS &&
                      id->items[TYPE]->kind == ISB_PICKLE_GLOBAL &&
                      id->items[KEY]->kind == ISB_PICKLE_STR && is_count(id->items[N_ELEMENTS]);
    out->type = has_fields ? find_storage_type(id->items[TYPE]->text) : NULL;
    if (!out->type)
        return isb_fail(err, ISB_DAMAGED, "its storage is malformed");

    isb_path member;
    uint64_t n_bytes = 0;
    ISB_TRY(isb_path_format(&member, err, "data/%s", id->items[KEY]->text));
    ISB_TRY(isb_zip_locate(zip, member.text, &out->offset, &n_bytes, err));
    out->n_elements = (uint64_t)id->items[N_ELEMENTS]->integer;
    if (out->n_elements != n_bytes / out->type->element_bytes)
        return isb_fail(err, ISB_DAMAGED, "%s has %" PRIu64 " bytes, not %" PRIu64 " values of %s",
                        member.text, n_bytes, out->n_elements, out->type->name);
    return ISB_OK;
}

static isb_status read_shape(const value *sizes, const value *strides, isb_tensor *tensor,
                             uint64_t *n_elements, isb_error *err)
{
    if (!are_counts(sizes) || !are_counts(strides) || sizes->n_items != strides->n_items)
        return isb_fail(err, ISB_DAMAGED, "its sizes or strides are malformed");
    tensor->n_dims = (int32_t)sizes->n_items;
    *n_elements = 1;
    bool is_dense = true;
    for (size_t dim = sizes->n_items; dim-- > 0;) {
        tensor->dims[dim] = sizes->items[dim]->integer;
        if (tensor->dims[dim] > 1 && (uint64_t)strides->items[dim]->integer != *n_elements)
            is_dense = false;
        if (__builtin_mul_overflow(*n_elements, (uint64_t)tensor->dims[dim], n_elements))
            return isb_fail(err, ISB_DAMAGED, "its sizes overflow");
    }
    if (!is_dense && *n_elements > 0)
        return isb_fail(err, ISB_UNSUPPORTED,
                        "it is a strided view, such as a transpose: save it with .contiguous()");
    return ISB_OK;
}

static isb_status read_tensor(isb_zip *zip, const value *entry, isb_tensor *tensor, isb_error *err)
{
    enum {
        STORAGE,
        FIRST_ELEMENT,
        SIZES,
        STRIDES,
        REQUIRES_GRAD,
        HOOKS,
        FLAGS /* optional */
    };
    const value *parameter = arguments_of(entry, rebuild_parameter);
    if (!parameter)
        parameter = arguments_of(entry, rebuild_parameter_with_state);
    const value *fields = arguments_of(parameter ? parameter->items[0] : entry, rebuild_tensor);
    if (!fields)
        return isb_fail(err, ISB_UNSUPPORTED, "it is %s, and only a flat dict of tensors is read",
                        isb_pickle_describe(entry));
    if (fields->n_items <= HOOKS || !is_count(fields->items[FIRST_ELEMENT]))
        return isb_fail(err, ISB_DAMAGED, "its description is malformed");
    if (fields->n_items > FLAGS && fields->items[FLAGS]->n_items > 0)
        return isb_fail(err, ISB_UNSUPPORTED,
                        "it is a negated or conjugated view: save it with .clone()");

    storage whole;
    uint64_t n_elements = 0;
    uint64_t first = (uint64_t)fields->items[FIRST_ELEMENT]->integer;
    ISB_TRY(find_storage(zip, fields->items[STORAGE], &whole, err));
    ISB_TRY(read_shape(fields->items[SIZES], fields->items[STRIDES], tensor, &n_elements, err));
    if (n_elements > 0 && (first > whole.n_elements || n_elements > whole.n_elements - first))
        return isb_fail(err, ISB_DAMAGED, "it reaches beyond the %" PRIu64 " values of its storage",
                        whole.n_elements);
    tensor->offset = whole.offset + (n_elements ? first * whole.type->element_bytes : 0);
    tensor->n_bytes = n_elements * whole.type->element_bytes;
    tensor->encoding = isb_find_encoding(whole.type->name);
    (void)snprintf(tensor->type_name, sizeof tensor->type_name, "%s", whole.type->name);
    return ISB_OK;
}

static isb_status read_entries(isb_zip *zip, const value *dict, const isb_tensor_file *file,
                               isb_checkpoint *checkpoint, isb_error *err)
{
    if (dict->kind != ISB_PICKLE_DICT)
        return isb_fail(err, ISB_UNSUPPORTED, "it holds %s, not a dict of tensors",
                        isb_pickle_describe(dict));
    size_t n_entries = dict->n_items / 2;
    if (n_entries > MAX_TENSORS)
        return isb_fail(err, ISB_UNSUPPORTED, "it holds more than %d tensors", MAX_TENSORS);
    if (!ISB_GROW(checkpoint->tensors, checkpoint->tensor_capacity,
                  checkpoint->n_tensors + n_entries + 1))
        return isb_fail_memory(err);

    for (size_t i = 0; i < n_entries; i++) {
        const value *key = dict->items[2 * i];
        if (key->kind != ISB_PICKLE_STR)
            return isb_fail(err, ISB_UNSUPPORTED, "a key is %s, not a tensor's name",
                            isb_pickle_describe(key));
        isb_tensor *tensor = &checkpoint->tensors[checkpoint->n_tensors++];
        *tensor = (isb_tensor){.name = strdup(key->text), .file = file};
        if (!tensor->name)
            return isb_fail_memory(err);
        isb_status status = read_tensor(zip, dict->items[2 * i + 1], tensor, err);
        if (status != ISB_OK) {
            isb_error_prefix(err, "tensor %s", tensor->name);
            return status;
        }
    }
    return ISB_OK;
}

/* Files from before PyTorch 2.1 do not say, and it takes them for little-endian too. */
static isb_status check_byte_order(isb_zip *zip, isb_error *err)
{
    if (!isb_zip_has(zip, "byteorder"))
        return ISB_OK;
    char *order = NULL;
    size_t n_bytes = 0;
    isb_status status = isb_zip_read(zip, "byteorder", 16, &order, &n_bytes, err);
    if (status == ISB_OK && strcmp(order, "little") != 0)
        status = isb_fail(err, ISB_UNSUPPORTED, "it is %s-endian, and only little-endian is read",
                          order);
    free(order);
    return status;
}

static isb_status read_archive(isb_zip *zip, const isb_tensor_file *file,
                               isb_checkpoint *checkpoint, isb_error *err)
{
    ISB_TRY(check_byte_order(zip, err));
    char *bytes = NULL;
    size_t n_bytes = 0;
    isb_pickle pickle = {0};
    isb_status status = isb_zip_read(zip, "data.pkl", MAX_PICKLE_BYTES, &bytes, &n_bytes, err);
    if (status == ISB_OK)
        status = isb_pickle_parse(bytes, n_bytes, is_known, &pickle, err);
    if (status == ISB_OK)
        status = read_entries(zip, pickle.root, file, checkpoint, err);
    isb_pickle_release(&pickle);
    free(bytes);
    return status;
}

static isb_status check_signature(const isb_tensor_file *file, isb_error *err)
{
    static const char zip_signature[] = "PK\3\4";
    static const char legacy_signature[] = "\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19";
    char start[32] = {0};
    size_t n_start = ISB_MIN(sizeof start, file->n_bytes);
    ISB_TRY(isb_file_read_at(file->descriptor, file->path, 0, start, n_start, err));
    ISB_TRY(isb_refuse_lfs_pointer(file->path, start, n_start, err));
    if (n_start < sizeof start)
        return isb_fail(err, ISB_DAMAGED, "%s: truncated: only %zu bytes", file->path, n_start);
    if (memcmp(start, zip_signature, strlen(zip_signature)) == 0)
        return ISB_OK;
    if (memmem(start, n_start, legacy_signature, strlen(legacy_signature)))
        return isb_fail(err, ISB_UNSUPPORTED,
                        "%s: PyTorch's legacy format is not supported: save it again with "
                        "PyTorch 1.6 or later",
                        file->path);
    return isb_fail(err, ISB_DAMAGED, "%s: not a file that torch.save wrote", file->path);
}

isb_status isb_pytorch_list(const isb_tensor_file *file, isb_checkpoint *checkpoint, isb_error *err)
{
    ISB_TRY(check_signature(file, err));
    isb_zip *zip = NULL;
    isb_status status = isb_zip_open(file, &zip, err);
    if (status == ISB_OK)
        status = read_archive(zip, file, checkpoint, err);
    if (status != ISB_OK)
        isb_error_prefix(err, "%s", file->path);
    isb_zip_destroy(zip);
    return status;
}
