/* Opening a GPU. What will fail on every run is ISB_NOT_FOUND or ISB_UNSUPPORTED, and only for
 * those does device "auto" take the CPU. */
#include "backend/cuda/device.h"

#include "base/memory.h"

#include <dlfcn.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>

enum {
    MIN_COMPUTE_CAPABILITY = 80,
    HOPPER = 90,
    MAX_WRITERS = 16, /* enough to fill the bus from the page cache */
};

/* The arguments for "%d.%d". */
#define VERSION_PARTS(version) (version) / 1000, (version) % 1000 / 10

static int driver_version(void)
{
    int version = 0;
    (void)cudaDriverGetVersion(&version);
    return version;
}

static isb_status refuse_old_driver(int32_t index, isb_error *err)
{
    (void)cudaGetLastError();
    return isb_fail(err, ISB_UNSUPPORTED,
                    "cuda:%d: the NVIDIA driver supports CUDA %d.%d, and isobatch was built with "
                    "CUDA %d.%d: update the driver, or build again with the nvcc that "
                    "scripts/fetch-nvcc chooses for it",
                    index, VERSION_PARTS(driver_version()), VERSION_PARTS(CUDART_VERSION));
}

/* The driver is looked up rather than linked, so that this library loads where there is none. */
static bool find_in_driver(void *function_address, const char *name)
{
    void *driver = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NODELETE);
    void *function = driver ? dlsym(driver, name) : NULL;
    memcpy(function_address, &function, sizeof function);
    if (driver)
        dlclose(driver);
    return function != NULL;
}

static isb_status take_context(isb_cuda_device *gpu, int32_t index, isb_error *err)
{
    __typeof__(cuDevicePrimaryCtxRetain) *retain = NULL;
    if (!find_in_driver(&retain, "cuDevicePrimaryCtxRetain") ||
        !find_in_driver(&gpu->push_context, "cuCtxPushCurrent_v2") ||
        !find_in_driver(&gpu->pop_context, "cuCtxPopCurrent_v2") ||
        !find_in_driver(&gpu->queue.encode_tensor_map, "cuTensorMapEncodeTiled"))
        return refuse_old_driver(index, err);
    /* Kept for the life of the process, as the runtime keeps it. The two share error numbers. */
    CUresult result = retain(&gpu->context, index);
    if (result == CUDA_ERROR_DEVICE_UNAVAILABLE || result == CUDA_ERROR_INVALID_DEVICE)
        return isb_fail(err, ISB_DEVICE,
                        "%s is not available: another process holds it in exclusive mode, or its "
                        "compute mode prohibits all use",
                        gpu->base.id);
    return isb_cuda_report(gpu->base.id, (cudaError_t)result, err);
}

/* A pool that keeps its memory, so that each piece of a matrix does not allocate afresh. */
static isb_status create_pool(isb_cuda_device *gpu, int32_t index, isb_error *err)
{
    struct cudaMemPoolProps properties = {.allocType = cudaMemAllocationTypePinned,
                                          .location = {cudaMemLocationTypeDevice, index}};
    uint64_t kept_bytes = UINT64_MAX;
    int has_pools = 0;
    isb_cuda_enter(&gpu->base);
    cudaError_t error = cudaDeviceGetAttribute(&has_pools, cudaDevAttrMemoryPoolsSupported, index);
    if (has_pools) {
        ISB_CUDA_THEN(error, cudaMemPoolCreate(&gpu->staging_pool, &properties));
        ISB_CUDA_THEN(error, cudaMemPoolSetAttribute(gpu->staging_pool,
                                                     cudaMemPoolAttrReleaseThreshold, &kept_bytes));
    }
    return isb_cuda_leave(&gpu->base, error, err);
}

/* The runtime loads a kernel only when it is first used, which is too late to take the CPU. */
static isb_status try_kernels(isb_cuda_device *gpu, int32_t index, isb_error *err)
{
    int32_t architecture = 0;
    isb_cuda_enter(&gpu->base);
    cudaError_t error = isb_load_first_kernel(&architecture);
    isb_status status = isb_cuda_leave(&gpu->base, error, err);
    if (error == cudaErrorUnsupportedPtxVersion)
        return refuse_old_driver(index, err);
    if (error == cudaErrorNoKernelImageForDevice || error == cudaErrorInvalidPtx ||
        error == cudaErrorJitCompilerNotFound || error == cudaErrorJitCompilationDisabled)
        return isb_fail(err, ISB_UNSUPPORTED,
                        "%s: the driver cannot compile the kernels for %s: %s", gpu->base.id,
                        gpu->base.name, cudaGetErrorString(error));
    /* CUDA_FORCE_PTX_JIT gives a Hopper the code of sm_80, which does not wait for earlier kernels.
     */
    gpu->queue.hopper = gpu->queue.hopper && architecture == HOPPER;
    gpu->queue.overlaps = architecture >= HOPPER;
    return status;
}

