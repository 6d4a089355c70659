/* Checking the sizes of the recurrent kernels, against their own rules and the device's. */
#ifndef ISB_OPS_RECURRENT_H
#define ISB_OPS_RECURRENT_H

#include "backend/backend.h"

isb_status isb_measure_conv(const isb_device *device, const isb_conv *conv, size_t *slot_bytes,
                            isb_error *err);
isb_status isb_measure_scan(const isb_device *device, const isb_scan *scan, size_t *slot_bytes,
                            isb_error *err);
isb_status isb_measure_gated_norm(const isb_device *device, const isb_gated_norm *norm,
                                  isb_error *err);

#endif
