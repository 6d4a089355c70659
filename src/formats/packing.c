/* Finding the tensors of one packed matrix, and choosing the encoding that it is read in. */
#include "formats/packing.h"

#include "base/memory.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

enum {
    MAX_SIDE = 1 << 22,
    MAX_NAME_BYTES = 255,
    BLOCK_VALUES = 32,
    LONG_BLOCK_VALUES = 128,
    NVFP4_GROUP_VALUES = 16,
};

/* One matrix, while its tensors are being found. */
typedef struct module {
    const isb_checkpoint *checkpoint;
    const isb_packed_format *format;
    bool *is_taken; /* for each of the checkpoint's tensors */
    const isb_tensor *codes;
    int stem_bytes;           /* of its name, with the last dot */
    const isb_tensor *groups; /* or NULL */
    isb_error *err;
    isb_packing packing;
} module;

static bool has_type(const isb_tensor *tensor, const char *type)
{
    return strcmp(tensor->type_name, type) == 0;
}

static isb_status refuse(const module *job, const isb_tensor *tensor)
{
    return isb_fail(job->err, ISB_UNSUPPORTED,
                    "%s: tensor %s, of %s, has a type or a shape that does not fit the "
                    "quantization_config or its module's other tensors",
                    tensor->file->path, tensor->name, tensor->type_name);
}

/* NULL if the module has no such tensor. */
static const isb_tensor *take(module *job, const char *ending)
{
    char name[2 * MAX_NAME_BYTES];
    (void)snprintf(name, sizeof name, "%.*s%s", job->stem_bytes, job->codes->name, ending);
    const isb_tensor *found = isb_checkpoint_find(job->checkpoint, name);
    if (found)
        job->is_taken[found - job->checkpoint->tensors] = true;
    return found;
}

static isb_status require(module *job, const char *ending, const isb_tensor **out)
{
    *out = take(job, ending);
    if (*out)
        return ISB_OK;
    return isb_fail(
        job->err, ISB_DAMAGED, "%s: tensor %s is quantised, but tensor %.*s%s is missing",
        job->codes->file->path, job->codes->name, job->stem_bytes, job->codes->name, ending);
}

static isb_status find_optional(module *job, const char *ending, bool is_needed,
                                const isb_tensor **out)
{
    *out = take(job, ending);
    return is_needed ? require(job, ending, out) : ISB_OK;
}

/* As a matrix's: a scalar has one row and one column, and a vector one column. 0 if it is wrong. */
static size_t side_of(const isb_tensor *tensor, int32_t dim)
{
    int64_t size = dim < tensor->n_dims ? tensor->dims[dim] : 1;
    return tensor->n_dims <= 2 && size <= MAX_SIDE ? (size_t)size : 0;
}

/* `grid` has its shape and its order. The tensor gives the rest, and must fit. */
static isb_status place_grid(const module *job, const isb_tensor *tensor, isb_grid *grid)
{
    size_t n_words[2];
    grid->file = tensor->file;
    grid->offset = tensor->offset;
    if (grid->word_bytes == 0 || grid->n_rows == 0 || grid->n_columns == 0 ||
        ISB_MAX(grid->n_rows, grid->n_columns) > MAX_SIDE)
        return refuse(job, tensor);
    isb_grid_count_words(grid, n_words);
    bool fits = side_of(tensor, 0) == n_words[0] && side_of(tensor, 1) == n_words[1] &&
                tensor->n_bytes == n_words[0] * n_words[1] * grid->word_bytes;
    return fits ? ISB_OK : refuse(job, tensor);
}

/* Its words have no bytes if the tensor is not of packed integers. */
static isb_grid integer_grid(const isb_tensor *tensor, size_t n_rows, size_t n_columns, size_t bits)
{
    bool is_known = has_type(tensor, "I32") && (bits == 4 || bits == 8);
    return (isb_grid){.n_rows = n_rows,
                      .n_columns = n_columns,
                      .bits = (unsigned)bits,
                      .word_bytes = is_known ? 4 : 0};
}

/* Likewise, with a number in each word, or two of E2M1. */
static isb_grid simple_grid(const isb_tensor *tensor, isb_number_kind of_u8)
{
    isb_grid grid = {
        .n_rows = side_of(tensor, 0), .n_columns = side_of(tensor, 1), .word_bytes = 1};
    if (has_type(tensor, "U8")) {
        grid.kind = of_u8;
        grid.n_columns *= of_u8 == ISB_E2M1 ? 2 : 1;
    } else if (has_type(tensor, "I8") || has_type(tensor, "F8_E4M3")) {
        grid.kind = has_type(tensor, "I8") ? ISB_SIGNED_BYTE : ISB_E4M3;
    } else {
        grid.kind = ISB_PLAIN_FLOAT;
        grid.encoding = tensor->encoding;
        grid.word_bytes = (unsigned)isb_encoded_bytes(tensor->encoding, 1);
    }
    grid.bits = grid.kind == ISB_E2M1 ? 4 : 8 * grid.word_bytes;
    return grid;
}

