#include "formats/gguf/container.h"

#include "base/buffer.h"
#include "base/file.h"
#include "base/utf8.h"

#include <float.h>
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <strings.h>
#include <sys/stat.h>
#include <unistd.h>

#define MAGIC "GGUF"

enum {
    MAX_HEADER_BYTES = 256 << 20,
    MAX_VALUES = 1 << 22, /* in all keys together */
    MAX_KEYS = 1 << 16,
    MAX_TENSORS = 1 << 17,
    MAX_NAME_BYTES = 255,
    MAX_TENSOR_DIMS = 4,
    MAX_PARTS = 999,
    DEFAULT_ALIGNMENT = 32,
    WINDOW_BYTES = 64 << 10,
};

typedef enum value_type {
    U8,
    I8,
    U16,
    I16,
    U32,
    I32,
    F32,
    BOOL,
    STRING,
    ARRAY,
    U64,
    I64,
    F64,
    N_VALUE_TYPES,
} value_type;

/* By ggml's ids. Those that are no isb_encoding are here so that a refusal can name them. */
static const char *const tensor_types[] = {
    [0] = "F32",      [1] = "F16",      [2] = "Q4_0",   [3] = "Q4_1",    [6] = "Q5_0",
    [7] = "Q5_1",     [8] = "Q8_0",     [9] = "Q8_1",   [10] = "Q2_K",   [11] = "Q3_K",
    [12] = "Q4_K",    [13] = "Q5_K",    [14] = "Q6_K",  [15] = "Q8_K",   [16] = "IQ2_XXS",
    [17] = "IQ2_XS",  [18] = "IQ3_XXS", [19] = "IQ1_S", [20] = "IQ4_NL", [21] = "IQ3_S",
    [22] = "IQ2_S",   [23] = "IQ4_XS",  [24] = "I8",    [25] = "I16",    [26] = "I32",
    [27] = "I64",     [28] = "F64",     [29] = "IQ1_M", [30] = "BF16",   [34] = "TQ1_0",
    [35] = "TQ2_0",   [39] = "MXFP4",   [40] = "NVFP4", [41] = "Q1_0",   [42] = "Q2_0",
    [43] = "F8_E4M3",
};

/* Messages lack the file's name, which the last caller puts first. */
typedef struct reader {
    const isb_tensor_file *file;
    bool skips_merges;
    uint64_t at;
    uint64_t window_start, window_end;
    isb_buffer text; /* the last string */
    uint64_t n_values, n_tensors;
    isb_error *err;
    char window[WINDOW_BYTES];
} reader;

static isb_status require_bytes(const reader *in, uint64_t n_bytes)
{
    if (n_bytes > in->file->n_bytes - in->at)
        return isb_fail(in->err, ISB_DAMAGED, "truncated or damaged: it ends inside its header");
    if (n_bytes > MAX_HEADER_BYTES - in->at)
        return isb_fail(in->err, ISB_UNSUPPORTED, "its header is over the limit of %d bytes",
                        MAX_HEADER_BYTES);
    return ISB_OK;
}

static isb_status take(reader *in, void *data, size_t n_bytes)
{
    ISB_TRY(require_bytes(in, n_bytes));
    for (size_t done = 0, n_taken = 0; done < n_bytes; done += n_taken, in->at += n_taken) {
        if (in->at == in->window_end) {
            in->window_start = in->at;
            in->window_end = ISB_MIN(in->at + WINDOW_BYTES, in->file->n_bytes);
            ISB_TRY(isb_file_read_at(in->file->descriptor, "its header", in->at, in->window,
                                     in->window_end - in->at, in->err));
        }
        n_taken = ISB_MIN(n_bytes - done, in->window_end - in->at);
        memcpy((char *)data + done, in->window + (in->at - in->window_start), n_taken);
    }
    return ISB_OK;
}

static isb_status take_string(reader *in)
{
    uint64_t n_bytes = 0;
    ISB_TRY(take(in, &n_bytes, sizeof n_bytes));
    ISB_TRY(require_bytes(in, n_bytes));
    in->text.n_bytes = 0;
    char *room = isb_buffer_extend(&in->text, n_bytes);
    return room ? take(in, room, n_bytes) : isb_fail_memory(in->err);
}

