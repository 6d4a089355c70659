/* Host memory on the way to or from a device. A large buffer is pinned if the device gains by it.
 */
#ifndef ISB_MODEL_WEIGHTS_HOST_BUFFER_H
#define ISB_MODEL_WEIGHTS_HOST_BUFFER_H

#include "backend/backend.h"

typedef struct isb_host_buffer {
    char *data;
    size_t n_bytes;
    bool is_pinned;
} isb_host_buffer;

/* If it has to grow, its contents are lost. */
isb_status isb_host_buffer_reserve(isb_host_buffer *buffer, const isb_device *device,
                                   size_t n_bytes, isb_error *err);
void isb_host_buffer_release(isb_host_buffer *buffer, const isb_device *device);

#endif
