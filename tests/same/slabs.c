/* A GPU's quantised matrices give the bits of the same matrices widened to bf16. */
#include "base/block_rounding.h"
#include "base/blocks.h"
#include "base/random.h"
#include "support/experts_case.h"
#include "support/quantised_case.h"
#include "support/test.h"

#include <stdlib.h>

#define EACH_ENCODING(name) \
    for (isb_encoding name = ISB_ENCODING_Q8_0; (name) < ISB_N_ENCODINGS; (name)++)

static isb_matrix allocate_matrix(test_rig *rig, isb_matrix_shape shape)
{
    return (isb_matrix){shape,
                        .data = rig_allocate(rig, rig->ops->matrix_bytes(rig->device, &shape))};
}

static isb_matrix_shape in_bf16(isb_matrix_shape shape)
{
    return (isb_matrix_shape){shape.n_rows, shape.n_inputs, ISB_ENCODING_BF16,
                              .gated = shape.gated};
}

/* Frees the values. */
static void write_values(test_rig *rig, const isb_matrix *matrix, float *values)
{
    isb_encoded_rows rows = {ISB_ENCODING_F32, matrix->shape.n_rows, values};
    RIG_OK(rig->ops->matrix_write(rig->device, matrix, 0, rows, &err));
    free(values);
}

static float *decode_case(const product_case *c)
{
    size_t n_inputs = (size_t)c->shape.n_inputs;
    float *values = host_array((size_t)c->shape.n_rows * n_inputs, sizeof *values);
    for (int32_t row = 0; row < c->shape.n_rows; row++)
        isb_decode_values(quantised_row(c, row).encoding, quantised_row(c, row).data, n_inputs,
                          values + (size_t)row * n_inputs);
    return values;
}

/* At counts of rows that, with narrow and with wide matrices, reach every tiling. */
static void compare_products(test_rig *rig, const product_case *c, const isb_matrix *matrix,
                             const isb_matrix *widened)
{
    static const int32_t counts[] = {1, 8, 9, 31, 60, 128, 300, 1030};
    float *expected = product_run(rig, c, widened, 0, c->spec.n_rows, 0);
    for (size_t i = 0; i < ISB_COUNT(counts) && counts[i] <= c->spec.n_rows; i++) {
        int32_t first = c->spec.n_rows - counts[i];
        float *actual = product_run(rig, c, matrix, first, counts[i], (int32_t)i % 3 * 2);
        if (!same_bits(expected + (size_t)first * (size_t)c->spec.n_outputs, actual,
                       (size_t)counts[i], (size_t)c->spec.n_outputs)) {
            product_describe(rig, c->spec);
            fail_msg("%s, %d rows", isb_describe_encoding(c->shape.encoding).name, counts[i]);
        }
        free(actual);
    }
    free(expected);
}

static void compare_case(test_rig *rig, product_spec spec, isb_encoding first, isb_encoding second)
{
    product_case c = quantised_make(spec, first, second);
    isb_matrix matrix = quantised_load(rig, &c, NULL);
    isb_matrix widened = allocate_matrix(rig, in_bf16(c.shape));
    write_values(rig, &widened, decode_case(&c));
    compare_products(rig, &c, &matrix, &widened);
    product_free(&c);
    rig_rewind(rig, 0);
}

static void every_encoding_has_the_sums_of_its_widened_matrix(void **state)
{
    (void)state;
    test_rig rig = rig_open(NULL, ISB_BF16, 0);
    EACH_ENCODING (encoding) {
        /* Where blocks allow it, the last chunk is half empty or the last stage is. */
        uint32_t block_values = isb_describe_encoding(encoding).block_values;
        int32_t n_inputs = block_values == 32 ? 576 : block_values == 128 ? 640 : 768;
        compare_case(&rig, (product_spec){300, 101, n_inputs, .form = PRODUCT_STORE_F32}, encoding,
                     encoding);
    }
    rig_close(&rig);
}

