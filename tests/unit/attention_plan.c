/* What planning and running attention refuse. On the CPU. */
#include "support/test.h"

#include <isobatch/ops.h>
#include <math.h>

static const int32_t qo_indptr[] = {0, 3, 5};
static const int32_t kv_indptr[] = {0, 3, 8};
static const int32_t page_indptr[] = {0, 2, 6};
static const int32_t pages[] = {4, 0, 1, 6, 2, -1};
static const uint8_t mask[19];
static float inputs[1024];
static float outputs[1024];
static isb_ops *ops;

static int set_up(void **state)
{
    (void)state;
    return isb_ops_create(NULL, &ops, NULL);
}

static int tear_down(void **state)
{
    (void)state;
    isb_ops_destroy(ops);
    return 0;
}

static isb_attention_options good_options(bool paged)
{
    return (isb_attention_options){sizeof(isb_attention_options),
                                   2,
                                   4,
                                   2,
                                   6,
                                   5,
                                   qo_indptr,
                                   kv_indptr,
                                   .page_tokens = paged ? 2 : 0,
                                   .page_indptr = paged ? page_indptr : NULL,
                                   .pages = paged ? pages : NULL,
                                   .mask = mask,
                                   .mask_bytes = sizeof mask};
}

#define assert_plan_refused(change, words)                                                         \
    do {                                                                                           \
        isb_attention_options options = good_options(true);                                        \
        isb_attention_plan *plan = NULL;                                                           \
        change;                                                                                    \
        assert_refused(isb_attention_plan_create(ops, &options, &plan, &err), ISB_INVALID, words); \
        assert_null(plan);                                                                         \
    } while (0)

static void bad_plans_are_refused_with_their_numbers(void **state)
{
    (void)state;
    static const int32_t falling[] = {0, 5, 4};
    static const int32_t too_few[] = {0, 2, 4};
    static const int32_t one_later[] = {1, 3, 6};
    assert_plan_refused(options.mask_bytes = 18, "has 18 bytes, and these lengths need 19 as bool");
    assert_plan_refused(options.mask_packed = true,
                        "has 19 bytes, and these lengths need 4 as pack");
    assert_plan_refused(options.mask = NULL, "mask is NULL, and mask_bytes is 19");
    assert_plan_refused(options.n_kv_heads = 3, "n_kv_heads, 3, does not divide n_qo_heads, 4");
    assert_plan_refused(options.n_kv_heads = 0, "n_kv_heads, 0,");
    assert_plan_refused(options.head_dim_vo = 0, "head_dim_vo is 0");
    assert_plan_refused(options.n_seqs = -1, "n_seqs is -1");
    assert_plan_refused(options.qo_indptr = falling, "qo_indptr[2] is 4, but must be at least 5");
    assert_plan_refused(options.kv_indptr = NULL, "kv_indptr is NULL");
    assert_plan_refused(options.page_indptr = too_few, "1 has 2 pages, and its 5 keys need 3");
    assert_plan_refused(options.page_indptr = one_later, "pages[5] is -1");
    assert_plan_refused(options.pages = NULL, "pages is NULL");
    assert_plan_refused(options.page_tokens = 0, "pages are given, but page_tokens is 0");
    assert_plan_refused(options.window = -1, "window is -1");
    assert_plan_refused(options.scale = -2, "scale is -2");
    assert_plan_refused(options.soft_cap = INFINITY, "soft_cap is inf");
}

#define assert_run_refused(paged, change, words)                                          \
    do {                                                                                  \
        isb_attention_options options = good_options(paged);                              \
        isb_attention_buffers buffers = {sizeof buffers,                                  \
                                         ISB_F32,                                         \
                                         5,                                               \
                                         (paged) ? 7 : 8,                                 \
                                         .q = {.data = inputs},                           \
                                         .k = {.data = inputs},                           \
                                         .v = {.data = inputs},                           \
                                         .out = {.data = outputs}};                       \
        isb_attention_plan *plan = NULL;                                                  \
        assert_ok(isb_attention_plan_create(ops, &options, &plan, &err));                 \
        assert_ok(isb_attention_run(ops, plan, &buffers, &err));                          \
        change;                                                                           \
        assert_refused(isb_attention_run(ops, plan, &buffers, &err), ISB_INVALID, words); \
        isb_attention_plan_destroy(plan);                                                 \
    } while (0)

static void buffers_are_checked_against_the_plan(void **state)
{
    (void)state;
    assert_run_refused(false, buffers.n_queries = 4, "n_queries is 4, and the plan needs 5 rows");
    assert_run_refused(false, buffers.n_keys = 7, "n_keys is 7, and the plan needs 8 rows");
    assert_run_refused(true, buffers.n_keys = 6, "n_keys is 6, and the plan needs 7 pages");
    assert_run_refused(false, buffers.v.data = NULL, "v is NULL");
    assert_run_refused(false, buffers.k.data = (char *)inputs + 2,
                       "k must start at a multiple of 4");
    assert_run_refused(false, buffers.element = (isb_element)7, "element type 7");
    assert_run_refused(false, buffers.q.head_stride = 5, "head_stride of 5, and must step over 6");
    assert_run_refused(false, buffers.out.token_stride = 19, "stride of 19, and must step over 20");
    assert_run_refused(true, buffers.k.page_stride = 23, "stride of 23, and must step over 24");
    assert_run_refused(false, buffers.q.token_stride = -24, "q has a token_stride of -24");
    assert_run_refused(true, buffers.v.page_stride = INT64_C(1) << 46, "which no memory holds");
    assert_refused(isb_attention_run(ops, NULL, NULL, &err), ISB_INVALID, "plan is NULL");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(bad_plans_are_refused_with_their_numbers),
        cmocka_unit_test(buffers_are_checked_against_the_plan),
    };
    return cmocka_run_group_tests(tests, set_up, tear_down);
}
