/* Copies a caller's keys and values into pages, one thread block a token. A token whose page is not
 * listed, or not in the cache, is skipped.
 *
 * Test: tests/same/cache_append.c */
#include "backend/cuda/public_kernels.h"
#include "backend/cuda/shared/batch.cuh"
#include "backend/public_ops.h"

constexpr int THREADS = 256;

/* 16 bytes at a time. */
__device__ static void copy_heads(const isb_head_rows &cache, int page, int token,
                                  const isb_head_rows &rows, int n_heads, int width)
{
    int n_chunks = width / 8;
    for (int i = threadIdx.x; i < n_heads * n_chunks; i += THREADS) {
        char *to = isb_locate_head(&cache, ISB_BF16, page, token, i / n_chunks);
        const char *from = isb_locate_head(&rows, ISB_BF16, 0, blockIdx.x, i / n_chunks);
        reinterpret_cast<uint4 *>(to)[i % n_chunks] =
            reinterpret_cast<const uint4 *>(from)[i % n_chunks];
    }
}

static __global__ void __launch_bounds__(THREADS)
    append_tokens(isb_cuda_batch batch, isb_cache_append append)
{
    let_next_kernel_start();
    wait_for_earlier_kernels();
    int seq = owner_of(batch, blockIdx.x);
    if (seq < 0)
        return;
    int64_t position = int64_t(append.positions[seq]) + blockIdx.x - batch.starts[seq];
    int64_t listed = append.page_indptr[seq] + position / append.page_tokens;
    if (position < 0 || listed < 0 || listed >= min(append.page_indptr[seq + 1], append.n_listed))
        return;
    int page = append.pages[listed];
    int token = int(position % append.page_tokens);
    if (page < 0 || page >= append.n_pages)
        return;
    copy_heads(append.k_cache, page, token, append.k, append.n_kv_heads, append.head_dim_qk);
    copy_heads(append.v_cache, page, token, append.v, append.n_kv_heads, append.head_dim_vo);
}

extern "C" cudaError_t isb_launch_cache_append(const isb_queue *queue, const isb_cuda_batch *batch,
                                               const isb_cache_append *append)
{
    return launch(queue, append_tokens, {dim3(batch->n_rows), THREADS}, *batch, *append);
}