static void so_has_every_epilogue_tiling_and_mixture(void **state)
{
    (void)state;
    static const struct {
        product_spec spec;
        isb_encoding first, second;
    } cases[] = {
        {{1030, 3840, 448, .form = PRODUCT_SWIGLU, true, true},
         ISB_ENCODING_Q4_0,
         ISB_ENCODING_Q4_0},
        {{128, 7992, 512, .form = PRODUCT_ADD_F32, .has_bias = true},
         ISB_ENCODING_Q6_K,
         ISB_ENCODING_Q6_K},
        {{60, 20000, 320, .form = PRODUCT_RELU2}, ISB_ENCODING_MXFP4, ISB_ENCODING_MXFP4},
        {{60, 6000, 1088, .form = PRODUCT_STORE, true}, ISB_ENCODING_Q5_1, ISB_ENCODING_Q5_1},
        {{9, 36000, 320, .form = PRODUCT_STORE_F32, true}, ISB_ENCODING_Q4_0, ISB_ENCODING_Q4_0},
        {{300, 72, 16384, .form = PRODUCT_STORE}, ISB_ENCODING_Q8_0, ISB_ENCODING_Q8_0},
        {{60, 216, 512, .form = PRODUCT_STORE, true, true}, ISB_ENCODING_Q4_K, ISB_ENCODING_Q6_K},
        {{60, 216, 512, .form = PRODUCT_ADD_F32}, ISB_ENCODING_F16, ISB_ENCODING_Q5_0},
        /* These two are held widened. */
        {{9, 80, 512, .form = PRODUCT_STORE}, ISB_ENCODING_Q4_K, ISB_ENCODING_Q5_K},
        {{9, 64, 512, .form = PRODUCT_SWIGLU}, ISB_ENCODING_Q2_K, ISB_ENCODING_Q3_K},
    };
    test_rig rig = rig_open(NULL, ISB_BF16, 0);
    for (size_t i = 0; i < ISB_COUNT(cases); i++)
        compare_case(&rig, cases[i].spec, cases[i].first, cases[i].second);
    rig_close(&rig);
}

static void so_has_fp8_before_and_after_the_device_widens_it(void **state)
{
    (void)state;
    test_rig rig = rig_open(NULL, ISB_BF16, 0);
    product_case c = product_make((product_spec){300, 128, 384, .form = PRODUCT_SWIGLU});
    size_t n_values = (size_t)c.shape.n_rows * (size_t)c.shape.n_inputs;
    isb_fp8_block *blocks = host_array(n_values / ISB_FP8_VALUES, sizeof *blocks);
    float *values = host_array(n_values, sizeof *values);
    uint64_t seed = 8;
    for (size_t i = 0; i < n_values; i++) {
        isb_fp8_block *block = &blocks[i / ISB_FP8_VALUES];
        block->scale = i % ISB_FP8_VALUES ? block->scale : random_float(&seed, 1e-3F);
        uint8_t code = (uint8_t)(random_below(&seed, 0x7F) | random_below(&seed, 2) << 7);
        block->codes[i % ISB_FP8_VALUES] = code;
        values[i] = isb_e4m3_widen(code) * block->scale;
    }
    isb_matrix widened = allocate_matrix(&rig, c.shape);
    isb_matrix copy = allocate_matrix(&rig, c.shape);
    write_values(&rig, &widened, values);
    c.shape.is_fp8 = true;
    isb_matrix matrix = allocate_matrix(&rig, c.shape);
    assert_true(rig.ops->matrix_bytes(rig.device, &c.shape) < n_values * 17 / 16);
    isb_encoded_rows rows = {ISB_ENCODING_FP8_128, c.shape.n_rows, blocks};
    RIG_OK(rig.ops->matrix_write(rig.device, &matrix, 0, rows, &err));
    RIG_OK(rig.ops->matrix_widen(rig.device, &copy, &matrix, &err));
    compare_products(&rig, &c, &matrix, &widened);
    compare_products(&rig, &c, &copy, &widened);

    blocks[0].codes[77] = 0xFF;
    RIG_OK(rig.ops->matrix_write(rig.device, &matrix, 0, rows, &err));
    float *spoiled = product_run(&rig, &c, &matrix, 0, 1, 0);
    assert_true(isnan(spoiled[0]) && !isnan(spoiled[1]));
    free(spoiled);
    free(blocks);
    product_free(&c);
    rig_close(&rig);
}

typedef struct lookup {
    isb_runner *runner;
    isb_matrix table;
    float *output;
} lookup;

static void embed(void *context)
{
    lookup *call = context;
    call->runner->device->ops->embed(call->runner, &call->table, call->output);
}

