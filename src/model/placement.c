#include "model/placement.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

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

/* The N of "cuda:N", 0 for "cuda", and otherwise -1. */
static int32_t cuda_index(const char *device)
{
    if (strcmp(device, "cuda") == 0)
        return 0;
    if (strncmp(device, "cuda:", 5) != 0)
        return -1;
    size_t n_digits = strspn(device + 5, "0123456789");
    bool whole = n_digits > 0 && n_digits < 5 && !device[5 + n_digits];
    return whole ? (int32_t)strtol(device + 5, NULL, 10) : -1;
}

static isb_status keep_if_fit(const isb_network *network, isb_device **device, isb_error *err)
{
    isb_status status = isb_network_check(network, *device, err);
    if (status != ISB_OK) {
        (*device)->ops->close(*device);
        *device = NULL;
    }
    return status;
}

static isb_status open_gpu(const isb_network *network, int32_t index, const char *dtype,
                           isb_device **out, isb_notice *notice, isb_error *err)
{
    if (strcmp(dtype, "f32") == 0)
        return isb_fail(err, ISB_UNSUPPORTED, "dtype f32 runs only on the CPU; a GPU runs bf16");
    ISB_TRY(isb_cuda_open(index, out, err));
    ISB_TRY(keep_if_fit(network, out, err));
    isb_element stored = isb_weights_element(&network->weights);
    if (stored != ISB_BF16 && strcmp(dtype, "auto") == 0)
        isb_notice_add(notice, "the %s weights are rounded to bf16, which is what a GPU runs",
                       stored == ISB_F16 ? "f16" : "f32");
    return ISB_OK;
}

static isb_status open_cpu(const isb_network *network, const char *isa, const char *dtype,
                           isb_device **out, isb_error *err)
{
    bool bf16 = strcmp(dtype, "auto") == 0 ? isb_weights_element(&network->weights) == ISB_BF16
                                           : strcmp(dtype, "bf16") == 0;
    if (!isa)
        isa = getenv("ISOBATCH_ISA");
    ISB_TRY(isb_cpu_open(isa && *isa ? isa : NULL, bf16 ? ISB_BF16 : ISB_F32, out, err));
    return keep_if_fit(network, out, err);
}

isb_status isb_place_network(const isb_network *network, const isb_model_options *options,
                             isb_device **out, isb_notice *notice, isb_error *err)
{
    *out = NULL;
    const char *device = options->device ? options->device : "auto";
    const char *dtype = options->dtype ? options->dtype : "auto";
    if (strcmp(dtype, "auto") != 0 && strcmp(dtype, "bf16") != 0 && strcmp(dtype, "f32") != 0)
        return isb_fail(err, ISB_INVALID, "dtype \"%s\" is not auto, bf16 or f32", dtype);
    if (cuda_index(device) >= 0)
        return open_gpu(network, cuda_index(device), dtype, out, notice, err);
    if (strcmp(device, "auto") != 0 && strcmp(device, "cpu") != 0)
        return isb_fail(err, ISB_INVALID, "device \"%s\" is not auto, cpu, cuda or cuda:N", device);

    if (strcmp(device, "auto") == 0 && strcmp(dtype, "f32") != 0) {
        isb_error cause;
        isb_status status = open_gpu(network, 0, dtype, out, notice, &cause);
        if (status == ISB_OK)
            return ISB_OK;
        /* How much of a GPU others are using must not decide which bits a user gets. */
        if (status == ISB_NO_MEMORY)
            return isb_fail(err, status, "%s; device \"cpu\" uses main memory", cause.message);
        if (status != ISB_NOT_FOUND)
            isb_notice_add(notice, "running on the CPU: %s", cause.message);
    }
    return open_cpu(network, options->isa, dtype, out, err);
}
