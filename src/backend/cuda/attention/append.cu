/* Readies a step for attention, as append.cuh describes. Queries are rewritten where they lie. */
#include "backend/cuda/attention/append.cuh"
#include "backend/cuda/shared/launch.cuh"

constexpr int THREADS = 128;

template <int WIDTH>
static __global__ void __launch_bounds__(THREADS)
    append_heads(const isb_cuda_step *step, const __grid_constant__ isb_attention attention)
{
    let_next_kernel_start();
    isb_cuda_row row = rows_of(step)[blockIdx.x];
    int wanted = (blockIdx.y * THREADS + threadIdx.x) / share<WIDTH>::LANES;
    new_head<WIDTH> head(attention,
                         min(wanted, attention.heads.n_query + attention.heads.n_kv - 1));
    wait_for_earlier_kernels();
    if (row.token < 0)
        return;

    head.read(blockIdx.x);
    if (head.is_query)
        head.rotated.store(head.source(blockIdx.x));
    else if (head.index == wanted)
        head.append(attention.window ? row.window_page : row.page, row.position);
}

extern "C" cudaError_t isb_launch_append(const isb_queue *queue, const isb_cuda_step *step,
                                         int32_t n_rows, const isb_attention *attention)
{
    const isb_heads &heads = attention->heads;
    int n_threads = (heads.n_query + heads.n_kv) * (heads.width / 16);
    auto kernel = heads.width == 64    ? append_heads<64>
                  : heads.width == 128 ? append_heads<128>
                  : heads.width == 256 ? append_heads<256>
                                       : append_heads<512>;
    return launch(queue, kernel, {dim3(n_rows, ISB_CEIL_DIV(n_threads, THREADS)), THREADS}, step,
                  *attention);
}