static isb_status take_name(reader *in, const char *of_what, char name[MAX_NAME_BYTES + 1])
{
    uint64_t start = in->at;
    ISB_TRY(take_string(in));
    size_t n_bytes = in->text.n_bytes;
    if (n_bytes == 0 || n_bytes > MAX_NAME_BYTES || strlen(in->text.bytes) < n_bytes ||
        isb_utf8_valid_bytes(in->text.bytes, n_bytes) < n_bytes)
        return isb_fail(in->err, ISB_DAMAGED,
                        "the name of the %s at byte %" PRIu64 " is not 1 to %d bytes of text",
                        of_what, start, MAX_NAME_BYTES);
    memcpy(name, in->text.bytes, n_bytes + 1);
    return ISB_OK;
}

/* JSON has no infinities, and a NaN must not pass for a number. */
static json_t *make_real(double value)
{
    return isnan(value) ? json_string("NaN") : json_real(fmax(-DBL_MAX, fmin(value, DBL_MAX)));
}

static json_t *make_number(value_type type, uint64_t bits)
{
    double wide = 0;
    switch (type) {
    case I8:
        return json_integer((int8_t)bits);
    case I16:
        return json_integer((int16_t)bits);
    case I32:
        return json_integer((int32_t)bits);
    case BOOL:
        return json_boolean(bits);
    case F32:
        return make_real(isb_element_read(ISB_F32, &(uint32_t){(uint32_t)bits}, 0));
    case F64:
        memcpy(&wide, &bits, sizeof wide);
        return make_real(wide);
    default:
        return type == U64 && bits > INT64_MAX ? json_real((double)bits)
                                               : json_integer((json_int_t)bits);
    }
}

/* `out` is NULL to pass over it. */
static isb_status take_scalar(reader *in, uint32_t type, json_t **out)
{
    static const uint8_t sizes[N_VALUE_TYPES] = {1, 1, 2, 2, 4, 4, 4, 1, 0, 0, 8, 8, 8};
    if (type == ARRAY)
        return isb_fail(in->err, ISB_UNSUPPORTED, "a list of lists is not supported");
    if (type >= N_VALUE_TYPES)
        return isb_fail(in->err, ISB_DAMAGED, "%" PRIu32 " is no type of value", type);
    if (++in->n_values > MAX_VALUES)
        return isb_fail(in->err, ISB_UNSUPPORTED, "the metadata has more than %d values",
                        MAX_VALUES);
    uint64_t bits = 0;
    ISB_TRY(type == STRING ? take_string(in) : take(in, &bits, sizes[type]));
    if (!out)
        return ISB_OK;
    *out = type == STRING ? json_stringn_nocheck(in->text.bytes, in->text.n_bytes)
                          : make_number(type, bits);
    return *out ? ISB_OK : isb_fail_memory(in->err);
}

/* The caller releases `*out`, even after a failure. */
static isb_status take_value(reader *in, bool keeps_items, json_t **out)
{
    uint32_t type = 0;
    ISB_TRY(take(in, &type, sizeof type));
    if (type != ARRAY)
        return take_scalar(in, type, out);
    uint64_t n_items = 0;
    ISB_TRY(take(in, &type, sizeof type));
    ISB_TRY(take(in, &n_items, sizeof n_items));
    *out = json_array();
    if (!*out)
        return isb_fail_memory(in->err);
    for (uint64_t i = 0; i < n_items; i++) {
        json_t *item = NULL;
        ISB_TRY(take_scalar(in, type, keeps_items ? &item : NULL));
        if (keeps_items && json_array_append_new(*out, item) != 0)
            return isb_fail_memory(in->err);
    }
    return ISB_OK;
}

static isb_status take_pair(reader *in, json_t *metadata)
{
    char key[MAX_NAME_BYTES + 1];
    ISB_TRY(take_name(in, "key", key));
    if (json_object_get(metadata, key))
        return isb_fail(in->err, ISB_DAMAGED, "the key %s is there twice", key);
    bool is_skipped = in->skips_merges && (strcmp(key, ISB_GGUF_TOKENIZER "merges") == 0 ||
                                           strcmp(key, ISB_GGUF_TOKENIZER "scores") == 0);
    json_t *value = NULL;
    isb_status status = take_value(in, !is_skipped, &value);
    if (status == ISB_OK)
        return json_object_set_new(metadata, key, value) == 0 ? ISB_OK : isb_fail_memory(in->err);
    json_decref(value);
    isb_error_prefix(in->err, "key %s", key);
    return status;
}

