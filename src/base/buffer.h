/* Bytes that grow. A failed allocation is remembered, so a run of appends needs one check. */
#ifndef ISB_BASE_BUFFER_H
#define ISB_BASE_BUFFER_H

#include "base/memory.h"

#include <string.h>

/* Starts zeroed. After any append that worked, even of nothing, `bytes` ends in a NUL to free. */
typedef struct isb_buffer {
    char *bytes;
    size_t n_bytes, capacity;
    bool failed;
} isb_buffer;

/* Adds `n_bytes` for the caller to fill. NULL on failure. */
static inline char *isb_buffer_extend(isb_buffer *buffer, size_t n_bytes)
{
    if (buffer->failed ||
        !ISB_GROW(buffer->bytes, buffer->capacity, buffer->n_bytes + n_bytes + 1)) {
        buffer->failed = true;
        return NULL;
    }
    buffer->n_bytes += n_bytes;
    buffer->bytes[buffer->n_bytes] = '\0';
    return buffer->bytes + buffer->n_bytes - n_bytes;
}

static inline void isb_buffer_append(isb_buffer *buffer, const void *data, size_t n_bytes)
{
    char *room = isb_buffer_extend(buffer, n_bytes);
    if (room && n_bytes)
        memcpy(room, data, n_bytes);
}

static inline void isb_buffer_drop_start(isb_buffer *buffer, size_t n_bytes)
{
    if (n_bytes == 0)
        return;
    buffer->n_bytes -= n_bytes;
    memmove(buffer->bytes, buffer->bytes + n_bytes, buffer->n_bytes + 1);
}

#endif
