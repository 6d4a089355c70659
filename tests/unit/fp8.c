/* Block-scaled FP8 checkpoints, with the matrix and its scales in different shards. */
#include "support/test.h"

#include "base/file.h"
#include "base/memory.h"
#include "formats/fp8.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum {
    ROWS = 130,
    COLUMNS = 259,
    VALUES = ROWS * COLUMNS
};

static const char *const file_names[] = {"a", "b", "model.safetensors.index.json"};
static char folder[] = "/tmp/isobatch-fp8-XXXXXX";
static uint8_t stored[VALUES];
static float factors[VALUES];

static isb_path path_of(const char *name)
{
    isb_path path;
    assert_ok(isb_path_format(&path, &err, "%s/%s", folder, name));
    return path;
}

static void write_shard(const char *file_name, const char *name, const char *type, int n_rows,
                        int n_columns, const void *data, size_t n_bytes)
{
    char header[256];
    uint64_t n_header =
        (uint64_t)snprintf(header, sizeof header,
                           "{\"%s\":{\"dtype\":\"%s\",\"shape\":[%d,%d],\"data_offsets\":[0,%zu]}}",
                           name, type, n_rows, n_columns, n_bytes);
    FILE *file = fopen(path_of(file_name).text, "wb");
    assert_non_null(file);
    assert_int_equal(fwrite(&n_header, sizeof n_header, 1, file), 1);
    assert_int_equal(fwrite(header, n_header, 1, file), 1);
    assert_int_equal(fwrite(data, n_bytes, 1, file), 1);
    assert_int_equal(fclose(file), 0);
}

static void write_shards(const char *scales_name, const char *type, int n_rows, int n_columns)
{
    write_shard("a", "w", "F8_E4M3", ROWS, COLUMNS, stored, sizeof stored);
    write_shard("b", scales_name, type, n_rows, n_columns, factors,
                sizeof(float) * (size_t)n_rows * (size_t)n_columns);
}

static int set_up(void **state)
{
    (void)state;
    for (int i = 0; i < VALUES; i++) {
        stored[i] = (uint8_t)(i * 7);
        factors[i] = 0.0013F * (float)(i + 1);
    }
    FILE *index = mkdtemp(folder) ? fopen(path_of(file_names[2]).text, "w") : NULL;
    if (!index)
        return 1;
    (void)fputs("{\"weight_map\": {\"w\": \"a\", \"w_scale_inv\": \"b\"}}", index);
    return fclose(index);
}

static int tear_down(void **state)
{
    (void)state;
    for (size_t i = 0; i < ISB_COUNT(file_names); i++)
        unlink(path_of(file_names[i]).text);
    return rmdir(folder);
}

/* From the format's definition. */
static float e4m3(int byte)
{
    int exponent = byte >> 3 & 15;
    int fraction = byte & 7;
    if (exponent == 15 && fraction == 7)
        return NAN;
    float magnitude =
        exponent ? ldexpf(1 + (float)fraction / 8, exponent - 7) : ldexpf((float)fraction / 8, -6);
    return byte & 0x80 ? -magnitude : magnitude;
}

static void check_blocks_of(int block_rows, int block_columns)
{
    int n_across = ISB_CEIL_DIV(COLUMNS, block_columns);
    write_shards("w_scale_inv", "F32", ISB_CEIL_DIV(ROWS, block_rows), n_across);
    isb_checkpoint *checkpoint = NULL;
    assert_ok(isb_checkpoint_open(folder, NULL, &checkpoint, &err));
    assert_ok(isb_checkpoint_widen_fp8(checkpoint, block_rows, block_columns, &err));
    const isb_tensor *tensor = isb_checkpoint_find(checkpoint, "w");
    assert_int_equal(checkpoint->n_tensors, 1);
    assert_int_equal(tensor->encoding, ISB_ENCODING_BF16);
    assert_int_equal(tensor->n_bytes, 2 * VALUES);

    static const size_t piece_sizes[] = {VALUES, 1000, 37};
    for (size_t p = 0; p < ISB_COUNT(piece_sizes); p++) {
        static uint16_t values[VALUES];
        memset(values, 0x55, sizeof values);
        for (size_t at = 0; at < VALUES; at += piece_sizes[p])
            assert_ok(isb_tensor_read(tensor, 2 * at, values + at,
                                      2 * ISB_MIN(piece_sizes[p], VALUES - at), &err));
        for (int i = 0; i < VALUES; i++) {
            int block = i / COLUMNS / block_rows * n_across + i % COLUMNS / block_columns;
            float expected = e4m3(stored[i]) * factors[block];
            if (isnan(expected))
                assert_true(isnan(isb_bf16_widen(values[i])));
            else
                assert_int_equal(values[i], isb_bf16_round(expected));
        }
    }
    isb_checkpoint_destroy(checkpoint);
}