static isb_status take_version(reader *in)
{
    char magic[sizeof MAGIC] = "";
    uint32_t version = 0;
    ISB_TRY(take(in, magic, strlen(MAGIC)));
    if (strcmp(magic, MAGIC) != 0)
        return isb_fail(in->err, ISB_DAMAGED, "not a GGUF file");
    ISB_TRY(take(in, &version, sizeof version));
    if (version != 0 && version % (1U << 16) == 0)
        return isb_fail(in->err, ISB_UNSUPPORTED, "a big-endian GGUF file is not supported");
    if (version != 2 && version != 3)
        return isb_fail(in->err, ISB_UNSUPPORTED,
                        "GGUF version %" PRIu32 " is not supported, only 2 and 3", version);
    return ISB_OK;
}

static isb_status take_metadata(reader *in, json_t *metadata)
{
    uint64_t n_keys = 0;
    ISB_TRY(take_version(in));
    ISB_TRY(take(in, &in->n_tensors, sizeof in->n_tensors));
    ISB_TRY(take(in, &n_keys, sizeof n_keys));
    if (n_keys > MAX_KEYS || in->n_tensors > MAX_TENSORS)
        return isb_fail(in->err, ISB_UNSUPPORTED, "it has more than %d keys or %d tensors",
                        MAX_KEYS, MAX_TENSORS);
    for (uint64_t i = 0; i < n_keys; i++)
        ISB_TRY(take_pair(in, metadata));
    return ISB_OK;
}

static isb_status set_type(isb_tensor *tensor, uint32_t id, isb_error *err)
{
    const char *name = id < ISB_COUNT(tensor_types) ? tensor_types[id] : NULL;
    if (name)
        (void)snprintf(tensor->type_name, sizeof tensor->type_name, "%s", name);
    else
        (void)snprintf(tensor->type_name, sizeof tensor->type_name, "%" PRIu32, id);
    tensor->encoding = isb_find_encoding(tensor->type_name);
    if (tensor->encoding != ISB_NO_ENCODING)
        return ISB_OK;
    char known[256] = "";
    for (size_t i = 0; i < ISB_COUNT(tensor_types); i++)
        if (tensor_types[i] && isb_find_encoding(tensor_types[i]) != ISB_NO_ENCODING)
            (void)snprintf(known + strlen(known), sizeof known - strlen(known), ", %s",
                           tensor_types[i]);
    return isb_fail(err, ISB_UNSUPPORTED, "type %s is not supported, only%s", tensor->type_name,
                    known + 1);
}

static isb_status count_bytes(isb_tensor *tensor, isb_error *err)
{
    isb_encoding_info info = isb_describe_encoding(tensor->encoding);
    int64_t n_columns = tensor->dims[tensor->n_dims - 1];
    uint64_t n_values = 1;
    for (int32_t dim = 0; dim < tensor->n_dims; dim++)
        if (tensor->dims[dim] <= 0 ||
            __builtin_mul_overflow(n_values, (uint64_t)tensor->dims[dim], &n_values) ||
            n_values > 1ULL << 48)
            return isb_fail(err, ISB_DAMAGED, "it has a size of %" PRId64, tensor->dims[dim]);
    if (n_columns % info.block_values != 0)
        return isb_fail(err, ISB_DAMAGED, "its rows of %" PRId64 " are not whole blocks of %s",
                        n_columns, info.name);
    tensor->n_bytes = isb_encoded_bytes(tensor->encoding, n_values);
    return ISB_OK;
}

static isb_status take_description(reader *in, isb_tensor *tensor)
{
    uint32_t n_dims = 0;
    uint32_t type = 0;
    ISB_TRY(take(in, &n_dims, sizeof n_dims));
    if (n_dims < 1 || n_dims > MAX_TENSOR_DIMS)
        return isb_fail(in->err, ISB_DAMAGED, "it has %" PRIu32 " dimensions, not 1 to %d", n_dims,
                        MAX_TENSOR_DIMS);
    tensor->n_dims = (int32_t)n_dims;
    for (uint32_t dim = n_dims; dim-- > 0;)
        ISB_TRY(take(in, &tensor->dims[dim], sizeof *tensor->dims));
    ISB_TRY(take(in, &type, sizeof type));
    ISB_TRY(take(in, &tensor->offset, sizeof tensor->offset));
    ISB_TRY(set_type(tensor, type, in->err));
    return count_bytes(tensor, in->err);
}

