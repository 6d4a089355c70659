/* Launching kernels so that each may start while the one before it still runs. */
#ifndef ISB_BACKEND_CUDA_SHARED_LAUNCH_CUH
#define ISB_BACKEND_CUDA_SHARED_LAUNCH_CUH

#include "backend/cuda/kernels.h"
#include "base/memory.h"

#include <cuda_runtime.h>

/* Every kernel calls this first. */
__device__ inline void let_next_kernel_start()
{
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

/* Before this, a kernel may read only weights, the step and what earlier steps left, and may write
 * nothing. Pointers to anything else must not be __restrict__, or their loads may be moved above
 * it. */
__device__ inline void wait_for_earlier_kernels()
{
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

struct launch_shape {
    dim3 grid;
    int threads;
    int shared_bytes = 0;
    unsigned cluster_blocks = 1; /* more only on Hopper */
};

template <typename... Parameters, typename... Arguments>
cudaError_t launch(const isb_queue *queue, void (*kernel)(Parameters...), launch_shape shape,
                   const Arguments &...arguments)
{
    /* Kernels share a multiprocessor only if they agree on how its memory is divided. */
    cudaError_t error = cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout,
                                             cudaSharedmemCarveoutMaxShared);
    if (error != cudaSuccess)
        return error;

    cudaLaunchAttribute attributes[2] = {{cudaLaunchAttributeProgrammaticStreamSerialization},
                                         {cudaLaunchAttributeClusterDimension}};
    attributes[0].val.programmaticStreamSerializationAllowed = queue->overlaps;
    attributes[1].val.clusterDim = {shape.cluster_blocks, 1, 1};
    cudaLaunchConfig_t config = {};
    config.gridDim = shape.grid;
    config.blockDim = dim3(shape.threads);
    config.dynamicSmemBytes = shape.shared_bytes;
    config.stream = queue->stream;
    config.attrs = attributes;
    config.numAttrs = shape.cluster_blocks > 1 ? 2 : queue->overlaps;
    return cudaLaunchKernelEx(&config, kernel, arguments...);
}

/* The limit belongs to the kernel, not to a launch: always give one kernel the same. */
template <typename Kernel> cudaError_t allow_shared_bytes(Kernel kernel, int n_bytes)
{
    return cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, n_bytes);
}

__device__ inline const isb_cuda_row *rows_of(const isb_cuda_step *step)
{
    return reinterpret_cast<const isb_cuda_row *>(step + 1);
}

#endif