static void a_row_is_looked_up_as_it_is_widened(void **state)
{
    (void)state;
    enum {
        N_ROWS = 41,
        WIDTH = 512
    };
    int32_t tokens[N_ROWS];
    for (int32_t i = 0; i < N_ROWS; i++)
        tokens[i] = i;
    test_rig rig = rig_open(NULL, ISB_BF16, 0);
    float *actual = host_array((size_t)N_ROWS * WIDTH, sizeof *actual);
    EACH_ENCODING (encoding) {
        product_case c = quantised_make((product_spec){1, N_ROWS, WIDTH, .form = PRODUCT_STORE},
                                        encoding, encoding);
        lookup call = {rig_runner(&rig, (isb_runner_limits){.max_rows = N_ROWS}),
                       quantised_load(&rig, &c, NULL),
                       rig_allocate(&rig, (size_t)N_ROWS * WIDTH * sizeof(float))};
        rig_step(call.runner, tokens, N_ROWS, 0, embed, &call);
        rig_read(call.runner, actual, call.output, (size_t)N_ROWS * WIDTH, sizeof(float));
        float *expected = decode_case(&c);
        round_to_bf16(expected, (size_t)N_ROWS * WIDTH);
        for (size_t i = 0; i < (size_t)N_ROWS * WIDTH; i++)
            if (actual[i] != (fabsf(expected[i]) < 0x1p-100F ? 0 : expected[i]))
                fail_msg("%s: value %zu is %a, not %a", isb_describe_encoding(encoding).name, i,
                         actual[i], expected[i]);
        free(expected);
        rig.ops->runner_destroy(call.runner);
        product_free(&c);
        rig_rewind(&rig, 0);
    }
    free(actual);
    rig_close(&rig);
}

/* The values of matrix_randomize, as the host rounds them. */
static float *round_on_host(isb_matrix_shape shape, uint64_t seed, float bound)
{
    size_t n_values = (size_t)shape.n_rows * (size_t)shape.n_inputs;
    float *values = host_array(n_values, sizeof *values);
    for (size_t i = 0; i < n_values; i++)
        values[i] = isb_random_weight(seed, i, bound);
    for (size_t at = 0; at < n_values && isb_is_quantised(shape.encoding);
         at += ISB_ROUNDED_VALUES) {
        uint8_t block[ISB_MAX_ROUNDED_BYTES];
        isb_round_block(shape.encoding, values + at, block);
        isb_decode_values(shape.encoding, block, ISB_ROUNDED_VALUES, values + at);
    }
    return values;
}

enum {
    N_RUNS = 4
};

/* The experts lie in runs of these encodings. The last run is the shared ones. */
static void make_stacks(test_rig *rig, const isb_router *router, isb_matrix_shape shape,
                        isb_matrix leaders[N_RUNS], isb_matrix *widened)
{
    static const isb_encoding encodings[N_RUNS] = {ISB_ENCODING_MXFP4, ISB_ENCODING_BF16,
                                                   ISB_ENCODING_Q4_0, ISB_ENCODING_Q8_0};
    const int32_t counts[N_RUNS] = {router->n_experts - 3, 1, 2, router->n_shared};
    size_t wide_bytes = rig->ops->matrix_bytes(rig->device, &shape);
    char *next = rig_allocate(rig, (size_t)isb_count_experts(router) * wide_bytes);
    *widened = (isb_matrix){
        shape, .data = rig_allocate(rig, (size_t)isb_count_experts(router) * wide_bytes)};
    isb_matrix wide = *widened;
    uint64_t seed = shape.gated;
    for (size_t run = 0; run < N_RUNS; run++) {
        shape.encoding = encodings[run];
        leaders[run] =
            (isb_matrix){shape, next, run + 1 < N_RUNS ? &leaders[run + 1] : NULL, counts[run]};
        for (int32_t i = 0; i < counts[run]; i++, seed += 2) {
            RIG_OK(rig->ops->matrix_randomize(rig->device, &(isb_matrix){shape, .data = next}, seed,
                                              0.1F, &err));
            write_values(rig, &wide, round_on_host(shape, seed, 0.1F));
            next += rig->ops->matrix_bytes(rig->device, &shape);
            wide.data = (char *)wide.data + wide_bytes;
        }
    }
}

