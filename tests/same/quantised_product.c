/* The CPU's products with quantised matrices: their stated arithmetic, on every instruction set. */
#include "base/blocks.h"
#include "support/quantised_case.h"
#include "support/test.h"

#include <math.h>
#include <stdlib.h>

#define EACH_ENCODING(name) \
    for (isb_encoding name = ISB_ENCODING_Q8_0; (name) < ISB_N_ENCODINGS; (name)++)

static float limit_of(isb_encoding encoding)
{
    bool is_wide = encoding == ISB_ENCODING_Q8_0 || encoding == ISB_ENCODING_IQ4_NL ||
                   encoding == ISB_ENCODING_IQ4_XS;
    return is_wide ? 32512 : 127;
}

/* Returns the scale. */
static float round_inputs(const float *x, float limit, int32_t values[32])
{
    float largest = 0;
    for (int k = 0; k < 32; k++)
        largest = fmaxf(largest, fabsf(x[k]));
    for (int k = 0; k < 32; k++)
        values[k] = largest < 0x1p-100F ? 0 : (int32_t)nearbyintf(x[k] * (limit / largest));
    return largest / limit;
}

/* The factor times the group's scale. */
static float scale_of(isb_encoding encoding, const isb_block *block, size_t group)
{
    int scale = encoding == ISB_ENCODING_UINT4_128 ? 1 : block->scales[group];
    if (encoding == ISB_ENCODING_NVFP4_128) {
        int exponent = (scale & 0x7F) / 8;
        float size = ldexpf((float)(scale & 7) + (exponent ? 8 : 0), ISB_MAX(exponent - 1, 0));
        return isb_bits_float(block->factor) * (scale < 0 ? -size : size);
    }
    if (encoding != ISB_ENCODING_MXFP4)
        return isb_f16_widen((uint16_t)block->factor) * (float)scale;
    return block->factor < 2 ? 0 : ldexpf(1, (int)block->factor - 128);
}

/* As docs/cpu.md states it. */
static float sum_in_stated_order(const float *x, isb_encoded_rows row, int32_t n_inputs)
{
    isb_encoding_info info = isb_describe_encoding(row.encoding);
    isb_block_form form = isb_describe_blocks(row.encoding);
    isb_block block;
    int32_t values[32];
    float scale = 0;
    float sum = 0;
    for (int32_t k = 0; k < n_inputs; k += form.group_values) {
        size_t at = (size_t)k % info.block_values;
        if (at == 0)
            isb_block_read(row.encoding,
                           (const char *)row.data + isb_encoded_bytes(row.encoding, (size_t)k),
                           &block);
        if (k % 32 == 0)
            scale = round_inputs(x + k, limit_of(row.encoding), values);
        int32_t zero = row.encoding == ISB_ENCODING_UINT4_128 ? block.scales[0] : form.zero;
        int32_t dot = 0;
        int32_t total = 0;
        for (int32_t i = 0; i < form.group_values; i++) {
            int32_t code = block.codes[at + i];
            dot += (form.levels ? form.levels[code] : code - zero) * values[k % 32 + i];
            total += values[k % 32 + i];
        }
        size_t group = at / (form.group_values == 16 ? 16 : 32);
        sum = fmaf((float)dot, scale_of(row.encoding, &block, group) * scale, sum);
        if (form.has_mins)
            sum = fmaf(isb_f16_widen(block.min_factor) * (float)block.mins[group],
                       -(scale * (float)total), sum);
    }
    return sum;
}

static float *run_on(const char *isa, int32_t threads, const product_case *c)
{
    test_rig rig = rig_open(isa, ISB_BF16, threads);
    isb_matrix matrix = quantised_load(&rig, c, NULL);
    float *outputs = product_run(&rig, c, &matrix, 0, c->spec.n_rows, 0);
    rig_close(&rig);
    return outputs;
}

