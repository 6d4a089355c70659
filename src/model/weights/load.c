/* Putting declared weights on a device. Files are read in pieces rather than mapped: memory then
 * holds the weights once, and a file that shrinks gives an error instead of a signal. */
#include "model/weights/load.h"

#include "backend/mamba2.h"
#include "base/blocks.h"
#include "base/memory.h"
#include "base/random.h"

#include <math.h>
#include <stdlib.h>

#define XXH_INLINE_ALL
#include <xxhash.h>

enum {
    PIECE_ROW_MULTIPLE = 64,
    /* On the CPU a piece stays in the cache from being read to being packed. For a GPU each piece
     * costs calls to the driver, which its threads make in turn. */
    CPU_PIECE_BYTES = 1 << 20,
    GPU_PIECE_BYTES = 4 << 20,
};

/* One tensor on its way to the device. */
typedef struct reading {
    XXH3_state_t hash;
    isb_loader *loader;
    isb_source from;
} reading;

static void begin_reading(reading *read, isb_loader *loader, isb_source from)
{
    *read = (reading){.loader = loader, .from = from};
    XXH3_128bits_reset(&read->hash);
    const char *name = isb_describe_encoding(from.tensor->encoding).name;
    XXH3_128bits_update(&read->hash, name, strlen(name));
}

static void take_hash(const XXH3_state_t *state, uint64_t hash[2])
{
    XXH128_hash_t digest = XXH3_128bits_digest(state);
    hash[0] = digest.low64;
    hash[1] = digest.high64;
}

static size_t piece_bytes(const isb_loader *loader)
{
    return loader->device->on_host ? CPU_PIECE_BYTES : GPU_PIECE_BYTES;
}

static isb_status read_piece(reading *read, uint64_t first_byte, size_t n_bytes, isb_error *err)
{
    const isb_device *device = read->loader->device;
    const isb_source *from = &read->from;
    ISB_TRY(isb_host_buffer_reserve(&read->loader->piece, device, n_bytes, err));
    char *piece = read->loader->piece.data;
    if (!from->memory)
        ISB_TRY(isb_tensor_read(from->tensor, first_byte, piece, n_bytes, err));
    else if (from->on_device)
        ISB_TRY(device->ops->fetch(device, piece, from->memory + first_byte, n_bytes, err));
    else
        memcpy(piece, from->memory + first_byte, n_bytes);
    XXH3_128bits_update(&read->hash, piece, n_bytes);
    return ISB_OK;
}

static bool is_on_gpu(const reading *read)
{
    return read->from.on_device && !read->loader->device->on_host;
}

/* The GPU hashes all but the last block or two, and leaves the state as xxHash would after those
 * blocks. So far it holds only the encoding's name, in its buffer. */
static isb_status hash_on_gpu(reading *read, uint64_t *n_hashed, isb_error *err)
{
    XXH3_state_t *state = &read->hash;
    isb_hash_job job = {.prefix_bytes = (int32_t)state->bufferedSize,
                        .data = read->from.memory,
                        .n_blocks = read->from.tensor->n_bytes / ISB_HASH_BLOCK_BYTES - 1};
    memcpy(&job.prefix, state->buffer, state->bufferedSize);
    memcpy(job.secret, XXH3_kSecret, sizeof job.secret);
    memcpy(job.accumulators, state->acc, sizeof job.accumulators);
    ISB_TRY(read->loader->device->ops->hash(read->loader->device, &job, err));
    memcpy(state->acc, job.accumulators, sizeof job.accumulators);
    state->totalLen = job.n_blocks * ISB_HASH_BLOCK_BYTES;
    *n_hashed = state->totalLen - state->bufferedSize;
    state->bufferedSize = 0;
    return ISB_OK;
}

static isb_status hash_tensor(reading *read, isb_error *err)
{
    uint64_t at = 0;
    uint64_t n_bytes = read->from.tensor->n_bytes;
    if (is_on_gpu(read) && n_bytes / ISB_HASH_BLOCK_BYTES >= 2)
        ISB_TRY(hash_on_gpu(read, &at, err));
    for (size_t step = piece_bytes(read->loader); at < n_bytes; at += step)
        ISB_TRY(read_piece(read, at, ISB_MIN(n_bytes - at, step), err));
    return ISB_OK;
}

