/* A plan is one block of device memory: its task list, page tables, tasks and masks. */
#include "backend/cuda/attention/plan.h"

#include "backend/cuda/attention/plan_mask.h"
#include "backend/cuda/attention/tasks.h"
#include "backend/cuda/device.h"
#include "backend/cuda/runner.h"
#include "base/memory.h"

#include <stdlib.h>

enum {
    LIST_WORDS = sizeof(isb_task_list) / sizeof(int32_t)
};

typedef struct cuda_plan {
    isb_attention_problem problem; /* without the buffers */
    int32_t first_query, end_query;
    size_t n_bytes;
} cuda_plan;

/* Where the block's parts begin, in words. */
typedef struct layout {
    int64_t tasks, masks, end;
} layout;

static bool has_kernel(int32_t key_width, int32_t value_width)
{
    return (key_width == value_width && key_width % 64 == 0 && key_width <= 256) ||
           (key_width == 192 && value_width == 128);
}

static isb_attending_seq sequence_of(const isb_attention_options *options, int32_t seq)
{
    return (isb_attending_seq){
        .first_query = options->qo_indptr[seq],
        .n_queries = options->qo_indptr[seq + 1] - options->qo_indptr[seq],
        .n_keys = options->kv_indptr[seq + 1] - options->kv_indptr[seq],
        .keys = options->kv_indptr[seq],
        .causal = options->causal,
        .window = options->window,
    };
}

static int64_t count_pages(const isb_attention_options *options, const isb_attending_seq *seq)
{
    return options->page_tokens ? ISB_CEIL_DIV((int64_t)seq->n_keys, options->page_tokens) : 0;
}

static layout lay_out(const isb_attention_options *options, int64_t n_tasks)
{
    int64_t n_pages = 0;
    int64_t n_mask_words = 0;
    for (int32_t i = 0; i < options->n_seqs; i++) {
        isb_attending_seq seq = sequence_of(options, i);
        n_pages += count_pages(options, &seq);
        n_mask_words += options->mask ? isb_plan_mask_words(&seq) : 0;
    }
    layout places = {.tasks = ISB_ROUND_UP(LIST_WORDS + n_pages, 2)};
    int64_t task_words = n_tasks * (int64_t)(sizeof(isb_attention_task) / sizeof(int32_t));
    places.masks = ISB_ROUND_UP(places.tasks + task_words, 4);
    places.end = places.masks + n_mask_words;
    return places;
}

/* `visible` has room for every query. */
static void write_block(int32_t *words, layout places, const isb_attention_options *options,
                        isb_task_writer *writer, isb_key_range *visible)
{
    const uint8_t *mask = options->mask;
    int64_t page_table = LIST_WORDS;
    writer->tasks = (isb_attention_task *)(words + places.tasks);
    for (int32_t i = 0; i < options->n_seqs; i++) {
        isb_attending_seq seq = sequence_of(options, i);
        int64_t n_pages = count_pages(options, &seq);
        if (n_pages > 0) {
            memcpy(words + page_table, options->pages + options->page_indptr[i],
                   (size_t)n_pages * sizeof *words);
            seq.keys = (int32_t)page_table;
            page_table += n_pages;
        }
        if (mask) {
            isb_plan_mask_write((uint32_t *)words, places.masks, mask, visible, &seq);
            places.masks += isb_plan_mask_words(&seq);
            mask += ISB_CEIL_DIV((int64_t)seq.n_queries * seq.n_keys, 8);
        }
        if (seq.n_queries > 0)
            isb_tasks_add(writer, &seq);
    }
    isb_tasks_finish(writer, (isb_task_list *)words);
}