static void each_value_is_multiplied_by_its_blocks_scale(void **state)
{
    (void)state;
    assert_true(e4m3(0x7E) == 448 && e4m3(0x81) == -0x1p-9F);
    check_blocks_of(128, 128);
    check_blocks_of(3, 50);
    check_blocks_of(1, 1000);
}

static void rows_of_whole_blocks_are_read_as_they_are_stored(void **state)
{
    (void)state;
    enum {
        WIDTH = 2 * ISB_FP8_VALUES,
        FIRST_ROW = 126,
        N_ROWS = 4,
    };
    write_shard("a", "w", "F8_E4M3", ROWS, WIDTH, stored, (size_t)ROWS * WIDTH);
    for (int block_columns = ISB_FP8_VALUES; block_columns >= 64; block_columns /= 2) {
        int n_across = WIDTH / block_columns;
        write_shard("b", "w_scale_inv", "F32", 2, n_across, factors,
                    2 * sizeof(float) * (size_t)n_across);
        isb_checkpoint *checkpoint = NULL;
        assert_ok(isb_checkpoint_open(folder, NULL, &checkpoint, &err));
        assert_ok(isb_checkpoint_widen_fp8(checkpoint, 128, block_columns, &err));
        const isb_tensor *tensor = isb_checkpoint_find(checkpoint, "w");
        bool is_fp8 = isb_tensor_is_fp8(tensor);
        assert_int_equal(is_fp8, block_columns == ISB_FP8_VALUES);
        isb_fp8_block blocks[2 * N_ROWS];
        if (is_fp8)
            assert_ok(isb_tensor_read_fp8(tensor, (uint64_t)FIRST_ROW * WIDTH, blocks,
                                          (size_t)N_ROWS * WIDTH, &err));
        for (size_t i = 0; is_fp8 && i < ISB_COUNT(blocks); i++) {
            assert_true(blocks[i].scale == factors[(FIRST_ROW + i / 2) / 128 * 2 + i % 2]);
            assert_memory_equal(blocks[i].codes,
                                stored + (size_t)FIRST_ROW * WIDTH + i * ISB_FP8_VALUES,
                                ISB_FP8_VALUES);
        }
        isb_checkpoint_destroy(checkpoint);
    }
}

static void check_refused(int64_t block, isb_status status, const char *words)
{
    isb_checkpoint *checkpoint = NULL;
    assert_ok(isb_checkpoint_open(folder, NULL, &checkpoint, &err));
    assert_refused(isb_checkpoint_widen_fp8(checkpoint, block, block, &err), status, words);
    isb_checkpoint_destroy(checkpoint);
}

static void bad_scales_are_refused_by_name(void **state)
{
    (void)state;
    write_shards("w_scale", "F32", 2, 3);
    check_refused(128, ISB_DAMAGED, "tensor w_scale_inv is missing");
    write_shards("w_scale_inv", "I32", 2, 3);
    check_refused(128, ISB_UNSUPPORTED, "w_scale_inv is I32");
    write_shards("w_scale_inv", "F32", 3, 2);
    check_refused(128, ISB_DAMAGED, "must have shape [2, 3] for blocks of 128 by 128");
    check_refused(0, ISB_DAMAGED, "cannot be 0 by 0");
    write_shard("a", "w", "F8_E4M3", ROWS, COLUMNS, stored, 100);
    check_refused(128, ISB_DAMAGED, "tensor w: its shape does not match its 100 bytes");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_value_is_multiplied_by_its_blocks_scale),
        cmocka_unit_test(rows_of_whole_blocks_are_read_as_they_are_stored),
        cmocka_unit_test(bad_scales_are_refused_by_name),
    };
    return cmocka_run_group_tests(tests, set_up, tear_down);
}
