/* Reading a packed matrix as rows of its tensor's encoding. */
#include "base/blocks.h"
#include "base/file.h"
#include "base/memory.h"
#include "formats/packing.h"

#include <float.h>
#include <math.h>
#include <stdlib.h>

enum {
    BLOCK_VALUES = 32,
    HALF_BLOCK = BLOCK_VALUES / 2,
};

#define LARGEST_HALF 65504.0F

static size_t count_per_word(const isb_grid *grid)
{
    return grid->word_bytes * 8 / grid->bits;
}

void isb_grid_count_words(const isb_grid *grid, size_t n_words[2])
{
    size_t per_word = count_per_word(grid);
    n_words[grid->is_transposed] = ISB_CEIL_DIV(grid->n_rows, grid->packs_rows ? per_word : 1);
    n_words[!grid->is_transposed] = ISB_CEIL_DIV(grid->n_columns, grid->packs_rows ? 1 : per_word);
}

/* The words that hold some rows of a grid. */
typedef struct window {
    char *words;
    size_t first; /* counted in words, down a column */
    size_t row_step, column_step;
} window;

/* The caller frees the words, even after a failure. */
static isb_status read_window(const isb_grid *grid, size_t first_row, size_t n_rows, window *out,
                              isb_error *err)
{
    size_t n_words[2];
    isb_grid_count_words(grid, n_words);
    size_t rows_per_word = grid->packs_rows ? count_per_word(grid) : 1;
    size_t first = first_row / rows_per_word;
    size_t height = ISB_CEIL_DIV(first_row + n_rows, rows_per_word) - first;
    size_t width = n_words[!grid->is_transposed];
    *out = (window){malloc(height * width * grid->word_bytes), first,
                    grid->is_transposed ? 1 : width, grid->is_transposed ? height : 1};
    if (!out->words)
        return isb_fail_memory(err);
    size_t n_runs = grid->is_transposed && height < n_words[1] ? width : 1;
    size_t run_bytes = height * width / n_runs * grid->word_bytes;
    for (size_t run = 0; run < n_runs; run++) {
        uint64_t word = grid->is_transposed ? run * n_words[1] + first : first * width;
        ISB_TRY(isb_file_read_at(grid->file->descriptor, grid->file->path,
                                 grid->offset + word * grid->word_bytes,
                                 out->words + run * run_bytes, run_bytes, err));
    }
    return ISB_OK;
}

/* `per_word` of a row's numbers are in each word. Inlined, the inner loop is unrolled. */
static inline void take_fields(const isb_grid *grid, const char *words, size_t step, size_t shift,
                               size_t per_word, uint8_t *restrict codes)
{
    unsigned bits = grid->bits;
    unsigned bias = grid->kind == ISB_SIGNED_BYTE ? 128 : grid->bias;
    bool has_bytes = grid->word_bytes == 1;
    size_t n_columns = grid->n_columns;
    for (size_t at = 0, index = 0; at < n_columns; at += per_word, index += step) {
        uint32_t word =
            (has_bytes ? (uint8_t)words[index] : ((const uint32_t *)words)[index]) >> shift;
#pragma GCC unroll 8
        for (size_t i = 0; i < per_word; i++, word >>= bits)
            if (at + i < n_columns)
                codes[at + i] = (uint8_t)((word + bias) & ((1U << bits) - 1));
    }
}

static void take_codes(const isb_grid *grid, const window *from, size_t row, uint8_t *codes)
{
    size_t per_word = count_per_word(grid);
    size_t place = grid->packs_rows ? row % per_word : 0;
    size_t shift = (grid->has_awqs_order ? place / 2 + place % 2 * 4 : place) * grid->bits;
    size_t index = ((grid->packs_rows ? row / per_word : row) - from->first) * from->row_step;
    const char *words = from->words + index * grid->word_bytes;
    if (grid->packs_rows || per_word == 1)
        take_fields(grid, words, from->column_step, shift, 1, codes);
    else if (per_word == 2)
        take_fields(grid, words, from->column_step, 0, 2, codes);
    else if (per_word == 4)
        take_fields(grid, words, from->column_step, 0, 4, codes);
    else
        take_fields(grid, words, from->column_step, 0, 8, codes);
}

isb_status isb_grid_read_codes(const isb_grid *grid, size_t first_row, size_t n_rows, uint8_t **out,
                               isb_error *err)
{
    window from = {0};
    *out = malloc(n_rows * grid->n_columns);
    isb_status status =
        *out ? read_window(grid, first_row, n_rows, &from, err) : isb_fail_memory(err);
    for (size_t row = 0; status == ISB_OK && row < n_rows; row++)
        take_codes(grid, &from, first_row + row, *out + row * grid->n_columns);
    free(from.words);
    return status;
}

/* What the values of one group of a row share. */
typedef struct group {
    float scale;
    uint8_t zero;
    uint8_t stored; /* the scale, if it is one byte */
} group;

