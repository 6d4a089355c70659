/* Projections and embeddings against float64. */
#include "base/random.h"
#include "support/product_case.h"
#include "support/test.h"

#include <math.h>
#include <stdlib.h>

/* A sum may be off by these shares of the root of its terms' summed squares. */
#define SUMMING_ERROR 1e-4
#define INPUT_ROUNDING_ERROR 0x1p-6 /* when a norm's result is rounded to bf16 */

typedef struct estimate {
    double value;
    double tolerance;
} estimate;

static float held_weight(const test_rig *rig, const product_case *c, size_t index)
{
    float weight = isb_element_read(c->spec.element, c->weights, index);
    return rig->device->dtype == ISB_BF16 ? isb_bf16_widen(isb_bf16_round(weight)) : weight;
}

static void read_inputs(const product_case *c, size_t row, double *x)
{
    size_t n = (size_t)c->spec.n_inputs;
    double squares = 0;
    for (size_t k = 0; k < n; k++) {
        x[k] = c->inputs[row * n + k];
        squares += x[k] * x[k];
    }
    for (size_t k = 0; c->norm_weight && k < n; k++)
        x[k] *= c->norm_weight[k] / sqrt(squares / (double)n + PRODUCT_EPSILON);
}

static estimate linear(const test_rig *rig, const product_case *c, const double *x, size_t output)
{
    size_t n = (size_t)c->spec.n_inputs;
    double sum = c->bias ? c->bias[output] : 0;
    double squares = 0;
    for (size_t k = 0; k < n; k++) {
        double term = x[k] * held_weight(rig, c, output * n + k);
        sum += term;
        squares += term * term;
    }
    bool rounded = c->spec.has_norm && rig->device->dtype == ISB_BF16;
    return (estimate){sum, (rounded ? INPUT_ROUNDING_ERROR : SUMMING_ERROR) * sqrt(squares) +
                               0x1p-22 * fabs(sum)};
}

static estimate expect(const test_rig *rig, const product_case *c, const double *x, size_t row,
                       size_t output)
{
    size_t n_outputs = (size_t)c->spec.n_outputs;
    estimate y = linear(rig, c, x, output);
    if (c->spec.form == PRODUCT_ADD_F32)
        y.value += c->residuals[row * n_outputs + output];
    if (c->spec.form == PRODUCT_SWIGLU) {
        estimate value = linear(rig, c, x, n_outputs + output);
        double silu = y.value / (1 + exp(-y.value));
        /* SiLU's slope is at most 1.1. */
        y.tolerance = 1.1 * y.tolerance * (fabs(value.value) + value.tolerance) +
                      fabs(silu) * value.tolerance;
        y.value = silu * value.value;
    }
    if (c->spec.form == PRODUCT_RELU2) {
        double positive = fmax(y.value, 0);
        y.tolerance *= positive + fmax(y.value + y.tolerance, 0);
        y.value = positive * positive;
    }
    bool narrow = rig->device->activation_bytes == 2 && c->spec.form != PRODUCT_STORE_F32 &&
                  c->spec.form != PRODUCT_ADD_F32;
    y.tolerance += (narrow ? 0x1p-8 : 0x1p-20) * (fabs(y.value) + y.tolerance);
    return y;
}

/* Checks every output of small products, and a spread of the others'. */
static void check(test_rig *rig, product_spec spec)
{
    if (!product_fits(rig, spec))
        return;
    product_case c = product_make(spec);
    isb_matrix matrix = product_load(rig, &c);
    float *outputs = product_run(rig, &c, &matrix, 0, spec.n_rows, 0);
    double *x = host_array((size_t)spec.n_inputs, sizeof *x);
    size_t n_outputs = (size_t)spec.n_outputs;
    size_t stride = (size_t)spec.n_rows * n_outputs * (size_t)spec.n_inputs / 2000000 | 1;
    for (size_t row = 0; row < (size_t)spec.n_rows; row++) {
        read_inputs(&c, row, x);
        for (size_t output = row % stride; output < n_outputs; output += stride) {
            estimate y = expect(rig, &c, x, row, output);
            float actual = outputs[row * n_outputs + output];
            if (!(fabs(actual - y.value) <= y.tolerance)) {
                product_describe(rig, spec);
                fail_msg("row %zu, output %zu: %g is not within %g of %g", row, output, actual,
                         y.tolerance, y.value);
            }
        }
    }
    free(x);
    free(outputs);
    product_free(&c);
    rig_rewind(rig, 0);
}

static void every_epilogue_matches_float64(void **state)
{
    (void)state;
    static const int32_t sizes[][3] = {{1, 1, 1},   {3, 17, 7},    {13, 33, 65},  {37, 95, 301},
                                       {1, 64, 64}, {5, 259, 128}, {20, 72, 192}, {70, 192, 576}};
    for (int dtype = 0; dtype < rig_count_dtypes(); dtype++) {
        test_rig rig = rig_open(NULL, rig_dtype(dtype), 0);
        for (size_t i = 0; i < ISB_COUNT(sizes); i++)
            for (product_form form = 0; form < N_PRODUCT_FORMS; form++)
                for (int options = 0; options < 4; options++)
                    check(&rig, (product_spec){sizes[i][0], sizes[i][1], sizes[i][2],
                                               (isb_element)((i + options) % 3), form, options & 1,
                                               options & 2});
        rig_close(&rig);
    }
}

