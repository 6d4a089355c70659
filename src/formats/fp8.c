#include "formats/fp8.h"

#include "base/file.h"
#include "base/memory.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#define SCALES_SUFFIX "_scale_inv"

typedef struct isb_block_scales {
    isb_tensor factors; /* without its name */
    uint64_t block_rows, block_columns;
} isb_block_scales;

static isb_status check_matrix(const isb_tensor *tensor, isb_error *err)
{
    uint64_t n_values = 0;
    if (tensor->n_dims != 2)
        return isb_fail(err, ISB_UNSUPPORTED, "%s: tensor %s is F8_E4M3, but is not a matrix",
                        tensor->file->path, tensor->name);
    if (__builtin_mul_overflow(tensor->dims[0], tensor->dims[1], &n_values) ||
        n_values != tensor->n_bytes || n_values == 0)
        return isb_fail(err, ISB_DAMAGED,
                        "%s: tensor %s: its shape does not match its %" PRIu64 " bytes",
                        tensor->file->path, tensor->name, tensor->n_bytes);
    return ISB_OK;
}

static isb_status check_factors(const isb_tensor *tensor, const isb_tensor *factors,
                                int64_t block_rows, int64_t block_columns, isb_error *err)
{
    if (!factors)
        return isb_fail(err, ISB_DAMAGED,
                        "%s: tensor %s is F8_E4M3, but tensor %s" SCALES_SUFFIX " is missing",
                        tensor->file->path, tensor->name, tensor->name);
    if (factors->encoding == ISB_NO_ENCODING)
        return isb_fail(err, ISB_UNSUPPORTED,
                        "%s: tensor %s is %s; scales must be F32, BF16 or F16", factors->file->path,
                        factors->name, factors->type_name);
    int64_t n_rows = ISB_CEIL_DIV(tensor->dims[0], block_rows);
    int64_t n_columns = ISB_CEIL_DIV(tensor->dims[1], block_columns);
    bool is_one = factors->n_bytes == isb_encoded_bytes(factors->encoding, 1);
    if (!(is_one && n_rows == 1 && n_columns == 1) &&
        (factors->n_dims != 2 || factors->dims[0] != n_rows || factors->dims[1] != n_columns))
        return isb_fail(err, ISB_DAMAGED,
                        "%s: tensor %s has %zu scales, but must have shape [%" PRId64 ", %" PRId64
                        "] for blocks of %" PRId64 " by %" PRId64,
                        factors->file->path, factors->name,
                        (size_t)(factors->n_bytes / isb_encoded_bytes(factors->encoding, 1)),
                        n_rows, n_columns, block_rows, block_columns);
    return ISB_OK;
}

/* `is_factors` has a flag for each of the checkpoint's tensors. */
static isb_status attach_factors(const isb_checkpoint *checkpoint, isb_tensor *tensor,
                                 int64_t block_rows, int64_t block_columns, bool *is_factors,
                                 isb_error *err)
{
    char *name = NULL;
    ISB_TRY(check_matrix(tensor, err));
    if (asprintf(&name, "%s" SCALES_SUFFIX, tensor->name) < 0)
        return isb_fail_memory(err);
    const isb_tensor *factors = isb_checkpoint_find(checkpoint, name);
    free(name);
    ISB_TRY(check_factors(tensor, factors, block_rows, block_columns, err));

    tensor->scales = malloc(sizeof *tensor->scales);
    if (!tensor->scales)
        return isb_fail_memory(err);
    *tensor->scales = (isb_block_scales){*factors, (uint64_t)block_rows, (uint64_t)block_columns};
    tensor->scales->factors.name = NULL;
    tensor->scales->factors.dims[1] = ISB_CEIL_DIV(tensor->dims[1], block_columns);
    is_factors[factors - checkpoint->tensors] = true;

    (void)snprintf(tensor->type_name, sizeof tensor->type_name, "BF16");
    tensor->encoding = ISB_ENCODING_BF16;
    tensor->n_bytes =
        isb_encoded_bytes(tensor->encoding, tensor->n_bytes); /* FP8 is a byte a value */
    return ISB_OK;
}

