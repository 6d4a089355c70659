#include "backend/cpu/runner.h"

#include "backend/cpu/memory.h"
#include "backend/cpu/system.h"

#include <assert.h>
#include <stdlib.h>

enum {
    MAX_SAMPLING_PIECES = 16, /* each takes 16 bytes per token of the vocabulary */
    SPLIT_SEQUENCES = 4,      /* room to split the attention of this many of the longest */
    PIECE_ALIGNMENT = 128,
    COPY_TASK_BYTES = 1 << 18,
};

/* Cuts pieces from a block. With no block yet it only measures. */
typedef struct carver {
    char *block;
    size_t n_bytes;
} carver;

static void *carve(carver *from, size_t count, size_t bytes_each)
{
    void *piece = from->block ? from->block + from->n_bytes : NULL;
    from->n_bytes += ISB_ROUND_UP(count * bytes_each, PIECE_ALIGNMENT);
    return piece;
}

static isb_scratch carve_scratch(carver *from, int32_t n_pieces, size_t n_bytes)
{
    size_t bytes_each = ISB_ROUND_UP(n_bytes, PIECE_ALIGNMENT);
    return (isb_scratch){carve(from, (size_t)n_pieces, bytes_each), bytes_each};
}

static size_t lay_out(isb_cpu_runner *runner)
{
    const isb_runner_limits *limits = &runner->limits;
    size_t max_rows = (size_t)limits->max_rows;
    size_t project_bytes = isb_cpu_project_bytes(&isb_cpu_kernels(runner->base.device)->blocking);
    size_t attend_bytes = isb_cpu_attend_bytes(limits);
    size_t scan_bytes = isb_cpu_scan_bytes(limits->max_state_width);
    size_t thread_bytes = ISB_MAX(project_bytes, attend_bytes);
    thread_bytes = ISB_MAX(thread_bytes, (size_t)limits->max_inputs * sizeof(float));
    runner->n_sampling_pieces = ISB_MIN(runner->base.threads, MAX_SAMPLING_PIECES);
    runner->max_partials = SPLIT_SEQUENCES * (limits->max_context / ISB_SEGMENT_TOKENS + 1);

    carver from = {runner->memory, 0};
    runner->positions = carve(&from, max_rows, sizeof(int32_t));
    runner->sequences = carve(&from, (size_t)limits->max_seqs, sizeof(isb_extent));
    runner->inputs = carve(&from, 1, isb_cpu_inputs_bytes(limits));
    runner->thread_scratch =
        carve_scratch(&from, runner->base.threads, ISB_MAX(thread_bytes, scan_bytes));
    runner->sampling_scratch = carve_scratch(&from, runner->n_sampling_pieces,
                                             4 * isb_sampling_array_bytes(limits->vocab_size));
    runner->spans = carve(&from, max_rows, sizeof(isb_query_span));
    runner->split_spans = carve(&from, max_rows, sizeof(int32_t));
    runner->visits = carve(&from, max_rows + (size_t)runner->max_partials, sizeof(isb_visit));
    runner->partials = carve(&from, (size_t)runner->max_partials, isb_cpu_partials_bytes(limits));
    runner->members = carve(&from, max_rows * (size_t)limits->max_places, sizeof(int32_t));
    runner->groups = carve(&from, (size_t)limits->max_matrices, sizeof(isb_group));
    return from.n_bytes;
}

isb_status isb_cpu_runner_create(const isb_device *device, const isb_runner_limits *limits,
                                 isb_runner **out, isb_error *err)
{
    *out = NULL;
    isb_cpu_runner *runner = calloc(1, sizeof *runner);
    if (!runner)
        return isb_fail_memory(err);
    runner->base.device = device;
    runner->base.threads = limits->threads > 0 ? limits->threads : isb_system_cores("");
    runner->limits = *limits;
    runner->memory_bytes = lay_out(runner);

    isb_status status =
        isb_cpu_allocate(runner->memory_bytes, ISB_SMALL_PAGES, &runner->memory, err);
    if (status == ISB_OK)
        status = isb_pool_create(runner->base.threads, &runner->pool, err);
    if (status != ISB_OK) {
        isb_cpu_runner_destroy(&runner->base);
        return status;
    }
    lay_out(runner);
    *out = &runner->base;
    return ISB_OK;
}

