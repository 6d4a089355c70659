#include "backend/measure.h"

#include <math.h>

enum {
    MAX_GROUPS = 1 << 14
};

static isb_status name_refusal(isb_status status, const char *name, isb_error *err)
{
    if (status != ISB_OK)
        isb_error_prefix(err, "%s", name);
    return status;
}

isb_status isb_measure_matrix(const isb_device *device, const char *name,
                              const isb_matrix_shape *shape, isb_error *err)
{
    return name_refusal(device->ops->measure_matrix(device, shape, err), name, err);
}

isb_status isb_measure_width(const isb_device *device, const char *name, int32_t n_values,
                             isb_error *err)
{
    return name_refusal(device->ops->measure_width(device, n_values, err), name, err);
}

isb_status isb_measure_conv(const isb_device *device, const isb_conv *conv, size_t *slot_bytes,
                            isb_error *err)
{
    *slot_bytes = 0;
    ISB_TRY(isb_check_count("n_channels", conv->n_channels, 1, ISB_MAX_OPS_WIDTH, err));
    ISB_TRY(isb_check_count("the convolution's width", conv->width, 2, 4, err));
    return device->ops->measure_conv(device, conv, slot_bytes, err);
}

isb_status isb_measure_scan(const isb_device *device, const isb_scan *scan, size_t *slot_bytes,
                            isb_error *err)
{
    *slot_bytes = 0;
    ISB_TRY(isb_check_count("n_heads", scan->n_heads, 1, ISB_MAX_HEADS, err));
    ISB_TRY(
        isb_check_count("head_width", scan->head_width, 1, ISB_MAX_OPS_WIDTH / scan->n_heads, err));
    ISB_TRY(isb_check_count("state_width", scan->state_width, 1, ISB_MAX_STATE_WIDTH, err));
    if (scan->n_groups < 1 || scan->n_heads % scan->n_groups != 0)
        return isb_fail(err, ISB_INVALID, "n_groups, %d, does not divide n_heads, %d",
                        scan->n_groups, scan->n_heads);
    if (!(scan->dt_limit[0] <= scan->dt_limit[1]))
        return isb_fail(err, ISB_INVALID, "dt_limit runs from %g down to %g",
                        (double)scan->dt_limit[0], (double)scan->dt_limit[1]);
    return device->ops->measure_scan(device, scan, slot_bytes, err);
}

isb_status isb_measure_delta(const isb_device *device, isb_delta *delta, size_t *slot_bytes,
                             isb_error *err)
{
    *slot_bytes = 0;
    ISB_TRY(isb_check_count("n_value_heads", delta->n_value_heads, 1, ISB_MAX_HEADS, err));
    ISB_TRY(isb_check_count("value_width", delta->value_width, 1,
                            ISB_MAX_OPS_WIDTH / delta->n_value_heads, err));
    ISB_TRY(isb_check_count("key_width", delta->key_width, 1, ISB_MAX_STATE_WIDTH, err));
    if (delta->n_key_heads < 1 || delta->n_value_heads % delta->n_key_heads != 0)
        return isb_fail(err, ISB_INVALID, "n_key_heads, %d, does not divide n_value_heads, %d",
                        delta->n_key_heads, delta->n_value_heads);
    if (!isfinite(delta->scale))
        return isb_fail(err, ISB_INVALID, "scale is %g", (double)delta->scale);
    if (delta->scale == 0)
        delta->scale = 1 / sqrtf((float)delta->key_width);
    return device->ops->measure_delta(device, delta, slot_bytes, err);
}

isb_status isb_measure_gated_norm(const isb_device *device, const isb_gated_norm *norm,
                                  isb_error *err)
{
    ISB_TRY(isb_check_count("width", norm->width, 1, ISB_MAX_OPS_WIDTH, err));
    ISB_TRY(isb_check_count("n_groups", norm->n_groups, 1, MAX_GROUPS, err));
    if (norm->width % norm->n_groups != 0)
        return isb_fail(err, ISB_INVALID, "n_groups, %d, does not divide the width, %d",
                        norm->n_groups, norm->width);
    if (!(norm->epsilon >= 0))
        return isb_fail(err, ISB_INVALID, "epsilon is %g", (double)norm->epsilon);
    return isb_measure_width(device, "a group of the gated norm", norm->width / norm->n_groups,
                             err);
}
