/* From each token's sequence to each sequence's tokens. */
#include "backend/cuda/shared/launch.cuh"

static __global__ void find_spans(isb_cuda_batch batch, int32_t *starts, int32_t *ends)
{
    let_next_kernel_start();
    wait_for_earlier_kernels();
    for (int seq = threadIdx.x; seq < batch.n_seqs; seq += blockDim.x)
        starts[seq] = ends[seq] = 0;
    __syncthreads();
    for (int64_t row = threadIdx.x; row < batch.n_rows; row += blockDim.x) {
        int seq = batch.seq_idx[row];
        if (seq < 0 || seq >= batch.n_seqs)
            continue;
        if (row == 0 || batch.seq_idx[row - 1] != seq)
            starts[seq] = int32_t(row);
        if (row + 1 == batch.n_rows || batch.seq_idx[row + 1] != seq)
            ends[seq] = int32_t(row + 1);
    }
}

extern "C" cudaError_t isb_launch_find_spans(const isb_queue *queue, const isb_cuda_batch *batch,
                                             int32_t *starts, int32_t *ends)
{
    return launch(queue, find_spans, {dim3(1), 1024}, *batch, starts, ends);
}