/* The row's sum from its decoded weights, and the most that rounding the inputs can change it. */
static void check_error(const float *x, isb_encoded_rows row, int32_t n_inputs, float actual)
{
    float *weights = host_array((size_t)n_inputs, sizeof *weights);
    isb_decode_values(row.encoding, row.data, (size_t)n_inputs, weights);
    double exact = 0;
    double bound = 1e-25;
    int32_t values[32];
    for (int32_t k = 0; k < n_inputs; k += 32) {
        double scale = round_inputs(x + k, limit_of(row.encoding), values);
        for (int32_t i = k; i < k + 32; i++) {
            exact += (double)weights[i] * x[i];
            bound += 0.52 * scale * fabsf(weights[i]);
        }
    }
    free(weights);
    if (!(fabs(actual - exact) <= bound))
        fail_msg("%s: %g is not %g, within %g", isb_describe_encoding(row.encoding).name, actual,
                 exact, bound);
}

static void every_instruction_set_sums_in_the_stated_order(void **state)
{
    (void)state;
    EACH_ENCODING (encoding) {
        product_spec spec = {47, 35, 768, .form = PRODUCT_STORE_F32};
        product_case c = quantised_make(spec, encoding, encoding);
        float expected[47 * 35];
        for (int32_t i = 0; i < spec.n_rows * spec.n_outputs; i++) {
            const float *x = c.inputs + (ptrdiff_t)i / spec.n_outputs * spec.n_inputs;
            isb_encoded_rows row = quantised_row(&c, i % spec.n_outputs);
            expected[i] = sum_in_stated_order(x, row, spec.n_inputs);
            check_error(x, row, spec.n_inputs, expected[i]);
        }
        for (size_t index = 0; isb_cpu_isa(index); index++) {
            test_rig rig = rig_open(isb_cpu_isa(index), ISB_BF16, 1);
            isb_matrix matrix = quantised_load(&rig, &c, NULL);
            /* All together, and then the first few alone. */
            for (int32_t row = -1; row < 4; row++) {
                int32_t n_rows = row < 0 ? spec.n_rows : 1;
                float *actual = product_run(&rig, &c, &matrix, ISB_MAX(row, 0), n_rows, 0);
                if (!same_bits(expected + (ptrdiff_t)ISB_MAX(row, 0) * spec.n_outputs, actual,
                               n_rows, spec.n_outputs))
                    fail_msg("%s on %s, row %d", isb_describe_encoding(encoding).name,
                             isb_cpu_isa(index), row);
                free(actual);
            }
            rig_close(&rig);
        }
        product_free(&c);
    }
}

static const struct {
    product_spec spec;
    isb_encoding first, second;
} mixtures[] = {
    {{205, 21, 544, .form = PRODUCT_ADD_F32, .has_bias = true},
     ISB_ENCODING_Q5_0,
     ISB_ENCODING_Q8_0},
    {{41, 290, 256, .form = PRODUCT_STORE, true, true}, ISB_ENCODING_Q4_K, ISB_ENCODING_Q6_K},
    {{41, 45, 96, .form = PRODUCT_RELU2, true, true}, ISB_ENCODING_F32, ISB_ENCODING_MXFP4},
    {{41, 45, 768, .form = PRODUCT_SWIGLU, true, true}, ISB_ENCODING_Q2_K, ISB_ENCODING_Q5_K},
    {{41, 45, 256, .form = PRODUCT_SWIGLU, true, false}, ISB_ENCODING_IQ4_XS, ISB_ENCODING_Q3_K},
    {{41, 150, 32, .form = PRODUCT_SWIGLU, false, false}, ISB_ENCODING_Q8_0, ISB_ENCODING_IQ4_NL},
    {{41, 45, 640, .form = PRODUCT_SWIGLU, true, false},
     ISB_ENCODING_UINT4_128,
     ISB_ENCODING_NVFP4_128},
};