void isb_cpu_runner_destroy(isb_runner *base)
{
    isb_cpu_runner *runner = (isb_cpu_runner *)base;
    if (!runner)
        return;
    isb_pool_destroy(runner->pool);
    isb_cpu_release(runner->memory, runner->memory_bytes);
    free(runner);
}

static void begin_step(isb_cpu_runner *runner, isb_step step)
{
    assert(step.n_seqs <= runner->limits.max_seqs);
    runner->step = step;
    runner->n_tokens = runner->n_sequences = runner->n_sequence_rows = 0;
    isb_pool_revive(runner->pool);
}

/* Sequences come in the order of their rows. */
static void add_sequence(isb_cpu_runner *runner, int32_t seq, int32_t first_row, int32_t end_row,
                         bool resumes)
{
    int32_t slot = runner->step.slots ? runner->step.slots[seq] : seq;
    if (slot < 0 || first_row == end_row)
        return;
    runner->sequences[runner->n_sequences++] =
        (isb_extent){first_row, end_row - first_row, slot, resumes};
    runner->n_sequence_rows += end_row - first_row;
    runner->n_tokens = end_row;
}

isb_status isb_cpu_run_step(isb_runner *base, const isb_step *step, isb_forward_fn forward,
                            void *context, isb_error *err)
{
    (void)err;
    isb_cpu_runner *runner = (isb_cpu_runner *)base;
    assert(step->cu_seqlens[step->n_seqs] <= runner->limits.max_rows);
    begin_step(runner, *step);
    runner->n_step_shared_keys = 0;
    for (int32_t seq = 0; seq < step->n_seqs; seq++) {
        int32_t first = step->cu_seqlens[seq];
        int32_t end = step->cu_seqlens[seq + 1];
        add_sequence(runner, seq, first, end, step->start_positions[seq] > 0);
        for (int32_t row = first; row < end; row++)
            runner->positions[row] = step->start_positions[seq] + (row - first);
    }
    forward(context);
    return ISB_OK;
}

isb_status isb_cpu_run_batch(isb_runner *base, const isb_batch *batch, isb_forward_fn forward,
                             void *context, isb_error *err)
{
    (void)err;
    isb_cpu_runner *runner = (isb_cpu_runner *)base;
    begin_step(
        runner,
        (isb_step){.n_rows = batch->n_tokens, .n_seqs = batch->n_seqs, .slots = batch->slots});
    for (int32_t seq = 0; batch->cu_seqlens && seq < batch->n_seqs; seq++)
        add_sequence(runner, seq, batch->cu_seqlens[seq], batch->cu_seqlens[seq + 1],
                     !batch->resumes || batch->resumes[seq]);
    for (int32_t first = 0, end = 0; batch->seq_idx && first < batch->n_tokens; first = end) {
        int32_t seq = batch->seq_idx[first];
        while (end < batch->n_tokens && batch->seq_idx[end] == seq)
            end++;
        if (seq >= 0)
            add_sequence(runner, seq, first, end, !batch->resumes || batch->resumes[seq]);
    }
    forward(context);
    return ISB_OK;
}

typedef struct copy_job {
    char *to;
    const char *from;
    size_t n_bytes;
} copy_job;

static void copy_piece(const void *context, int32_t piece, int32_t thread)
{
    (void)thread;
    const copy_job *job = context;
    size_t first = (size_t)piece * COPY_TASK_BYTES;
    memcpy(job->to + first, job->from + first, ISB_MIN(job->n_bytes - first, COPY_TASK_BYTES));
}

void isb_cpu_copy(isb_runner *base, void *to, const void *from, size_t n_bytes)
{
    isb_cpu_runner *runner = (isb_cpu_runner *)base;
    isb_pool_revive(runner->pool);
    isb_pool_run(runner->pool, copy_piece, &(copy_job){to, from, n_bytes},
                 (int32_t)ISB_CEIL_DIV(n_bytes, COPY_TASK_BYTES));
}

typedef struct embed_job {
    const isb_cpu_runner *runner;
    const isb_matrix *table;
    float *output;
} embed_job;

static void embed_row(const void *context, int32_t row, int32_t thread)
{
    (void)thread;
    const embed_job *job = context;
    int32_t token = isb_step_token(job->runner->step.tokens[row], job->runner->chosen);
    isb_cpu_matrix_read(job->runner->base.device, job->table, token,
                        job->output + (size_t)row * (size_t)job->table->shape.n_inputs);
}

