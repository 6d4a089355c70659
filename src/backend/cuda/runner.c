/* A stream, its scratch memory and its CUDA graphs. */
#include "backend/cuda/runner.h"

#include "backend/cuda/device.h"
#include "backend/cuda/matrix.h"
#include "backend/cuda/step.h"
#include "base/memory.h"

#include <assert.h>
#include <stdlib.h>

typedef struct recording {
    struct recording *next;
    isb_bucket bucket;
    isb_forward_fn forward;
    void *context;
    cudaGraphExec_t graph;
} recording;

typedef isb_cuda_runner cuda_runner;

#define THEN(runner, call) ISB_CUDA_THEN((runner)->error, call)
/* The spare byte lets a size be 0. */
#define ON_DEVICE(runner, field, n_bytes) \
    THEN(runner, cudaMalloc((void **)&(runner)->field, (n_bytes) + 1))
#define PINNED(runner, field, n_bytes) \
    THEN(runner, cudaMallocHost((void **)&(runner)->field, (n_bytes) + 1))

static cuda_runner *enter(isb_runner *base)
{
    isb_cuda_enter(base->device);
    return (cuda_runner *)base;
}

/* Leaves any failure for a later call to report. */
static void leave(cuda_runner *runner)
{
    (void)isb_cuda_leave(runner->base.device, cudaSuccess, NULL);
}

static isb_status leave_and_report(cuda_runner *runner, isb_error *err)
{
    cudaError_t error = runner->error;
    runner->error = cudaSuccess;
    return isb_cuda_leave(runner->base.device, error, err);
}

static void synchronize(cuda_runner *runner)
{
    cudaError_t error = cudaStreamSynchronize(runner->queue.stream);
    THEN(runner, error);
    runner->picked_rows_in_use = runner->sample_rows_in_use = false;
}

/* At once if it was never recorded. */
static void wait_for(cuda_runner *runner, cudaEvent_t event)
{
    cudaError_t error = cudaEventSynchronize(event);
    THEN(runner, error);
}

static void allocate_scratch(cuda_runner *runner)
{
    const isb_runner_limits *limits = &runner->limits;
    size_t n_logit_rows = (size_t)limits->max_logit_rows;
    size_t n_normed_rows = ISB_MAX((size_t)limits->max_rows, n_logit_rows);

    ON_DEVICE(runner, step, isb_cuda_step_capacity(limits));
    ON_DEVICE(runner, spans, 2 * (size_t)limits->max_seqs * sizeof(int32_t));
    ON_DEVICE(runner, normed, n_normed_rows * (size_t)limits->max_inputs * sizeof(uint16_t));
    THEN(runner, isb_attention_scratch_create(&runner->queue, limits, &runner->attention));
    ON_DEVICE(runner, saved_logits, (size_t)limits->max_adjustments * sizeof(float));

    PINNED(runner, staged_step, isb_cuda_step_capacity(limits));
    PINNED(runner, picked_rows, n_logit_rows * sizeof(int32_t));
    PINNED(runner, sample_rows, n_logit_rows * sizeof(isb_sample_row));
    PINNED(runner, adjustments, (size_t)limits->max_adjustments * sizeof(isb_adjustment));
    PINNED(runner, masks,
           n_logit_rows * (size_t)isb_mask_words(limits->vocab_size) * sizeof(uint32_t));
    PINNED(runner, chosen, n_logit_rows * sizeof(isb_token_value));
    PINNED(runner, top, n_logit_rows * ISB_MAX_TOP_LOGPROBS * sizeof(isb_token_value));
}

isb_status isb_cuda_runner_create(const isb_device *device, const isb_runner_limits *limits,
                                  isb_runner **out, isb_error *err)
{
    *out = NULL;
    if (isb_cuda_step_capacity(limits) > INT32_MAX)
        return isb_fail(err, ISB_INVALID, "%s: max_batch %d is too many for a context of %d tokens",
                        device->id, limits->max_seqs, limits->max_context);
    cuda_runner *runner = calloc(1, sizeof *runner);
    if (!runner)
        return isb_fail_memory(err);
    runner->base = (isb_runner){.device = device, .threads = 1};
    runner->limits = *limits;
    runner->queue = isb_cuda_enter(device)->queue;
    runner->queue.stream = NULL;
    THEN(runner, cudaStreamCreateWithFlags(&runner->queue.stream, cudaStreamNonBlocking));
    THEN(runner, cudaEventCreateWithFlags(&runner->step_copied, cudaEventDisableTiming));
    THEN(runner, cudaEventCreateWithFlags(&runner->sampled, cudaEventDisableTiming));
    allocate_scratch(runner);
    isb_status status = leave_and_report(runner, err);
    if (status == ISB_OK)
        *out = &runner->base;
    else
        isb_cuda_runner_destroy(&runner->base);
    return status;
}