/* All that some rows of a matrix are made from. */
typedef struct rows {
    const isb_tensor *tensor;
    size_t first_row, first_block;
    uint8_t *codes, *zeros;
    window scales;
    group *groups; /* of the row in hand */
    float levels[256];
} rows;

static float level_of(isb_number_kind kind, unsigned code)
{
    static const float e2m1[] = {0, 0.5F, 1, 1.5F, 2, 3, 4, 6};
    switch (kind) {
    case ISB_E2M1:
        return code & 8U ? -e2m1[code & 7U] : e2m1[code & 7U];
    case ISB_E4M3:
        return isb_e4m3_widen(code);
    case ISB_E8M0:
        return code == 0xFF ? NAN : ldexpf(1, (int)code - 127);
    default:
        return (float)code;
    }
}

static isb_status take_groups(const rows *from, size_t row, isb_error *err)
{
    const isb_tensor *tensor = from->tensor;
    const isb_packing *packing = tensor->packing;
    const isb_grid *scales = &packing->scales;
    size_t block = row / packing->block_rows - from->first_block;
    unsigned middle = packing->codes.kind <= ISB_SIGNED_BYTE ? 1U << (packing->codes.bits - 1) : 0;
    bool has_halves = isb_is_quantised(tensor->encoding) && packing->codes.kind <= ISB_SIGNED_BYTE;
    for (size_t at = 0; at < scales->n_columns; at++) {
        size_t index = block * from->scales.row_step + at * from->scales.column_step;
        uint8_t byte = (uint8_t)from->scales.words[index];
        float scale = scales->kind == ISB_PLAIN_FLOAT
                          ? isb_decode_value(scales->encoding, from->scales.words, index)
                          : level_of(scales->kind, byte);
        scale = scale * packing->multiplier / packing->divisor;
        if (!(fabsf(scale) <= (has_halves ? LARGEST_HALF : FLT_MAX)))
            return isb_tensor_refuse_scale(tensor, scale, err);
        unsigned zero = from->zeros ? from->zeros[block * scales->n_columns + at] : middle;
        from->groups[at] = (group){scale, (uint8_t)zero, byte};
    }
    return ISB_OK;
}

static void write_widened(const rows *from, const uint8_t *codes, void *out)
{
    const isb_packing *packing = from->tensor->packing;
    isb_element element = isb_plain_element(from->tensor->encoding);
    size_t n_columns = packing->codes.n_columns;
    size_t n_together = packing->has_scattered_groups ? 1 : packing->group_columns;
    for (size_t at = 0, run = 0; at < n_columns; run++) {
        group own = from->groups[packing->has_scattered_groups ? (size_t)packing->groups[at] : run];
        for (size_t end = ISB_MIN(at + n_together, n_columns); at < end; at++)
            isb_element_write(element, out, at,
                              (from->levels[codes[at]] - (float)own.zero) * own.scale);
    }
}

/* The lowest bit of each of 8 bytes. */
static uint8_t gather_bits(uint64_t bytes)
{
    return (uint8_t)((bytes & 0x0101010101010101U) * 0x0102040810204080U >> 56);
}

/* What follows a block's scale. `shift` turns a code into the encoding's. */
static void write_codes(isb_encoding encoding, const uint8_t *codes, int shift, uint8_t *out)
{
    uint8_t own[BLOCK_VALUES];
    for (size_t i = 0; i < BLOCK_VALUES; i++)
        own[i] = (uint8_t)(codes[i] + shift);
    if (encoding == ISB_ENCODING_Q8_0) {
        memcpy(out, own, sizeof own);
        return;
    }
    for (size_t i = 0; encoding == ISB_ENCODING_Q5_0 && i < BLOCK_VALUES; i += 8) {
        uint64_t eight = 0;
        memcpy(&eight, own + i, sizeof eight);
        *out++ = gather_bits(eight >> 4);
    }
    for (size_t i = 0; i < HALF_BLOCK; i++)
        out[i] = (uint8_t)((own[i] & 15) | own[i + HALF_BLOCK] << 4);
}

static void write_blocks(const rows *from, const uint8_t *codes, uint8_t *out)
{
    const isb_packing *packing = from->tensor->packing;
    isb_encoding encoding = from->tensor->encoding;
    int own_zero = encoding == ISB_ENCODING_Q4_0 ? 8 : encoding == ISB_ENCODING_Q5_0 ? 16 : 0;
    size_t block_bytes = isb_describe_encoding(encoding).block_bytes;
    size_t n_columns = packing->codes.n_columns;
    const group *own = from->groups;
    for (size_t at = 0; at < n_columns; own++) {
        uint16_t scale = encoding == ISB_ENCODING_MXFP4 ? own->stored : isb_f16_round(own->scale);
        size_t scale_bytes = encoding == ISB_ENCODING_MXFP4 ? 1 : 2;
        size_t end = ISB_MIN(at + packing->group_columns, n_columns);
        for (; at < end; at += BLOCK_VALUES, out += block_bytes) {
            memcpy(out, &scale, sizeof scale); /* MXFP4's codes overwrite its second byte */
            write_codes(encoding, codes + at, own_zero - own->zero, out + scale_bytes);
        }
    }
}

