#include "support/product_case.h"

#include <stdio.h>
#include <stdlib.h>

static const isb_epilogue epilogues[N_PRODUCT_FORMS] = {
    [PRODUCT_STORE] = {ISB_IDENTITY, ISB_STORE},
    [PRODUCT_STORE_F32] = {ISB_IDENTITY, ISB_STORE_F32},
    [PRODUCT_ADD_F32] = {ISB_IDENTITY, ISB_ADD_F32},
    [PRODUCT_SWIGLU] = {ISB_SILU, ISB_STORE},
    [PRODUCT_RELU2] = {ISB_RELU2, ISB_STORE},
};

static float varied_float(uint64_t *state)
{
    float bound = 2.0F / (float)(1 << random_below(state, 8));
    return random_float(state, bound);
}

static void *make_weights(uint64_t *state, isb_element element, size_t n)
{
    void *weights = host_array(n, isb_element_bytes(element));
    for (size_t i = 0; i < n; i++) {
        if (element == ISB_F32)
            ((float *)weights)[i] = varied_float(state);
        else if (element == ISB_BF16)
            ((uint16_t *)weights)[i] = isb_bf16_round(varied_float(state));
        else /* any f16 below 2, denormals included */
            ((uint16_t *)weights)[i] = (uint16_t)(random_bits(state) & 0xBFFFU);
    }
    return weights;
}

product_case product_make(product_spec spec)
{
    uint64_t state = (uint64_t)spec.n_inputs << 32 | (uint64_t)spec.n_outputs;
    bool gated = spec.form == PRODUCT_SWIGLU;
    product_case c = {
        .spec = spec,
        .shape = {spec.n_outputs * (gated ? 2 : 1), spec.n_inputs, isb_plain_encoding(spec.element),
                  .gated = gated},
    };
    size_t n_inputs = (size_t)spec.n_inputs;
    c.weights = make_weights(&state, spec.element, (size_t)c.shape.n_rows * n_inputs);
    c.inputs = make_weights(&state, ISB_F32, (size_t)spec.n_rows * n_inputs);
    c.residuals = random_floats(&state, (size_t)spec.n_rows * (size_t)spec.n_outputs, 0, 4);
    if (spec.has_norm)
        c.norm_weight = random_floats(&state, n_inputs, 1, 0.5F);
    else
        round_to_bf16(c.inputs, (size_t)spec.n_rows * n_inputs);
    if (spec.has_bias)
        c.bias = random_floats(&state, (size_t)c.shape.n_rows, 0, 4);
    return c;
}

void product_free(product_case *c)
{
    free(c->weights);
    free(c->inputs);
    free(c->residuals);
    free(c->norm_weight);
    free(c->bias);
}

bool product_fits(const test_rig *rig, product_spec spec)
{
    int32_t multiple = rig_input_multiple(rig);
    int32_t output_multiple = spec.form == PRODUCT_SWIGLU      ? multiple
                              : spec.form == PRODUCT_STORE_F32 ? 1
                                                               : ISB_MIN(multiple, 8);
    return spec.n_inputs % multiple == 0 && spec.n_outputs % output_multiple == 0;
}

isb_epilogue product_epilogue(product_spec spec)
{
    return epilogues[spec.form];
}

void product_describe(const test_rig *rig, product_spec spec)
{
    (void)fprintf(stderr,
                  "%s, dtype %d: %d rows, %d outputs, %d inputs, element %d, form %d, norm %d, "
                  "bias %d\n",
                  rig->device->name, rig->device->dtype, spec.n_rows, spec.n_outputs, spec.n_inputs,
                  spec.element, spec.form, spec.has_norm, spec.has_bias);
}

isb_matrix product_load(test_rig *rig, const product_case *c)
{
    isb_matrix matrix = {.shape = c->shape,
                         .data = rig_allocate(rig, rig->ops->matrix_bytes(rig->device, &c->shape))};
    size_t row_bytes = isb_encoded_bytes(c->shape.encoding, (size_t)c->shape.n_inputs);
    for (int32_t first = 0, n_rows; first < c->shape.n_rows; first += n_rows) {
        n_rows = ISB_MIN(2 * first + 3, c->shape.n_rows - first);
        isb_encoded_rows rows = {c->shape.encoding, n_rows,
                                 (const char *)c->weights + (size_t)first * row_bytes};
        RIG_OK(rig->ops->matrix_write(rig->device, &matrix, first, rows, &err));
    }
    return matrix;
}

