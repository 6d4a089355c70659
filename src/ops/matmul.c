/* The public matrix product. Rows that the back end cannot take as they are go through a copy. */
#include "backend/mamba2.h"
#include "backend/public_ops.h"
#include "ops/module.h"

#include <inttypes.h>
#include <stdlib.h>

struct isb_matmul {
    isb_module module;
    isb_matrix matrix;
    const float *bias;
    isb_rows input;  /* activations */
    isb_rows output; /* fp32; only on the host, where it costs nothing unless it is used */
};

static isb_status fill_matmul(isb_matmul *matmul, const isb_ops *like,
                              const isb_matmul_options *options, isb_error *err)
{
    isb_module *module = &matmul->module;
    ISB_TRY(isb_check_count("n_inputs", options->n_inputs, 1, ISB_MAX_OPS_WIDTH, err));
    ISB_TRY(isb_check_count("n_outputs", options->n_outputs, 1, ISB_MAX_OPS_WIDTH, err));
    ISB_TRY(
        isb_module_init(module, like, options->dtype, options->max_tokens, options->n_inputs, err));
    ISB_TRY(isb_module_load_matrix(module, "weight", options->weight, options->n_outputs,
                                   options->n_inputs, &matmul->matrix, err));
    isb_module_vector bias = {"bias", options->bias, &matmul->bias, options->n_outputs,
                              .optional = true};
    ISB_TRY(isb_module_load_vector(module, &bias, err));

    const isb_device *device = module->ops.device;
    size_t n_rows = (size_t)options->max_tokens;
    void *input = NULL;
    ISB_TRY(isb_module_allocate(
        module, n_rows * (size_t)options->n_inputs * (size_t)device->activation_bytes, &input,
        err));
    matmul->input = isb_activation_rows(device, input, options->n_inputs, 0);
    matmul->output = (isb_rows){NULL, ISB_F32, options->n_outputs};
    if (!device->on_host)
        return ISB_OK;
    return isb_module_allocate(module, n_rows * (size_t)options->n_outputs * sizeof(float),
                               &matmul->output.data, err);
}

isb_status isb_matmul_create(const isb_ops *ops, const isb_matmul_options *options,
                             isb_matmul **out, isb_error *err)
{
    *out = NULL;
    isb_matmul_options chosen;
    ISB_TRY(isb_read_arguments(&chosen, sizeof chosen, options, "isb_matmul_options", err));
    isb_matmul *matmul = calloc(1, sizeof *matmul);
    if (!matmul)
        return isb_fail_memory(err);
    isb_status status = fill_matmul(matmul, ops, &chosen, err);
    if (status == ISB_OK)
        *out = matmul;
    else
        isb_matmul_destroy(matmul);
    return status;
}

void isb_matmul_destroy(isb_matmul *matmul)
{
    if (matmul)
        isb_module_release(&matmul->module);
    free(matmul);
}

static bool is_dense(isb_rows rows, int32_t width)
{
    return rows.stride == width && (uintptr_t)rows.data % ISB_GPU_ALIGNMENT == 0;
}

static bool writes_directly(const isb_matmul *matmul, isb_rows y)
{
    int32_t width = matmul->matrix.shape.n_rows;
    return is_dense(y, width) &&
           (y.element == ISB_F32 || (y.element == matmul->input.element && width % 8 == 0));
}

typedef struct call {
    const isb_matmul *matmul;
    isb_rows x, y;
} call;

static void multiply(void *context)
{
    const call *c = context;
    const isb_matmul *matmul = c->matmul;
    const isb_matrix_shape *shape = &matmul->matrix.shape;
    isb_runner *runner = matmul->module.ops.runner;
    const isb_backend *ops = runner->device->ops;
    bool copies_x = !is_dense(c->x, shape->n_inputs) || c->x.element != matmul->input.element;
    bool copies_y = !writes_directly(matmul, c->y);
    isb_rows output = copies_y ? matmul->output : c->y;
    isb_projection projection = {.input = copies_x ? matmul->input.data : c->x.data,
                                 .matrix = &matmul->matrix,
                                 .bias = matmul->bias,
                                 .epilogue.store =
                                     output.element == ISB_F32 ? ISB_STORE_F32 : ISB_STORE,
                                 .output = output.data};
    if (copies_x)
        ops->convert(runner, matmul->input, c->x, shape->n_inputs);
    ops->project(runner, &projection);
    if (copies_y)
        ops->convert(runner, c->y, output, shape->n_rows);
    else
        ops->public_ops->clear_padding(runner, c->y, shape->n_rows);
}

isb_status isb_matmul_run(isb_matmul *matmul, const isb_batch *batch, isb_rows x, isb_rows y,
                          isb_error *err)
{
    isb_ops *ops = &matmul->module.ops;
    const isb_matrix_shape *shape = &matmul->matrix.shape;
    isb_batch tokens;
    ISB_TRY(isb_module_read_batch(&matmul->module, "matmul", batch, NULL, &tokens, err));
    int flags = ISB_ANY_LAYOUT | isb_rows_flags(&tokens);
    ISB_TRY(isb_check_rows(ops, "x", &x, shape->n_inputs, flags, err));
    ISB_TRY(isb_check_rows(ops, "y", &y, shape->n_rows, flags, err));
    if (!ops->device->on_host && !writes_directly(matmul, y))
        return isb_fail(err, ISB_UNSUPPORTED,
                        "on %s, y must be dense, start at a multiple of 16 bytes, and be f32, or "
                        "bf16 in rows of a multiple of 8: it has %d values a row and a stride of "
                        "%" PRId64,
                        ops->device->id, shape->n_rows, y.stride);
    return isb_ops_run(ops, &tokens, true, multiply, &(call){matmul, x, y}, err);
}
