/* Makes a real GPU look smaller to the CUDA back end, and refuses what the smaller one would:
 *
 *     LESSER_GPU_MULTIPROCESSORS   how many it has at most
 *     LESSER_GPU_SHARED_KB         the shared memory of one block
 *     LESSER_GPU_NO_POOLS          if set, it has no memory pools */
#include <cuda_runtime_api.h>
#include <limits.h>
#include <stdlib.h>

/* NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp): the linker's names */
#define JOIN(prefix, name) prefix##name
#define REAL(name) JOIN(__real_, name)
#define WRAP(name) JOIN(__wrap_, name)

__typeof__(cudaGetDeviceProperties) REAL(cudaGetDeviceProperties);
__typeof__(cudaDeviceGetAttribute) REAL(cudaDeviceGetAttribute);
__typeof__(cudaMemPoolCreate) REAL(cudaMemPoolCreate);
__typeof__(cudaFuncSetAttribute) REAL(cudaFuncSetAttribute);

static size_t limit(const char *variable, size_t unit)
{
    const char *value = getenv(variable);
    return value ? strtoul(value, NULL, 10) * unit : INT_MAX;
}

cudaError_t WRAP(cudaGetDeviceProperties)(struct cudaDeviceProp *properties, int index)
{
    cudaError_t error = REAL(cudaGetDeviceProperties)(properties, index);
    int n_multiprocessors = (int)limit("LESSER_GPU_MULTIPROCESSORS", 1);
    size_t shared_bytes = limit("LESSER_GPU_SHARED_KB", 1024);
    if (properties->multiProcessorCount > n_multiprocessors)
        properties->multiProcessorCount = n_multiprocessors;
    if (properties->sharedMemPerBlockOptin > shared_bytes)
        properties->sharedMemPerBlockOptin = shared_bytes;
    return error;
}

cudaError_t WRAP(cudaFuncSetAttribute)(const void *kernel, enum cudaFuncAttribute which, int value)
{
    struct cudaFuncAttributes attributes;
    if (which == cudaFuncAttributeMaxDynamicSharedMemorySize &&
        cudaFuncGetAttributes(&attributes, kernel) == cudaSuccess &&
        attributes.sharedSizeBytes + (size_t)value > limit("LESSER_GPU_SHARED_KB", 1024))
        return cudaErrorInvalidValue;
    return REAL(cudaFuncSetAttribute)(kernel, which, value);
}

cudaError_t WRAP(cudaDeviceGetAttribute)(int *value, enum cudaDeviceAttr which, int index)
{
    cudaError_t error = REAL(cudaDeviceGetAttribute)(value, which, index);
    if (which == cudaDevAttrMemoryPoolsSupported && getenv("LESSER_GPU_NO_POOLS"))
        *value = 0;
    return error;
}

cudaError_t WRAP(cudaMemPoolCreate)(cudaMemPool_t *pool, const struct cudaMemPoolProps *properties)
{
    return getenv("LESSER_GPU_NO_POOLS") ? cudaErrorNotSupported
                                         : REAL(cudaMemPoolCreate)(pool, properties);
}
/* NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */
