/* Looks up each token's row, or its position's, in a packed matrix. */
#include "backend/cuda/shared/launch.cuh"
#include "backend/cuda/slabs/widen.cuh"

static __global__ void look_up_rows(const isb_cuda_step *step, isb_matrix table,
                                    bool adds_positions, float *output)
{
    let_next_kernel_start();
    wait_for_earlier_kernels();
    isb_cuda_row own = rows_of(step)[blockIdx.x];
    if (own.token < 0)
        return;
    int row = adds_positions ? own.position : own.token;
    int width = table.shape.n_inputs;
    auto write = [&](int input, float2 pair) {
        float2 &to = *reinterpret_cast<float2 *>(output + int64_t(blockIdx.x) * width + input);
        to = adds_positions ? float2{to.x + pair.x, to.y + pair.y} : pair;
    };
    if (isb_is_quantised(table.shape.encoding)) {
        visit_slab_row(table, row, write);
        return;
    }
    for (int at = 4 * threadIdx.x; at < width; at += 4 * blockDim.x) {
        uint2 packed = *reinterpret_cast<const uint2 *>(static_cast<const bf16 *>(table.data) +
                                                        packed_index(table.shape, row, at));
        write(at, unpack_bf16(packed.x));
        write(at + 2, unpack_bf16(packed.y));
    }
}

extern "C" cudaError_t isb_launch_look_up(const isb_queue *queue, const isb_cuda_step *step,
                                          int32_t n_rows, isb_matrix table, bool adds_positions,
                                          float *output)
{
    return launch(queue, look_up_rows, {dim3(n_rows), 512}, step, table, adds_positions, output);
}
