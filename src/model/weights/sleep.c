/* Taking loaded weights off their device, and bringing them back. */
#include "model/weights/load.h"

static void leave_device(isb_weights *weights)
{
    weights->device->ops->release(weights->device, weights->memory, weights->n_bytes);
    weights->memory = NULL;
}

isb_status isb_weights_park(isb_weights *weights, isb_error *err)
{
    const isb_device *device = weights->device;
    if (device->on_host || !weights->memory)
        return ISB_OK;
    ISB_TRY(isb_host_buffer_reserve(&weights->parked, device, weights->n_bytes, err));
    ISB_TRY(
        device->ops->fetch(device, weights->parked.data, weights->memory, weights->n_bytes, err));
    leave_device(weights);
    return ISB_OK;
}

void isb_weights_discard(isb_weights *weights)
{
    leave_device(weights);
    isb_host_buffer_release(&weights->parked, weights->device);
    for (isb_weight *weight = weights->first; weight; weight = weight->next) {
        for (int32_t part = 0; part < weight->n_parts; part++) {
            weight->parts[part].is_missing = true;
            /* Random weights have hashes of 0. */
            memset(weight->parts[part].hash, 0xFF, sizeof weight->parts->hash);
        }
    }
    isb_weights_take_stock(weights);
}

isb_status isb_weights_unpark(isb_weights *weights, isb_error *err)
{
    const isb_device *device = weights->device;
    if (weights->memory)
        return ISB_OK;
    ISB_TRY(isb_weights_allocate(weights, err));
    if (!weights->parked.data)
        return ISB_OK;
    isb_status status =
        device->ops->upload(device, weights->memory, weights->parked.data, weights->n_bytes, err);
    if (status != ISB_OK)
        leave_device(weights);
    else if (!weights->parked
                  .is_pinned) /* pinning takes far longer than copying, so that is kept */
        isb_host_buffer_release(&weights->parked, device);
    return status;
}