/* ---- AWQ and GPTQ ---------------------------------------------------------------------------- */

static isb_status find_transposed(module *job)
{
    isb_packing *out = &job->packing;
    const isb_tensor *scales = NULL;
    const isb_tensor *zeros = NULL;
    ISB_TRY(require(job, "scales", &scales));
    ISB_TRY(require(job, "qzeros", &zeros));
    size_t n_groups = side_of(scales, 0);
    size_t n_rows = side_of(scales, 1);
    if (n_rows == 0 || scales->encoding == ISB_NO_ENCODING)
        return refuse(job, scales);
    out->scales = simple_grid(scales, ISB_E8M0);
    out->scales.n_rows = n_rows;
    out->scales.n_columns = n_groups;

    /* GPTQ's `dynamic` lets modules differ in their bits. */
    bool is_awq = job->format->packer == ISB_PACKED_BY_AWQ;
    size_t bits = is_awq ? 4 : side_of(zeros, 1) * 32 / n_rows;
    size_t n_columns = side_of(job->codes, 0) * (is_awq ? 1 : 32 / ISB_MAX(bits, 1));
    out->codes = integer_grid(job->codes, n_rows, n_columns, bits);
    out->zeros = integer_grid(zeros, n_rows, n_groups, bits);
    out->codes.is_transposed = out->scales.is_transposed = out->zeros.is_transposed = true;
    out->zeros.packs_rows = true;
    out->codes.packs_rows = out->codes.has_awqs_order = out->zeros.has_awqs_order = is_awq;
    out->zeros.bias = job->format->zeros_lack_one;
    /* GPTQ's last group may be short, and then only g_idx tells the groups' size. */
    size_t group_columns = n_columns / ISB_MAX(n_groups, 1);
    bool is_uneven = (group_columns & (group_columns - 1)) != 0;
    if (!is_awq)
        ISB_TRY(find_optional(
            job, "g_idx", n_groups > 1 && (is_uneven || job->format->needs_groups), &job->groups));
    ISB_TRY(place_grid(job, scales, &out->scales));
    ISB_TRY(place_grid(job, zeros, &out->zeros));
    return place_grid(job, job->codes, &out->codes);
}

/* ---- compressed-tensors, ModelOpt and FP8 ---------------------------------------------------- */

static isb_status find_packed_integers(module *job)
{
    const isb_tensor *shape = NULL;
    ISB_TRY(require(job, "weight_shape", &shape));
    union {
        int64_t wide[2];
        int32_t narrow[2];
    } sizes = {{0}};
    bool is_wide = has_type(shape, "I64");
    if ((!is_wide && !has_type(shape, "I32")) ||
        shape->n_bytes != (is_wide ? sizeof sizes.wide : sizeof sizes.narrow))
        return refuse(job, shape);
    ISB_TRY(isb_tensor_read(shape, 0, &sizes, shape->n_bytes, job->err));
    size_t n_rows = (size_t)(is_wide ? sizes.wide[0] : sizes.narrow[0]);
    size_t n_columns = (size_t)(is_wide ? sizes.wide[1] : sizes.narrow[1]);
    bool has_nibbles = side_of(job->codes, 1) == ISB_CEIL_DIV(n_columns, 8);
    job->packing.codes = integer_grid(job->codes, n_rows, n_columns, has_nibbles ? 4 : 8);
    return ISB_OK;
}

static isb_status read_factor(module *job, const isb_tensor *tensor, float *out)
{
    uint32_t stored = 0;
    if (tensor->encoding == ISB_NO_ENCODING ||
        tensor->n_bytes != isb_encoded_bytes(tensor->encoding, 1))
        return refuse(job, tensor);
    ISB_TRY(isb_tensor_read(tensor, 0, &stored, tensor->n_bytes, job->err));
    *out = isb_decode_value(tensor->encoding, &stored, 0);
    if (isfinite(*out) && *out > 0)
        return ISB_OK;
    return isb_fail(job->err, ISB_DAMAGED, "%s: tensor %s is %g", tensor->file->path, tensor->name,
                    *out);
}

/* NVFP4's scale of the whole matrix: ModelOpt multiplies by it, and compressed-tensors divides. */
static isb_status find_global_scale(module *job)
{
    bool divides = strcmp(isb_name_ending(job->codes->name), "weight_packed") == 0;
    const isb_tensor *scale = NULL;
    ISB_TRY(require(job, divides ? "weight_global_scale" : "weight_scale_2", &scale));
    return read_factor(job, scale, divides ? &job->packing.divisor : &job->packing.multiplier);
}