static void every_row_count_matches_float64(void **state)
{
    (void)state;
    static const int32_t counts[] = {1, 2, 8, 9, 16, 17, 33, 64, 65, 128, 129, 300, 1100};
    static const int32_t shapes[][2] = {{320, 320}, {1024, 3072}, {4096, 4096}};
    test_rig rig = rig_open(NULL, ISB_BF16, 0);
    for (size_t shape = 0; shape < (rig_is_cpu() ? 1 : ISB_COUNT(shapes)); shape++)
        for (size_t i = 0; i < ISB_COUNT(counts); i++)
            check(&rig, (product_spec){counts[i], shapes[shape][0], shapes[shape][1], ISB_BF16,
                                       (product_form)((i + shape) % 4), i % 3 == 0, i % 5 == 0});
    for (size_t i = 0; i < ISB_COUNT(counts); i++)
        check(&rig,
              (product_spec){counts[i], 320, 320, ISB_BF16, PRODUCT_RELU2, i % 2, i % 3 == 0});
    rig_close(&rig);
}

static void a_squared_relu_keeps_a_nan(void **state)
{
    (void)state;
    test_rig rig = rig_open(NULL, ISB_BF16, 0);
    product_case c = product_make((product_spec){2, 64, 64, ISB_BF16, PRODUCT_RELU2, false, false});
    c.inputs[0] = NAN;
    isb_matrix matrix = product_load(&rig, &c);
    float *outputs = product_run(&rig, &c, &matrix, 0, c.spec.n_rows, 0);
    for (int32_t i = 0; i < c.spec.n_outputs; i++)
        assert_true(isnan(outputs[i]) && outputs[c.spec.n_outputs + i] >= 0);
    free(outputs);
    product_free(&c);
    rig_close(&rig);
}

typedef struct embed_call {
    isb_runner *runner;
    const isb_matrix *table;
    float *output;
} embed_call;

static void embed(void *context)
{
    embed_call *call = context;
    call->runner->device->ops->embed(call->runner, call->table, call->output);
}

/* Looks up every row, the last first, and checks that it is `expected`'s. */
static void check_embedding(test_rig *rig, const isb_matrix *table, const float *expected)
{
    int32_t n_rows = table->shape.n_rows;
    size_t width = (size_t)table->shape.n_inputs;
    int32_t *tokens = host_array((size_t)n_rows, sizeof *tokens);
    for (int32_t i = 0; i < n_rows; i++)
        tokens[i] = n_rows - 1 - i;
    isb_runner_limits limits = {
        .max_rows = n_rows + 3, .max_inputs = (int32_t)width, .vocab_size = n_rows};
    embed_call call = {rig_runner(rig, limits), table,
                       rig_allocate(rig, limits.max_rows * width * sizeof(float))};
    rig_step(call.runner, tokens, n_rows, 3, embed, &call);
    float *rows = host_array(n_rows * width, sizeof *rows);
    rig_read(call.runner, rows, call.output, n_rows * width, sizeof(float));
    for (int32_t i = 0; i < n_rows; i++)
        assert_true(same_bits(expected + tokens[i] * width, rows + i * width, 1, width));
    rig->ops->runner_destroy(call.runner);
    free(rows);
    free(tokens);
}

static void embedding_gives_the_rows_written(void **state)
{
    (void)state;
    for (int dtype = 0; dtype < rig_count_dtypes(); dtype++) {
        test_rig rig = rig_open(NULL, rig_dtype(dtype), 0);
        int32_t width = ISB_ROUND_UP(75, rig_input_multiple(&rig));
        for (isb_element element = ISB_BF16; element <= ISB_F32; element++) {
            product_case c = product_make(
                (product_spec){1, 259, width, element, PRODUCT_STORE_F32, false, false});
            size_t n_weights = (size_t)c.shape.n_rows * (size_t)width;
            float *expected = host_array(n_weights, sizeof *expected);
            for (size_t i = 0; i < n_weights; i++)
                expected[i] = held_weight(&rig, &c, i);
            isb_matrix table = product_load(&rig, &c);
            check_embedding(&rig, &table, expected);

            /* A matrix made of tensors of different encodings is declared as f32. */
            table.shape.encoding = ISB_ENCODING_F32;
            table.data = rig_allocate(&rig, rig.ops->matrix_bytes(rig.device, &table.shape));
            isb_encoded_rows rows = {c.shape.encoding, c.shape.n_rows, c.weights};
            assert_ok(rig.ops->matrix_write(rig.device, &table, 0, rows, &err));
            check_embedding(&rig, &table, expected);
            free(expected);
            product_free(&c);
        }
        rig_close(&rig);
    }
}

static void random_weights_follow_their_formula(void **state)
{
    (void)state;
    test_rig rig = rig_open(NULL, ISB_BF16, 0);
    isb_matrix table = {.shape = {1001, ISB_ROUND_UP(300, rig_input_multiple(&rig)),
                                  .encoding = ISB_ENCODING_BF16}};
    table.data = rig_allocate(&rig, rig.ops->matrix_bytes(rig.device, &table.shape));
    assert_ok(rig.ops->matrix_randomize(rig.device, &table, 7, 0.3F, &err));
    size_t n_weights = (size_t)table.shape.n_rows * (size_t)table.shape.n_inputs;
    float *expected = host_array(n_weights, sizeof *expected);
    for (size_t i = 0; i < n_weights; i++)
        expected[i] = isb_random_weight(7, i, 0.3F);
    check_embedding(&rig, &table, expected);
    free(expected);
    rig_close(&rig);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_epilogue_matches_float64),
        cmocka_unit_test(every_row_count_matches_float64),
        cmocka_unit_test(a_squared_relu_keeps_a_nan),
        cmocka_unit_test(embedding_gives_the_rows_written),
        cmocka_unit_test(random_weights_follow_their_formula),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
