#include "ops/module.h"

#include "backend/measure.h"
#include "base/memory.h"

#include <stdlib.h>

enum {
    PIECE_ROWS = 128,
    MAX_TOKENS = 1 << 24
};

isb_status isb_module_init(isb_module *module, const isb_ops *like, isb_element dtype,
                           int32_t max_tokens, int32_t max_inputs, isb_error *err)
{
    ISB_TRY(isb_check_count("max_tokens", max_tokens, 1, MAX_TOKENS, err));
    if (dtype != ISB_BF16 && dtype != ISB_F32)
        return isb_fail(err, ISB_INVALID, "dtype must be ISB_BF16 or ISB_F32");
    module->max_tokens = max_tokens;
    isb_runner_limits limits = {
        .threads = like->runner->threads, .max_rows = max_tokens, .max_inputs = max_inputs};
    return isb_ops_init(&module->ops, like->device->id, like->device->name, dtype, limits, err);
}

void isb_module_release(isb_module *module)
{
    const isb_device *device = module->ops.device;
    for (int32_t i = 0; i < module->n_allocations; i++)
        device->ops->release(device, module->allocations[i].memory, module->allocations[i].n_bytes);
    isb_ops_release(&module->ops);
}

isb_status isb_module_allocate(isb_module *module, size_t n_bytes, void **out, isb_error *err)
{
    const isb_device *device = module->ops.device;
    ISB_TRY(device->ops->allocate(device, n_bytes, out, err));
    module->allocations[module->n_allocations].memory = *out;
    module->allocations[module->n_allocations++].n_bytes = n_bytes;
    return ISB_OK;
}

static isb_status check_values(const char *name, isb_values values, isb_error *err)
{
    if (!values.data)
        return isb_fail(err, ISB_INVALID, "%s is NULL", name);
    return isb_check_element(name, values.element, err);
}

isb_status isb_module_load_matrix(isb_module *module, const char *name, isb_values values,
                                  int32_t n_rows, int32_t n_inputs, isb_matrix *out, isb_error *err)
{
    const isb_device *device = module->ops.device;
    ISB_TRY(check_values(name, values, err));
    isb_encoding encoding = isb_plain_encoding(values.element);
    out->shape = (isb_matrix_shape){.n_rows = n_rows, .n_inputs = n_inputs, .encoding = encoding};
    ISB_TRY(isb_measure_matrix(device, name, &out->shape, err));
    ISB_TRY(isb_module_allocate(module, device->ops->matrix_bytes(device, &out->shape), &out->data,
                                err));
    /* In pieces, since a GPU stages what it is given. */
    size_t row_bytes = isb_encoded_bytes(encoding, (size_t)n_inputs);
    for (int32_t row = 0; row < n_rows; row += PIECE_ROWS) {
        isb_encoded_rows piece = {encoding, ISB_MIN(PIECE_ROWS, n_rows - row),
                                  (const char *)values.data + (size_t)row * row_bytes};
        ISB_TRY(device->ops->matrix_write(device, out, row, piece, err));
    }
    return ISB_OK;
}

isb_status isb_module_load_vector(isb_module *module, const isb_module_vector *from, isb_error *err)
{
    if (from->optional && !from->values.data)
        return ISB_OK;
    size_t n_values = (size_t)from->n_values;
    void *on_device = NULL;
    ISB_TRY(check_values(from->name, from->values, err));
    ISB_TRY(isb_module_allocate(module, n_values * sizeof(float), &on_device, err));
    *from->out = on_device;

    float *floats = malloc(n_values * sizeof *floats);
    if (!floats)
        return isb_fail_memory(err);
    for (size_t i = 0; i < n_values; i++) {
        float value = isb_element_read(from->values.element, from->values.data, i);
        floats[i] = from->map ? from->map(value) : value;
    }
    const isb_device *device = module->ops.device;
    isb_status status =
        device->ops->upload(device, on_device, floats, n_values * sizeof *floats, err);
    free(floats);
    return status;
}

isb_status isb_module_read_batch(const isb_module *module, const char *noun, const isb_batch *given,
                                 const isb_state *state, isb_batch *out, isb_error *err)
{
    ISB_TRY(isb_read_batch(&module->ops, given, true, state, out, err));
    if (out->n_tokens > module->max_tokens)
        return isb_fail(err, ISB_INVALID, "the batch has %d tokens, and the %s's max_tokens is %d",
                        out->n_tokens, noun, module->max_tokens);
    return ISB_OK;
}
