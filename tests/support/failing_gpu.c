/* Stands in for the driver of a GPU that cannot be opened, so it needs none. The variables
 * FAILING_GPU_COUNT, FAILING_GPU_CONTEXT and FAILING_GPU_KERNEL give CUDA's error at each stage. */
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

/* NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp): the linker's names */
#define JOIN(prefix, name) prefix##name
#define REAL(name) JOIN(__real_, name)
#define WRAP(name) JOIN(__wrap_, name)

__typeof__(dlopen) REAL(dlopen);
__typeof__(dlsym) REAL(dlsym);

static int error_in(const char *variable)
{
    const char *value = getenv(variable);
    return value ? (int)strtol(value, NULL, 10) : 0;
}

cudaError_t WRAP(cudaDriverGetVersion)(int *version)
{
    *version = 12020;
    return cudaSuccess;
}

cudaError_t WRAP(cudaGetDeviceCount)(int *n_gpus)
{
    *n_gpus = !error_in("FAILING_GPU_COUNT");
    return (cudaError_t)error_in("FAILING_GPU_COUNT");
}

cudaError_t WRAP(cudaGetDeviceProperties)(struct cudaDeviceProp *properties, int index)
{
    (void)index;
    *properties = (struct cudaDeviceProp){.name = "Mock GPU", .major = 12};
    return cudaSuccess;
}

cudaError_t WRAP(isb_load_first_kernel)(int32_t *architecture)
{
    *architecture = 80;
    return (cudaError_t)error_in("FAILING_GPU_KERNEL");
}

static CUresult retain_context(CUcontext *context, CUdevice index)
{
    (void)index;
    *context = NULL;
    return (CUresult)error_in("FAILING_GPU_CONTEXT");
}

static CUresult switch_context(void *context)
{
    (void)context;
    return CUDA_SUCCESS;
}

/* The back end opens the driver with RTLD_NODELETE. The runtime, which does not, finds none. */
void *WRAP(dlopen)(const char *name, int flags)
{
    if (!name || strcmp(name, "libcuda.so.1") != 0)
        return REAL(dlopen)(name, flags);
    return flags & RTLD_NODELETE ? REAL(dlopen)(NULL, flags) : NULL;
}

void *WRAP(dlsym)(void *library, const char *name)
{
    if (strcmp(name, "cuDevicePrimaryCtxRetain") == 0)
        return (void *)retain_context;
    return strncmp(name, "cu", 2) == 0 ? (void *)switch_context : REAL(dlsym)(library, name);
}
/* NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */
