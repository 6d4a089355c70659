#include "backend/cuda/step.h"

#include "base/memory.h"

#include <stdlib.h>

size_t isb_cuda_step_capacity(const isb_runner_limits *limits)
{
    size_t n_rows = (size_t)limits->max_rows;
    size_t n_seqs = (size_t)limits->max_seqs;
    size_t n_pages = limits->heads.n_kv
                         ? n_seqs * (size_t)ISB_CEIL_DIV(limits->max_context, ISB_PAGE_TOKENS)
                         : 0;
    size_t n_words = 3 * n_seqs + 1 + n_rows + n_pages;
    size_t n_tasks = n_rows + (size_t)isb_cuda_max_partials(&limits->heads);
    return sizeof(isb_cuda_step) + n_rows * sizeof(isb_cuda_row) + n_words * sizeof(int32_t) +
           n_tasks * sizeof(isb_attention_task);
}

isb_cuda_batch isb_cuda_step_batch(const isb_cuda_step *step, isb_bucket bucket)
{
    isb_cuda_batch batch = {.n_rows = bucket.n_rows, .n_seqs = bucket.n_seqs};
    batch.starts = (const int32_t *)((const isb_cuda_row *)(step + 1) + bucket.n_rows);
    batch.ends = batch.starts + 1;
    batch.slots = batch.ends + batch.n_seqs;
    batch.resumes = batch.slots + batch.n_seqs;
    batch.seq_idx = batch.resumes + batch.n_seqs;
    return batch;
}

static int32_t end_position(const isb_step *step, int32_t seq)
{
    return step->start_positions[seq] + step->cu_seqlens[seq + 1] - step->cu_seqlens[seq];
}

static int32_t count_pages(const isb_step *step, int32_t seq)
{
    return ISB_CEIL_DIV(end_position(step, seq), ISB_PAGE_TOKENS);
}

static void write_rows(isb_cuda_row *rows, const isb_cuda_batch *batch, const isb_step *step,
                       bool paged)
{
    int32_t *seq_idx = (int32_t *)batch->seq_idx;
    int32_t row = 0;
    for (int32_t seq = 0; seq < step->n_seqs; seq++) {
        for (int32_t at = step->start_positions[seq]; row < step->cu_seqlens[seq + 1];
             at++, row++) {
            int32_t page = paged ? step->page_tables[seq][at / ISB_PAGE_TOKENS] : 0;
            rows[row] = (isb_cuda_row){step->tokens[row], at, page};
            seq_idx[row] = seq;
        }
    }
    for (; row < batch->n_rows; row++) {
        rows[row] = (isb_cuda_row){.token = -1};
        seq_idx[row] = -1;
    }
}

static void write_sequences(const isb_cuda_batch *batch, const isb_step *step)
{
    *(int32_t *)batch->starts = 0;
    for (int32_t seq = 0; seq < batch->n_seqs; seq++) {
        bool real = seq < step->n_seqs;
        ((int32_t *)batch->ends)[seq] = step->cu_seqlens[real ? seq + 1 : step->n_seqs];
        ((int32_t *)batch->slots)[seq] = real && step->slots ? step->slots[seq] : seq;
        ((int32_t *)batch->resumes)[seq] = real ? step->start_positions[seq] : 0;
    }
}

/* Cuts each sequence's tokens at multiples of a power of two, and so at every page's end. */
static int32_t write_tasks(isb_attention_task *tasks, const isb_step *step, int32_t page_table,
                           const isb_heads *heads)
{
    int32_t task_tokens = ISB_PAGE_TOKENS;
    while (task_tokens * heads->n_query > ISB_ATTENTION_ROWS * heads->n_kv)
        task_tokens /= 2;
    int32_t n_tasks = 0;
    for (int32_t seq = 0; seq < step->n_seqs; seq++) {
        int32_t start = step->start_positions[seq];
        for (int32_t at = start, end = 0; at < end_position(step, seq); at = end) {
            end = ISB_MIN(ISB_ROUND_UP(at + 1, task_tokens), end_position(step, seq));
            tasks[n_tasks++] = (isb_attention_task){
                .first_row = step->cu_seqlens[seq] + at - start,
                .n_tokens = end - at,
                .first_position = at,
                .page_table = page_table,
                .end_page = at / ISB_PAGE_TOKENS + 1,
                .first_partial = -1,
            };
        }
        page_table += count_pages(step, seq);
    }
    return n_tasks;
}

/* Splits by segment the single tokens that have more pages than a worker's fair share. */
static int32_t split_tasks(isb_attention_task *tasks, int32_t n_whole, const isb_heads *heads,
                           int32_t n_workers)
{
    int64_t n_pages = 0;
    for (int32_t i = 0; i < n_whole; i++)
        n_pages += tasks[i].end_page;
    int64_t fair_share = ISB_MAX(n_pages * heads->n_kv / n_workers, ISB_SEGMENT_PAGES);

    int32_t n_tasks = n_whole;
    int32_t n_partials = 0;
    for (int32_t i = 0; i < n_whole; i++) {
        isb_attention_task whole = tasks[i];
        int32_t n_segments = ISB_CEIL_DIV(whole.end_page, ISB_SEGMENT_PAGES);
        if (whole.n_tokens > 1 || whole.end_page <= fair_share ||
            n_partials + n_segments > isb_cuda_max_partials(heads))
            continue;
        for (int32_t segment = 0; segment < n_segments; segment++) {
            isb_attention_task *task = &tasks[segment == 0 ? i : n_tasks++];
            *task = whole;
            task->first_page = segment * ISB_SEGMENT_PAGES;
            task->end_page = ISB_MIN(task->first_page + ISB_SEGMENT_PAGES, whole.end_page);
            task->first_partial = n_partials;
        }
        n_partials += n_segments;
    }
    return n_tasks;
}

static int longest_first(const void *left, const void *right)
{
    const isb_attention_task *a = left;
    const isb_attention_task *b = right;
    int32_t longer = (b->end_page - b->first_page) - (a->end_page - a->first_page);
    return longer ? longer : a->first_row - b->first_row;
}

size_t isb_cuda_step_write(isb_cuda_step *out, const isb_step *step, isb_bucket bucket,
                           const isb_heads *heads, const isb_queue *queue)
{
    int32_t n_workers = 2 * queue->n_multiprocessors;
    isb_cuda_batch batch = isb_cuda_step_batch(out, bucket);
    write_rows((isb_cuda_row *)(out + 1), &batch, step, heads->n_kv > 0);
    write_sequences(&batch, step);

    int32_t *words = (int32_t *)out;
    int32_t first_page_table = (int32_t)(batch.seq_idx + batch.n_rows - words);
    *out = (isb_cuda_step){.attention.tasks = first_page_table};
    if (heads->n_kv == 0)
        return (size_t)first_page_table * sizeof *words;
    for (int32_t seq = 0; seq < step->n_seqs; seq++) {
        memcpy(words + out->attention.tasks, step->page_tables[seq],
               (size_t)count_pages(step, seq) * sizeof *words);
        out->attention.tasks += count_pages(step, seq);
    }

    isb_attention_task *tasks = (isb_attention_task *)(words + out->attention.tasks);
    out->attention.n_tasks =
        split_tasks(tasks, write_tasks(tasks, step, first_page_table, heads), heads, n_workers);
    qsort(tasks, (size_t)out->attention.n_tasks, sizeof *tasks, longest_first);
    return (size_t)((char *)(tasks + out->attention.n_tasks) - (char *)out);
}
