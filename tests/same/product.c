/* A row of a projection has the same bits however it is run. */
#include "support/product_case.h"
#include "support/test.h"

#include <math.h>
#include <stdlib.h>

static const product_spec odd_specs[] = {
    {1, 1, 1, ISB_BF16, PRODUCT_STORE, true, true},
    {23, 45, 77, ISB_F16, PRODUCT_SWIGLU, true, true},
    {7, 259, 33, ISB_F32, PRODUCT_STORE_F32, true, false},
    {35, 70, 1100, ISB_BF16, PRODUCT_ADD_F32, false, true},
    {531, 40, 530, ISB_BF16, PRODUCT_STORE, false, false},
    {50, 450, 300, ISB_BF16, PRODUCT_SWIGLU, true, false},
    {19, 83, 70, ISB_BF16, PRODUCT_RELU2, true, true},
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
        for (product_form form = 0; form < N_PRODUCT_FORMS; form++)
            check_stretches(&rig, (product_spec){1100, 64, 320, ISB_BF16, form,
                                                 form != PRODUCT_ADD_F32, form == PRODUCT_STORE});
        check_stretches(&rig,
                        (product_spec){130, 259, 64, ISB_BF16, PRODUCT_STORE_F32, true, false});
        /* A GPU norms these in three ways, by the number of rows. */
        check_stretches(&rig, (product_spec){600, 64, 1856, ISB_BF16, PRODUCT_STORE, true, false});
        rig_close(&rig);
    }
}

static void wide_products_do_not_depend_on_the_row_count(void **state)
{
    (void)state;
    test_rig rig = rig_open(NULL, ISB_BF16, 0);
    int32_t n_rows = rig_is_cpu() ? 5 : 1100;
    for (product_form form = 0; form < N_PRODUCT_FORMS; form++) {
        bool has_norm = form != PRODUCT_ADD_F32;
        check_stretches(&rig, (product_spec){n_rows, 1024, 3072, ISB_BF16, form, has_norm, true});
        if (rig_is_cpu())
            continue;
        /* On an H100 all but the first take the widest tile: singly, in pairs, and in pairs that
         * take several turns. */
        static const struct {
            int32_t n_rows, n_outputs, n_inputs;
        } sizes[] = {{1100, 4096, 4096}, {1100, 3584, 448}, {1100, 3136, 448}, {2100, 3584, 448}};
        for (size_t i = 0; i < ISB_COUNT(sizes); i++) {
            int32_t n_outputs = sizes[i].n_outputs / (i > 0 && form == PRODUCT_SWIGLU ? 2 : 1);
            check_stretches(&rig, (product_spec){sizes[i].n_rows, n_outputs, sizes[i].n_inputs,
                                                 ISB_BF16, form, has_norm, false});
        }
    }
    rig_close(&rig);
}