void isb_cpu_embed(isb_runner *base, const isb_matrix *table, float *output)
{
    isb_cpu_runner *runner = (isb_cpu_runner *)base;
    isb_pool_run(runner->pool, embed_row, &(embed_job){runner, table, output}, runner->n_tokens);
}

static void add_position(const void *context, int32_t row, int32_t thread)
{
    const embed_job *job = context;
    size_t width = (size_t)job->table->shape.n_inputs;
    float *values = isb_scratch_piece(&job->runner->thread_scratch, thread);
    isb_cpu_matrix_read(job->runner->base.device, job->table, job->runner->positions[row], values);
    for (size_t i = 0; i < width; i++)
        job->output[(size_t)row * width + i] += values[i];
}

void isb_cpu_add_positions(isb_runner *base, const isb_matrix *table, float *output)
{
    isb_cpu_runner *runner = (isb_cpu_runner *)base;
    isb_pool_run(runner->pool, add_position, &(embed_job){runner, table, output}, runner->n_tokens);
}

void isb_cpu_map(isb_runner *base, const isb_mapping *mapping)
{
    isb_cpu_runner *runner = (isb_cpu_runner *)base;
    isb_pool_run(runner->pool, isb_cpu_kernels(base->device)->map, mapping,
                 mapping->n_rows ? mapping->n_rows : runner->n_tokens);
}

void isb_cpu_arrange(isb_runner *base, const isb_arrangement *arrangement)
{
    isb_cpu_runner *runner = (isb_cpu_runner *)base;
    isb_pool_run(runner->pool, isb_cpu_kernels(base->device)->arrange,
                 &(isb_arrangement_job){arrangement, runner->positions}, runner->n_tokens);
}

void isb_cpu_bias_experts(isb_runner *base, const isb_expert_biases *biases)
{
    isb_cpu_runner *runner = (isb_cpu_runner *)base;
    isb_pool_run(runner->pool, isb_cpu_kernels(base->device)->bias_experts, biases,
                 runner->n_tokens);
}

typedef struct rotary_job {
    const isb_rotary *rotary;
    const int32_t *positions;
} rotary_job;

static void fill_rotary_row(const void *context, int32_t row, int32_t thread)
{
    (void)thread;
    const rotary_job *job = context;
    const isb_rotary *rotary = job->rotary;
    float *cosines = rotary->table + (size_t)row * 2 * (size_t)rotary->n_pairs;
    float *sines = cosines + rotary->n_pairs;
    for (int32_t pair = 0; pair < rotary->n_pairs; pair++) {
        double sine;
        double cosine;
        isb_sincos((float)job->positions[row] * rotary->frequencies[pair], &sine, &cosine);
        cosines[pair] = (float)cosine * rotary->scale;
        sines[pair] = (float)sine * rotary->scale;
    }
}

void isb_cpu_rotary(isb_runner *base, const isb_rotary *rotary)
{
    isb_cpu_runner *runner = (isb_cpu_runner *)base;
    isb_pool_run(runner->pool, fill_rotary_row, &(rotary_job){rotary, runner->positions},
                 runner->n_tokens);
}

void isb_cpu_route(isb_runner *base, const isb_routing *routing)
{
    isb_cpu_runner *runner = (isb_cpu_runner *)base;
    isb_pool_run(runner->pool, isb_cpu_kernels(base->device)->route, routing, runner->n_tokens);
}

void isb_cpu_join(isb_runner *base, const isb_join *join)
{
    isb_cpu_runner *runner = (isb_cpu_runner *)base;
    isb_pool_run(runner->pool, isb_cpu_kernels(base->device)->join, join, runner->n_tokens);
}

void isb_cpu_end_pass(isb_runner *base, const isb_pass_end *end)
{
    isb_cpu_runner *runner = (isb_cpu_runner *)base;
    isb_pool_run(runner->pool, isb_cpu_kernels(base->device)->end_pass, end, runner->n_tokens);
}

void isb_cpu_sample(isb_runner *base, const isb_sampling *sampling)
{
    isb_cpu_runner *runner = (isb_cpu_runner *)base;
    isb_sampling_job job = {
        .sampling = sampling,
        .vocab_size = runner->limits.vocab_size,
        .n_tasks = ISB_MIN(sampling->n_rows, runner->n_sampling_pieces),
        .scratch = runner->sampling_scratch,
    };
    runner->chosen = sampling->chosen;
    isb_pool_revive(runner->pool);
    isb_pool_run(runner->pool, isb_cpu_kernels(base->device)->sample, &job, job.n_tasks);
}
