/* Rounds a matrix's rows to bf16 and puts them in their panels. */
#include "backend/cuda/product/layout.cuh"
#include "backend/cuda/shared/launch.cuh"
#include "backend/cuda/shared/ptx.cuh"
#include "base/random.h"

static __global__ void pack_rows(isb_pack_job packing)
{
    let_next_kernel_start();
    wait_for_earlier_kernels();
    const isb_matrix_shape &shape = packing.matrix.shape;
    int row = packing.first_row + blockIdx.x;
    for (int input = threadIdx.x; input < shape.n_inputs; input += blockDim.x) {
        float value = packing.rows.data
                          ? isb_decode_value(packing.rows.encoding, packing.rows.data,
                                             size_t(blockIdx.x) * shape.n_inputs + input)
                          : isb_random_weight(packing.seed, uint64_t(row) * shape.n_inputs + input,
                                              packing.bound);
        static_cast<bf16 *>(packing.matrix.data)[packed_index(shape, row, input)] =
            isb_bf16_round(value);
    }
}

extern "C" cudaError_t isb_launch_pack(const isb_queue *queue, const isb_pack_job *packing)
{
    return launch(queue, pack_rows, {dim3(packing->rows.n_rows), 256}, *packing);
}

extern "C" cudaError_t isb_load_first_kernel(int32_t *architecture)
{
    cudaFuncAttributes attributes = {};
    cudaError_t error = cudaFuncGetAttributes(&attributes, pack_rows);
    *architecture = attributes.ptxVersion;
    return error;
}