typedef struct product_call {
    isb_runner *runner;
    isb_projection projection;
} product_call;

static void project(void *context)
{
    product_call *call = context;
    call->runner->device->ops->project(call->runner, &call->projection);
}

static void do_nothing(void *context)
{
    (void)context;
}

static float *run(test_rig *rig, const product_case *c, isb_projection projection,
                  int32_t first_row, int32_t n_rows, int32_t n_padding)
{
    const product_spec *spec = &c->spec;
    size_t n_inputs = (size_t)spec->n_inputs;
    size_t n_outputs = (size_t)spec->n_outputs;
    size_t activation_bytes = (size_t)rig->device->activation_bytes;
    size_t input_bytes = spec->has_norm ? sizeof(float) : activation_bytes;
    bool stores_f32 = spec->form == PRODUCT_STORE_F32 || spec->form == PRODUCT_ADD_F32;
    size_t output_bytes = stores_f32 ? sizeof(float) : activation_bytes;
    int32_t max_rows = ISB_MAX(n_rows + n_padding, projection.n_picked);
    size_t n_blocks = rig->n_blocks;

    isb_runner *runner =
        rig_runner(rig, (isb_runner_limits){.max_rows = max_rows,
                                            .max_inputs = spec->n_inputs,
                                            .max_logit_rows = projection.n_picked});
    void *input = rig_allocate(rig, max_rows * n_inputs * input_bytes);
    void *output = rig_allocate(rig, max_rows * n_outputs * output_bytes);
    rig->ops->poison(runner, input, max_rows * n_inputs * input_bytes);
    rig->ops->poison(runner, output, max_rows * n_outputs * output_bytes);
    RIG_OK(rig->ops->collect(runner, NULL, &err));
    rig_write(rig, input, c->inputs + first_row * n_inputs, n_rows * n_inputs, input_bytes);
    if (spec->form == PRODUCT_ADD_F32)
        rig_write(rig, output, c->residuals + first_row * n_outputs, n_rows * n_outputs,
                  output_bytes);

    projection.input = input;
    projection.norm = (isb_norm){rig_copy(rig, c->norm_weight, n_inputs), PRODUCT_EPSILON};
    projection.bias = rig_copy(rig, c->bias, (size_t)c->shape.n_rows);
    projection.epilogue = product_epilogue(*spec);
    projection.output = output;
    product_call call = {runner, projection};
    rig_step(runner, NULL, n_rows, n_padding, projection.picked_rows ? do_nothing : project, &call);
    if (projection.picked_rows)
        project(&call);

    size_t n_values = (size_t)(projection.picked_rows ? projection.n_picked : n_rows) * n_outputs;
    float *result = host_array(n_values, sizeof *result);
    rig_read(runner, result, output, n_values, output_bytes);
    rig->ops->runner_destroy(runner);
    rig_rewind(rig, n_blocks);
    return result;
}

float *product_run(test_rig *rig, const product_case *c, const isb_matrix *matrix,
                   int32_t first_row, int32_t n_rows, int32_t n_padding)
{
    return run(rig, c, (isb_projection){.matrix = matrix}, first_row, n_rows, n_padding);
}

float *product_pick(test_rig *rig, const product_case *c, const isb_matrix *matrix,
                    const int32_t *picked_rows, int32_t n_picked)
{
    isb_projection projection = {
        .matrix = matrix, .picked_rows = picked_rows, .n_picked = n_picked};
    return run(rig, c, projection, 0, c->spec.n_rows, 0);
}

float *product_run_on(const char *isa, isb_element dtype, int32_t threads, const product_case *c)
{
    test_rig rig = rig_open(isa, dtype, threads);
    isb_matrix matrix = product_load(&rig, c);
    float *outputs = product_run(&rig, c, &matrix, 0, c->spec.n_rows, 0);
    rig_close(&rig);
    return outputs;
}
