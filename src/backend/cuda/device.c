/* A GPU's memory and weights. */
#include "backend/cuda/device.h"

#include "backend/cuda/matrix.h"
#include "backend/cuda/runner.h"
#include "base/blocks.h"
#include "base/memory.h"

#include <stdlib.h>

const isb_cuda_device *isb_cuda_enter(const isb_device *device)
{
    const isb_cuda_device *gpu = (const isb_cuda_device *)device;
    (void)gpu->push_context(gpu->context);
    return gpu;
}

isb_status isb_cuda_report(const char *id, cudaError_t error, isb_error *err)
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
    isb_status status = isb_cuda_report(device->id, error, err);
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
        gpu, cudaMemcpyAsync(to, from, n_bytes, cudaMemcpyDefault, gpu->queue.stream), err);
}

static isb_status fetch(const isb_device *device, void *to, const void *from, size_t n_bytes,
                        isb_error *err)
{
    const isb_cuda_device *gpu = isb_cuda_enter(device);
    return wait_and_leave(
        gpu, cudaMemcpyAsync(to, from, n_bytes, cudaMemcpyDeviceToHost, gpu->queue.stream), err);
}

static void *allocate_pinned(const isb_device *device, size_t n_bytes)
{
    void *memory = NULL;
    isb_cuda_enter(device);
    cudaError_t error = cudaHostAlloc(&memory, n_bytes, cudaHostAllocDefault);
    return isb_cuda_leave(device, error, NULL) == ISB_OK ? memory : NULL;
}

static void release_pinned(const isb_device *device, void *memory)
{
    isb_cuda_enter(device);
    (void)isb_cuda_leave(device, cudaFreeHost(memory), NULL);
}

static cudaError_t take_staging(const isb_cuda_device *gpu, size_t n_bytes, void **staging)
{
    return gpu->staging_pool
               ? cudaMallocFromPoolAsync(staging, n_bytes, gpu->staging_pool, gpu->queue.stream)
               : cudaMalloc(staging, n_bytes);
}

static isb_status return_staging_and_leave(const isb_cuda_device *gpu, void *staging,
                                           cudaError_t error, isb_error *err)
{
    if (staging && gpu->staging_pool)
        (void)cudaFreeAsync(staging, gpu->queue.stream);
    isb_status status = wait_and_leave(gpu, error, err);
    if (!gpu->staging_pool)
        release(&gpu->base, staging, 0);
    return status;
}

static isb_status hash(const isb_device *device, isb_hash_job *job, isb_error *err)
{
    const isb_cuda_device *gpu = isb_cuda_enter(device);
    void *staging = NULL;
    cudaError_t error = take_staging(gpu, sizeof job->accumulators, &staging);
    ISB_CUDA_THEN(error, isb_launch_hash(&gpu->queue, job, staging));
    /* A copy to pageable memory would wait for the kernel too, but hold other threads up. */
    ISB_CUDA_THEN(error, cudaStreamSynchronize(gpu->queue.stream));
    ISB_CUDA_THEN(error, cudaMemcpyAsync(job->accumulators, staging, sizeof job->accumulators,
                                         cudaMemcpyDeviceToHost, gpu->queue.stream));
    return return_staging_and_leave(gpu, staging, error, err);
}

static cudaError_t pack(const isb_cuda_device *gpu, isb_pack_job job)
{
    job.matrix = isb_cuda_find_piece(&job.matrix, &job.first_row);
    return isb_is_quantised(job.matrix.shape.encoding) ? isb_launch_pack_slabs(&gpu->queue, &job)
                                                       : isb_launch_pack(&gpu->queue, &job);
}

static isb_status matrix_pack(const isb_device *device, const isb_matrix *matrix, int32_t first_row,
                              isb_encoded_rows rows, isb_error *err)
{
    const isb_cuda_device *gpu = isb_cuda_enter(device);
    return wait_and_leave(gpu, pack(gpu, (isb_pack_job){*matrix, first_row, rows, 0, 0}), err);
}

static isb_status stage_and_pack(const isb_device *device, const isb_matrix *matrix,
                                 int32_t first_row, isb_encoded_rows rows, isb_error *err)
{
    const isb_cuda_device *gpu = isb_cuda_enter(device);
    size_t n_bytes =
        (size_t)rows.n_rows * isb_encoded_bytes(rows.encoding, (size_t)matrix->shape.n_inputs);
    void *staging = NULL;
    cudaError_t error = take_staging(gpu, n_bytes, &staging);
    ISB_CUDA_THEN(error, cudaMemcpyAsync(staging, rows.data, n_bytes, cudaMemcpyHostToDevice,
                                         gpu->queue.stream));
    rows.data = staging;
    ISB_CUDA_THEN(error, pack(gpu, (isb_pack_job){*matrix, first_row, rows, 0, 0}));
    return return_staging_and_leave(gpu, staging, error, err);
}

