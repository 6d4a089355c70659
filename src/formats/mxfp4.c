#include "formats/mxfp4.h"

#include "base/file.h"
#include "base/memory.h"
#include "base/names.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#define BLOCKS "_blocks"
#define SCALES "_scales"

enum {
    BLOCK_VALUES = 32,
    BLOCK_BYTES = 16,
    ENCODED_BYTES = 1 + BLOCK_BYTES,
    BLOCKS_AT_ONCE = 2048,
    NAN_EXPONENT = 0xFF,
};

/* The length of its name without the ending, or 0. */
static size_t find_stem(const isb_tensor *tensor, const char *ending)
{
    bool has_it = strcmp(tensor->type_name, "U8") == 0 && isb_ends_with(tensor->name, ending);
    return has_it ? strlen(tensor->name) - strlen(ending) : 0;
}

static bool fit_together(const isb_tensor *blocks, const isb_tensor *scales)
{
    uint64_t n_blocks = 1;
    if (blocks->n_dims != 4 || scales->n_dims != 3 || blocks->dims[3] != BLOCK_BYTES)
        return false;
    for (int32_t dim = 0; dim < 3; dim++)
        if (blocks->dims[dim] != scales->dims[dim] ||
            __builtin_mul_overflow(n_blocks, (uint64_t)blocks->dims[dim], &n_blocks))
            return false;
    return n_blocks > 0 && n_blocks == scales->n_bytes && n_blocks * BLOCK_BYTES == blocks->n_bytes;
}

static isb_status attach_scales(const isb_checkpoint *checkpoint, isb_tensor *blocks,
                                isb_error *err)
{
    char name[256];
    (void)snprintf(name, sizeof name, "%.*s" SCALES, (int)find_stem(blocks, BLOCKS), blocks->name);
    const isb_tensor *scales = isb_checkpoint_find(checkpoint, name);
    if (!scales || !find_stem(scales, SCALES) || !fit_together(blocks, scales))
        return isb_fail(err, ISB_DAMAGED,
                        "%s: tensor %s is MXFP4, so it must be [experts, outputs, blocks, 16], "
                        "with a U8 tensor %s of [experts, outputs, blocks]",
                        blocks->file->path, blocks->name, name);
    blocks->exponents_file = scales->file;
    blocks->exponents_offset = scales->offset;
    return ISB_OK;
}

isb_status isb_checkpoint_join_mxfp4(isb_checkpoint *checkpoint, isb_error *err)
{
    isb_tensor *end = checkpoint->tensors + checkpoint->n_tensors;
    bool has_blocks = false;
    for (isb_tensor *tensor = checkpoint->tensors; tensor < end; tensor++) {
        if (find_stem(tensor, BLOCKS))
            ISB_TRY(attach_scales(checkpoint, tensor, err));
        has_blocks |= tensor->exponents_file != NULL;
    }
    checkpoint->n_tensors = 0;
    for (isb_tensor *tensor = checkpoint->tensors; tensor < end; tensor++) {
        if (has_blocks && find_stem(tensor, SCALES)) {
            free(tensor->name);
            continue;
        }
        if (tensor->exponents_file) {
            tensor->name[find_stem(tensor, BLOCKS)] = '\0';
            (void)snprintf(tensor->type_name, sizeof tensor->type_name, "MXFP4");
            tensor->encoding = ISB_ENCODING_MXFP4;
            tensor->n_dims = 3;
            tensor->dims[2] *= BLOCK_VALUES;
            tensor->n_bytes = isb_encoded_bytes(tensor->encoding, 2 * tensor->n_bytes);
        }
        checkpoint->tensors[checkpoint->n_tensors++] = *tensor;
    }
    return ISB_OK;
}

/* Here a byte holds neighbours, and in the encoding values that are half a block apart. */
static void repack_block(const uint8_t *bytes, uint8_t exponent, uint8_t block[ENCODED_BYTES])
{
    block[0] = exponent;
    for (size_t i = 0; i < BLOCK_BYTES / 2; i++) {
        unsigned first = bytes[i];
        unsigned second = bytes[i + BLOCK_BYTES / 2];
        block[1 + 2 * i] = (uint8_t)((first & 15U) | second << 4);
        block[2 + 2 * i] = (uint8_t)(first >> 4 | (second & 0xF0U));
    }
}

isb_status isb_mxfp4_read(const isb_tensor *tensor, uint64_t first_byte, void *data, size_t n_bytes,
                          isb_error *err)
{
    uint8_t bytes[BLOCKS_AT_ONCE * BLOCK_BYTES];
    uint8_t exponents[BLOCKS_AT_ONCE];
    uint64_t end = first_byte + n_bytes;
    for (uint64_t at = first_byte; at < end;) {
        uint64_t block = at / ENCODED_BYTES;
        size_t n_blocks = ISB_MIN(ISB_CEIL_DIV(end, ENCODED_BYTES) - block, BLOCKS_AT_ONCE);
        ISB_TRY(isb_file_read_at(tensor->file->descriptor, tensor->file->path,
                                 tensor->offset + block * BLOCK_BYTES, bytes,
                                 n_blocks * BLOCK_BYTES, err));
        ISB_TRY(isb_file_read_at(tensor->exponents_file->descriptor, tensor->exponents_file->path,
                                 tensor->exponents_offset + block, exponents, n_blocks, err));
        for (size_t i = 0; i < n_blocks; i++) {
            if (exponents[i] == NAN_EXPONENT)
                return isb_tensor_refuse_scale(tensor, NAN, err);
            uint8_t whole[ENCODED_BYTES];
            repack_block(bytes + i * BLOCK_BYTES, exponents[i], whole);
            size_t n_taken = ISB_MIN(ENCODED_BYTES - at % ENCODED_BYTES, end - at);
            memcpy((char *)data + (at - first_byte), whole + at % ENCODED_BYTES, n_taken);
            at += n_taken;
        }
    }
    return ISB_OK;
}