static void forget_recordings(cuda_runner *runner)
{
    while (runner->recordings) {
        recording *first = runner->recordings;
        runner->recordings = first->next;
        (void)cudaGraphExecDestroy(first->graph);
        free(first);
    }
}

void isb_cuda_runner_destroy(isb_runner *base)
{
    if (!base)
        return;
    cuda_runner *runner = enter(base);
    if (runner->queue.stream) {
        synchronize(runner);
        (void)cudaStreamDestroy(runner->queue.stream);
    }
    forget_recordings(runner);
    void *on_device[] = {runner->step, runner->spans, runner->normed, runner->saved_logits};
    void *pinned[] = {runner->staged_step, runner->picked_rows, runner->sample_rows,
                      runner->adjustments, runner->chosen,      runner->top,
                      runner->masks};
    if (runner->step_copied)
        (void)cudaEventDestroy(runner->step_copied);
    if (runner->sampled)
        (void)cudaEventDestroy(runner->sampled);
    isb_attention_scratch_destroy(&runner->attention);
    for (size_t i = 0; i < ISB_COUNT(on_device); i++)
        (void)cudaFree(on_device[i]);
    for (size_t i = 0; i < ISB_COUNT(pinned); i++)
        (void)cudaFreeHost(pinned[i]);
    leave(runner);
    free(runner);
}

void isb_cuda_poison(isb_runner *base, void *memory, size_t n_bytes)
{
    cuda_runner *runner = enter(base);
    THEN(runner, cudaMemsetAsync(memory, 0xFF, n_bytes, runner->queue.stream));
    leave(runner);
}

void isb_cuda_copy(isb_runner *base, void *to, const void *from, size_t n_bytes)
{
    cuda_runner *runner = enter(base);
    THEN(runner,
         cudaMemcpyAsync(to, from, n_bytes, cudaMemcpyDeviceToDevice, runner->queue.stream));
    leave(runner);
}

static void capture(cuda_runner *runner, cudaGraphExec_t *out, isb_forward_fn forward,
                    void *context)
{
    if (THEN(runner, cudaStreamBeginCapture(runner->queue.stream,
                                            cudaStreamCaptureModeThreadLocal)) != cudaSuccess)
        return;
    forward(context);
    cudaGraph_t graph = NULL;
    cudaError_t ended = cudaStreamEndCapture(runner->queue.stream, &graph);
    THEN(runner, ended);
    THEN(runner, cudaGraphInstantiateWithFlags(out, graph, 0));
    if (graph)
        (void)cudaGraphDestroy(graph);
}

static bool is_same_bucket(isb_bucket a, isb_bucket b)
{
    return a.n_rows == b.n_rows && a.n_seqs == b.n_seqs && a.decodes == b.decodes &&
           a.holds_keys == b.holds_keys && a.shares == b.shares;
}

static void replay(cuda_runner *runner, isb_bucket bucket, isb_forward_fn forward, void *context)
{
    uint64_t n_widened = ((const isb_cuda_device *)runner->base.device)->n_widened;
    if (runner->n_widened != n_widened)
        forget_recordings(runner);
    runner->n_widened = n_widened;
    recording *found = runner->recordings;
    while (found && !(is_same_bucket(found->bucket, bucket) && found->forward == forward &&
                      found->context == context))
        found = found->next;
    runner->base.n_graph_replays += found != NULL;
    if (!found) {
        found = calloc(1, sizeof *found);
        THEN(runner, found ? cudaSuccess : cudaErrorMemoryAllocation);
        if (found)
            capture(runner, &found->graph, forward, context);
        if (!found || runner->error != cudaSuccess) {
            free(found);
            return;
        }
        *found = (recording){runner->recordings, bucket, forward, context, found->graph};
        runner->recordings = found;
    }
    THEN(runner, cudaGraphLaunch(found->graph, runner->queue.stream));
}