isb_status isb_loader_hash(isb_loader *loader, isb_source from, uint64_t hash[2], isb_error *err)
{
    reading read;
    begin_reading(&read, loader, from);
    ISB_TRY(hash_tensor(&read, err));
    take_hash(&read.hash, hash);
    return ISB_OK;
}

/* The part is the whole tensor. */
static isb_status pack_on_gpu(reading *read, const isb_weight *weight, int32_t first_row,
                              int32_t n_rows, isb_error *err)
{
    const isb_device *device = read->loader->device;
    isb_encoded_rows rows = {read->from.tensor->encoding, n_rows, read->from.memory};
    ISB_TRY(hash_tensor(read, err));
    return device->ops->matrix_pack(device, &weight->matrix, first_row, rows, err);
}

/* Room for values in fp32, and again in any encoding. */
static isb_status reserve_values(isb_loader *loader, size_t n_values, isb_error *err)
{
    return isb_host_buffer_reserve(&loader->piece, loader->device, 2 * n_values * sizeof(float),
                                   err);
}

/* Replaces the values at the start of the piece by their fp32. It has room for both. */
static void decode_piece(isb_loader *loader, isb_encoding encoding, size_t n_values)
{
    char *stored = loader->piece.data + n_values * sizeof(float);
    memcpy(stored, loader->piece.data, isb_encoded_bytes(encoding, n_values));
    isb_decode_values(encoding, stored, n_values, (float *)loader->piece.data);
}

/* Reads whole rows into the piece, and decodes them if `as` is not their encoding. */
static isb_status read_values(reading *read, size_t first_value, size_t n_values, isb_encoding as,
                              isb_error *err)
{
    isb_loader *loader = read->loader;
    isb_encoding stored = read->from.tensor->encoding;
    size_t n_bytes = isb_encoded_bytes(stored, n_values);
    if (as == ISB_ENCODING_F32) /* it may be decoded here, or after it has been rounded */
        ISB_TRY(reserve_values(loader, n_values, err));
    ISB_TRY(read_piece(read, isb_encoded_bytes(stored, first_value), n_bytes, err));
    if (as != stored)
        decode_piece(loader, stored, n_values);
    return ISB_OK;
}

static bool keeps_blocks(const isb_loader *loader, const isb_weight *weight)
{
    return loader->device->keeps_blocks && isb_is_quantised(weight->matrix.shape.encoding);
}

bool isb_weight_is_rounded_by_host(const isb_weight *weight, const isb_device *device)
{
    return weight->rounding && (weight->rounding == ISB_ROUND_FP8 || !device->rounds_blocks);
}

/* In which the tensor's values are cut, turned and rounded. */
static isb_encoding working_encoding(const reading *read, const isb_weight *weight)
{
    isb_encoding stored = read->from.tensor->encoding;
    bool decodes = isb_is_quantised(stored) && !keeps_blocks(read->loader, weight);
    return decodes || isb_weight_is_rounded_by_host(weight, read->loader->device) ? ISB_ENCODING_F32
                                                                                  : stored;
}

/* Gives the device the rows at the start of the piece, which are in the working encoding. */
static isb_status write_piece(isb_loader *loader, const isb_weight *weight, int32_t first_row,
                              isb_encoded_rows rows, isb_error *err)
{
    size_t n_inputs = (size_t)weight->matrix.shape.n_inputs;
    bool keeps_fp8 = loader->device->keeps_fp8 && weight->matrix.shape.is_fp8;
    if (isb_weight_is_rounded_by_host(weight, loader->device)) {
        rows.encoding = keeps_fp8 ? ISB_ENCODING_FP8_128 : isb_rounded_encoding(weight->rounding);
        isb_round_rows(rows.encoding, loader->piece.data, (size_t)rows.n_rows, n_inputs);
    }
    if (isb_is_quantised(rows.encoding) && !keeps_fp8 && !keeps_blocks(loader, weight)) {
        decode_piece(loader, rows.encoding, (size_t)rows.n_rows * n_inputs);
        rows.encoding = ISB_ENCODING_F32;
    }
    rows.data = loader->piece.data;
    return loader->device->ops->matrix_write(loader->device, &weight->matrix, first_row, rows, err);
}

