/* Puts the tokens that were just sampled into a step that was written before the host knew them. */
#include "backend/cuda/shared/launch.cuh"

constexpr int THREADS = 256;

static __global__ void fill_tokens(isb_cuda_step *step, int n_rows, const isb_token_value *chosen)
{
    wait_for_earlier_kernels();
    isb_cuda_row *rows = reinterpret_cast<isb_cuda_row *>(step + 1);
    int row = blockIdx.x * THREADS + threadIdx.x;
    if (row < n_rows && rows[row].token >= ISB_SAMPLED_TOKENS)
        rows[row].token = isb_step_token(rows[row].token, chosen);
}

/* Later kernels read the step before they wait, so this one lets none start early. */
extern "C" cudaError_t isb_launch_sampled_tokens(const isb_queue *queue, isb_cuda_step *step,
                                                 int32_t n_rows, const isb_token_value *chosen)
{
    return launch(queue, fill_tokens, {dim3(ISB_CEIL_DIV(n_rows, THREADS)), THREADS}, step, n_rows,
                  chosen);
}
