/* A row of a projection has the same bits however it is run. */
#include "support/product_case.h"
#include "support/test.h"

#include <math.h>
#include <stdlib.h>

static const product_spec odd_specs[] = {
    {1, 1, 1, ISB_BF16, ISB_STORE, true, true},
    {23, 45, 77, ISB_F16, ISB_SWIGLU, true, true},
    {7, 259, 33, ISB_F32, ISB_STORE_F32, true, false},
    {35, 70, 1100, ISB_BF16, ISB_ADD_F32, false, true},
    {531, 40, 530, ISB_BF16, ISB_STORE, false, false},
    {50, 450, 300, ISB_BF16, ISB_SWIGLU, true, false},
    {19, 83, 70, ISB_BF16, ISB_RELU2, true, true},
};

/* Runs stretches of the rows on their own, with and without NaN after them. */
static void check_stretches(test_rig *rig, product_spec spec)
{
    static const int32_t counts[] = {1,  2,  3,  4,  5,  6,  7,   8,   9,  11,
                                     12, 16, 17, 33, 64, 65, 128, 129, 300};
    product_case c = product_make(spec);
    isb_matrix matrix = product_load(rig, &c);
    float *together = product_run(rig, &c, &matrix, 0, spec.n_rows, 0);
    uint64_t seed = 1;
    for (size_t i = 0; i < 2 * ISB_COUNT(counts) && counts[i / 2] <= spec.n_rows; i++) {
        int32_t n_rows = counts[i / 2];
        int32_t first = random_below(&seed, spec.n_rows - n_rows + 1);
        int32_t n_padding = i % 2 ? 1 + random_below(&seed, 70) : 0;
        float *apart = product_run(rig, &c, &matrix, first, n_rows, n_padding);
        if (!same_bits(together + (size_t)first * spec.n_outputs, apart, n_rows, spec.n_outputs)) {
            product_describe(rig, spec);
            fail_msg("%d rows from %d, and %d of padding", n_rows, first, n_padding);
        }
        free(apart);
    }
    free(together);
    product_free(&c);
    rig_rewind(rig, 0);
}

static void neighbours_and_nan_padding_change_nothing(void **state)
{
    (void)state;
    for (int dtype = 0; dtype < rig_count_dtypes(); dtype++) {
        test_rig rig = rig_open(NULL, rig_dtype(dtype), 0);
        for (size_t i = 0; i < ISB_COUNT(odd_specs); i++)
            if (product_fits(&rig, odd_specs[i]))
                check_stretches(&rig, odd_specs[i]);
        for (isb_epilogue epilogue = ISB_STORE; epilogue <= ISB_RELU2; epilogue++)
            check_stretches(&rig, (product_spec){1100, 64, 320, ISB_BF16, epilogue,
                                                 epilogue != ISB_ADD_F32, epilogue == ISB_STORE});
        check_stretches(&rig, (product_spec){130, 259, 64, ISB_BF16, ISB_STORE_F32, true, false});
        rig_close(&rig);
    }
}

static void wide_products_do_not_depend_on_the_row_count(void **state)
{
    (void)state;
    test_rig rig = rig_open(NULL, ISB_BF16, 0);
    int32_t n_rows = rig_is_cpu() ? 5 : 1100;
    for (isb_epilogue epilogue = ISB_STORE; epilogue <= ISB_RELU2; epilogue++) {
        bool has_norm = epilogue != ISB_ADD_F32;
        check_stretches(&rig,
                        (product_spec){n_rows, 1024, 3072, ISB_BF16, epilogue, has_norm, true});
        if (rig_is_cpu())
            continue;
        /* On an H100 all but the first take the widest tile: singly, in pairs, and in pairs that
         * take several turns. */
        static const struct {
            int32_t n_rows, n_outputs, n_inputs;
        } sizes[] = {{1100, 4096, 4096}, {1100, 3584, 448}, {1100, 3136, 448}, {2100, 3584, 448}};
        for (size_t i = 0; i < ISB_COUNT(sizes); i++) {
            int32_t n_outputs = sizes[i].n_outputs / (i > 0 && epilogue == ISB_SWIGLU ? 2 : 1);
            check_stretches(&rig, (product_spec){sizes[i].n_rows, n_outputs, sizes[i].n_inputs,
                                                 ISB_BF16, epilogue, has_norm, false});
        }
    }
    rig_close(&rig);
}

