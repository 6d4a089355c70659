#include "formats/shuffle.h"

#include "base/elementary.h"
#include "base/file.h"
#include "base/memory.h"
#include "formats/checkpoint.h"

#include <float.h>
#include <stdlib.h>

static isb_status read_file(const isb_tensor *tensor, const isb_tensor_file *file, uint64_t offset,
                            void *data, size_t n_bytes, isb_error *err)
{
    isb_status status = isb_file_read_at(file->descriptor, file->path, offset, data, n_bytes, err);
    if (status != ISB_OK && tensor->name)
        isb_error_prefix(err, "tensor %s", tensor->name);
    return status;
}

static isb_status read_transposed(const isb_tensor *tensor, uint64_t at, char *data, size_t n_bytes,
                                  isb_error *err)
{
    const isb_shuffle *how = &tensor->shuffle;
    for (size_t done = 0, n_taken = 0; done < n_bytes; done += n_taken, at += n_taken) {
        uint64_t stored = at;
        uint64_t n_together = how->first_byte - at;
        if (at >= how->first_byte) {
            uint64_t unit = (at - how->first_byte) / how->unit_bytes;
            uint64_t inside = (at - how->first_byte) % how->unit_bytes;
            uint64_t place = unit % (how->n_outer * how->n_inner);
            unit += place % how->n_inner * how->n_outer + place / how->n_inner - place;
            stored = how->first_byte + unit * how->unit_bytes + inside;
            n_together = how->unit_bytes - inside;
        }
        n_taken = ISB_MIN(n_bytes - done, n_together);
        ISB_TRY(
            read_file(tensor, tensor->file, tensor->offset + stored, data + done, n_taken, err));
    }
    return ISB_OK;
}

/* A unit may be one value, so each side is read at once and not unit by unit. */
static isb_status read_interleaved(const isb_tensor *tensor, uint64_t at, char *data,
                                   size_t n_bytes, isb_error *err)
{
    const isb_shuffle *how = &tensor->shuffle;
    uint64_t pair_bytes = 2 * how->unit_bytes;
    uint64_t first = at / pair_bytes * how->unit_bytes;
    size_t side_bytes = ISB_CEIL_DIV(at + n_bytes, pair_bytes) * how->unit_bytes - first;
    char *sides = malloc(2 * side_bytes + 1);
    if (!sides)
        return isb_fail_memory(err);
    isb_status status =
        read_file(tensor, tensor->file, tensor->offset + first, sides, side_bytes, err);
    if (status == ISB_OK)
        status = read_file(tensor, how->odd_file, how->odd_offset + first, sides + side_bytes,
                           side_bytes, err);
    for (size_t done = 0, n_taken = 0; status == ISB_OK && done < n_bytes; done += n_taken) {
        uint64_t unit = (at + done) / how->unit_bytes;
        uint64_t inside = (at + done) % how->unit_bytes;
        n_taken = ISB_MIN(n_bytes - done, how->unit_bytes - inside);
        memcpy(data + done,
               sides + unit % 2 * side_bytes + (unit / 2 * how->unit_bytes - first) + inside,
               n_taken);
    }
    free(sides);
    return status;
}

static isb_status restore_values(const isb_tensor *tensor, char *data, size_t n_bytes,
                                 isb_error *err)
{
    for (size_t at = 0; at + sizeof(float) <= n_bytes; at += sizeof(float)) {
        float value = 0;
        memcpy(&value, data + at, sizeof value);
        if (tensor->shuffle.values == ISB_STORED_PLUS_ONE)
            value -= 1;
        else if (value <= 0 && value >= -FLT_MAX)
            value = (float)isb_log(ISB_MAX(-value, FLT_MIN));
        else
            return isb_fail(err, ISB_DAMAGED, "%s: tensor %s holds the decay %g, not one below 0",
                            tensor->file->path, tensor->name ? tensor->name : "A_log", value);
        memcpy(data + at, &value, sizeof value);
    }
    return ISB_OK;
}

isb_status isb_shuffle_read(const isb_tensor *tensor, uint64_t first_byte, void *data,
                            size_t n_bytes, isb_error *err)
{
    const isb_shuffle *how = &tensor->shuffle;
    if (how->odd_file)
        ISB_TRY(read_interleaved(tensor, first_byte, data, n_bytes, err));
    else if (how->unit_bytes)
        ISB_TRY(read_transposed(tensor, first_byte, data, n_bytes, err));
    else
        ISB_TRY(read_file(tensor, tensor->file, tensor->offset + first_byte, data, n_bytes, err));
    return how->values == ISB_SAME_VALUES ? ISB_OK : restore_values(tensor, data, n_bytes, err);
}
