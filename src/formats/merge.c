#include "formats/merge.h"

#include "base/blocks.h"
#include "base/memory.h"

#include <stdlib.h>

enum {
    TILE = 32 /* columns whose sums stay in registers */
};

static uint64_t count_values(const isb_tensor *tensor)
{
    isb_encoding_info info = isb_describe_encoding(tensor->encoding);
    return tensor->n_bytes / info.block_bytes * info.block_values;
}

isb_status isb_merge_attach(isb_tensor *tensor, const isb_tensor *source, size_t rank,
                            isb_error *err)
{
    if (source->merge)
        source = &source->merge->source;
    size_t n_left = rank * (size_t)source->dims[0];
    /* The last tile may reach past the last row. */
    size_t n_right = rank * (size_t)source->dims[1] + TILE;
    isb_merge *merge = calloc(1, sizeof *merge + (n_left + n_right) * sizeof(float));
    if (!merge)
        return isb_fail_memory(err);
    merge->source = *source;
    merge->source.name = NULL;
    merge->rank = rank;
    merge->left = merge->factors;
    merge->right = merge->factors + n_left;

    free(tensor->merge);
    tensor->merge = merge;
    if (isb_is_quantised(tensor->encoding))
        tensor->encoding = ISB_ENCODING_F32;
    tensor->file = merge->source.file;
    tensor->n_dims = merge->source.n_dims;
    memcpy(tensor->dims, merge->source.dims, sizeof tensor->dims);
    tensor->n_bytes = isb_encoded_bytes(tensor->encoding, count_values(&merge->source));
    return ISB_OK;
}

static void add_product(const isb_merge *merge, size_t row, size_t column, float values[TILE])
{
    const float *left = merge->left + row * merge->rank;
    const float *right = merge->right + column;
    float sums[TILE] = {0};
    for (size_t j = 0; j < merge->rank; j++, right += merge->source.dims[1]) {
#pragma GCC unroll 32
        for (size_t i = 0; i < TILE; i++)
            sums[i] += left[j] * right[i];
    }
    for (size_t i = 0; i < TILE; i++)
        values[i] += merge->scale * sums[i];
}

static void merge_values(const isb_tensor *tensor, uint64_t first_value, const float *stored,
                         void *values, size_t n_values)
{
    const isb_merge *merge = tensor->merge;
    isb_element to = isb_plain_element(tensor->encoding);
    uint64_t n_columns = merge->rank ? (uint64_t)tensor->dims[1] : UINT64_MAX;
    for (size_t at = 0, n_taken = 0; at < n_values; at += n_taken) {
        uint64_t column = (first_value + at) % n_columns;
        n_taken = ISB_MIN(n_values - at, n_columns - column);
        n_taken = ISB_MIN(n_taken, TILE);
        float tile[TILE] = {0};
        memcpy(tile, stored + at, n_taken * sizeof *tile);
        if (merge->rank)
            add_product(merge, (first_value + at) / n_columns, column, tile);
        for (size_t i = 0; i < n_taken; i++)
            isb_element_write(to, values, at + i, tile[i]);
    }
}

isb_status isb_merge_read(const isb_tensor *tensor, uint64_t first_value, void *values,
                          size_t n_values, isb_error *err)
{
    isb_tensor named = tensor->merge->source;
    named.name = tensor->name; /* for messages */
    const isb_tensor *source = &named;
    size_t block_values = isb_describe_encoding(source->encoding).block_values;
    size_t n_before = first_value % block_values;
    size_t n_read = ISB_ROUND_UP(n_before + n_values, block_values);
    size_t n_bytes = isb_encoded_bytes(source->encoding, n_read);
    float *decoded = malloc(ISB_MAX(n_read * sizeof *decoded + n_bytes, 1));
    if (!decoded)
        return isb_fail_memory(err);
    void *stored = decoded + n_read;
    isb_status status = isb_tensor_read_stored(
        source, isb_encoded_bytes(source->encoding, first_value), stored, n_bytes, err);
    if (status == ISB_OK) {
        isb_decode_values(source->encoding, stored, n_read, decoded);
        merge_values(tensor, first_value, decoded + n_before, values, n_values);
    }
    free(decoded);
    return status;
}
