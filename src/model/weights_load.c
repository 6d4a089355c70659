/* Putting declared weights on a device. Files are read in pieces rather than mapped: memory then
 * holds the weights once, and a file that shrinks gives an error instead of a signal. */
#include "base/memory.h"
#include "base/random.h"
#include "model/weights.h"
#include "ops/mamba2.h"

#include <math.h>
#include <stdlib.h>

#define XXH_INLINE_ALL
#include <xxhash.h>

/* A piece stays in the processor's cache from being read to being packed. */
enum {
    PIECE_BYTES = 1 << 20,
    PIECE_ROW_MULTIPLE = 64
};

typedef struct loader {
    XXH3_state_t hash;
    const isb_device *device;
    const isb_checkpoint *checkpoint;
    char *piece;
    size_t piece_capacity;
} loader;

static isb_status read_piece(loader *load, const isb_tensor *tensor, uint64_t first_byte,
                             size_t n_bytes, isb_error *err)
{
    if (!ISB_GROW(load->piece, load->piece_capacity, n_bytes))
        return isb_fail_memory(err);
    ISB_TRY(isb_tensor_read(tensor, first_byte, load->piece, n_bytes, err));
    XXH3_128bits_update(&load->hash, load->piece, n_bytes);
    return ISB_OK;
}

static const isb_tensor *begin_part(loader *load, const isb_weight *weight, int32_t part)
{
    const isb_tensor *tensor = isb_checkpoint_find(load->checkpoint, weight->parts[part].name);
    XXH3_128bits_update(&load->hash, tensor->type_name, strlen(tensor->type_name));
    return tensor;
}

/* Drops from the piece's rows the columns that are not the matrix's. */
static void keep_columns(loader *load, const isb_weight *weight, const isb_tensor *tensor,
                         size_t n_rows)
{
    size_t value_bytes = isb_element_bytes(tensor->element);
    size_t kept_bytes = (size_t)weight->matrix.shape.n_inputs * value_bytes;
    size_t row_bytes = (size_t)tensor->dims[1] * value_bytes;
    const char *first = load->piece + (size_t)weight->cut.first_column * value_bytes;
    for (size_t row = 0; row < n_rows && kept_bytes < row_bytes; row++)
        memmove(load->piece + row * kept_bytes, first + row * row_bytes, kept_bytes);
}

static isb_status read_matrix(loader *load, const isb_weight *weight, isb_error *err)
{
    int32_t first_row = 0;
    for (int32_t part = 0; part < weight->n_parts; part++) {
        const isb_tensor *tensor = begin_part(load, weight, part);
        int32_t n_rows = weight->parts[part].n_rows;
        size_t row_bytes = (size_t)tensor->dims[1] * isb_element_bytes(tensor->element);
        int32_t piece_rows = (int32_t)ISB_ROUND_UP(PIECE_BYTES / row_bytes + 1, PIECE_ROW_MULTIPLE);
        for (int32_t row = 0; row < n_rows; row += piece_rows) {
            int32_t n_read = ISB_MIN(piece_rows, n_rows - row);
            ISB_TRY(read_piece(load, tensor, (weight->cut.first_row + row) * row_bytes,
                               n_read * row_bytes, err));
            keep_columns(load, weight, tensor, (size_t)n_read);
            ISB_TRY(load->device->ops->matrix_write(load->device, &weight->matrix, first_row + row,
                                                    n_read, tensor->element, load->piece, err));
        }
        first_row += n_rows;
    }
    return ISB_OK;
}

/* It has one part, which is whole rows of its tensor. */
static isb_status read_transposed(loader *load, const isb_weight *weight, isb_error *err)
{
    const isb_tensor *tensor = begin_part(load, weight, 0);
    size_t n_rows = (size_t)weight->matrix.shape.n_rows;
    size_t n_inputs = (size_t)weight->matrix.shape.n_inputs;
    size_t value_bytes = isb_element_bytes(tensor->element);
    size_t n_bytes = n_rows * n_inputs * value_bytes;
    if (!ISB_GROW(load->piece, load->piece_capacity, 2 * n_bytes))
        return isb_fail_memory(err);
    ISB_TRY(read_piece(load, tensor, weight->cut.first_row * n_rows * value_bytes, n_bytes, err));
    char *turned = load->piece + n_bytes;
    for (size_t row = 0; row < n_rows; row++)
        for (size_t input = 0; input < n_inputs; input++)
            memcpy(turned + (row * n_inputs + input) * value_bytes,
                   load->piece + (input * n_rows + row) * value_bytes, value_bytes);
    return load->device->ops->matrix_write(load->device, &weight->matrix, 0, (int32_t)n_rows,
                                           tensor->element, turned, err);
}

