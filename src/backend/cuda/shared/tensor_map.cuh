/* Describes memory to the copy engine. */
#ifndef ISB_BACKEND_CUDA_SHARED_TENSOR_MAP_CUH
#define ISB_BACKEND_CUDA_SHARED_TENSOR_MAP_CUH

#include "backend/cuda/kernels.h"

/* Four dimensions of 16-bit values. A box's rows are 64 of them, and land swizzled. */
inline bool encode_map(const isb_queue *queue, CUtensorMap *map, const void *data,
                       const cuuint64_t (&sizes)[4], const cuuint64_t (&strides)[3],
                       const cuuint32_t (&box)[4])
{
    const cuuint32_t steps[] = {1, 1, 1, 1};
    return queue->encode_tensor_map(map, CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, 4,
                                    const_cast<void *>(data), sizes, strides, box, steps,
                                    CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                                    CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
                                    CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) == CUDA_SUCCESS;
}

#endif
