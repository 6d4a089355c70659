/* From a device's name to the back end that has it. */
#include "backend/backend.h"

#include <stdlib.h>

int32_t isb_cuda_index(const char *name)
{
    if (strcmp(name, "cuda") == 0)
        return 0;
    if (strncmp(name, "cuda:", 5) != 0)
        return -1;
    size_t n_digits = strspn(name + 5, "0123456789");
    bool whole = n_digits > 0 && n_digits < 5 && !name[5 + n_digits];
    return whole ? (int32_t)strtol(name + 5, NULL, 10) : -1;
}

isb_status isb_device_open(const char *name, const char *isa, isb_element dtype, isb_device **out,
                           isb_error *err)
{
    *out = NULL;
    if (isb_cuda_index(name) >= 0 && dtype != ISB_BF16)
        return isb_fail(err, ISB_UNSUPPORTED, "dtype f32 runs only on the CPU; a GPU runs bf16");
    if (isb_cuda_index(name) >= 0)
        return isb_cuda_open(isb_cuda_index(name), out, err);
    if (strcmp(name, "cpu") != 0)
        return isb_fail(err, ISB_INVALID, "device \"%s\" is not cpu, cuda or cuda:N", name);
    if (!isa)
        isa = getenv("ISOBATCH_ISA");
    return isb_cpu_open(isa && *isa ? isa : NULL, dtype, out, err);
}

isb_status isb_device_allocate(const isb_device *device, size_t n_bytes, const char *purpose,
                               void **out, isb_error *err)
{
    if (n_bytes == 0)
        return ISB_OK;
    uint64_t available = device->ops->free_bytes(device);
    if (n_bytes > available)
        return isb_fail(err, ISB_NO_MEMORY, "%s needs %.2f GB of memory, and %s has %.2f GB free",
                        purpose, (double)n_bytes / 1e9, device->id, (double)available / 1e9);
    return device->ops->allocate(device, n_bytes, out, err);
}
