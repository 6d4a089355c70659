#include "backend/cuda/attention.h"

#include "backend/cuda/device.h"

cudaError_t isb_attention_scratch_create(const isb_queue *queue, const isb_runner_limits *limits,
                                         isb_attention_scratch *scratch)
{
    const isb_heads *heads = &limits->heads;
    size_t n_partials = (size_t)isb_cuda_max_partials(heads);
    size_t arrival_bytes = n_partials * (size_t)heads->n_kv * sizeof(int32_t);
    cudaError_t error =
        cudaMalloc((void **)&scratch->partials, 1 + n_partials * (size_t)heads->n_query *
                                                        (size_t)(heads->width + ISB_PARTIAL_EXTRA) *
                                                        sizeof(float));
    ISB_CUDA_THEN(error, cudaMalloc((void **)&scratch->arrivals, 1 + arrival_bytes));
    return ISB_CUDA_THEN(error,
                         cudaMemsetAsync(scratch->arrivals, 0, arrival_bytes, queue->stream));
}

void isb_attention_scratch_destroy(isb_attention_scratch *scratch)
{
    (void)cudaFree(scratch->partials);
    (void)cudaFree(scratch->arrivals);
}

size_t isb_cuda_page_bytes(const isb_device *device, const isb_heads *heads)
{
    (void)device;
    if ((heads->width != 64 && heads->width != 128) ||
        heads->n_query / heads->n_kv > ISB_ATTENTION_ROWS)
        return 0;
    return (size_t)heads->n_kv * 2 * ISB_PAGE_TOKENS * (size_t)heads->width * sizeof(uint16_t);
}