isb_status isb_cuda_run_step(isb_runner *base, const isb_step *step, isb_forward_fn forward,
                             void *context, isb_error *err)
{
    cuda_runner *runner = enter(base);
    wait_for(runner, runner->step_copied);
    isb_bucket bucket = isb_cuda_bucket_of(step, &runner->limits, &runner->queue);
    isb_written_step written =
        isb_cuda_step_write(runner->staged_step, step, bucket, &runner->limits, &runner->queue);
    bucket.shares = written.n_shared_keys > 0;
    runner->batch = isb_cuda_step_batch(runner->step, bucket);
    base->n_shared_keys += written.n_shared_keys;
    THEN(runner, cudaMemcpyAsync(runner->step, runner->staged_step, written.n_bytes,
                                 cudaMemcpyHostToDevice, runner->queue.stream));
    THEN(runner, cudaEventRecord(runner->step_copied, runner->queue.stream));
    if (step->has_sampled_tokens)
        THEN(runner, isb_launch_sampled_tokens(&runner->queue, runner->step, bucket.n_rows,
                                               runner->chosen));
    if (bucket.n_rows > ISB_MOST_RECORDED_ROWS || step->n_kept > 0)
        forward(context);
    else
        replay(runner, bucket, forward, context);
    return leave_and_report(runner, err);
}

isb_status isb_cuda_run_batch(isb_runner *base, const isb_batch *batch, isb_forward_fn forward,
                              void *context, isb_error *err)
{
    cuda_runner *runner = enter(base);
    cudaStream_t own_stream = runner->queue.stream;
    runner->queue.stream = batch->stream;
    int32_t *ends = runner->spans + batch->n_seqs;
    runner->batch = (isb_cuda_batch){
        .n_rows = batch->n_tokens,
        .n_seqs = batch->n_seqs,
        .starts = batch->cu_seqlens ? batch->cu_seqlens : runner->spans,
        .ends = batch->cu_seqlens ? batch->cu_seqlens + 1 : ends,
        .seq_idx = batch->seq_idx,
        .slots = batch->slots,
        .resumes = batch->resumes,
    };
    if (batch->seq_idx)
        THEN(runner, isb_launch_find_spans(&runner->queue, &runner->batch, runner->spans, ends));
    forward(context);
    runner->queue.stream = own_stream;
    return leave_and_report(runner, err);
}

void isb_cuda_embed(isb_runner *base, const isb_matrix *table, float *output)
{
    cuda_runner *runner = (cuda_runner *)base;
    THEN(runner, isb_launch_look_up(&runner->queue, runner->step, runner->batch.n_rows,
                                    isb_cuda_only_piece(table), false, output));
}

void isb_cuda_add_positions(isb_runner *base, const isb_matrix *table, float *output)
{
    cuda_runner *runner = (cuda_runner *)base;
    THEN(runner, isb_launch_look_up(&runner->queue, runner->step, runner->batch.n_rows,
                                    isb_cuda_only_piece(table), true, output));
}

void isb_cuda_map(isb_runner *base, const isb_mapping *mapping)
{
    cuda_runner *runner = enter(base);
    int32_t n_rows = mapping->n_rows ? mapping->n_rows : runner->batch.n_rows;
    THEN(runner, isb_launch_map(&runner->queue, n_rows, mapping));
    leave(runner);
}

void isb_cuda_arrange(isb_runner *base, const isb_arrangement *arrangement)
{
    cuda_runner *runner = (cuda_runner *)base;
    THEN(runner,
         isb_launch_arrange(&runner->queue, runner->step, runner->batch.n_rows, arrangement));
}

void isb_cuda_bias_experts(isb_runner *base, const isb_expert_biases *biases)
{
    cuda_runner *runner = (cuda_runner *)base;
    THEN(runner,
         isb_launch_bias_experts(&runner->queue, runner->step, runner->batch.n_rows, biases));
}

void isb_cuda_rotary(isb_runner *base, const isb_rotary *rotary)
{
    cuda_runner *runner = (cuda_runner *)base;
    THEN(runner, isb_launch_rotary(&runner->queue, runner->step, runner->batch.n_rows, rotary));
}

void isb_cuda_project(isb_runner *base, const isb_projection *projection)
{
    cuda_runner *runner = enter(base);
    isb_product product = {
        .input = projection->input,
        .n_rows = runner->batch.n_rows,
        .matrix = *projection->matrix,
        .bias = projection->bias,
        .epilogue = projection->epilogue,
        .output = projection->output,
        .input_stride = isb_input_stride(projection),
        .output_stride = isb_output_stride(projection),
    };
    const int32_t *picked_rows = NULL;
    if (projection->picked_rows) {
        if (runner->picked_rows_in_use)
            synchronize(runner);
        runner->picked_rows_in_use = true;
        product.n_rows = projection->n_picked;
        picked_rows = memcpy(runner->picked_rows, projection->picked_rows,
                             (size_t)product.n_rows * sizeof *picked_rows);
    }
    if (projection->norm.weight && !picked_rows && isb_relay_norms(&runner->queue, &product))
        product.norm = projection->norm;
    else if (projection->norm.weight)
        THEN(runner, isb_launch_norm(&runner->queue, projection->input, product.input_stride,
                                     picked_rows, product.n_rows, product.matrix.shape.n_inputs,
                                     projection->norm, runner->normed));
    else if (picked_rows)
        THEN(runner,
             isb_launch_pick(&runner->queue, projection->input, product.input_stride, picked_rows,
                             product.n_rows, product.matrix.shape.n_inputs, runner->normed));
    if ((projection->norm.weight || picked_rows) && !product.norm.weight) {
        product.input = runner->normed;
        product.input_stride = product.matrix.shape.n_inputs;
    }
    THEN(runner, isb_launch_product(&runner->queue, &product));
    leave(runner);
}