static int32_t count_piece_rows(const isb_loader *loader, size_t row_bytes)
{
    return (int32_t)ISB_ROUND_UP(piece_bytes(loader) / row_bytes + 1, PIECE_ROW_MULTIPLE);
}

/* Drops from the piece's rows the columns that are not the matrix's. */
static void keep_columns(char *piece, const isb_weight *weight, isb_encoding encoding,
                         size_t n_columns, size_t n_rows)
{
    size_t kept_bytes = isb_encoded_bytes(encoding, (size_t)weight->matrix.shape.n_inputs);
    size_t row_bytes = isb_encoded_bytes(encoding, n_columns);
    const char *first = piece + isb_encoded_bytes(encoding, (size_t)weight->cut.first_column);
    for (size_t row = 0; row < n_rows && kept_bytes < row_bytes; row++)
        memmove(piece + row * kept_bytes, first + row * row_bytes, kept_bytes);
}

static isb_status write_rows(reading *read, const isb_weight *weight, int32_t part,
                             int32_t first_row, isb_error *err)
{
    int32_t n_rows = weight->parts[part].n_rows;
    int32_t first_read = weight->cut.first_row + part * weight->cut.part_rows;
    isb_loader *loader = read->loader;
    const isb_tensor *tensor = read->from.tensor;
    isb_encoding encoding = working_encoding(read, weight);
    size_t n_columns = (size_t)tensor->dims[1];
    int32_t piece_rows = count_piece_rows(loader, isb_encoded_bytes(encoding, n_columns));
    for (int32_t row = 0; row < n_rows; row += piece_rows) {
        int32_t n_read = ISB_MIN(piece_rows, n_rows - row);
        size_t first_value = (size_t)(first_read + row) * n_columns;
        ISB_TRY(read_values(read, first_value, n_read * n_columns, encoding, err));
        isb_encoded_rows rows = {encoding, n_read, NULL};
        /* The fingerprint is that of the widened values, so those are read too. */
        if (isb_weight_is_stored_fp8(weight, loader->device)) {
            rows.encoding = ISB_ENCODING_FP8_128;
            ISB_TRY(isb_tensor_read_fp8(tensor, first_value, (isb_fp8_block *)loader->piece.data,
                                        n_read * n_columns, err));
        }
        keep_columns(loader->piece.data, weight, rows.encoding, n_columns, (size_t)n_read);
        ISB_TRY(write_piece(loader, weight, first_row + row, rows, err));
    }
    return ISB_OK;
}

/* The weight has one part, which is whole rows of a tensor. */
static isb_status write_transposed(reading *read, const isb_weight *weight, isb_error *err)
{
    isb_loader *loader = read->loader;
    isb_encoding encoding = working_encoding(read, weight);
    size_t n_rows = (size_t)weight->matrix.shape.n_rows;
    size_t n_inputs = (size_t)weight->matrix.shape.n_inputs;
    size_t value_bytes = isb_encoded_bytes(encoding, 1);
    size_t n_bytes = n_rows * n_inputs * value_bytes;
    ISB_TRY(isb_host_buffer_reserve(&loader->piece, loader->device, 2 * n_bytes, err));
    ISB_TRY(read_values(read, weight->cut.first_row * n_rows, n_rows * n_inputs, encoding, err));
    const char *stored = memcpy(loader->piece.data + n_bytes, loader->piece.data, n_bytes);
    for (size_t row = 0; row < n_rows; row++)
        for (size_t input = 0; input < n_inputs; input++)
            memcpy(loader->piece.data + (row * n_inputs + input) * value_bytes,
                   stored + (input * n_rows + row) * value_bytes, value_bytes);
    return write_piece(loader, weight, 0, (isb_encoded_rows){encoding, (int32_t)n_rows, NULL}, err);
}