static void neighbours_padding_threads_and_instruction_sets_change_nothing(void **state)
{
    (void)state;
    static const int32_t counts[] = {1, 2, 3, 4, 7, 8, 9, 17, 31, 32, 36, 37};
    uint64_t seed = 1;
    for (size_t i = 0; i < ISB_COUNT(mixtures); i++) {
        product_spec spec = mixtures[i].spec;
        product_case c = quantised_make(spec, mixtures[i].first, mixtures[i].second);
        float *together = run_on("scalar", 1, &c);
        for (size_t index = 0; isb_cpu_isa(index); index++) {
            float *other = run_on(isb_cpu_isa(index), 3, &c);
            assert_true(same_bits(together, other, spec.n_rows, spec.n_outputs));
            free(other);
        }
        test_rig rig = rig_open(NULL, ISB_BF16, 2);
        isb_matrix matrix = quantised_load(&rig, &c, NULL);
        for (size_t j = 0; j < ISB_COUNT(counts); j++) {
            int32_t first = random_below(&seed, spec.n_rows - counts[j] + 1);
            float *apart = product_run(&rig, &c, &matrix, first, counts[j], random_below(&seed, 5));
            if (!same_bits(together + (size_t)first * spec.n_outputs, apart, counts[j],
                           spec.n_outputs))
                fail_msg("mixture %zu: %d rows from %d", i, counts[j], first);
            free(apart);
        }
        rig_close(&rig);
        free(together);
        product_free(&c);
    }
}

/* One run of the matrix's rows, as a matrix of its own. Returns its sums, with their biases. */
static float *run_alone(const product_case *whole, int32_t first_row, isb_row_run run)
{
    product_case c = *whole;
    c.spec.form = PRODUCT_STORE_F32;
    c.spec.n_outputs = run.n_rows;
    c.shape = (isb_matrix_shape){run.n_rows, c.spec.n_inputs, .encoding = run.encoding};
    c.weights = (void *)quantised_row(whole, first_row).data;
    c.bias = c.bias ? c.bias + first_row : NULL;
    return run_on(NULL, 1, &c);
}

static void each_run_of_a_mixed_matrix_has_the_sums_that_it_has_alone(void **state)
{
    (void)state;
    for (size_t i = 0; i < ISB_COUNT(mixtures); i++) {
        product_spec spec = mixtures[i].spec;
        spec.n_rows = 5;
        spec.form = spec.form == PRODUCT_SWIGLU ? spec.form : PRODUCT_STORE_F32;
        product_case c = quantised_make(spec, mixtures[i].first, mixtures[i].second);
        const isb_row_run *runs = c.shape.runs;
        float *first = run_alone(&c, 0, runs[0]);
        float *second = run_alone(&c, runs[0].n_rows, runs[1]);
        float *whole = run_on(NULL, 1, &c);
        for (ptrdiff_t row = 0; row < spec.n_rows && !c.shape.gated; row++) {
            const float *sums = whole + row * spec.n_outputs;
            assert_true(same_bits(first + row * runs[0].n_rows, sums, 1, runs[0].n_rows));
            assert_true(
                same_bits(second + row * runs[1].n_rows, sums + runs[0].n_rows, 1, runs[1].n_rows));
        }
        for (int32_t j = 0; j < spec.n_rows * spec.n_outputs && c.shape.gated; j++) {
            double expected = first[j] / (1 + exp(-(double)first[j])) * second[j];
            assert_true(fabs(whole[j] - expected) <= 1e-4 * fabs(expected) + 1e-25);
        }
        free(first);
        free(second);
        free(whole);
        product_free(&c);
    }
}

static void an_input_that_is_not_finite_spoils_its_own_row_alone(void **state)
{
    (void)state;
    EACH_ENCODING (encoding) {
        product_case c = quantised_make((product_spec){4, 5, 256, .form = PRODUCT_STORE_F32},
                                        encoding, encoding);
        float *clean = run_on(NULL, 1, &c);
        c.inputs[256 + 40] = NAN;
        c.inputs[512 + 255] = -INFINITY;
        for (size_t index = 0; isb_cpu_isa(index); index++) {
            float *actual = run_on(isb_cpu_isa(index), 1, &c);
            for (size_t i = 0; i < 20; i++)
                assert_true(i >= 5 && i < 15 ? isnan(actual[i])
                                             : same_bits(clean + i, actual + i, 1, 1));
            free(actual);
        }
        free(clean);
        product_free(&c);
    }
}

