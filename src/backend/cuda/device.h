/* One GPU. */
#ifndef ISB_BACKEND_CUDA_DEVICE_H
#define ISB_BACKEND_CUDA_DEVICE_H

#include "backend/cuda/kernels.h"

typedef struct isb_cuda_device {
    isb_device base;
    isb_queue queue;            /* on the calling thread's own stream */
    cudaMemPool_t staging_pool; /* NULL where there are no pools, as on many virtual GPUs */
    uint64_t n_widened; /* matrices, each of which outdates the graphs that hold its address */
    CUcontext context;
    __typeof__(cuCtxPushCurrent) *push_context;
    __typeof__(cuCtxPopCurrent) *pop_context;
} isb_cuda_device;

extern const isb_backend isb_cuda_operations;

/* Turns the runtime's error into ours, and clears it. */
isb_status isb_cuda_report(const char *id, cudaError_t error, isb_error *err);

/* Every use of the GPU stands between these two, so that the caller's thread keeps its own current
 * device. */
const isb_cuda_device *isb_cuda_enter(const isb_device *device);
isb_status isb_cuda_leave(const isb_device *device, cudaError_t error, isb_error *err);

/* Keeps the first failure: `call` is not made after one. */
#define ISB_CUDA_THEN(error, call) ((error) = (error) != cudaSuccess ? (error) : (call))

/* The library's one export. */
ISB_API isb_status isb_cuda_library_open(const char *version, int32_t index, isb_device **out,
                                         isb_error *err);

#endif