/* Frees `values`. */
static isb_status upload_values(const isb_device *device, const isb_weight *weight, size_t first,
                                float *values, size_t n_values, isb_error *err)
{
    for (size_t i = 0; i < n_values && weight->kind == ISB_DECAYS; i++)
        values[i] = isb_mamba2_decay(values[i]);
    for (size_t i = 0; i < n_values && weight->kind == ISB_OFFSET_GAINS; i++)
        values[i] += 1;
    isb_status status = device->ops->upload(device, (float *)weight->matrix.data + first, values,
                                            n_values * sizeof *values, err);
    free(values);
    return status;
}

static isb_status write_vector(reading *read, const isb_weight *weight, int32_t first_row,
                               int32_t n_rows, isb_error *err)
{
    const isb_tensor *tensor = read->from.tensor;
    ISB_TRY(read_piece(read, 0, tensor->n_bytes, err));
    size_t n_values = (size_t)n_rows * (size_t)weight->matrix.shape.n_inputs;
    float *values = calloc(n_values, sizeof *values);
    if (!values)
        return isb_fail_memory(err);
    isb_decode_values(tensor->encoding, read->loader->piece.data, n_values, values);
    size_t first = (size_t)first_row * (size_t)weight->matrix.shape.n_inputs;
    return upload_values(read->loader->device, weight, first, values, n_values, err);
}

isb_status isb_loader_write(isb_loader *loader, isb_weight *weight, int32_t part, isb_source from,
                            isb_error *err)
{
    int32_t first_row = 0;
    for (int32_t earlier = 0; earlier < part; earlier++)
        first_row += weight->parts[earlier].n_rows;
    reading read;
    begin_reading(&read, loader, from);
    isb_status status = ISB_OK;
    if (!isb_weight_is_matrix(weight))
        status = write_vector(&read, weight, first_row, weight->parts[part].n_rows, err);
    else if (weight->cut.transposed || from.tensor->is_transposed)
        status = write_transposed(&read, weight, err);
    else if (is_on_gpu(&read) && weight->cut.n_rows == 0 &&
             !isb_weight_is_rounded_by_host(weight, loader->device))
        status = pack_on_gpu(&read, weight, first_row, weight->parts[part].n_rows, err);
    else
        status = write_rows(&read, weight, part, first_row, err);
    take_hash(&read.hash, weight->parts[part].hash);
    weight->parts[part].is_missing &= status != ISB_OK;
    return status;
}

void isb_weights_take_stock(isb_weights *weights)
{
    XXH3_state_t state = {0};
    XXH3_128bits_reset(&state);
    weights->n_missing = 0;
    for (const isb_weight *weight = weights->first; weight; weight = weight->next) {
        if (weight->rounding)
            XXH3_128bits_update(&state, &(uint8_t){(uint8_t)weight->rounding}, 1);
        for (int32_t part = 0; part < weight->n_parts; part++) {
            XXH3_128bits_update(&state, weight->parts[part].hash, sizeof weight->parts->hash);
            if (weight->parts[part].is_missing && weights->n_missing++ == 0)
                weights->first_missing = weight->parts[part].name;
        }
    }
    take_hash(&state, weights->hash);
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
        [ISB_GAINS] = {1, 0.25F},   [ISB_BIASES] = {0, 0.25F},      [ISB_TAPS] = {0, 0.75F},
        [ISB_DECAYS] = {1, 1.5F},   [ISB_SKIPS] = {1, 0.25F},       [ISB_STEP_BIASES] = {-4, 2},
        [ISB_GATE] = {0, 0.1F},     [ISB_SCORE_BIASES] = {0, 0.1F}, [ISB_OFFSET_GAINS] = {0, 0.25F},
        [ISB_FACTORS] = {1, 0.25F}, [ISB_BIAS_ROWS] = {0, 0.25F},
    };
    uint64_t seed = seed_of(weight);
    for (size_t i = 0; i < isb_weight_values(weight); i++)
        values[i] =
            ranges[weight->kind].center + isb_random_weight(seed, i, ranges[weight->kind].bound);
}

/* With this bound a product keeps the variance of its input. */
static float bound_of(const isb_weight *weight)
{
    return sqrtf(3.0F / (float)weight->matrix.shape.n_inputs);
}

