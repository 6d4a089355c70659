/* The CPU's device, and the entries of its table that need no runner. */
#ifndef ISB_BACKEND_CPU_DEVICE_H
#define ISB_BACKEND_CPU_DEVICE_H

#include "backend/cpu/kernels.h"

typedef struct isb_cpu_device {
    isb_device base;
    const isb_kernels *kernels;
    const isb_integer_kernels *integers;
} isb_cpu_device;

static inline const isb_kernels *isb_cpu_kernels(const isb_device *device)
{
    return ((const isb_cpu_device *)device)->kernels;
}

/* How the device holds values that come as `element`. Keys and values come as ISB_F32. */
static inline isb_packing isb_cpu_packing(const isb_device *device, isb_element element)
{
    if (device->dtype == ISB_BF16 || element == ISB_BF16)
        return isb_cpu_kernels(device)->bf16_packing;
    return element == ISB_F16 ? ISB_PACK_F16 : ISB_PACK_F32;
}

static inline isb_packing isb_cpu_matrix_packing(const isb_device *device,
                                                 const isb_matrix_shape *shape)
{
    return isb_cpu_packing(
        device, isb_is_quantised(shape->encoding) ? ISB_F32 : isb_plain_element(shape->encoding));
}

/* Whether it lies as panels.h says, and not as layout.h does. */
static inline bool isb_cpu_has_panels(const isb_device *device, const isb_matrix_shape *shape)
{
    return device->keeps_blocks && isb_is_quantised(shape->encoding);
}

/* A matrix whose rows differ in encoding is held as several, one after another, unless it is gated.
 * Any other is its own only piece. Returns how many there are. */
int32_t isb_cpu_cut_matrix(const isb_device *device, const isb_matrix *matrix,
                           isb_matrix pieces[ISB_MAX_PARTS]);

size_t isb_cpu_matrix_bytes(const isb_device *device, const isb_matrix_shape *shape);
isb_status isb_cpu_matrix_write(const isb_device *device, const isb_matrix *matrix,
                                int32_t first_row, isb_encoded_rows rows, isb_error *err);
isb_status isb_cpu_matrix_randomize(const isb_device *device, const isb_matrix *matrix,
                                    uint64_t seed, float bound, isb_error *err);
void isb_cpu_matrix_read(const isb_device *device, const isb_matrix *matrix, int32_t row,
                         float *values);

#endif
