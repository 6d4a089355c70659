#include "model/placement.h"

#include <stdarg.h>
#include <stdio.h>

void isb_notice_add(isb_notice *notice, const char *format, ...)
{
    size_t used = strlen(notice->text);
    if (used > 0 && used + 2 < sizeof notice->text) {
        memcpy(notice->text + used, "; ", 3);
        used += 2;
    }
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(notice->text + used, sizeof notice->text - used, format, arguments);
    va_end(arguments);
}

static isb_status check_fit(const isb_network *network, const isb_device *device, isb_error *err)
{
    isb_network_needs needs;
    ISB_TRY(isb_network_measure(network, device, 1, &needs, err));
    uint64_t needed = isb_weights_bytes(&network->weights, device);
    uint64_t available = device->ops->free_bytes(device);
    if (needed > available)
        return isb_fail(err, ISB_NO_MEMORY,
                        "the weights need %.2f GB of memory, and %s has %.2f GB free",
                        (double)needed / 1e9, device->id, (double)available / 1e9);
    return ISB_OK;
}

static isb_status open_if_fit(const isb_network *network, const char *name, const char *isa,
                              const char *dtype, isb_device **out, isb_notice *notice,
                              isb_error *err)
{
    isb_encoding stored = isb_weights_are_quantised(&network->weights)
                              ? ISB_ENCODING_BF16
                              : isb_weights_encoding(&network->weights);
    bool automatic = strcmp(dtype, "auto") == 0;
    bool bf16 = automatic ? stored == ISB_ENCODING_BF16 || isb_cuda_index(name) >= 0
                          : strcmp(dtype, "bf16") == 0;
    ISB_TRY(isb_device_open(name, isa, bf16 ? ISB_BF16 : ISB_F32, out, err));
    isb_status status = check_fit(network, *out, err);
    if (status != ISB_OK) {
        (*out)->ops->close(*out);
        *out = NULL;
    } else if (automatic && bf16 && stored != ISB_ENCODING_BF16) {
        isb_notice_add(notice, "the %s weights are rounded to bf16, which is what a GPU runs",
                       stored == ISB_ENCODING_F16 ? "f16" : "f32");
    }
    return status;
}

isb_status isb_place_network(const isb_network *network, const isb_model_options *options,
                             isb_device **out, isb_notice *notice, isb_error *err)
{
    *out = NULL;
    const char *device = options->device ? options->device : "auto";
    const char *dtype = options->dtype ? options->dtype : "auto";
    if (strcmp(dtype, "auto") != 0 && strcmp(dtype, "bf16") != 0 && strcmp(dtype, "f32") != 0)
        return isb_fail(err, ISB_INVALID, "dtype \"%s\" is not auto, bf16 or f32", dtype);
    if (strcmp(device, "auto") != 0)
        return open_if_fit(network, device, options->isa, dtype, out, notice, err);

    if (strcmp(dtype, "f32") != 0) {
        isb_error cause;
        isb_status status = open_if_fit(network, "cuda", NULL, dtype, out, notice, &cause);
        if (status == ISB_OK)
            return ISB_OK;
        /* What others do with a GPU, or a fault that may pass, must not decide a user's bits. */
        if (status != ISB_NOT_FOUND && status != ISB_UNSUPPORTED)
            return isb_fail(err, status, "%s; device \"cpu\" %s", cause.message,
                            status == ISB_NO_MEMORY ? "uses main memory" : "runs without the GPU");
        if (status == ISB_UNSUPPORTED)
            isb_notice_add(notice, "running on the CPU: %s", cause.message);
    }
    return open_if_fit(network, "cpu", options->isa, dtype, out, notice, err);
}