isb_status isb_loader_make(isb_loader *loader, const isb_weight *weight, isb_error *err)
{
    const isb_matrix_shape *shape = &weight->matrix.shape;
    size_t n_inputs = (size_t)shape->n_inputs;
    int32_t piece_rows = count_piece_rows(loader, n_inputs * sizeof(float));
    uint64_t seed = seed_of(weight);
    float bound = bound_of(weight);
    for (int32_t row = 0; row < shape->n_rows; row += piece_rows) {
        int32_t n_rows = ISB_MIN(piece_rows, shape->n_rows - row);
        ISB_TRY(reserve_values(loader, n_rows * n_inputs, err));
        float *values = (float *)loader->piece.data;
        for (size_t i = 0; i < n_rows * n_inputs; i++)
            values[i] = isb_random_weight(seed, row * n_inputs + i, bound);
        ISB_TRY(write_piece(loader, weight, row, (isb_encoded_rows){ISB_ENCODING_F32, n_rows, NULL},
                            err));
    }
    return ISB_OK;
}

static isb_status make_weight(const isb_device *device, const isb_weight *weight, isb_error *err)
{
    if (isb_weight_is_matrix(weight))
        return device->ops->matrix_randomize(device, &weight->matrix, seed_of(weight),
                                             bound_of(weight), err);
    float *values = calloc(isb_weight_values(weight), sizeof *values);
    if (!values)
        return isb_fail_memory(err);
    make_vector(weight, values);
    return upload_values(device, weight, 0, values, isb_weight_values(weight), err);
}

isb_status isb_weights_report(const isb_weights *weights, isb_progress progress, uint64_t n_done,
                              isb_error *err)
{
    if (progress.report && !progress.report(progress.user, "weights", n_done, weights->n_bytes))
        return isb_fail(err, ISB_INTERRUPTED, "loading was interrupted");
    return ISB_OK;
}

/* Those that the host rounds are made there, by the threads that would read them. */
static isb_status make_weights(isb_weights *weights, isb_progress progress, isb_error *err)
{
    bool rounds = false;
    for (const isb_weight *weight = weights->first; weight; weight = weight->next)
        rounds |= isb_weight_is_rounded_by_host(weight, weights->device);
    uint64_t n_done = 0;
    for (const isb_weight *weight = weights->first; weight; weight = weight->next) {
        if (!isb_weight_is_rounded_by_host(weight, weights->device))
            ISB_TRY(make_weight(weights->device, weight, err));
        n_done += rounds ? 0 : isb_weight_bytes(weight, weights->device);
        ISB_TRY(isb_weights_report(weights, progress, n_done, err));
    }
    isb_sources seeded = {.n_bytes = weights->n_bytes};
    return rounds ? isb_weights_write(weights, seeded, progress, err) : ISB_OK;
}

isb_status isb_weights_allocate(isb_weights *weights, isb_error *err)
{
    const isb_device *device = weights->device;
    ISB_TRY(device->ops->allocate(device, weights->n_bytes, &weights->memory, err));
    char *next = weights->memory;
    for (isb_weight *weight = weights->first; weight; weight = weight->next) {
        weight->matrix.data = next;
        next += isb_weight_bytes(weight, device);
    }
    return ISB_OK;
}

static isb_source find_in_files(const void *checkpoint, const isb_weight *weight, int32_t part)
{
    return (isb_source){.tensor = isb_checkpoint_find(checkpoint, weight->parts[part].name)};
}

isb_status isb_weights_load(isb_weights *weights, const isb_device *device,
                            const isb_checkpoint *checkpoint, isb_progress progress, isb_error *err)
{
    weights->device = device;
    weights->n_bytes = isb_weights_bytes(weights, device);
    ISB_TRY(isb_weights_allocate(weights, err));
    isb_sources files = {find_in_files, checkpoint, weights->n_bytes};
    ISB_TRY(checkpoint ? isb_weights_write(weights, files, progress, err)
                       : make_weights(weights, progress, err));
    isb_weights_take_stock(weights);
    return ISB_OK;
}
