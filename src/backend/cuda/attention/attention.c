/* Attention's scratch memory, and how its kernels read the engine's paged KV cache. */
#include "backend/cuda/attention/attention.h"

#include "backend/cuda/device.h"
#include "base/memory.h"

enum {
    NARROWEST = 64
};

cudaError_t isb_attention_scratch_create(const isb_queue *queue, const isb_runner_limits *limits,
                                         isb_attention_scratch *scratch)
{
    if (limits->n_views == 0 && !limits->attends_by_plan)
        return cudaSuccess;
    size_t n_stashed = (size_t)queue->n_multiprocessors * ISB_STASH_FLOATS;
    size_t counter_bytes =
        (1 + (size_t)ISB_PARTIAL_FLOATS / NARROWEST * ISB_MAX_VALUE_PARTS) * sizeof(uint32_t);
    cudaError_t error = cudaMalloc((void **)&scratch->partials, ISB_PARTIAL_FLOATS * sizeof(float));
    ISB_CUDA_THEN(error, cudaMalloc((void **)&scratch->stashes, n_stashed * sizeof(float)));
    ISB_CUDA_THEN(error, cudaMalloc((void **)&scratch->counters, counter_bytes));
    ISB_CUDA_THEN(error, cudaMemsetAsync(scratch->counters, 0, counter_bytes, queue->stream));
    /* Plans run on their callers' streams. */
    return ISB_CUDA_THEN(error, cudaStreamSynchronize(queue->stream));
}

void isb_attention_scratch_destroy(isb_attention_scratch *scratch)
{
    (void)cudaFree(scratch->partials);
    (void)cudaFree(scratch->stashes);
    (void)cudaFree(scratch->counters);
}

isb_attention_shape isb_attention_shape_make(int32_t n_query, int32_t n_kv, int32_t key_width,
                                             int32_t value_width)
{
    int32_t group = n_query / n_kv;
    return (isb_attention_shape){n_kv,
                                 group,
                                 key_width,
                                 value_width,
                                 ISB_SEGMENT_KEYS(key_width),
                                 (uint32_t)(INT32_MAX / group) + 1};
}

isb_attention_shape isb_attention_shape_of(const isb_heads *heads)
{
    isb_attention_shape shape =
        isb_attention_shape_make(heads->n_query, heads->n_kv, heads->width, isb_value_width(heads));
    if (heads->max_segment_keys && heads->width == 256)
        shape.segment_keys = ISB_MIN(shape.segment_keys, heads->max_segment_keys);
    return shape;
}

isb_status isb_cuda_measure_attention(const isb_device *device, const isb_view *view,
                                      size_t *page_bytes, isb_error *err)
{
    const isb_heads *heads = &view->heads;
    if (heads->n_query / heads->n_kv > ISB_MAX_GROUP)
        return isb_fail(
            err, ISB_UNSUPPORTED,
            "%s has no attention kernel for %d query heads to a KV head, only for up to %d",
            device->id, heads->n_query / heads->n_kv, ISB_MAX_GROUP);
    if (heads->latent_width &&
        (heads->width != ISB_LATENT_KEY_WIDTH || heads->latent_width != ISB_LATENT_VALUE_WIDTH))
        return isb_fail(err, ISB_UNSUPPORTED,
                        "%s has no attention kernel for kv_lora_rank %d with qk_rope_head_dim %d, "
                        "only for %d with %d",
                        device->id, heads->latent_width, heads->width - heads->latent_width,
                        ISB_LATENT_VALUE_WIDTH, ISB_LATENT_KEY_WIDTH - ISB_LATENT_VALUE_WIDTH);
    bool is_power_of_two = (heads->width & (heads->width - 1)) == 0;
    if (!heads->latent_width &&
        (!is_power_of_two || heads->width < NARROWEST || heads->width > ISB_WIDEST_HEAD))
        return isb_fail(err, ISB_UNSUPPORTED,
                        "%s has no attention kernel for head_dim %d, only for 64, 128, 256 and 512",
                        device->id, heads->width);
    size_t key_bytes = ISB_PAGE_TOKENS * (size_t)heads->width * sizeof(uint16_t);
    *page_bytes = heads->latent_width ? key_bytes : 2 * (size_t)heads->n_kv * key_bytes;
    return ISB_OK;
}

isb_attention_problem isb_step_attention(const isb_task_list *list, const isb_attention *attention,
                                         const isb_attention_scratch *scratch)
{
    const isb_heads *heads = &attention->heads;
    isb_attention_shape shape = isb_attention_shape_of(heads);
    int64_t width = heads->width;
    int64_t n_heads = heads->n_query + (heads->latent_width ? 0 : 2 * heads->n_kv);
    int64_t values_offset = heads->latent_width ? 0 : ISB_PAGE_TOKENS * width;
    int64_t head_stride = ISB_PAGE_TOKENS * width + values_offset;
    isb_attention_problem problem = {
        .list = list,
        .shape = shape,
        .element = ISB_BF16,
        .q = {attention->qkv, width, n_heads * width, 0},
        .k = {attention->pages, head_stride, width, heads->n_kv * head_stride},
        .out = {attention->output, shape.value_width, (int64_t)heads->n_query * shape.value_width,
                0},
        .lse = attention->sinks ? attention->log_totals : NULL,
        .n_keys = INT32_MAX,
        .page_tokens = ISB_PAGE_TOKENS,
        .causal = true,
        .window = attention->window,
        .scale = attention->scale,
        .soft_cap = attention->soft_cap,
        .scratch = *scratch,
    };
    problem.v = problem.k;
    problem.v.data = (uint16_t *)attention->pages + values_offset;
    return problem;
}
