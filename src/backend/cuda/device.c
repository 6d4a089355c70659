/* Opening a GPU, its memory and its weights. */
#include "backend/cuda/device.h"

#include "backend/cuda/runner.h"
#include "base/memory.h"

#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>

enum {
    MIN_COMPUTE_CAPABILITY = 80,
    HOPPER = 90
};

const isb_cuda_device *isb_cuda_enter(const isb_device *device)
{
    const isb_cuda_device *gpu = (const isb_cuda_device *)device;
    (void)gpu->push_context(gpu->context);
    return gpu;
}

static isb_status report(const char *id, cudaError_t error, isb_error *err)
{
    if (error == cudaSuccess)
        return ISB_OK;
    (void)cudaGetLastError();
    isb_status status = error == cudaErrorMemoryAllocation ? ISB_NO_MEMORY : ISB_DEVICE;
    return isb_fail(err, status, "%s: %s", id, cudaGetErrorString(error));
}

isb_status isb_cuda_leave(const isb_device *device, cudaError_t error, isb_error *err)
{
    CUcontext popped = NULL;
    isb_status status = report(device->id, error, err);
    (void)((const isb_cuda_device *)device)->pop_context(&popped);
    return status;
}

static isb_status wait_and_leave(const isb_cuda_device *gpu, cudaError_t error, isb_error *err)
{
    ISB_CUDA_THEN(error, cudaStreamSynchronize(gpu->queue.stream));
    return isb_cuda_leave(&gpu->base, error, err);
}

static void close_device(isb_device *device)
{
    const isb_cuda_device *gpu = (const isb_cuda_device *)device;
    if (gpu->staging_pool) {
        isb_cuda_enter(device);
        (void)isb_cuda_leave(device, cudaMemPoolDestroy(gpu->staging_pool), NULL);
    }
    free(device);
}

static uint64_t free_bytes(const isb_device *device)
{
    size_t n_free = 0;
    size_t n_total = 0;
    isb_cuda_enter(device);
    (void)isb_cuda_leave(device, cudaMemGetInfo(&n_free, &n_total), NULL);
    return n_free;
}

static void release(const isb_device *device, void *memory, size_t n_bytes)
{
    (void)n_bytes;
    isb_cuda_enter(device);
    (void)isb_cuda_leave(device, cudaFree(memory), NULL);
}

static isb_status allocate(const isb_device *device, size_t n_bytes, void **out, isb_error *err)
{
    *out = NULL;
    const isb_cuda_device *gpu = isb_cuda_enter(device);
    cudaError_t error = cudaMalloc(out, n_bytes);
    ISB_CUDA_THEN(error, cudaMemsetAsync(*out, 0, n_bytes, gpu->queue.stream));
    isb_status status = wait_and_leave(gpu, error, err);
    if (status != ISB_OK) {
        release(device, *out, n_bytes);
        *out = NULL;
    }
    return status;
}

static isb_status upload(const isb_device *device, void *to, const void *from, size_t n_bytes,
                         isb_error *err)
{
    const isb_cuda_device *gpu = isb_cuda_enter(device);
    return wait_and_leave(
        gpu, cudaMemcpyAsync(to, from, n_bytes, cudaMemcpyHostToDevice, gpu->queue.stream), err);
}

static isb_status fetch(const isb_device *device, void *to, const void *from, size_t n_bytes,
                        isb_error *err)
{
    const isb_cuda_device *gpu = isb_cuda_enter(device);
    return wait_and_leave(
        gpu, cudaMemcpyAsync(to, from, n_bytes, cudaMemcpyDeviceToHost, gpu->queue.stream), err);
}

static size_t matrix_bytes(const isb_device *device, const isb_matrix_shape *shape)
{
    (void)device;
    return ISB_ROUND_UP((size_t)shape->n_rows, ISB_PANEL_ROWS) * (size_t)shape->n_inputs *
           sizeof(uint16_t);
}

static isb_status matrix_write(const isb_device *device, const isb_matrix *matrix,
                               int32_t first_row, int32_t n_rows, isb_element element,
                               const void *rows, isb_error *err)
{
    const isb_cuda_device *gpu = isb_cuda_enter(device);
    cudaStream_t stream = gpu->queue.stream;
    size_t n_bytes = (size_t)n_rows * (size_t)matrix->shape.n_inputs * isb_element_bytes(element);
    void *staging = NULL;
    cudaError_t error = cudaMallocFromPoolAsync(&staging, n_bytes, gpu->staging_pool, stream);
    ISB_CUDA_THEN(error, cudaMemcpyAsync(staging, rows, n_bytes, cudaMemcpyHostToDevice, stream));
    isb_packing packing = {*matrix, first_row, n_rows, staging, element, 0, 0};
    ISB_CUDA_THEN(error, isb_launch_pack(&gpu->queue, &packing));
    if (staging)
        (void)cudaFreeAsync(staging, stream);
    return wait_and_leave(gpu, error, err);
}