static void picked_rows_equal_the_rows_of_the_whole(void **state)
{
    (void)state;
    product_case c =
        product_make((product_spec){70, 259, 192, ISB_BF16, ISB_STORE_F32, true, false});
    size_t n_outputs = (size_t)c.spec.n_outputs;
    test_rig rig = rig_open(NULL, ISB_BF16, 0);
    isb_matrix matrix = product_load(&rig, &c);
    float *whole = product_run(&rig, &c, &matrix, 0, c.spec.n_rows, 0);
    uint64_t seed = 2;
    int32_t picked[40];
    for (int32_t n_picked = 1; n_picked <= (int32_t)ISB_COUNT(picked); n_picked += 13) {
        for (int32_t i = 0; i < n_picked; i++)
            picked[i] = random_below(&seed, c.spec.n_rows);
        float *some = product_pick(&rig, &c, &matrix, picked, n_picked);
        for (int32_t i = 0; i < n_picked; i++)
            assert_true(
                same_bits(whole + picked[i] * n_outputs, some + i * n_outputs, 1, n_outputs));
        free(some);
    }
    free(whole);
    rig_close(&rig);
    product_free(&c);
}

static void check_cpu_variants(const product_case *c, isb_element dtype, const float *expected)
{
    static const int32_t thread_counts[] = {2, 3, 7, 16};
    const char *isa;
    for (size_t i = 0; (isa = isb_cpu_isa(i)); i++) {
        int32_t threads = thread_counts[(i + (size_t)c->spec.n_rows) % ISB_COUNT(thread_counts)];
        float *actual = product_run_on(isa, dtype, threads, c);
        if (!same_bits(expected, actual, c->spec.n_rows, c->spec.n_outputs))
            fail_msg("%s on %d threads, dtype %d, %d rows, %d inputs", isa, threads, dtype,
                     c->spec.n_rows, c->spec.n_inputs);
        free(actual);
    }
}

static void threads_and_instruction_sets_change_nothing(void **state)
{
    (void)state;
    if (!rig_is_cpu())
        skip();
    for (size_t i = 0; i < 2 * ISB_COUNT(odd_specs); i++) {
        product_case c = product_make(odd_specs[i / 2]);
        float *expected = product_run_on(NULL, rig_dtype(i % 2), 1, &c);
        check_cpu_variants(&c, rig_dtype(i % 2), expected);
        free(expected);
        product_free(&c);
    }
}

static float flush(float value)
{
    return fpclassify(value) == FP_SUBNORMAL ? copysignf(0, value) : value;
}

static float sum_in_stated_order(const float *x, const uint16_t *weights, size_t n)
{
    float sum = 0;
    for (size_t first = 0; first < n; first += 32) {
        float chains[2] = {0, 0};
        for (size_t k = first; k < ISB_MIN(first + 32, n); k++)
            chains[k % 2] = flush(fmaf(flush(x[k]), isb_bf16_widen(weights[k]), chains[k % 2]));
        sum = flush(sum + flush(chains[0] + chains[1]));
    }
    return sum;
}

static void the_cpu_sums_in_the_stated_order_down_to_underflow(void **state)
{
    (void)state;
    if (!rig_is_cpu())
        skip();
    for (int32_t n_rows = 1; n_rows <= 34; n_rows++) {
        product_case c =
            product_make((product_spec){n_rows, 35, 160, ISB_BF16, ISB_STORE_F32, false, false});
        size_t n_inputs = (size_t)c.spec.n_inputs;
        size_t n_outputs = (size_t)c.spec.n_outputs;
        for (size_t i = 0; i < n_rows * n_inputs; i++)
            c.inputs[i] *= i / n_inputs % 2 ? 0x1p-122F : 1;
        round_to_bf16(c.inputs, n_rows * n_inputs);
        float *expected = host_array(n_rows * n_outputs, sizeof *expected);
        for (size_t i = 0; i < n_rows * n_outputs; i++)
            expected[i] =
                sum_in_stated_order(c.inputs + i / n_outputs * n_inputs,
                                    (uint16_t *)c.weights + i % n_outputs * n_inputs, n_inputs);
        check_cpu_variants(&c, ISB_BF16, expected);
        free(expected);
        product_free(&c);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(neighbours_and_nan_padding_change_nothing),
        cmocka_unit_test(wide_products_do_not_depend_on_the_row_count),
        cmocka_unit_test(picked_rows_equal_the_rows_of_the_whole),
        cmocka_unit_test(threads_and_instruction_sets_change_nothing),
        cmocka_unit_test(the_cpu_sums_in_the_stated_order_down_to_underflow),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
