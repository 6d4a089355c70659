/* What ops.h refuses, and that it stays inside buffers of the exact size. On the CPU. */
#include "support/test.h"

#include "base/floats.h"

#include <isobatch/ops.h>
#include <math.h>
#include <stdlib.h>

enum {
    TOKENS = 9,
    HIDDEN = 5,
    HEADS = 2,
    HEAD_WIDTH = 3,
    STATE_WIDTH = 7
};
enum {
    INNER = HEADS * HEAD_WIDTH,
    CHANNELS = INNER + 2 * STATE_WIDTH
};

static isb_ops *ops;
static float numbers[1024];
static float output[1024];
static _Alignas(64) char slots[4096];

static int set_up(void **state)
{
    (void)state;
    for (int i = 0; i < 1024; i++)
        numbers[i] = sinf((float)i);
    return isb_ops_create(NULL, &ops, NULL);
}

static int tear_down(void **state)
{
    (void)state;
    isb_ops_destroy(ops);
    return 0;
}

#define assert_conv_refused(change, words)                                               \
    do {                                                                                 \
        isb_batch batch = {sizeof batch, TOKENS, 2, .cu_seqlens = (int32_t[]){0, 4, 7}}; \
        isb_conv conv = {sizeof conv,                                                    \
                         6,                                                              \
                         4,                                                              \
                         numbers,                                                        \
                         .x = {numbers, ISB_F32, 0},                                     \
                         .y = {output, ISB_F32, 0},                                      \
                         .state = {slots, 2, 0}};                                        \
        assert_ok(isb_conv_run(ops, &batch, &conv, &err));                               \
        change;                                                                          \
        assert_refused(isb_conv_run(ops, &batch, &conv, &err), ISB_INVALID, words);      \
    } while (0)

static void bad_batches_are_refused_with_their_numbers(void **state)
{
    (void)state;
    static const int32_t falling[] = {0, 5, 4};
    static const int32_t split[TOKENS] = {0, 0, -1, 0, 1, 1, 1, 1, 1};
    static const int32_t twice[] = {1, 1};
    assert_conv_refused(batch.cu_seqlens = falling, "cu_seqlens[2] is 4, but must be from 5");
    assert_conv_refused(batch.n_tokens = 6,
                        "cu_seqlens[2] is 7, but must be from 4 to n_tokens, 6");
    assert_conv_refused(batch.cu_seqlens = NULL, "neither");
    assert_conv_refused(batch.seq_idx = split, "both");
    assert_conv_refused((batch.cu_seqlens = NULL, batch.seq_idx = split), "seq_idx[3] is 0 again");
    assert_conv_refused((batch.cu_seqlens = NULL, batch.seq_idx = falling), "seq_idx[1] is 5");
    assert_conv_refused(batch.slots = twice, "slots[0] and slots[1] are both 1");
    assert_conv_refused(batch.slots = falling, "slots[1] is 5, and the state has 2");
    assert_conv_refused(conv.state.n_slots = 1, "2 sequences, and the state has 1");
    assert_conv_refused(batch.n_seqs = -1, "n_seqs is -1");
}

static void bad_buffers_are_refused_by_name(void **state)
{
    (void)state;
    assert_conv_refused(conv.width = 5, "width is 5");
    assert_conv_refused(conv.weight = NULL, "weight is NULL");
    assert_conv_refused(conv.y.data = NULL, "y is NULL");
    assert_conv_refused(conv.x.stride = 5, "x has a stride of 5, and its rows have 6");
    assert_conv_refused(conv.x.element = (isb_element)3, "element type 3");
    assert_conv_refused(conv.state.data = slots + 4, "multiple of 64");
    assert_conv_refused(conv.state.slot_stride = 64, "slot_stride is 64");

    size_t n_bytes = 0;
    isb_scan scan = {sizeof scan, .n_heads = 6, .head_width = 4, .n_groups = 4, .state_width = 4};
    assert_refused(isb_scan_slot_bytes(ops, &scan, &n_bytes, &err), ISB_INVALID,
                   "n_groups, 4, does not divide n_heads, 6");
    assert_refused(isb_scan_slot_bytes(ops, NULL, &n_bytes, &err), ISB_INVALID, "isb_scan is NULL");
    isb_ops *other = NULL;
    isb_ops_options options = {sizeof options, .device = "tpu"};
    assert_refused(isb_ops_create(&options, &other, &err), ISB_INVALID, "\"tpu\"");
}