isb_status isb_checkpoint_widen_fp8(isb_checkpoint *checkpoint, int64_t block_rows,
                                    int64_t block_columns, isb_error *err)
{
    if (ISB_MIN(block_rows, block_columns) < 1 || ISB_MAX(block_rows, block_columns) > INT32_MAX)
        return isb_fail(err, ISB_DAMAGED, "%s: FP8 blocks cannot be %" PRId64 " by %" PRId64,
                        checkpoint->path, block_rows, block_columns);
    bool *is_factors = calloc(checkpoint->n_tensors, sizeof *is_factors);
    if (!is_factors)
        return isb_fail_memory(err);
    /* Factors sort after their matrix, so they are still as the file has them when it is met. */
    isb_status status = ISB_OK;
    for (size_t i = 0; i < checkpoint->n_tensors && status == ISB_OK; i++)
        if (strcmp(checkpoint->tensors[i].type_name, "F8_E4M3") == 0)
            status = attach_factors(checkpoint, &checkpoint->tensors[i], block_rows, block_columns,
                                    is_factors, err);
    if (status == ISB_OK)
        isb_checkpoint_drop(checkpoint, is_factors);
    free(is_factors);
    return status;
}

/* `factors` begins with the row of blocks that holds the first value. */
static float find_factor(const isb_tensor *tensor, const void *factors, uint64_t first_value,
                         size_t at)
{
    const isb_block_scales *scales = tensor->scales;
    uint64_t n_columns = (uint64_t)tensor->dims[1];
    uint64_t block_row = (first_value + at) / n_columns / scales->block_rows -
                         first_value / n_columns / scales->block_rows;
    uint64_t block = (first_value + at) % n_columns / scales->block_columns;
    return isb_decode_value(scales->factors.encoding, factors,
                            block_row * (uint64_t)scales->factors.dims[1] + block);
}

static void widen(const isb_tensor *tensor, const void *factors, uint64_t first_value,
                  const uint8_t *bytes, uint16_t *values, size_t n_values)
{
    float widened[256];
    for (unsigned byte = 0; byte < ISB_COUNT(widened); byte++)
        widened[byte] = isb_e4m3_widen(byte);

    uint64_t block_columns = tensor->scales->block_columns;
    uint64_t n_columns = (uint64_t)tensor->dims[1];
    for (size_t at = 0; at < n_values;) {
        float factor = find_factor(tensor, factors, first_value, at);
        uint64_t column = (first_value + at) % n_columns;
        uint64_t end_column = ISB_MIN(n_columns, (column / block_columns + 1) * block_columns);
        for (size_t end = ISB_MIN(n_values, at + end_column - column); at < end; at++)
            values[at] = isb_bf16_round(widened[bytes[at]] * factor);
    }
}

static void make_blocks(const isb_tensor *tensor, const void *factors, uint64_t first_value,
                        const uint8_t *bytes, isb_fp8_block *blocks, size_t n_values)
{
    for (size_t at = 0; at < n_values; at += ISB_FP8_VALUES, blocks++) {
        blocks->scale = find_factor(tensor, factors, first_value, at);
        memmove(blocks->codes, bytes + at, ISB_FP8_VALUES);
    }
}

bool isb_fp8_has_blocks(const isb_tensor *tensor)
{
    uint64_t block_columns = tensor->scales->block_columns;
    return block_columns % ISB_FP8_VALUES == 0 || block_columns >= (uint64_t)tensor->dims[1];
}

isb_status isb_fp8_read(const isb_tensor *tensor, uint64_t first_byte, void *data, size_t n_bytes,
                        isb_error *err)
{
    if (n_bytes == 0)
        return ISB_OK;
    isb_encoding_info info = isb_describe_encoding(tensor->encoding);
    uint64_t first_value = first_byte / info.block_bytes * info.block_values;
    size_t n_values = n_bytes / info.block_bytes * info.block_values;
    /* At the end of the data, where no write overtakes the reads. */
    uint8_t *bytes = (uint8_t *)data + n_bytes - n_values;
    ISB_TRY(isb_file_read_at(tensor->file->descriptor, tensor->file->path,
                             tensor->offset + first_value, bytes, n_values, err));

    const isb_tensor *stored = &tensor->scales->factors;
    uint64_t n_columns = (uint64_t)tensor->dims[1];
    uint64_t first_row = first_value / n_columns / tensor->scales->block_rows;
    uint64_t last_row = (first_value + n_values - 1) / n_columns / tensor->scales->block_rows;
    size_t row_bytes = isb_encoded_bytes(stored->encoding, (uint64_t)stored->dims[1]);
    size_t factor_bytes = (last_row - first_row + 1) * row_bytes;
    void *factors = malloc(factor_bytes);
    if (!factors)
        return isb_fail_memory(err);
    isb_status status =
        isb_file_read_at(stored->file->descriptor, stored->file->path,
                         stored->offset + first_row * row_bytes, factors, factor_bytes, err);
    if (status == ISB_OK && tensor->encoding == ISB_ENCODING_FP8_128)
        make_blocks(tensor, factors, first_value, bytes, data, n_values);
    else if (status == ISB_OK)
        widen(tensor, factors, first_value, bytes, data, n_values);
    free(factors);
    return status;
}
