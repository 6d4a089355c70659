/* Holding loaded weights in a wider encoding, so that an update can give them any values. */
#include "base/memory.h"
#include "model/weights/weights.h"

#include <stdlib.h>

static isb_weight widened(isb_weight weight, const isb_device *device)
{
    isb_matrix_shape *shape = &weight.matrix.shape;
    shape->is_fp8 &= weight.rounding == ISB_ROUND_FP8;
    if (device->dtype == ISB_F32) {
        shape->encoding = ISB_ENCODING_F32;
        memset(shape->runs, 0, sizeof shape->runs);
    }
    return weight;
}

/* `row_values` has room for any row. */
static isb_status copy_widened(const isb_device *device, const isb_weight *weight,
                               const isb_matrix *wide, float *row_values, isb_error *err)
{
    const isb_matrix *narrow = &weight->matrix;
    if (isb_weight_is_stored_fp8(weight, device))
        return device->ops->matrix_widen(device, wide, narrow, err);
    if (!isb_weight_is_matrix(weight) || device->dtype != ISB_F32)
        return device->ops->upload(device, wide->data, narrow->data,
                                   isb_weight_bytes(weight, device), err);
    for (int32_t row = 0; row < wide->shape.n_rows; row++) {
        device->ops->matrix_read(device, narrow, row, row_values);
        isb_encoded_rows values = {ISB_ENCODING_F32, 1, row_values};
        ISB_TRY(device->ops->matrix_write(device, wide, row, values, err));
    }
    return ISB_OK;
}

isb_status isb_weights_widen(isb_weights *weights, isb_error *err)
{
    const isb_device *device = weights->device;
    uint64_t n_bytes = 0;
    int32_t max_inputs = 1;
    for (const isb_weight *weight = weights->first; weight; weight = weight->next) {
        isb_weight wide = widened(*weight, device);
        n_bytes += isb_weight_bytes(&wide, device);
        max_inputs = ISB_MAX(max_inputs, weight->matrix.shape.n_inputs);
    }
    void *memory = NULL;
    float *row_values = calloc((size_t)max_inputs, sizeof *row_values);
    if (!row_values)
        return isb_fail_memory(err);
    isb_status status = isb_device_allocate(device, n_bytes, "widening the weights", &memory, err);
    char *next = memory;
    for (isb_weight *weight = weights->first; memory && weight; weight = weight->next) {
        isb_weight wide = widened(*weight, device);
        wide.matrix.data = next;
        if (status == ISB_OK)
            status = copy_widened(device, weight, &wide.matrix, row_values, err);
        *weight = wide;
        next += isb_weight_bytes(weight, device);
    }
    free(row_values);
    if (memory) {
        device->ops->release(device, weights->memory, weights->n_bytes);
        weights->memory = memory;
        weights->n_bytes = n_bytes;
    }
    return status;
}