static void a_mixer_stays_inside_its_buffers(void **state)
{
    (void)state;
    isb_values values = {numbers, ISB_F32};
    isb_mamba2_options options = {
        sizeof options,
        HIDDEN,
        HEADS,
        HEAD_WIDTH,
        1,
        STATE_WIDTH,
        3,
        1e-5F,
        .max_tokens = TOKENS,
        .in_proj_weight = values,
        .conv1d_weight = values,
        .a_log = values,
        .d = values,
        .dt_bias = values,
        .norm_weight = values,
    };
    isb_mamba2 *mixer = NULL;
    assert_refused(isb_mamba2_create(ops, &options, &mixer, &err), ISB_INVALID, "out_proj_weight");
    options.out_proj_weight = options.out_proj_bias = values;
    assert_ok(isb_mamba2_create(ops, &options, &mixer, &err));

    uint16_t y[TOKENS * HIDDEN];
    isb_state kept = {aligned_alloc(64, 2 * isb_mamba2_slot_bytes(mixer)), 2, 0};
    isb_batch batch = {sizeof batch, TOKENS, 2, .cu_seqlens = (int32_t[]){1, 2, 8},
                       .resumes = (int32_t[]){0, 0}};
    isb_rows x = {numbers + 1024 - (ptrdiff_t)TOKENS * HIDDEN, ISB_F32, 0};
    assert_ok(isb_mamba2_run(mixer, &batch, x, (isb_rows){y, ISB_F16, 0}, kept, &err));
    for (int i = 0; i < TOKENS * HIDDEN; i++)
        assert_int_equal(y[i] != 0 && isfinite(isb_f16_widen(y[i])), i >= HIDDEN && i < 8 * HIDDEN);

    uint16_t dense[2 * INNER * STATE_WIDTH];
    isb_conv conv = {sizeof conv, CHANNELS, .width = 3};
    size_t offset = 0;
    assert_ok(isb_conv_slot_bytes(ops, &conv, &offset, &err));
    isb_scan scan = {
        sizeof scan, HEADS,
        HEAD_WIDTH,  1,
        STATE_WIDTH, .state = {(char *)kept.data + offset, 2, isb_mamba2_slot_bytes(mixer)}};
    isb_dense_state exported = {sizeof exported, dense, .element = ISB_BF16};
    assert_ok(isb_scan_export(ops, &batch, &scan, &exported, &err));
    assert_ok(isb_scan_import(ops, &batch, &scan, &exported, &err));

    batch.n_tokens++;
    assert_refused(isb_mamba2_run(mixer, &batch, x, x, kept, &err), ISB_INVALID,
                   "10 tokens, and the mixer's max_tokens is 9");
    free(kept.data);
    isb_mamba2_destroy(mixer);
}

static void bad_products_and_rows_are_refused_with_their_numbers(void **state)
{
    (void)state;
    isb_batch batch = {sizeof batch, TOKENS, 1, .cu_seqlens = (int32_t[]){0, TOKENS}};
    isb_rows x = {numbers, ISB_F32, 0};
    isb_rows y = {output, ISB_F32, 5};
    isb_matmul_options options = {sizeof options, 7, 6, TOKENS, .dtype = ISB_F16};
    isb_matmul *matmul = NULL;
    assert_refused(isb_matmul_create(ops, &options, &matmul, &err), ISB_INVALID, "dtype must be");
    options.dtype = ISB_F32;
    assert_refused(isb_matmul_create(ops, &options, &matmul, &err), ISB_INVALID, "weight is NULL");
    options.weight = (isb_values){numbers, ISB_F32};
    assert_ok(isb_matmul_create(ops, &options, &matmul, &err));
    assert_refused(isb_matmul_run(matmul, &batch, x, y, &err), ISB_INVALID,
                   "y has a stride of 5, and its rows have 6");
    batch.n_tokens++;
    assert_refused(isb_matmul_run(matmul, &batch, x, y, &err), ISB_INVALID,
                   "10 tokens, and the matmul's max_tokens is 9");
    isb_matmul_destroy(matmul);

    isb_rms_norm norm = {sizeof norm, 5, .x = x, .y = y};
    assert_refused(isb_rms_norm_run(ops, &batch, &norm, &err), ISB_INVALID, "weight is NULL");
    isb_log_softmax softmax = {sizeof softmax, 6, x, y};
    assert_refused(isb_log_softmax_run(ops, &batch, &softmax, &err), ISB_INVALID,
                   "y has a stride of 5, and its rows have 6");
    softmax.width = 0;
    assert_refused(isb_log_softmax_run(ops, &batch, &softmax, &err), ISB_INVALID, "width is 0");
}

#define assert_append_refused(change, words)                                                  \
    do {                                                                                      \
        int32_t positions[] = {0, 5};                                                         \
        int32_t pages[] = {2, -1, 0};                                                         \
        isb_batch batch = {sizeof batch, TOKENS, 2, .cu_seqlens = (int32_t[]){0, 4, 7}};      \
        isb_cache_append append = {sizeof append,                                             \
                                   ISB_F32,                                                   \
                                   2,                                                         \
                                   3,                                                         \
                                   5,                                                         \
                                   4,                                                         \
                                   3,                                                         \
                                   3,                                                         \
                                   positions,                                                 \
                                   (int32_t[]){0, 1, 3},                                      \
                                   pages,                                                     \
                                   .k = {.data = numbers},                                    \
                                   .v = {.data = numbers},                                    \
                                   .k_cache = {.data = output},                               \
                                   .v_cache = {.data = output + 512}};                        \
        assert_ok(isb_cache_append_run(ops, &batch, &append, &err));                          \
        change;                                                                               \
        assert_refused(isb_cache_append_run(ops, &batch, &append, &err), ISB_INVALID, words); \
    } while (0)

static void tokens_without_a_page_are_refused_with_their_numbers(void **state)
{
    (void)state;
    assert_append_refused(positions[1] = 6, "sequence 1 has 2 pages, and its 9 keys need 3");
    assert_append_refused(positions[1] = 3, "pages[1] is -1");
    assert_append_refused(positions[0] = -1, "positions[0] is -1");
    assert_append_refused(append.n_pages = 2, "pages[0] is 2, and the cache has 2 pages");
    assert_append_refused(append.n_listed = 2, "page_indptr[1] is 1 and the next 3; n_listed is 2");
    assert_append_refused(append.positions = NULL, "positions is NULL");
    assert_append_refused(append.page_tokens = 0, "page_tokens is 0");
    assert_append_refused(append.v_cache.page_stride = 39, "of 39, and must step over 40");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(bad_batches_are_refused_with_their_numbers),
        cmocka_unit_test(bad_buffers_are_refused_by_name),
        cmocka_unit_test(a_mixer_stays_inside_its_buffers),
        cmocka_unit_test(bad_products_and_rows_are_refused_with_their_numbers),
        cmocka_unit_test(tokens_without_a_page_are_refused_with_their_numbers),
    };
    return cmocka_run_group_tests(tests, set_up, tear_down);
}
