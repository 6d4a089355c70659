/* The launchers of the simpler kernels that only ops.h uses, on the terms of kernels.h. */
#ifndef ISB_BACKEND_CUDA_PUBLIC_KERNELS_H
#define ISB_BACKEND_CUDA_PUBLIC_KERNELS_H

#include "backend/cuda/kernels.h"

#ifdef __cplusplus
extern "C" {
#endif

cudaError_t isb_launch_cache_append(const isb_queue *queue, const isb_cuda_batch *batch,
                                    const isb_cache_append *append);

cudaError_t isb_launch_log_softmax(const isb_queue *queue, const isb_cuda_batch *batch,
                                   const isb_log_softmax *softmax);

cudaError_t isb_launch_clear_padding(const isb_queue *queue, const isb_cuda_batch *batch,
                                     isb_rows rows, int32_t width);

#ifdef __cplusplus
}
#endif

#endif