static void picked_rows_equal_the_rows_of_the_whole(void **state)
{
    (void)state;
    product_case c =
        product_make((product_spec){70, 259, 192, ISB_BF16, PRODUCT_STORE_F32, true, false});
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

enum {
    N_PARTS = 3,
    N_SPARE = 8, /* values between one row and the next */
};

typedef struct cut_product {
    isb_runner *runner;
    isb_matrix matrices[N_PARTS];
    isb_projection parts[N_PARTS];
} cut_product;

static void project_parts(void *context)
{
    cut_product *cut = context;
    for (int i = N_PARTS; i-- > 0;) /* backwards, so that writing past a part's end shows */
        cut->runner->device->ops->project(cut->runner, &cut->parts[i]);
}

/* The rows of the matrix, and of the bias, that give `n` outputs from `first` on. */
static const float *load_part(test_rig *rig, const product_case *c, int32_t first, int32_t n,
                              isb_matrix *out)
{
    int32_t n_halves = c->shape.gated ? 2 : 1;
    size_t row_bytes = isb_encoded_bytes(c->shape.encoding, (size_t)c->shape.n_inputs);
    out->shape = c->shape;
    out->shape.n_rows = n_halves * n;
    out->data = rig_allocate(rig, rig->ops->matrix_bytes(rig->device, &out->shape));
    float *bias = rig_allocate(rig, (size_t)out->shape.n_rows * sizeof *bias);
    for (int32_t half = 0; half < n_halves; half++) {
        size_t row = (size_t)half * c->spec.n_outputs + first;
        isb_encoded_rows rows = {c->shape.encoding, n, (char *)c->weights + row * row_bytes};
        assert_ok(rig->ops->matrix_write(rig->device, out, half * n, rows, &err));
        if (c->bias)
            rig_write(rig, bias + (size_t)half * n, c->bias + row, n, sizeof *bias);
    }
    return c->bias ? bias : NULL;
}

/* Copies rows to the device, with `filler` in the N_SPARE values after each. */
static char *spread_rows(test_rig *rig, const float *rows, size_t n_rows, size_t width,
                         size_t value_bytes, float filler)
{
    size_t stride = width + N_SPARE;
    float *spread = host_array(n_rows * stride, sizeof *spread);
    for (size_t i = 0; i < n_rows * stride; i++)
        spread[i] = i % stride < width ? rows[i / stride * width + i % stride] : filler;
    char *copy = rig_allocate(rig, n_rows * stride * value_bytes);
    rig_write(rig, copy, spread, n_rows * stride, value_bytes);
    free(spread);
    return copy;
}

static void check_cut(test_rig *rig, product_spec spec, const int32_t starts[N_PARTS])
{
    product_case c = product_make(spec);
    isb_matrix matrix = product_load(rig, &c);
    float *whole = product_run(rig, &c, &matrix, 0, spec.n_rows, 0);

    const float filler = 7;
    isb_epilogue epilogue = product_epilogue(spec);
    size_t activation_bytes = (size_t)rig->device->activation_bytes;
    size_t output_bytes = epilogue.store == ISB_STORE ? activation_bytes : sizeof(float);
    size_t width = (size_t)spec.n_outputs;
    size_t stride = width + N_SPARE;
    char *output = spread_rows(rig, c.residuals, spec.n_rows, width, output_bytes, filler);
    isb_projection common = {
        .input = spread_rows(rig, c.inputs, spec.n_rows, spec.n_inputs,
                             spec.has_norm ? sizeof(float) : activation_bytes, NAN),
        .norm = {rig_copy(rig, c.norm_weight, spec.n_inputs), PRODUCT_EPSILON},
        .epilogue = epilogue,
        .input_stride = spec.n_inputs + N_SPARE,
        .output_stride = (int64_t)stride,
    };
    isb_runner_limits limits = {.max_rows = spec.n_rows, .max_inputs = spec.n_inputs};
    cut_product cut = {.runner = rig_runner(rig, limits)};
    for (int i = 0; i < N_PARTS; i++) {
        int32_t end = i + 1 < N_PARTS ? starts[i + 1] : spec.n_outputs;
        cut.parts[i] = common;
        cut.parts[i].bias = load_part(rig, &c, starts[i], end - starts[i], &cut.matrices[i]);
        cut.parts[i].matrix = &cut.matrices[i];
        cut.parts[i].output = output + starts[i] * output_bytes;
    }
    rig_step(cut.runner, NULL, spec.n_rows, 0, project_parts, &cut);

    float *rows = host_array(spec.n_rows * stride, sizeof *rows);
    rig_read(cut.runner, rows, output, spec.n_rows * stride, output_bytes);
    for (size_t row = 0; row < (size_t)spec.n_rows; row++) {
        bool is_same = same_bits(whole + row * width, rows + row * stride, 1, width);
        for (size_t i = width; i < stride; i++)
            is_same &= rows[row * stride + i] == filler;
        if (!is_same) {
            product_describe(rig, spec);
            fail_msg("row %zu differs, or what follows it was written", row);
        }
    }
    rig->ops->runner_destroy(cut.runner);
    free(rows);
    free(whole);
    product_free(&c);
    rig_rewind(rig, 0);
}

static void a_product_cut_by_outputs_equals_the_whole(void **state)
{
    (void)state;
    static const int32_t counts[] = {1, 7, 40, 150, 1100};
    for (int dtype = 0; dtype < rig_count_dtypes(); dtype++) {
        test_rig rig = rig_open(NULL, rig_dtype(dtype), 0);
        for (size_t i = 0; i < ISB_COUNT(counts); i++) {
            for (product_form form = 0; form < N_PRODUCT_FORMS; form++) {
                bool has_norm = (i + form) % 2;
                bool has_bias = (i + form) % 3 == 0;
                /* Gates come in sixteens on a GPU. */
                check_cut(&rig,
                          (product_spec){counts[i], 448, 192, ISB_BF16, form, has_norm, has_bias},
                          (int32_t[]){0, form == PRODUCT_SWIGLU ? 48 : 40, 128});
            }
            /* As a vocabulary may be: the parts' widths are round, but the stride is odd. */
            check_cut(&rig,
                      (product_spec){counts[i], 259, 64, ISB_BF16, PRODUCT_STORE_F32, true, false},
                      (int32_t[]){0, 128, 140});
        }
        if (rig_is_cpu())
            check_cut(&rig, (product_spec){23, 45, 77, ISB_F16, PRODUCT_SWIGLU, true, true},
                      (int32_t[]){0, 1, 20});
        rig_close(&rig);
    }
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
        product_case c = product_make(
            (product_spec){n_rows, 35, 160, ISB_BF16, PRODUCT_STORE_F32, false, false});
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
        cmocka_unit_test(a_product_cut_by_outputs_equals_the_whole),
        cmocka_unit_test(threads_and_instruction_sets_change_nothing),
        cmocka_unit_test(the_cpu_sums_in_the_stated_order_down_to_underflow),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