static isb_status read_vector(loader *load, const isb_weight *weight, float *values, isb_error *err)
{
    for (int32_t part = 0; part < weight->n_parts; part++) {
        const isb_tensor *tensor = begin_part(load, weight, part);
        ISB_TRY(read_piece(load, tensor, 0, tensor->n_bytes, err));
        for (size_t i = 0; i < tensor->n_bytes / isb_element_bytes(tensor->element); i++)
            *values++ = isb_element_read(tensor->element, load->piece, i);
    }
    return ISB_OK;
}

static uint64_t seed_of(const isb_weight *weight)
{
    return XXH3_64bits_withSeed(weight->parts[0].name, strlen(weight->parts[0].name),
                                (uint64_t)weight->cut.first_row +
                                    (uint64_t)weight->cut.first_column);
}

/* In the ranges that trained models have. */
static void make_vector(const isb_weight *weight, float *values)
{
    static const struct {
        float center, bound;
    } ranges[] = {
        [ISB_GAINS] = {1, 0.25F}, [ISB_BIASES] = {0, 0.25F},      [ISB_TAPS] = {0, 0.75F},
        [ISB_DECAYS] = {1, 1.5F}, [ISB_SKIPS] = {1, 0.25F},       [ISB_STEP_BIASES] = {-4, 2},
        [ISB_GATE] = {0, 0.1F},   [ISB_SCORE_BIASES] = {0, 0.1F},
    };
    uint64_t seed = seed_of(weight);
    for (size_t i = 0; i < isb_weight_values(weight); i++)
        values[i] =
            ranges[weight->kind].center + isb_random_weight(seed, i, ranges[weight->kind].bound);
}

static isb_status load_vector(loader *load, const isb_weight *weight, isb_error *err)
{
    size_t n_values = isb_weight_values(weight);
    float *values = calloc(n_values, sizeof *values);
    if (!values)
        return isb_fail_memory(err);
    isb_status status = ISB_OK;
    if (load->checkpoint)
        status = read_vector(load, weight, values, err);
    else
        make_vector(weight, values);
    for (size_t i = 0; i < n_values && weight->kind == ISB_DECAYS; i++)
        values[i] = isb_mamba2_decay(values[i]);
    if (status == ISB_OK)
        status = load->device->ops->upload(load->device, weight->matrix.data, values,
                                           n_values * sizeof *values, err);
    free(values);
    return status;
}

static isb_status load_weight(loader *load, const isb_weight *weight, isb_error *err)
{
    if (!isb_weight_is_matrix(weight))
        return load_vector(load, weight, err);
    if (load->checkpoint)
        return (weight->cut.transposed ? read_transposed : read_matrix)(load, weight, err);
    /* With this bound a product keeps the variance of its input. */
    float bound = sqrtf(3.0F / (float)weight->matrix.shape.n_inputs);
    return load->device->ops->matrix_randomize(load->device, &weight->matrix, seed_of(weight),
                                               bound, err);
}

isb_status isb_weights_load(isb_weights *weights, const isb_device *device,
                            const isb_checkpoint *checkpoint, isb_progress progress, isb_error *err)
{
    weights->device = device;
    weights->n_bytes = isb_weights_bytes(weights, device);
    ISB_TRY(device->ops->allocate(device, weights->n_bytes, &weights->memory, err));

    loader load = {.device = device, .checkpoint = checkpoint};
    XXH3_128bits_reset(&load.hash);
    isb_status status = ISB_OK;
    uint64_t offset = 0;
    for (isb_weight *weight = weights->first; weight && status == ISB_OK; weight = weight->next) {
        weight->matrix.data = (char *)weights->memory + offset;
        offset += isb_weight_bytes(weight, device);
        status = load_weight(&load, weight, err);
        if (status == ISB_OK && progress.report &&
            !progress.report(progress.user, "weights", offset, weights->n_bytes))
            status = isb_fail(err, ISB_INTERRUPTED, "loading was interrupted");
    }
    free(load.piece);
    XXH128_hash_t hash = XXH3_128bits_digest(&load.hash);
    weights->hash[0] = hash.low64;
    weights->hash[1] = hash.high64;
    return status;
}