static isb_status matrix_write(const isb_device *device, const isb_matrix *matrix,
                               int32_t first_row, isb_encoded_rows rows, isb_error *err)
{
    isb_encoding held = isb_cuda_find_piece(matrix, &(int32_t){first_row}).shape.encoding;
    if (isb_is_quantised(held) || !isb_is_quantised(rows.encoding))
        return stage_and_pack(device, matrix, first_row, rows, err);
    size_t n_values = (size_t)rows.n_rows * (size_t)matrix->shape.n_inputs;
    float *values = malloc(n_values * sizeof *values);
    if (!values)
        return isb_fail_memory(err);
    isb_decode_values(rows.encoding, rows.data, n_values, values);
    isb_encoded_rows decoded = {ISB_ENCODING_F32, rows.n_rows, values};
    isb_status status = stage_and_pack(device, matrix, first_row, decoded, err);
    free(values);
    return status;
}

static isb_status matrix_randomize(const isb_device *device, const isb_matrix *matrix,
                                   uint64_t seed, float bound, isb_error *err)
{
    const isb_cuda_device *gpu = isb_cuda_enter(device);
    isb_pack_job job = {*matrix, 0, {.n_rows = matrix->shape.n_rows}, seed, bound};
    return wait_and_leave(gpu, pack(gpu, job), err);
}

static isb_status matrix_widen(const isb_device *device, const isb_matrix *to,
                               const isb_matrix *from, isb_error *err)
{
    isb_cuda_device *gpu = (isb_cuda_device *)isb_cuda_enter(device);
    isb_matrix slabs = isb_cuda_only_piece(from);
    gpu->n_widened++;
    return wait_and_leave(gpu, isb_launch_widen_slabs(&gpu->queue, to, &slabs), err);
}

static isb_status measure_matrix(const isb_device *device, const isb_matrix_shape *shape,
                                 isb_error *err)
{
    if (shape->n_inputs % ISB_TILE_INPUTS != 0)
        return isb_fail(err, ISB_UNSUPPORTED, "%s needs a multiple of %d columns, not %d",
                        device->id, ISB_TILE_INPUTS, shape->n_inputs);
    return ISB_OK;
}

/* Kernels move 16 bytes at a time. */
static isb_status measure_width(const isb_device *device, int32_t n_values, isb_error *err)
{
    if (n_values % 8 != 0)
        return isb_fail(err, ISB_UNSUPPORTED, "%s needs a multiple of 8, not %d", device->id,
                        n_values);
    return ISB_OK;
}

/* See isb_routes. */
static size_t routes_bytes(const isb_device *device, const isb_router *router, int32_t max_rows)
{
    (void)device;
    return (size_t)isb_count_experts(router) * (ISB_COUNT_STRIDE + (size_t)max_rows) *
           sizeof(int32_t);
}

const isb_backend isb_cuda_operations = {
    .public_ops = &isb_cuda_public_ops,
    .close = close_device,
    .free_bytes = free_bytes,
    .allocate = allocate,
    .release = release,
    .upload = upload,
    .fetch = fetch,
    .allocate_pinned = allocate_pinned,
    .release_pinned = release_pinned,
    .hash = hash,
    .matrix_pack = matrix_pack,
    .matrix_widen = matrix_widen,
    .matrix_bytes = isb_cuda_matrix_bytes,
    .matrix_write = matrix_write,
    .matrix_randomize = matrix_randomize,
    .measure_matrix = measure_matrix,
    .measure_width = measure_width,
    .measure_attention = isb_cuda_measure_attention,
    .measure_conv = isb_cuda_measure_conv,
    .measure_scan = isb_cuda_measure_scan,
    .measure_delta = isb_cuda_measure_delta,
    .routes_bytes = routes_bytes,
    .runner_create = isb_cuda_runner_create,
    .runner_destroy = isb_cuda_runner_destroy,
    .poison = isb_cuda_poison,
    .copy = isb_cuda_copy,
    .run_step = isb_cuda_run_step,
    .run_batch = isb_cuda_run_batch,
    .embed = isb_cuda_embed,
    .add_positions = isb_cuda_add_positions,
    .map = isb_cuda_map,
    .arrange = isb_cuda_arrange,
    .bias_experts = isb_cuda_bias_experts,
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
    .delta = isb_cuda_delta,
    .gated_norm = isb_cuda_gated_norm,
    .convert = isb_cuda_convert,
    .transfer_conv = isb_cuda_transfer_conv,
    .transfer_scan = isb_cuda_transfer_scan,
    .sample = isb_cuda_sample,
    .download = isb_cuda_download,
    .collect = isb_cuda_collect,
};