static isb_status upload_block(const isb_device *device, const isb_attention_options *options,
                               cuda_plan *plan, isb_error *err)
{
    isb_task_writer writer = {.queue = &((const isb_cuda_device *)device)->queue,
                              .shape = plan->problem.shape};
    int32_t n_queries = plan->end_query - plan->first_query;
    int64_t n_tasks = isb_max_tasks(&writer.shape, n_queries, options->n_seqs);
    layout places = lay_out(options, n_tasks);
    if (places.masks > INT32_MAX || n_tasks * writer.shape.n_kv > INT32_MAX)
        return isb_fail(err, ISB_UNSUPPORTED,
                        "%s: %d queries of %d heads are too many for one plan", device->id,
                        n_queries, options->n_qo_heads);

    plan->n_bytes = (size_t)places.end * sizeof(int32_t);
    int32_t *words = calloc(1, plan->n_bytes);
    isb_key_range *visible = calloc(options->mask ? (size_t)n_queries + 1 : 1, sizeof *visible);
    void *block = NULL;
    isb_status status = words && visible ? device->ops->allocate(device, plan->n_bytes, &block, err)
                                         : isb_fail_memory(err);
    plan->problem.list = block;
    if (block) {
        write_block(words, places, options, &writer, visible);
        status = device->ops->upload(device, block, words, plan->n_bytes, err);
    }
    free(words);
    free(visible);
    return status;
}

isb_status isb_cuda_plan_create(const isb_device *device, const isb_attention_options *options,
                                void **out, isb_error *err)
{
    *out = NULL;
    if (!has_kernel(options->head_dim_qk, options->head_dim_vo))
        return isb_fail(err, ISB_UNSUPPORTED,
                        "%s: head_dim_qk is %d and head_dim_vo is %d; a GPU takes 64, 128, 192 or "
                        "256 for both, or 192 and 128",
                        device->id, options->head_dim_qk, options->head_dim_vo);
    if (options->n_qo_heads / options->n_kv_heads > ISB_MAX_GROUP)
        return isb_fail(err, ISB_UNSUPPORTED, "%s: %d query heads to a key head; a GPU takes %d",
                        device->id, options->n_qo_heads / options->n_kv_heads, ISB_MAX_GROUP);
    cuda_plan *plan = calloc(1, sizeof *plan);
    if (!plan)
        return isb_fail_memory(err);
    plan->problem = (isb_attention_problem){
        .shape = isb_attention_shape_make(options->n_qo_heads, options->n_kv_heads,
                                          options->head_dim_qk, options->head_dim_vo),
        .page_tokens = options->page_tokens,
        .causal = options->causal,
        .window = options->window,
        .scale = options->scale,
        .soft_cap = options->soft_cap,
    };
    if (options->n_seqs > 0) {
        plan->first_query = options->qo_indptr[0];
        plan->end_query = options->qo_indptr[options->n_seqs];
    }
    isb_status status = upload_block(device, options, plan, err);
    if (status == ISB_OK)
        *out = plan;
    else
        isb_cuda_plan_destroy(device, plan);
    return status;
}

void isb_cuda_plan_destroy(const isb_device *device, void *opaque)
{
    cuda_plan *plan = opaque;
    if (plan)
        device->ops->release(device, (void *)plan->problem.list, plan->n_bytes);
    free(plan);
}

void isb_cuda_attend_by_plan(isb_runner *base, const void *opaque,
                             const isb_attention_buffers *buffers)
{
    isb_cuda_runner *runner = (isb_cuda_runner *)base;
    const cuda_plan *plan = opaque;
    isb_attention_problem problem = plan->problem;
    problem.element = buffers->element;
    problem.q = buffers->q;
    problem.k = buffers->k;
    problem.v = buffers->v;
    problem.out = buffers->out;
    problem.lse = buffers->lse;
    problem.n_keys = buffers->n_keys;
    problem.scratch = runner->attention;

    const isb_queue *queue = &runner->queue;
    ISB_CUDA_THEN(runner->error,
                  isb_launch_blank_attention(queue, &problem, 0,
                                             ISB_MIN(plan->first_query, buffers->n_queries)));
    ISB_CUDA_THEN(runner->error,
                  isb_launch_blank_attention(queue, &problem, plan->end_query, buffers->n_queries));
    if (plan->end_query > plan->first_query)
        ISB_CUDA_THEN(runner->error, isb_launch_attention(queue, &problem));
}
