#include "formats/mxfp4.h"

#include "base/file.h"
#include "base/memory.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#define BLOCKS "_blocks"
#define SCALES "_scales"

enum {
    BLOCK_VALUES = 32,
    BLOCK_BYTES = 16,
    BLOCKS_AT_ONCE = 2048,
};

/* The length of its name without the ending, or 0. */
static size_t find_stem(const isb_tensor *tensor, const char *ending)
{
    size_t length = strlen(tensor->name);
    bool has_it = strcmp(tensor->type_name, "U8") == 0 && length > strlen(ending) &&
                  strcmp(tensor->name + length - strlen(ending), ending) == 0;
    return has_it ? length - strlen(ending) : 0;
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

isb_status isb_checkpoint_widen_mxfp4(isb_checkpoint *checkpoint, isb_error *err)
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
            (void)snprintf(tensor->type_name, sizeof tensor->type_name, "BF16");
            tensor->encoding = ISB_ENCODING_BF16;
            tensor->n_dims = 3;
            tensor->dims[2] *= BLOCK_VALUES;
            tensor->n_bytes = isb_encoded_bytes(tensor->encoding, 2 * tensor->n_bytes);
        }
        checkpoint->tensors[checkpoint->n_tensors++] = *tensor;
    }
    return ISB_OK;
}

static void widen_block(const uint8_t *bytes, int exponent, uint16_t values[BLOCK_VALUES])
{
    static const float sizes[] = {0, 0.5F, 1, 1.5F, 2, 3, 4, 6};
    float factor = exponent == 0xFF ? NAN : ldexpf(1, exponent - 127);
    uint16_t widened[16];
    for (size_t code = 0; code < ISB_COUNT(sizes); code++) {
        widened[code] = isb_bf16_round(sizes[code] * factor);
        widened[code + 8] = widened[code] | 0x8000U;
    }
    for (size_t i = 0; i < BLOCK_BYTES; i++) {
        values[2 * i] = widened[bytes[i] & 15U];
        values[2 * i + 1] = widened[bytes[i] >> 4];
    }
}

isb_status isb_mxfp4_read(const isb_tensor *tensor, uint64_t first_value, uint16_t *values,
                          size_t n_values, isb_error *err)
{
    uint8_t bytes[BLOCKS_AT_ONCE * BLOCK_BYTES];
    uint8_t exponents[BLOCKS_AT_ONCE];
    uint64_t end_value = first_value + n_values;
    for (uint64_t at = first_value; at < end_value;) {
        uint64_t block = at / BLOCK_VALUES;
        size_t n_blocks = ISB_MIN(ISB_CEIL_DIV(end_value, BLOCK_VALUES) - block, BLOCKS_AT_ONCE);
        ISB_TRY(isb_file_read_at(tensor->file->descriptor, tensor->file->path,
                                 tensor->offset + block * BLOCK_BYTES, bytes,
                                 n_blocks * BLOCK_BYTES, err));
        ISB_TRY(isb_file_read_at(tensor->exponents_file->descriptor, tensor->exponents_file->path,
                                 tensor->exponents_offset + block, exponents, n_blocks, err));
        for (size_t i = 0; i < n_blocks; i++) {
            uint16_t whole[BLOCK_VALUES];
            widen_block(bytes + i * BLOCK_BYTES, exponents[i], whole);
            size_t n_taken = ISB_MIN(BLOCK_VALUES - at % BLOCK_VALUES, end_value - at);
            memcpy(values + (at - first_value), whole + at % BLOCK_VALUES, n_taken * sizeof *whole);
            at += n_taken;
        }
    }
    return ISB_OK;
}
