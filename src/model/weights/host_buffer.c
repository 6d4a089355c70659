#include "model/weights/host_buffer.h"

#include "base/memory.h"

#include <stdlib.h>

enum {
    PIN_BYTES = 2 << 20 /* the least that is worth pinning, and the step by which it grows */
};

isb_status isb_host_buffer_reserve(isb_host_buffer *buffer, const isb_device *device,
                                   size_t n_bytes, isb_error *err)
{
    if (n_bytes <= buffer->n_bytes)
        return ISB_OK;
    isb_host_buffer_release(buffer, device);
    if (device->ops->allocate_pinned && n_bytes >= PIN_BYTES) {
        n_bytes = ISB_ROUND_UP(n_bytes, PIN_BYTES);
        buffer->data = device->ops->allocate_pinned(device, n_bytes);
        buffer->is_pinned = buffer->data != NULL;
    }
    if (!buffer->data)
        buffer->data = malloc(n_bytes);
    if (!buffer->data)
        return isb_fail_memory(err);
    buffer->n_bytes = n_bytes;
    return ISB_OK;
}

void isb_host_buffer_release(isb_host_buffer *buffer, const isb_device *device)
{
    if (buffer->is_pinned)
        device->ops->release_pinned(device, buffer->data);
    else
        free(buffer->data);
    *buffer = (isb_host_buffer){0};
}
