/* What a Mamba2 mixer does between its two products: shared by the models and the public mixer. */
#ifndef ISB_BACKEND_MAMBA2_H
#define ISB_BACKEND_MAMBA2_H

#include "backend/backend.h"

typedef struct isb_mamba2_shape {
    int32_t n_heads;
    int32_t head_width;
    int32_t n_groups;
    int32_t state_width;
    int32_t conv_width;
    float epsilon;
    float dt_limit[2];
} isb_mamba2_shape;

static inline int32_t isb_mamba2_inner(const isb_mamba2_shape *shape)
{
    return shape->n_heads * shape->head_width;
}

/* x, b and c. */
static inline int32_t isb_mamba2_channels(const isb_mamba2_shape *shape)
{
    return isb_mamba2_inner(shape) + 2 * shape->n_groups * shape->state_width;
}

/* z, the channels and dt. */
static inline int32_t isb_mamba2_projected(const isb_mamba2_shape *shape)
{
    return isb_mamba2_inner(shape) + isb_mamba2_channels(shape) + shape->n_heads;
}

/* Checks that the device can run the shape, and gives the size of a slot. */
isb_status isb_mamba2_measure(const isb_device *device, const isb_mamba2_shape *shape,
                              size_t *slot_bytes, isb_error *err);

/* Mamba stores the logarithm of -a. */
float isb_mamba2_decay(float a_log);

/* All on the device. */
typedef struct isb_mamba2_buffers {
    const float *conv_weight, *conv_bias, *a, *d, *dt_bias, *norm_weight;
    isb_state state; /* with its stride filled in */
    /* Activations. */
    void *projected;
    void *scanned; /* scratch, of the inner width */
    void *output;  /* of the inner width, but with room for rows of the channels */
} isb_mamba2_buffers;

void isb_mamba2_mix(isb_runner *runner, const isb_mamba2_shape *shape,
                    const isb_mamba2_buffers *layer);

/* Dense activations, from `first_value` of each row on. */
isb_rows isb_activation_rows(const isb_device *device, void *rows, int32_t width,
                             int32_t first_value);

#endif