static isb_status matrix_randomize(const isb_device *device, const isb_matrix *matrix,
                                   uint64_t seed, float bound, isb_error *err)
{
    const isb_cuda_device *gpu = isb_cuda_enter(device);
    isb_packing packing = {*matrix, 0, matrix->shape.n_rows, NULL, ISB_BF16, seed, bound};
    return wait_and_leave(gpu, isb_launch_pack(&gpu->queue, &packing), err);
}

static const isb_backend operations = {
    .tensor_ops = &isb_cuda_tensor_ops,
    .close = close_device,
    .free_bytes = free_bytes,
    .allocate = allocate,
    .release = release,
    .upload = upload,
    .fetch = fetch,
    .matrix_bytes = matrix_bytes,
    .matrix_write = matrix_write,
    .matrix_randomize = matrix_randomize,
    .page_bytes = isb_cuda_page_bytes,
    .conv_slot_bytes = isb_cuda_conv_slot_bytes,
    .scan_slot_bytes = isb_cuda_scan_slot_bytes,
    .runner_create = isb_cuda_runner_create,
    .runner_destroy = isb_cuda_runner_destroy,
    .poison = isb_cuda_poison,
    .copy = isb_cuda_copy,
    .run_step = isb_cuda_run_step,
    .run_batch = isb_cuda_run_batch,
    .embed = isb_cuda_embed,
    .rotary = isb_cuda_rotary,
    .project = isb_cuda_project,
    .route = isb_cuda_route,
    .project_groups = isb_cuda_project_groups,
    .join = isb_cuda_join,
    .end_pass = isb_cuda_end_pass,
    .attend = isb_cuda_attend,
    .attend_latent = isb_cuda_attend_latent,
    .convolve = isb_cuda_convolve,
    .scan = isb_cuda_scan,
    .gated_norm = isb_cuda_gated_norm,
    .convert = isb_cuda_convert,
    .transfer_conv = isb_cuda_transfer_conv,
    .transfer_scan = isb_cuda_transfer_scan,
    .sample = isb_cuda_sample,
    .download = isb_cuda_download,
    .wait = isb_cuda_wait,
};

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
        return isb_fail(err, ISB_DEVICE, "%s: the driver is too old", gpu->base.id);
    /* Kept for the life of the process, as the runtime keeps it. The two share error numbers. */
    ISB_TRY(report(gpu->base.id, (cudaError_t)retain(&gpu->context, index), err));

    /* A pool that keeps its memory, so that each piece of a matrix does not allocate afresh. */
    struct cudaMemPoolProps properties = {.allocType = cudaMemAllocationTypePinned,
                                          .location = {cudaMemLocationTypeDevice, index}};
    uint64_t kept_bytes = UINT64_MAX;
    isb_cuda_enter(&gpu->base);
    cudaError_t error = cudaMemPoolCreate(&gpu->staging_pool, &properties);
    ISB_CUDA_THEN(error, cudaMemPoolSetAttribute(gpu->staging_pool, cudaMemPoolAttrReleaseThreshold,
                                                 &kept_bytes));
    return isb_cuda_leave(&gpu->base, error, err);
}

static isb_status find_gpu(int32_t index, isb_error *err)
{
    int n_gpus = 0;
    int driver_version = 0;
    cudaError_t error = cudaGetDeviceCount(&n_gpus);
    (void)cudaDriverGetVersion(&driver_version);
    if (driver_version == 0)
        return isb_fail(err, ISB_NOT_FOUND, "cuda:%d: no NVIDIA driver is installed", index);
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
    ISB_TRY(report(base->id, cudaGetDeviceProperties(&properties, index), err));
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
    gpu->queue.stream = cudaStreamPerThread;
    gpu->queue.n_multiprocessors = properties.multiProcessorCount;
    gpu->queue.max_shared_bytes = (int32_t)properties.sharedMemPerBlockOptin;
    gpu->queue.hopper = capability == HOPPER && !(kernels && *kernels);
    return ISB_OK;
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
        .ops = &operations,
        .dtype = ISB_BF16,
        .activation_bytes = sizeof(uint16_t),
        .page_tokens = ISB_PAGE_TOKENS,
        .size_multiple = ISB_TILE_INPUTS,
        .max_batch = 256,
        .max_step_tokens = 8192,
        .max_logit_rows = 256,
    };
    isb_status status = describe_gpu(gpu, index, err);
    if (status == ISB_OK)
        status = take_context(gpu, index, err);
    if (status == ISB_OK)
        *out = &gpu->base;
    else
        close_device(&gpu->base);
    return status;
}