static isb_routes lay_out_routes(const cuda_runner *runner, const void *memory, int32_t n_matrices)
{
    int32_t *counts = (int32_t *)memory;
    int32_t *members = counts ? counts + (ptrdiff_t)n_matrices * ISB_COUNT_STRIDE : NULL;
    return (isb_routes){counts, members, runner->batch.n_rows};
}

void isb_cuda_route(isb_runner *base, const isb_routing *routing)
{
    cuda_runner *runner = (cuda_runner *)base;
    isb_routes routes =
        lay_out_routes(runner, routing->routes, isb_count_experts(&routing->router));
    THEN(runner,
         isb_launch_route(&runner->queue, runner->step, runner->batch.n_rows, routing, routes));
    runner->has_just_routed = true;
}

void isb_cuda_project_groups(isb_runner *base, const isb_grouped_projection *projection)
{
    cuda_runner *runner = (cuda_runner *)base;
    isb_grouped_product product = {
        *projection, *projection->first_matrix, runner->batch.n_rows,
        lay_out_routes(runner, projection->routes, projection->n_matrices),
        projection->routes && runner->has_just_routed};
    THEN(runner, isb_launch_groups(&runner->queue, &product));
    if (projection->routes)
        runner->has_just_routed = false;
}

void isb_cuda_join(isb_runner *base, const isb_join *join)
{
    cuda_runner *runner = (cuda_runner *)base;
    THEN(runner, isb_launch_join(&runner->queue, runner->step, runner->batch.n_rows, join));
}

void isb_cuda_end_pass(isb_runner *base, const isb_pass_end *end)
{
    cuda_runner *runner = (cuda_runner *)base;
    THEN(runner, isb_launch_end_pass(&runner->queue, runner->batch.n_rows, end));
}

static isb_attention_problem describe_attention(const cuda_runner *runner,
                                                const isb_attention *attention)
{
    int32_t view = isb_find_view(&runner->limits, (isb_view){attention->heads, attention->window});
    assert(view < runner->limits.n_views);
    isb_attention_problem problem =
        isb_step_attention(&runner->step->attention[view], attention, &runner->attention);
    problem.shares = runner->batch.shares;
    return problem;
}

void isb_cuda_attend(isb_runner *base, const isb_attention *attention)
{
    cuda_runner *runner = (cuda_runner *)base;
    isb_attention_problem problem = describe_attention(runner, attention);
    int32_t n_rows = runner->batch.n_rows;
    bool fuses = runner->batch.decodes && !runner->batch.shares && !attention->only_reads;
    if (fuses && runner->batch.holds_keys &&
        isb_has_decoding_kernel(&runner->queue, &problem.shape)) {
        THEN(runner, isb_launch_decoding_attention(&runner->queue, &problem, attention));
    } else if (fuses && isb_has_streaming_kernel(&runner->queue, &problem.shape)) {
        THEN(runner, isb_launch_streaming_attention(&runner->queue, &problem, attention));
    } else {
        if (!attention->only_reads)
            THEN(runner, isb_launch_append(&runner->queue, runner->step, n_rows, attention));
        THEN(runner, isb_launch_attention(&runner->queue, &problem));
    }
    if (attention->sinks)
        THEN(runner, isb_launch_sinks(&runner->queue, runner->step, n_rows, attention));
}

void isb_cuda_attend_latent(isb_runner *base, const isb_latent_attention *latent)
{
    cuda_runner *runner = (cuda_runner *)base;
    THEN(runner,
         isb_launch_append_latent(&runner->queue, runner->step, runner->batch.n_rows, latent));
    isb_attention_problem problem = describe_attention(runner, &latent->attention);
    THEN(runner, runner->batch.holds_keys && isb_has_latent_decoding_kernel(&runner->queue)
                     ? isb_launch_latent_decoding(&runner->queue, &problem)
                     : isb_launch_attention(&runner->queue, &problem));
}

