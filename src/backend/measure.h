/* Checks an operation's sizes: first by the rules that hold everywhere, then by the device's. */
#ifndef ISB_BACKEND_MEASURE_H
#define ISB_BACKEND_MEASURE_H

#include "backend/backend.h"

#define ISB_MAX_OPS_WIDTH (1 << 22)
#define ISB_MAX_HEADS (1 << 14)
#define ISB_MAX_STATE_WIDTH 1024

/* A refusal begins with `name`. */
isb_status isb_measure_matrix(const isb_device *device, const char *name,
                              const isb_matrix_shape *shape, isb_error *err);
isb_status isb_measure_width(const isb_device *device, const char *name, int32_t n_values,
                             isb_error *err);

isb_status isb_measure_conv(const isb_device *device, const isb_conv *conv, size_t *slot_bytes,
                            isb_error *err);
isb_status isb_measure_scan(const isb_device *device, const isb_scan *scan, size_t *slot_bytes,
                            isb_error *err);
/* Also fills in the default scale. */
isb_status isb_measure_delta(const isb_device *device, isb_delta *delta, size_t *slot_bytes,
                             isb_error *err);
isb_status isb_measure_gated_norm(const isb_device *device, const isb_gated_norm *norm,
                                  isb_error *err);

#endif