static void a_row_is_read_back_exactly(void **state)
{
    (void)state;
    test_rig rig = rig_open(NULL, ISB_BF16, 1);
    EACH_ENCODING (encoding) {
        product_case c = quantised_make((product_spec){1, 70, 512, .form = PRODUCT_STORE}, encoding,
                                        ISB_ENCODING_Q4_K);
        isb_matrix matrix = quantised_load(&rig, &c, NULL);
        for (int32_t row = 0; row < c.shape.n_rows; row++) {
            float expected[512];
            float actual[512];
            isb_decode_values(quantised_row(&c, row).encoding, quantised_row(&c, row).data, 512,
                              expected);
            rig.ops->matrix_read(rig.device, &matrix, row, actual);
            assert_true(same_bits(expected, actual, 1, 512));
        }
        product_free(&c);
    }
    rig_close(&rig);
}

typedef struct grouped_call {
    isb_runner *runner;
    isb_grouped_projection projection;
} grouped_call;

static void project_groups(void *context)
{
    grouped_call *call = context;
    call->runner->device->ops->project_groups(call->runner, &call->projection);
}

static void the_matrices_of_a_stack_may_differ_in_encoding(void **state)
{
    (void)state;
    static const isb_encoding encodings[] = {ISB_ENCODING_Q4_K, ISB_ENCODING_Q4_K, ISB_ENCODING_F16,
                                             ISB_ENCODING_Q8_0, ISB_ENCODING_Q8_0};
    enum {
        N_MATRICES = ISB_COUNT(encodings),
        N_ROWS = 3,
        N_OUTPUTS = 20,
        N_INPUTS = 256,
    };
    test_rig rig = rig_open(NULL, ISB_BF16, 2);
    char *next = rig_allocate(&rig, 1 << 17);
    isb_matrix stack[N_MATRICES];
    float inputs[N_MATRICES][N_ROWS][N_INPUTS];
    float expected[N_MATRICES][N_ROWS][N_OUTPUTS];
    float actual[N_MATRICES][N_ROWS][N_OUTPUTS];
    for (size_t i = 0; i < N_MATRICES; i++) {
        product_spec spec = {N_ROWS, N_OUTPUTS, N_INPUTS, .form = PRODUCT_STORE};
        product_case c = quantised_make(spec, encodings[i], encodings[i]);
        ((uint8_t *)c.weights)[30] = (uint8_t)i; /* so that no two are the same */
        stack[i] = quantised_load(&rig, &c, next);
        next += rig.ops->matrix_bytes(rig.device, &c.shape);
        float *alone = product_run(&rig, &c, &stack[i], 0, N_ROWS, 0);
        memcpy(expected[i], alone, sizeof expected[i]);
        memcpy(inputs[i], c.inputs, sizeof inputs[i]);
        free(alone);
        product_free(&c);
    }
    stack[0].next_unlike = &stack[2];
    stack[0].n_alike = 2;
    stack[2].next_unlike = &stack[3];
    stack[2].n_alike = 1;
    grouped_call call = {
        rig_runner(&rig, (isb_runner_limits){.max_rows = N_ROWS,
                                             .max_inputs = N_INPUTS,
                                             .max_places = N_MATRICES,
                                             .max_matrices = N_MATRICES,
                                             .max_place_inputs = (int64_t)N_MATRICES * N_INPUTS}),
        {.input = {inputs, N_INPUTS, (int64_t)N_ROWS * N_INPUTS},
         .output = {actual, N_OUTPUTS, (int64_t)N_ROWS * N_OUTPUTS},
         .n_places = N_MATRICES,
         .first_matrix = stack,
         .n_matrices = N_MATRICES},
    };
    rig_step(call.runner, NULL, N_ROWS, 0, project_groups, &call);
    assert_memory_equal(expected, actual, sizeof expected);
    rig.ops->runner_destroy(call.runner);
    rig_close(&rig);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_instruction_set_sums_in_the_stated_order),
        cmocka_unit_test(neighbours_padding_threads_and_instruction_sets_change_nothing),
        cmocka_unit_test(each_run_of_a_mixed_matrix_has_the_sums_that_it_has_alone),
        cmocka_unit_test(an_input_that_is_not_finite_spoils_its_own_row_alone),
        cmocka_unit_test(a_row_is_read_back_exactly),
        cmocka_unit_test(the_matrices_of_a_stack_may_differ_in_encoding),
    };
    /* A GPU's are in slabs.c. */
    return rig_is_cpu() ? cmocka_run_group_tests(tests, NULL, NULL) : 0;
}
