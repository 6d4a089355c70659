#include "backend/cuda/step.h"

#include "backend/cuda/attention/sharing.h"
#include "base/memory.h"

/* Steps are padded to 1, 8, 16, 32 or a multiple of 64 rows, and where they have recurrent state to
 * a power of two of sequences. */
enum {
    FEW_ROWS = 8,
    ROW_STEP = 64,
};

size_t isb_cuda_step_capacity(const isb_runner_limits *limits)
{
    size_t n_rows = (size_t)limits->max_rows;
    size_t n_seqs = (size_t)limits->max_seqs;
    size_t n_pages =
        limits->n_views ? n_seqs * (size_t)ISB_CEIL_DIV(limits->max_context, ISB_PAGE_TOKENS) : 0;
    size_t n_words =
        3 * n_seqs + 1 + n_rows + ISB_PAGE_KINDS * n_pages + 1; /* the last aligns the tasks */
    size_t n_tasks = 0;
    for (int32_t view = 0; view < limits->n_views; view++) {
        isb_attention_shape shape = isb_attention_shape_of(&limits->views[view].heads);
        n_tasks += (size_t)isb_max_tasks(&shape, limits->max_rows, limits->max_seqs);
    }
    size_t n_bytes =
        sizeof(isb_cuda_step) + n_rows * sizeof(isb_cuda_row) + n_words * sizeof(int32_t) +
        n_tasks * sizeof(isb_attention_task) +
        (size_t)limits->n_views * isb_joint_task_bytes(limits->max_seqs, (int64_t)n_pages);
    return ISB_ROUND_UP(n_bytes, _Alignof(isb_reader)) +
           ISB_PAGE_KINDS * n_seqs * sizeof(isb_reader);
}

isb_cuda_batch isb_cuda_step_batch(const isb_cuda_step *step, isb_bucket bucket)
{
    isb_cuda_batch batch = {.n_rows = bucket.n_rows,
                            .n_seqs = bucket.n_seqs,
                            .is_step = true,
                            .decodes = bucket.decodes,
                            .holds_keys = bucket.holds_keys,
                            .shares = bucket.shares};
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

/* Only full pages are shared, and a shared page has the same index in every table. */
static bool fills_a_shared_page(const isb_step *step, int32_t seq)
{
    if (end_position(step, seq) % ISB_PAGE_TOKENS != 0)
        return false;
    int32_t last = count_pages(step, seq) - 1;
    for (int32_t other = 0; other < step->n_seqs; other++)
        if (other != seq && last < count_pages(step, other) &&
            step->page_tables[other][last] == step->page_tables[seq][last])
            return true;
    return false;
}

static bool fits_decoding_kernel(const isb_step *step, const isb_view *view, const isb_queue *queue)
{
    isb_attention_shape shape = isb_attention_shape_of(&view->heads);
    int64_t n_segments = 0;
    for (int32_t seq = 0; seq < step->n_seqs; seq++) {
        int32_t end = end_position(step, seq);
        int32_t first = view->window ? ISB_MAX(end - view->window, 0) : 0;
        n_segments += ISB_CEIL_DIV(end, shape.segment_keys) - first / shape.segment_keys;
    }
    int64_t jobs_each = view->heads.latent_width
                            ? ISB_LATENT_DECODING_PARTS * ISB_CEIL_DIV(shape.group, ISB_TEAM_ROWS)
                            : shape.n_kv;
    return n_segments * jobs_each <= queue->n_multiprocessors;
}

static bool holds_keys(const isb_step *step, const isb_runner_limits *limits,
                       const isb_queue *queue)
{
    for (const isb_view *view = limits->views; view < limits->views + limits->n_views; view++)
        if (!fits_decoding_kernel(step, view, queue))
            return false;
    return true;
}

static bool decodes(const isb_step *step, const isb_runner_limits *limits)
{
    if (step->cu_seqlens[step->n_seqs] != step->n_seqs)
        return false;
    for (int32_t seq = 0; seq < step->n_seqs && limits->n_views > 0; seq++)
        if (fills_a_shared_page(step, seq))
            return false;
    return true;
}

isb_bucket isb_cuda_bucket_of(const isb_step *step, const isb_runner_limits *limits,
                              const isb_queue *queue)
{
    if (step->n_rows > ISB_MOST_RECORDED_ROWS)
        return (isb_bucket){step->n_rows, step->n_seqs, .decodes = false};
    int32_t unit = step->n_rows == 1 ? 1 : FEW_ROWS;
    while (unit < step->n_rows && unit < ROW_STEP)
        unit *= 2;
    int32_t n_rows = ISB_MIN(ISB_ROUND_UP(step->n_rows, unit), limits->max_rows);
    int32_t n_seqs = step->slots ? 1 : n_rows;
    while (n_seqs < step->n_seqs)
        n_seqs *= 2;
    isb_bucket bucket = {n_rows, ISB_MIN(n_seqs, limits->max_seqs),
                         .decodes = decodes(step, limits)};
    bucket.holds_keys = bucket.decodes && holds_keys(step, limits, queue);
    return bucket;
}

static void write_rows(isb_cuda_row *rows, const isb_cuda_batch *batch, const isb_step *step,
                       bool paged)
{
    int32_t *seq_idx = (int32_t *)batch->seq_idx;
    int32_t row = 0;
    for (int32_t seq = 0; seq < step->n_seqs; seq++) {
        for (int32_t at = step->start_positions[seq]; row < step->cu_seqlens[seq + 1];
             at++, row++) {
            rows[row] = (isb_cuda_row){.token = step->tokens[row], .position = at};
            if (paged) {
                rows[row].page = step->page_tables[seq][at / ISB_PAGE_TOKENS];
                rows[row].window_page =
                    isb_page_table(step, ISB_WINDOW_PAGES, seq)[at / ISB_PAGE_TOKENS];
            }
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

/* The host's own notes lie at the end of the step's memory, and are not copied. */
static isb_reader *locate_readers(isb_cuda_step *out, const isb_runner_limits *limits,
                                  isb_page_kind kind)
{
    return (isb_reader *)((char *)out + isb_cuda_step_capacity(limits)) -
           (ptrdiff_t)(kind + 1) * limits->max_seqs;
}

/* The page tables go one after another, from `to` on. Returns their end. */
static int32_t *write_page_tables(int32_t *to, isb_reader *readers, const isb_step *step,
                                  isb_page_kind kind)
{
    for (int32_t seq = 0; seq < step->n_seqs; seq++) {
        readers[seq] = (isb_reader){.pages = to,
                                    .first_query = step->cu_seqlens[seq],
                                    .n_queries = step->cu_seqlens[seq + 1] - step->cu_seqlens[seq],
                                    .n_keys = end_position(step, seq)};
        memcpy(to, isb_page_table(step, kind, seq), (size_t)count_pages(step, seq) * sizeof *to);
        to += count_pages(step, seq);
    }
    return to;
}

isb_written_step isb_cuda_step_write(isb_cuda_step *out, const isb_step *step, isb_bucket bucket,
                                     const isb_runner_limits *limits, const isb_queue *queue)
{
    isb_cuda_batch batch = isb_cuda_step_batch(out, bucket);
    write_rows((isb_cuda_row *)(out + 1), &batch, step, limits->n_views > 0);
    write_sequences(&batch, step);

    int32_t *words = (int32_t *)out;
    int32_t *end = (int32_t *)batch.seq_idx + batch.n_rows;
    isb_reader *readers[ISB_PAGE_KINDS] = {NULL};
    for (int32_t i = 0; i < limits->n_views; i++) {
        isb_page_kind kind = isb_page_kind_of(limits->views[i].window);
        if (readers[kind])
            continue;
        readers[kind] = locate_readers(out, limits, kind);
        end = write_page_tables(end, readers[kind], step, kind);
        isb_readers_sort(readers[kind], step->n_seqs);
    }

    isb_written_step written = {0};
    isb_attention_task *tasks = (isb_attention_task *)(words + ISB_ROUND_UP(end - words, 2));
    for (int32_t i = 0; i < limits->n_views; i++) {
        const isb_view *view = &limits->views[i];
        isb_task_writer writer = {.queue = queue,
                                  .shape = isb_attention_shape_of(&view->heads),
                                  .tasks = tasks,
                                  .splits_all = bucket.holds_keys};
        int64_t n_shared = isb_tasks_add_readers(&writer, &out->attention[i],
                                                 readers[isb_page_kind_of(view->window)],
                                                 step->n_seqs, view->window);
        writer.streams =
            bucket.decodes && n_shared == 0 && isb_has_streaming_kernel(queue, &writer.shape);
        isb_tasks_finish(&writer, &out->attention[i]);
        written.n_shared_keys = ISB_MAX(written.n_shared_keys, (uint64_t)n_shared);
        tasks = writer.tasks + writer.n_tasks;
    }
    written.n_bytes = (size_t)((char *)tasks - (char *)out);
    return written;
}
