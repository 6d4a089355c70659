/* Readies a step for attention, as append.cuh describes. Queries are rewritten where they lie. */
#include "backend/cuda/attention/append.cuh"
#include "backend/cuda/shared/launch.cuh"

constexpr int THREADS = 128;

template <int WIDTH>
static __global__ void __launch_bounds__(THREADS)
    append_heads(const isb_cuda_step *step, int n_rows,
                 const __grid_constant__ isb_attention attention)
{
    let_next_kernel_start();
    unsigned n_heads = attention.heads.n_query + attention.heads.n_kv;
    unsigned wanted =
        blockIdx.x * (THREADS / share<WIDTH>::LANES) + threadIdx.x / share<WIDTH>::LANES;
    int index = min(wanted / n_heads, n_rows - 1);
    isb_cuda_row row = rows_of(step)[index];
    new_head<WIDTH> head(attention, wanted % n_heads);
    wait_for_earlier_kernels();

    head.read(index);
    if (row.token < 0 || wanted / n_heads >= n_rows)
        return;
    if (head.is_query)
        head.rotated.store(head.source(index));
    else
        head.append(attention.window ? row.window_page : row.page, row.position);
}

extern "C" cudaError_t isb_launch_append(const isb_queue *queue, const isb_cuda_step *step,
                                         int32_t n_rows, const isb_attention *attention)
{
    const isb_heads &heads = attention->heads;
    int64_t n_threads = int64_t(n_rows) * (heads.n_query + heads.n_kv) * (heads.width / 16);
    auto kernel = heads.width == 64    ? append_heads<64>
                  : heads.width == 128 ? append_heads<128>
                  : heads.width == 256 ? append_heads<256>
                                       : append_heads<512>;
    return launch(queue, kernel, {dim3(ISB_CEIL_DIV(n_threads, THREADS)), THREADS}, step, n_rows,
                  *attention);
}
