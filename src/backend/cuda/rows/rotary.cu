/* The cosines and sines of each row's position: the same bits as on the CPU. */
#include "backend/cuda/shared/launch.cuh"

static __global__ void fill_table(const isb_cuda_step *step, isb_rotary rotary)
{
    let_next_kernel_start();
    wait_for_earlier_kernels();
    float position = float(rows_of(step)[blockIdx.x].position);
    float *row = rotary.table + int64_t(blockIdx.x) * 2 * rotary.n_pairs;
    for (int pair = threadIdx.x; pair < rotary.n_pairs; pair += blockDim.x) {
        double sine, cosine;
        isb_sincos(position * rotary.frequencies[pair], &sine, &cosine);
        row[pair] = float(cosine) * rotary.scale;
        row[rotary.n_pairs + pair] = float(sine) * rotary.scale;
    }
}

extern "C" cudaError_t isb_launch_rotary(const isb_queue *queue, const isb_cuda_step *step,
                                         int32_t n_rows, const isb_rotary *rotary)
{
    return launch(queue, fill_table, {dim3(n_rows), 64}, step, *rotary);
}