void isb_cuda_convolve(isb_runner *base, const isb_conv *conv)
{
    cuda_runner *runner = (cuda_runner *)base;
    THEN(runner, isb_launch_conv(&runner->queue, &runner->batch, conv));
}

void isb_cuda_scan(isb_runner *base, const isb_scan *scan)
{
    cuda_runner *runner = (cuda_runner *)base;
    THEN(runner, isb_launch_scan(&runner->queue, &runner->batch, scan));
}

void isb_cuda_delta(isb_runner *base, const isb_delta *delta)
{
    cuda_runner *runner = (cuda_runner *)base;
    THEN(runner, isb_launch_delta(&runner->queue, &runner->batch, delta));
}

void isb_cuda_gated_norm(isb_runner *base, const isb_gated_norm *norm)
{
    cuda_runner *runner = (cuda_runner *)base;
    THEN(runner, isb_launch_gated_norm(&runner->queue, &runner->batch, norm));
}

void isb_cuda_convert(isb_runner *base, isb_rows to, isb_rows from, int32_t width)
{
    cuda_runner *runner = (cuda_runner *)base;
    THEN(runner, isb_launch_convert(&runner->queue, &runner->batch, to, from, width));
}

void isb_cuda_transfer_conv(isb_runner *base, const isb_conv *conv, const isb_dense_state *dense,
                            isb_direction direction)
{
    cuda_runner *runner = (cuda_runner *)base;
    THEN(runner, isb_launch_conv_transfer(&runner->queue, &runner->batch, conv, dense, direction));
}

void isb_cuda_transfer_scan(isb_runner *base, const isb_scan *scan, const isb_dense_state *dense,
                            isb_direction direction)
{
    cuda_runner *runner = (cuda_runner *)base;
    THEN(runner, isb_launch_scan_transfer(&runner->queue, &runner->batch, scan, dense, direction));
}

void isb_cuda_sample(isb_runner *base, const isb_sampling *sampling)
{
    cuda_runner *runner = enter(base);
    if (runner->sample_rows_in_use)
        synchronize(runner);
    runner->sample_rows_in_use = true;
    size_t n_rows = (size_t)sampling->n_rows;
    memcpy(runner->sample_rows, sampling->rows, n_rows * sizeof *sampling->rows);
    size_t n_words = (size_t)isb_mask_words(runner->limits.vocab_size);
    for (size_t row = 0; row < n_rows; row++)
        if (sampling->rows[row].mask)
            runner->sample_rows[row].mask =
                memcpy(runner->masks + row * n_words, sampling->rows[row].mask,
                       n_words * sizeof(uint32_t));
    if (sampling->n_adjustments > 0)
        memcpy(runner->adjustments, sampling->adjustments,
               (size_t)sampling->n_adjustments * sizeof *sampling->adjustments);
    isb_sampling pinned = {sampling->logits,    sampling->n_rows,        runner->sample_rows,
                           runner->adjustments, sampling->n_adjustments, runner->chosen,
                           runner->top};
    THEN(runner, isb_launch_sample(&runner->queue, &pinned, runner->limits.vocab_size,
                                   runner->saved_logits));
    THEN(runner, cudaEventRecord(runner->sampled, runner->queue.stream));
    leave(runner);
}

static void copy_outcomes(const cuda_runner *runner, const isb_sampling *sampling)
{
    size_t n_rows = (size_t)sampling->n_rows;
    memcpy(sampling->chosen, runner->chosen, n_rows * sizeof *sampling->chosen);
    for (size_t row = 0; row < n_rows; row++)
        if (sampling->rows[row].n_top > 0)
            memcpy(sampling->top + row * ISB_MAX_TOP_LOGPROBS,
                   runner->top + row * ISB_MAX_TOP_LOGPROBS,
                   (size_t)sampling->rows[row].n_top * sizeof *sampling->top);
}

isb_status isb_cuda_collect(isb_runner *base, const isb_sampling *sampling, isb_error *err)
{
    cuda_runner *runner = enter(base);
    /* After a failure the event may not have been recorded. */
    if (sampling && runner->error == cudaSuccess) {
        wait_for(runner, runner->sampled);
        runner->picked_rows_in_use = runner->sample_rows_in_use = false;
        copy_outcomes(runner, sampling);
    } else {
        synchronize(runner);
    }
    return leave_and_report(runner, err);
}

isb_status isb_cuda_download(isb_runner *base, void *to, const void *from, size_t n_bytes,
                             isb_error *err)
{
    cuda_runner *runner = enter(base);
    THEN(runner, cudaMemcpyAsync(to, from, n_bytes, cudaMemcpyDeviceToHost, runner->queue.stream));
    synchronize(runner);
    return leave_and_report(runner, err);
}