/* Of the encodings whose blocks have 128 values. */
static void write_long_blocks(const rows *from, const uint8_t *codes, uint8_t *out)
{
    const isb_packing *packing = from->tensor->packing;
    isb_encoding encoding = from->tensor->encoding;
    size_t n_values = isb_describe_encoding(encoding).block_values;
    float factor = packing->multiplier / packing->divisor * ISB_NVFP4_UNIT;
    for (size_t at = 0; at < packing->codes.n_columns; at += n_values) {
        const group *own = from->groups + at / packing->group_columns;
        if (encoding == ISB_ENCODING_NVFP4_128) {
            memcpy(out, &factor, sizeof factor);
            out += sizeof factor;
            for (size_t i = 0; i < n_values / packing->group_columns; i++)
                *out++ = own[i].stored;
        } else {
            uint16_t scale = isb_f16_round(own->scale);
            memcpy(out, &scale, sizeof scale);
            out += sizeof scale;
            *out++ = own->zero;
        }
        for (size_t i = 0; i < n_values; i += BLOCK_VALUES, out += HALF_BLOCK)
            write_codes(encoding, codes + at + i, 0, out);
    }
}

bool isb_packed_is_fp8(const isb_tensor *tensor)
{
    const isb_packing *packing = tensor->packing;
    return packing->codes.kind == ISB_E4M3 && !packing->zeros.file &&
           !packing->has_scattered_groups && packing->group_columns % ISB_FP8_VALUES == 0;
}

static void write_fp8_blocks(const rows *from, const uint8_t *codes, isb_fp8_block *out)
{
    const isb_packing *packing = from->tensor->packing;
    for (size_t at = 0; at < packing->codes.n_columns; at += ISB_FP8_VALUES, out++) {
        out->scale = from->groups[at / packing->group_columns].scale;
        memcpy(out->codes, codes + at, ISB_FP8_VALUES);
    }
}

static isb_status write_rows(rows *from, size_t n_rows, uint8_t *out, isb_error *err)
{
    const isb_tensor *tensor = from->tensor;
    const isb_packing *packing = tensor->packing;
    from->first_block = from->first_row / packing->block_rows;
    size_t n_blocks =
        ISB_CEIL_DIV(from->first_row + n_rows, packing->block_rows) - from->first_block;
    ISB_TRY(isb_grid_read_codes(&packing->codes, from->first_row, n_rows, &from->codes, err));
    ISB_TRY(read_window(&packing->scales, from->first_block, n_blocks, &from->scales, err));
    if (packing->zeros.file)
        ISB_TRY(
            isb_grid_read_codes(&packing->zeros, from->first_block, n_blocks, &from->zeros, err));
    from->groups = calloc(packing->scales.n_columns, sizeof *from->groups);
    if (!from->groups)
        return isb_fail_memory(err);
    for (unsigned code = 0; code < ISB_COUNT(from->levels); code++)
        from->levels[code] = level_of(packing->codes.kind, code);
    for (size_t i = 0; i < n_rows; i++, out += tensor->n_bytes / (uint64_t)tensor->dims[0]) {
        const uint8_t *codes = from->codes + i * packing->codes.n_columns;
        ISB_TRY(take_groups(from, from->first_row + i, err));
        if (tensor->encoding == ISB_ENCODING_FP8_128)
            write_fp8_blocks(from, codes, (isb_fp8_block *)out);
        else if (isb_describe_encoding(tensor->encoding).block_values > BLOCK_VALUES)
            write_long_blocks(from, codes, out);
        else if (isb_is_quantised(tensor->encoding))
            write_blocks(from, codes, out);
        else
            write_widened(from, codes, out);
    }
    return ISB_OK;
}

isb_status isb_packed_read(const isb_tensor *tensor, uint64_t first_byte, void *data,
                           size_t n_bytes, isb_error *err)
{
    if (n_bytes == 0)
        return ISB_OK;
    size_t row_bytes = tensor->n_bytes / (uint64_t)tensor->dims[0];
    rows from = {tensor, .first_row = first_byte / row_bytes};
    size_t n_rows = ISB_CEIL_DIV(first_byte + n_bytes, row_bytes) - from.first_row;
    uint8_t *whole = n_rows * row_bytes == n_bytes ? data : malloc(n_rows * row_bytes);
    isb_status status = whole ? write_rows(&from, n_rows, whole, err) : isb_fail_memory(err);
    if (whole != data) {
        if (status == ISB_OK)
            memcpy(data, whole + first_byte % row_bytes, n_bytes);
        free(whole);
    }
    free(from.codes);
    free(from.zeros);
    free(from.groups);
    free(from.scales.words);
    return status;
}