static void so_have_experts_that_the_device_rounded(void **state)
{
    (void)state;
    static const int32_t step_rows[] = {1, 7, 30, 150, 900};
    experts_spec spec = {{16, 3, 1, 1, 1, .normalizes = true, .scale = 1}, 900, 832, 448};
    test_rig rig = rig_open(NULL, ISB_BF16, 0);
    isb_matrix in[N_RUNS];
    isb_matrix out[N_RUNS];
    expert_stacks widened;
    make_stacks(&rig, &spec.router,
                (isb_matrix_shape){2 * spec.width, spec.hidden, ISB_ENCODING_BF16, .gated = true},
                in, &widened.in);
    make_stacks(&rig, &spec.router,
                (isb_matrix_shape){spec.hidden, spec.width, .encoding = ISB_ENCODING_BF16}, out,
                &widened.out);
    experts_case c = experts_make(spec);
    float *expected = experts_run(&rig, &c, &widened, spec.n_rows, 0);
    for (size_t i = 0; i < ISB_COUNT(step_rows); i++) {
        c.spec.n_rows = ISB_MIN(20 * step_rows[i], spec.n_rows);
        float *actual =
            experts_run(&rig, &c, &(expert_stacks){in[0], out[0]}, step_rows[i], (int32_t)i % 2);
        if (!same_bits(expected, actual, (size_t)c.spec.n_rows, 2 * (size_t)spec.hidden))
            fail_msg("in steps of %d rows", step_rows[i]);
        free(actual);
    }
    free(expected);
    experts_free(&c);
    rig_close(&rig);
}

static void compare_repeatedly(test_rig *rig, product_spec spec, isb_encoding encoding)
{
    enum {
        N_ROUNDS = 6
    };
    const int32_t counts[] = {spec.n_rows, 1024, 512, 256, 128, 64, 32, 8};
    product_case c = product_make(spec);
    c.shape.encoding = encoding;
    isb_matrix matrix = allocate_matrix(rig, c.shape);
    isb_matrix widened = allocate_matrix(rig, in_bf16(c.shape));
    RIG_OK(rig->ops->matrix_randomize(rig->device, &matrix, 1, 0.1F, &err));
    write_values(rig, &widened, round_on_host(c.shape, 1, 0.1F));
    float *expected = product_run(rig, &c, &widened, 0, spec.n_rows, 0);
    for (size_t turn = 0; turn < N_ROUNDS * ISB_COUNT(counts); turn++) {
        int32_t n_rows = counts[turn % ISB_COUNT(counts)];
        float *actual = product_run(rig, &c, &matrix, 0, n_rows, 0);
        if (!same_bits(expected, actual, (size_t)n_rows, (size_t)spec.n_outputs))
            fail_msg("%s, %d rows", isb_describe_encoding(encoding).name, n_rows);
        free(actual);
    }
    free(expected);
    product_free(&c);
    rig_rewind(rig, 0);
}

/* Races between the loading and the summing warps show only while the GPU is full. */
static void a_full_gpu_gives_the_same_sums_every_time(void **state)
{
    (void)state;
    static const product_spec specs[] = {
        /* One team's many additions to memory hold up the other's loads from a stage. */
        {3600, 8192, 1024, .form = PRODUCT_ADD_F32},
        {3600, 6912, 1152, .form = PRODUCT_SWIGLU},
    };
    test_rig rig = rig_open(NULL, ISB_BF16, 0);
    for (size_t i = 0; i < ISB_COUNT(specs); i++) {
        compare_repeatedly(&rig, specs[i], ISB_ENCODING_Q8_0);
        compare_repeatedly(&rig, specs[i], ISB_ENCODING_Q4_0);
    }
    rig_close(&rig);
}

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_encoding_has_the_sums_of_its_widened_matrix),
        cmocka_unit_test(so_has_every_epilogue_tiling_and_mixture),
        cmocka_unit_test(so_has_fp8_before_and_after_the_device_widens_it),
        cmocka_unit_test(a_row_is_looked_up_as_it_is_widened),
        cmocka_unit_test(so_have_experts_that_the_device_rounded),
        cmocka_unit_test(a_full_gpu_gives_the_same_sums_every_time),
    };
    if (argc > 1)
        cmocka_set_test_filter(argv[1]);
    if (!rig_is_cpu())
        return cmocka_run_group_tests(tests, NULL, NULL);
    print_message("skipped: these need a GPU\n");
    return 0;
}