static isb_status take_tensor(reader *in, isb_checkpoint *checkpoint)
{
    char name[MAX_NAME_BYTES + 1];
    ISB_TRY(take_name(in, "tensor", name));
    if (checkpoint->n_tensors == MAX_TENSORS)
        return isb_fail(in->err, ISB_UNSUPPORTED, "the parts have more than %d tensors",
                        MAX_TENSORS);
    if (!ISB_GROW(checkpoint->tensors, checkpoint->tensor_capacity, checkpoint->n_tensors + 1))
        return isb_fail_memory(in->err);
    isb_tensor *tensor = &checkpoint->tensors[checkpoint->n_tensors++];
    *tensor = (isb_tensor){.name = strdup(name), .file = in->file};
    isb_status status = tensor->name ? take_description(in, tensor) : isb_fail_memory(in->err);
    if (status != ISB_OK)
        isb_error_prefix(in->err, "tensor %s", name);
    return status;
}

/* The format has no checksum. But llama.cpp allows no gap between tensors, and so a changed shape,
 * type or offset nearly always shows here. */
static isb_status take_tensors(reader *in, const json_t *metadata, isb_checkpoint *checkpoint)
{
    const json_t *stated = json_object_get(metadata, "general.alignment");
    uint64_t alignment = stated ? (uint64_t)json_integer_value(stated) : DEFAULT_ALIGNMENT;
    if (alignment == 0 || alignment > UINT32_MAX || (alignment & (alignment - 1)) != 0)
        return isb_fail(in->err, ISB_DAMAGED, "general.alignment is not a power of two");
    size_t first = checkpoint->n_tensors;
    for (uint64_t i = 0; i < in->n_tensors; i++)
        ISB_TRY(take_tensor(in, checkpoint));

    uint64_t data_offset = ISB_ROUND_UP(in->at, alignment);
    uint64_t next = 0;
    for (size_t i = first; i < checkpoint->n_tensors; i++) {
        isb_tensor *tensor = &checkpoint->tensors[i];
        if (tensor->offset != next)
            return isb_fail(in->err, ISB_DAMAGED, "tensor %s does not begin where %s ends",
                            tensor->name, i > first ? tensor[-1].name : "the header");
        next += ISB_ROUND_UP(tensor->n_bytes, alignment);
        tensor->offset += data_offset;
        if (tensor->offset + tensor->n_bytes > in->file->n_bytes)
            return isb_fail(in->err, ISB_DAMAGED,
                            "tensor %s: the file is truncated: it has %" PRIu64
                            " bytes and this needs %" PRIu64,
                            tensor->name, in->file->n_bytes, tensor->offset + tensor->n_bytes);
    }
    return ISB_OK;
}

/* Without a checkpoint it reads only the metadata. The caller releases that, even after a failure.
 */
static isb_status read_header(const isb_tensor_file *file, json_t **metadata,
                              isb_checkpoint *checkpoint, isb_error *err)
{
    char start[32];
    size_t n_start = ISB_MIN(sizeof start, file->n_bytes);
    ISB_TRY(isb_file_read_at(file->descriptor, file->path, 0, start, n_start, err));
    ISB_TRY(isb_refuse_lfs_pointer(file->path, start, n_start, err));
    *metadata = json_object();
    reader *in = *metadata ? calloc(1, sizeof *in) : NULL;
    if (!in)
        return isb_fail_memory(err);
    in->file = file;
    in->skips_merges = checkpoint != NULL;
    in->err = err;
    isb_status status = take_metadata(in, *metadata);
    if (status == ISB_OK && checkpoint)
        status = take_tensors(in, *metadata, checkpoint);
    if (status != ISB_OK)
        isb_error_prefix(err, "%s", file->path);
    free(in->text.bytes);
    free(in);
    return status;
}

static json_int_t get_integer(const json_t *metadata, const char *key)
{
    return json_integer_value(json_object_get(metadata, key));
}

static isb_status require_first_part(const char *path, const json_t *metadata, isb_error *err)
{
    if (get_integer(metadata, "split.no") == 0)
        return ISB_OK;
    return isb_fail(err, ISB_INVALID, "%s: a later part of a split model: name the first", path);
}

isb_status isb_gguf_read_metadata(const char *path, json_t **out, isb_error *err)
{
    *out = NULL;
    isb_tensor_file file = {.path = (char *)path};
    ISB_TRY(isb_file_open(path, &file.descriptor, &file.n_bytes, err));
    isb_status status = read_header(&file, out, NULL, err);
    close(file.descriptor);
    if (status == ISB_OK)
        status = require_first_part(path, *out, err);
    if (status != ISB_OK) {
        json_decref(*out);
        *out = NULL;
    }
    return status;
}

static isb_status add_file(isb_checkpoint *checkpoint, const char *path, json_t **metadata,
                           isb_error *err)
{
    isb_tensor_file *file = &checkpoint->files[checkpoint->n_files++];
    *file = (isb_tensor_file){.path = strdup(path), .descriptor = -1};
    if (!file->path)
        return isb_fail_memory(err);
    ISB_TRY(isb_file_open(path, &file->descriptor, &file->n_bytes, err));
    return read_header(file, metadata, checkpoint, err);
}

static isb_status add_later_part(isb_checkpoint *checkpoint, isb_gguf_part part,
                                 const json_t *first, isb_error *err)
{
    isb_path path;
    ISB_TRY(isb_path_format(&path, err, ISB_GGUF_PART_FORMAT, part.stem_bytes, checkpoint->path,
                            part.number, part.count));
    json_t *own = NULL;
    isb_status status = add_file(checkpoint, path.text, &own, err);
    if (status == ISB_OK &&
        (get_integer(own, "split.no") != part.number - 1 ||
         get_integer(own, "split.count") != part.count ||
         get_integer(own, "split.tensors.count") != get_integer(first, "split.tensors.count")))
        status = isb_fail(err, ISB_DAMAGED, "%s: its header is not that of part %d of this model",
                          path.text, part.number);
    json_decref(own);
    return status;
}

isb_status isb_gguf_list(const char *path, json_t **metadata, isb_checkpoint *checkpoint,
                         isb_error *err)
{
    isb_gguf_part part = isb_gguf_read_name(path);
    checkpoint->path = strdup(path);
    checkpoint->files = calloc((size_t)part.count + 1, sizeof *checkpoint->files);
    if (!checkpoint->path || !checkpoint->files)
        return isb_fail_memory(err);
    ISB_TRY(add_file(checkpoint, path, metadata, err));
    ISB_TRY(require_first_part(path, *metadata, err));
    json_int_t n_parts = get_integer(*metadata, "split.count");
    if (n_parts > MAX_PARTS)
        return isb_fail(err, ISB_UNSUPPORTED, "%s: it has more than %d parts", path, MAX_PARTS);
    if (n_parts > 1 && (part.number != 1 || part.count != n_parts))
        return isb_fail(err, ISB_INVALID,
                        "%s: the first of %d parts must be named NAME-00001-of-%05d.gguf", path,
                        (int)n_parts, (int)n_parts);
    for (part.number = 2; part.number <= n_parts; part.number++)
        ISB_TRY(add_later_part(checkpoint, part, *metadata, err));
    return isb_checkpoint_sort(checkpoint, err);
}

bool isb_has_gguf_suffix(const char *name)
{
    size_t length = strlen(name);
    return length >= strlen(ISB_GGUF_SUFFIX) &&
           strcasecmp(name + length - strlen(ISB_GGUF_SUFFIX), ISB_GGUF_SUFFIX) == 0;
}

bool isb_is_gguf(const char *path)
{
    struct stat status;
    if (stat(path, &status) == 0 && S_ISDIR(status.st_mode))
        return false;
    if (isb_has_gguf_suffix(path))
        return true;
    char magic[sizeof MAGIC] = "";
    int descriptor = -1;
    uint64_t n_bytes = 0;
    if (isb_file_open(path, &descriptor, &n_bytes, NULL) != ISB_OK)
        return false;
    (void)isb_file_read_at(descriptor, path, 0, magic, strlen(MAGIC), NULL);
    close(descriptor);
    return strcmp(magic, MAGIC) == 0;
}

isb_gguf_part isb_gguf_read_name(const char *name)
{
    static const char digits[] = "0123456789";
    int length = (int)strlen(name);
    int stem_bytes = length - (int)strlen("-00001-of-00003" ISB_GGUF_SUFFIX);
    const char *end = name + ISB_MAX(stem_bytes, 0);
    if (stem_bytes >= 0 && end[0] == '-' && strspn(end + 1, digits) == 5 &&
        strncmp(end + 6, "-of-", 4) == 0 && strspn(end + 10, digits) == 5 &&
        strcmp(end + 15, ISB_GGUF_SUFFIX) == 0)
        return (isb_gguf_part){stem_bytes, (int)strtol(end + 1, NULL, 10),
                               (int)strtol(end + 10, NULL, 10)};
    return (isb_gguf_part){length - (isb_has_gguf_suffix(name) ? (int)strlen(ISB_GGUF_SUFFIX) : 0),
                           1, 0};
}