static isb_status find_gpu(int32_t index, isb_error *err)
{
    int n_gpus = 0;
    cudaError_t error = cudaGetDeviceCount(&n_gpus);
    if (driver_version() == 0 || error == cudaErrorStubLibrary)
        return isb_fail(err, ISB_NOT_FOUND, "cuda:%d: no NVIDIA driver is installed", index);
    if (error == cudaErrorInsufficientDriver || error == cudaErrorCompatNotSupportedOnDevice)
        return refuse_old_driver(index, err);
    if (error != cudaSuccess && error != cudaErrorNoDevice)
        return isb_fail(err, ISB_DEVICE, "cuda:%d: %s", index, cudaGetErrorString(error));
    if (index >= n_gpus)
        return isb_fail(err, ISB_NOT_FOUND, "cuda:%d: no such GPU: there are %d", index, n_gpus);
    return ISB_OK;
}

static isb_status describe_gpu(isb_cuda_device *gpu, int32_t index, isb_error *err)
{
    isb_device *base = &gpu->base;
    (void)snprintf(base->id, sizeof base->id, "cuda:%d", index);
    struct cudaDeviceProp properties;
    ISB_TRY(isb_cuda_report(base->id, cudaGetDeviceProperties(&properties, index), err));
    int capability = 10 * properties.major + properties.minor;
    (void)snprintf(base->name, sizeof base->name, "%.127s", properties.name);
    (void)snprintf(base->kind, sizeof base->kind, "cuda-sm%d", capability);
    if (capability < MIN_COMPUTE_CAPABILITY)
        return isb_fail(err, ISB_UNSUPPORTED, "%s: %s is sm_%d, and isobatch needs sm_80 or later",
                        base->id, base->name, capability);

    const char *kernels = getenv("ISOBATCH_CUDA_KERNELS");
    if (kernels && *kernels && strcmp(kernels, "portable") != 0)
        return isb_fail(err, ISB_INVALID, "ISOBATCH_CUDA_KERNELS is \"%s\", not \"portable\"",
                        kernels);
    const char *overlap = getenv("ISOBATCH_CUDA_OVERLAP");
    if (overlap && *overlap && strcmp(overlap, "off") != 0)
        return isb_fail(err, ISB_INVALID, "ISOBATCH_CUDA_OVERLAP is \"%s\", not \"off\"", overlap);
    base->runs_ahead = !(overlap && *overlap);
    gpu->queue.stream = cudaStreamPerThread;
    base->own_bytes = properties.totalGlobalMem;
    gpu->queue.n_multiprocessors = properties.multiProcessorCount;
    gpu->queue.max_shared_bytes = (int32_t)properties.sharedMemPerBlockOptin;
    gpu->queue.hopper = capability == HOPPER && !(kernels && *kernels);
    return ISB_OK;
}

static int32_t count_writers(void)
{
    cpu_set_t cores;
    return sched_getaffinity(0, sizeof cores, &cores) == 0 ? ISB_MIN(CPU_COUNT(&cores), MAX_WRITERS)
                                                           : MAX_WRITERS;
}

isb_status isb_cuda_library_open(const char *version, int32_t index, isb_device **out,
                                 isb_error *err)
{
    *out = NULL;
    if (strcmp(version, ISB_VERSION) != 0)
        return isb_fail(err, ISB_DEVICE, "the CUDA back end is from isobatch %s, not %s",
                        ISB_VERSION, version);
    ISB_TRY(find_gpu(index, err));
    isb_cuda_device *gpu = calloc(1, sizeof *gpu);
    if (!gpu)
        return isb_fail_memory(err);
    gpu->base = (isb_device){
        .ops = &isb_cuda_operations,
        .dtype = ISB_BF16,
        .activation_bytes = sizeof(uint16_t),
        .keeps_blocks = true,
        .rounds_blocks = true,
        .keeps_fp8 = true,
        .page_tokens = ISB_PAGE_TOKENS,
        .least_head_width = 64,
        .n_matrix_writers = count_writers(),
        .max_batch = 256,
        .max_step_tokens = 8192,
        .max_logit_rows = 256,
        .balanced_rows = 160,
        .unfused_bytes = 16 << 20,
    };
    isb_status status = describe_gpu(gpu, index, err);
    if (status == ISB_OK)
        status = take_context(gpu, index, err);
    if (status == ISB_OK)
        status = try_kernels(gpu, index, err);
    if (status == ISB_OK)
        status = create_pool(gpu, index, err);
    if (status == ISB_OK)
        *out = &gpu->base;
    else
        isb_cuda_operations.close(&gpu->base);
    return status;
}