static isb_status find_zeros(module *job, const isb_tensor *zeros)
{
    isb_packing *out = &job->packing;
    out->zeros = integer_grid(zeros, out->scales.n_rows, out->scales.n_columns, out->codes.bits);
    out->zeros.packs_rows = true;
    if (has_type(zeros, "I8")) {
        out->zeros.word_bytes = 1;
        out->zeros.bits = 8;
        out->zeros.bias = 1U << (out->codes.bits - 1);
    }
    return place_grid(job, zeros, &out->zeros);
}

static isb_status find_by_row(module *job)
{
    isb_packing *out = &job->packing;
    const isb_tensor *scales = NULL;
    if (has_type(job->codes, "I32"))
        ISB_TRY(find_packed_integers(job));
    else
        out->codes = simple_grid(job->codes, ISB_E2M1);
    if (out->codes.kind == ISB_PLAIN_FLOAT || job->codes->n_dims != 2)
        return refuse(job, job->codes);
    ISB_TRY(place_grid(job, job->codes, &out->codes));
    ISB_TRY(require(job, "weight_scale", &scales));
    out->scales = simple_grid(scales, ISB_E8M0);
    /* Bytes with other scales would be ModelOpt's 4-bit integers. */
    if (out->scales.kind == ISB_SIGNED_BYTE ||
        (out->codes.kind == ISB_E2M1 && out->scales.kind == ISB_PLAIN_FLOAT))
        return refuse(job, scales);
    ISB_TRY(place_grid(job, scales, &out->scales));
    if (out->codes.kind == ISB_E2M1 && out->scales.kind == ISB_E4M3)
        ISB_TRY(find_global_scale(job));
    /* Floats are symmetric, though old files hold their zeros. */
    bool has_integers = out->codes.kind <= ISB_SIGNED_BYTE;
    const isb_packed_format *format = job->format;
    const isb_tensor *zeros = NULL;
    ISB_TRY(find_optional(job, "weight_g_idx", has_integers && format->needs_groups, &job->groups));
    ISB_TRY(find_optional(job, "weight_zero_point", has_integers && format->needs_zeros, &zeros));
    return zeros && has_integers ? find_zeros(job, zeros) : ISB_OK;
}

/* ---- Groups, and the encoding ---------------------------------------------------------------- */

static isb_status size_groups(module *job)
{
    isb_packing *out = &job->packing;
    size_t n_rows = out->codes.n_rows;
    size_t n_columns = out->codes.n_columns;
    out->block_rows = (size_t)job->format->block_rows;
    out->group_columns = (size_t)job->format->block_columns;
    if (out->block_rows > 0 && out->scales.n_rows == ISB_CEIL_DIV(n_rows, out->block_rows) &&
        out->scales.n_columns == ISB_CEIL_DIV(n_columns, out->group_columns))
        return ISB_OK;
    out->block_rows = n_rows / out->scales.n_rows;
    out->group_columns = ISB_CEIL_DIV(n_columns, out->scales.n_columns);
    bool is_one = out->scales.n_rows == 1 && out->scales.n_columns == 1;
    if ((!is_one && out->scales.n_rows != n_rows) ||
        (!job->groups && n_columns % out->scales.n_columns != 0))
        return isb_fail(job->err, ISB_DAMAGED,
                        "%s: tensor %s has [%zu, %zu] values, which [%zu, %zu] scales do not fit",
                        job->codes->file->path, job->codes->name, n_rows, n_columns,
                        out->scales.n_rows, out->scales.n_columns);
    return ISB_OK;
}

static isb_status read_groups(const module *job, isb_packing *out)
{
    size_t n_columns = out->codes.n_columns;
    ISB_TRY(isb_tensor_read(job->groups, 0, out->groups, job->groups->n_bytes, job->err));
    size_t n_first = 0;
    size_t n_unset = 0;
    for (size_t at = 0; at < n_columns; at++) {
        n_first += out->groups[at] == 0;
        n_unset += out->groups[at] == -1;
    }
    /* compressed-tensors leaves it so when it is not in use. */
    if (n_unset == n_columns && n_columns % out->scales.n_columns == 0)
        return ISB_OK;
    out->group_columns = ISB_MAX(n_first, 1);
    for (size_t at = 0; at < n_columns; at++) {
        if ((size_t)out->groups[at] >= out->scales.n_columns)
            return isb_fail(job->err, ISB_DAMAGED, "%s: tensor %s names group %" PRId32 " of %zu",
                            job->groups->file->path, job->groups->name, out->groups[at],
                            out->scales.n_columns);
        out->has_scattered_groups |= (size_t)out->groups[at] != at / out->group_columns;
    }
    return ISB_OK;
}

/* Drops the zeros if all are the middle code. */
static isb_status check_zeros(const module *job, isb_packing *out)
{
    uint8_t *zeros = NULL;
    isb_status status = isb_grid_read_codes(&out->zeros, 0, out->zeros.n_rows, &zeros, job->err);
    unsigned middle = 1U << (out->codes.bits - 1);
    bool all_middle = true;
    for (size_t i = 0; status == ISB_OK && i < out->zeros.n_rows * out->zeros.n_columns; i++) {
        all_middle &= zeros[i] == middle;
        if (zeros[i] >= 2 * middle || (zeros[i] != middle && job->format->is_symmetric))
            status = isb_fail(job->err, ISB_DAMAGED, "%s: tensor %s has a zero point of %d%s",
                              job->codes->file->path, job->codes->name, zeros[i],
                              job->format->is_symmetric
                                  ? ", but sym is true: is its checkpoint_format wrong?"
                                  : "");
    }
    free(zeros);
    if (all_middle)
        out->zeros.file = NULL;
    return status;
}

/* Blocks hold the same values if each lies in one group, and a half holds its scale. A half
 * may round a bf16 scale below 2^-17, by at most 2^-25: less than bf16 would round the other
 * values, but too much for f32. */
static isb_encoding choose_encoding(const isb_packing *packing, isb_encoding widened)
{
    const isb_grid *codes = &packing->codes;
    if (packing->has_scattered_groups || codes->n_columns % BLOCK_VALUES != 0)
        return widened;
    bool has_long_blocks = codes->n_columns % LONG_BLOCK_VALUES == 0;
    if (codes->kind == ISB_E2M1 && packing->scales.kind == ISB_E4M3) {
        bool fits = has_long_blocks && packing->group_columns == NVFP4_GROUP_VALUES;
        return fits && widened != ISB_ENCODING_F32 ? ISB_ENCODING_NVFP4_128 : widened;
    }
    if (packing->group_columns % BLOCK_VALUES != 0)
        return widened;
    if (codes->kind == ISB_E2M1 && packing->scales.kind == ISB_E8M0)
        return ISB_ENCODING_MXFP4;
    if (codes->kind > ISB_SIGNED_BYTE || packing->scales.kind != ISB_PLAIN_FLOAT ||
        packing->scales.encoding == ISB_ENCODING_F32 ||
        (packing->scales.encoding == ISB_ENCODING_BF16 && widened == ISB_ENCODING_F32))
        return widened;
    if (packing->zeros.file && codes->bits == 4 && has_long_blocks &&
        packing->group_columns % LONG_BLOCK_VALUES == 0)
        return ISB_ENCODING_UINT4_128;
    /* A code less its zero needs one more bit. */
    if (packing->zeros.file)
        return codes->bits == 4 ? ISB_ENCODING_Q5_0 : widened;
    return codes->bits == 4 ? ISB_ENCODING_Q4_0 : ISB_ENCODING_Q8_0;
}

static isb_status attach_packing(module *job, isb_tensor *tensor)
{
    ISB_TRY(job->format->packer == ISB_PACKED_BY_ROW ? find_by_row(job) : find_transposed(job));
    ISB_TRY(size_groups(job));
    size_t group_bytes = job->groups ? job->packing.codes.n_columns * sizeof(int32_t) : 0;
    if (job->groups && (!has_type(job->groups, "I32") || job->groups->n_bytes != group_bytes))
        return refuse(job, job->groups);
    isb_packing *packing = tensor->packing = malloc(sizeof *packing + group_bytes);
    if (!packing)
        return isb_fail_memory(job->err);
    *packing = job->packing;
    if (job->groups)
        ISB_TRY(read_groups(job, packing));
    if (packing->zeros.file)
        ISB_TRY(check_zeros(job, packing));
    tensor->encoding = choose_encoding(packing, job->format->widened);
    tensor->n_dims = 2;
    tensor->dims[0] = (int64_t)packing->codes.n_rows;
    tensor->dims[1] = (int64_t)packing->codes.n_columns;
    tensor->n_bytes =
        isb_encoded_bytes(tensor->encoding, packing->codes.n_rows * packing->codes.n_columns);
    return ISB_OK;
}

isb_status isb_packing_attach(const isb_checkpoint *checkpoint, const isb_packed_format *format,
                              isb_tensor *codes, bool *is_taken, isb_error *err)
{
    if (strlen(codes->name) > MAX_NAME_BYTES)
        return isb_fail(err, ISB_UNSUPPORTED, "%s: a name has more than %d bytes: tensor %s",
                        codes->file->path, MAX_NAME_BYTES, codes->name);
    module job = {.checkpoint = checkpoint,
                  .format = format,
                  .codes = codes,
                  .stem_bytes = (int)(isb_name_ending(codes->name) - codes->name),
                  .packing = {.multiplier = 1, .divisor = 1},
                  .err = err};
    job.is_taken = is_taken;
    return attach_packing(&job, codes);
}
