/* The public engine: takes requests, runs steps and hands out results. */
#include "base/memory.h"
#include "engine/footprint.h"
#include "engine/readout.h"
#include "engine/request.h"
#include "engine/sizing.h"

#include <stdlib.h>

struct isb_engine {
    const isb_model *model;
    isb_engine_options options;
    isb_engine_stats stats;
    isb_forward forward;
    isb_jobs jobs;
    isb_footprint footprint;
    isb_readout readout;
    uint64_t last_id;
    uint64_t n_changes, n_sleeps; /* the model's, as last seen and when the engine was created */

    /* The step being run. */
    isb_piece *pieces;
    int32_t *tokens;
    int32_t *cu_seqlens;
    int32_t *start_positions;
    const int32_t **page_tables;
    int32_t *slots;

    /* Sequences that left the scheduler since the last step, for the next one to report. */
    struct isb_job_queue leaving;
    /* What the last step reports. It owns the finished sequences in it. */
    isb_sequence *news;
    isb_sequence **news_end;
    const isb_sequence *unread;
};

static isb_status fill_engine(isb_engine *engine, isb_error *err)
{
    const isb_device *device = engine->model->device;
    isb_engine_options *options = &engine->options;
    ISB_TRY(isb_size_steps(options, device, err));
    isb_runner_limits limits = {
        .threads = options->threads,
        .max_rows = ISB_ROUND_UP(options->max_step_tokens, options->pad_to),
        .max_seqs = options->max_batch,
    };
    ISB_TRY(isb_forward_init(&engine->forward, engine->model, limits, err));
    ISB_TRY(isb_readout_init(&engine->readout, &engine->forward, err));

    isb_cache_size cache = isb_size_cache(options, engine->model);
    ISB_TRY(isb_forward_allocate_cache(&engine->forward, cache.n_pages, err));
    ISB_TRY(isb_forward_allocate_slots(&engine->forward, cache.n_slots, err));
    ISB_TRY(isb_slots_init(&engine->jobs.slots, cache.n_slots, cache.max_snapshots, err));
    ISB_TRY(isb_pages_init(&engine->jobs.pool, cache.n_pages, device->page_tokens,
                           cache.max_idle_pages, err));
    if (device->commits_lazily && options->cache_tokens == 0)
        isb_footprint_init(&engine->footprint, &engine->forward, &engine->jobs);
    engine->stats = (isb_engine_stats){
        .threads = engine->forward.runner->threads,
        .max_batch = options->max_batch,
        .max_step_tokens = options->max_step_tokens,
        .page_tokens = device->page_tokens,
        .cache_tokens = (int64_t)cache.n_pages * device->page_tokens,
        .state_slots = cache.n_slots,
    };

    size_t n_seqs = (size_t)options->max_batch;
    engine->pieces = calloc(n_seqs, sizeof *engine->pieces);
    engine->tokens = calloc((size_t)options->max_step_tokens, sizeof *engine->tokens);
    engine->cu_seqlens = calloc(n_seqs + 1, sizeof *engine->cu_seqlens);
    engine->start_positions = calloc(n_seqs, sizeof *engine->start_positions);
    engine->page_tables = calloc(n_seqs, sizeof *engine->page_tables);
    engine->slots = calloc(n_seqs, sizeof *engine->slots);
    bool complete = engine->slots && engine->pieces && engine->tokens && engine->cu_seqlens &&
                    engine->start_positions && engine->page_tables;
    return complete ? ISB_OK : isb_fail_memory(err);
}

isb_status isb_engine_create(const isb_model *model, const isb_engine_options *options,
                             isb_engine **out, isb_error *err)
{
    *out = NULL;
    ISB_TRY(isb_model_check_awake(model, err));
    isb_engine_options chosen = {0};
    ISB_TRY(isb_read_sized(&chosen, sizeof chosen, options, "isb_engine_options", err));
    isb_engine *engine = calloc(1, sizeof *engine);
    if (!engine)
        return isb_fail_memory(err);
    engine->model = model;
    engine->n_changes = model->n_changes;
    engine->n_sleeps = model->n_sleeps;
    engine->options = chosen;
    TAILQ_INIT(&engine->leaving);
    TAILQ_INIT(&engine->jobs.groups);

    isb_status status = fill_engine(engine, err);
    if (status == ISB_OK)
        *out = engine;
    else
        isb_engine_destroy(engine);
    return status;
}

static void drop_news(isb_engine *engine)
{
    while (engine->news) {
        isb_sequence *sequence = engine->news;
        engine->news = sequence->next_news;
        if (sequence->result.finish != ISB_UNFINISHED)
            isb_sequence_destroy(sequence);
    }
    engine->news_end = &engine->news;
}

static void destroy_queue(struct isb_job_queue *queue)
{
    for (isb_job *job = TAILQ_FIRST(queue), *next = NULL; job; job = next) {
        next = TAILQ_NEXT(job, link);
        isb_sequence_destroy((isb_sequence *)job);
    }
}

static void make_leave(isb_engine *engine, isb_job *job, isb_finish finish)
{
    isb_jobs_remove(&engine->jobs, job);
    ((isb_sequence *)job)->leaves_as = finish;
    TAILQ_INSERT_TAIL(&engine->leaving, job, link);
}

void isb_engine_destroy(isb_engine *engine)
{
    if (!engine)
        return;
    drop_news(engine);
    for (isb_job *job; (job = isb_jobs_first(&engine->jobs));)
        make_leave(engine, job, ISB_CANCELLED);
    destroy_queue(&engine->leaving);
    isb_pages_release(&engine->jobs.pool);
    isb_slots_release(&engine->jobs.slots);
    free(engine->slots);
    isb_readout_release(&engine->readout);
    isb_forward_release(&engine->forward);
    free(engine->pieces);
    free(engine->tokens);
    free(engine->cu_seqlens);
    free(engine->start_positions);
    free((void *)engine->page_tables);
    free(engine);
}

/* Drops all that was computed with earlier weights. */
static void follow_model(isb_engine *engine)
{
    if (engine->n_changes == engine->model->n_changes)
        return;
    engine->n_changes = engine->model->n_changes;
    for (isb_job *job; (job = isb_jobs_first(&engine->jobs));) {
        isb_error_set(&((isb_sequence *)job)->error, ISB_INVALID,
                      "the weights changed or slept before the request had ended");
        make_leave(engine, job, ISB_FAILED);
    }
    isb_pages_forget_all(&engine->jobs.pool);
}

isb_status isb_engine_submit(isb_engine *engine, const isb_request *request, uint64_t *id,
                             isb_error *err)
{
    if (id)
        *id = 0;
    if (engine->n_sleeps != engine->model->n_sleeps)
        return isb_fail(err, ISB_INVALID, "the model has slept since this engine was created");
    follow_model(engine);
    isb_request whole = engine->model->generation.defaults;
    ISB_TRY(isb_read_sized(&whole, sizeof whole, request, "isb_request", err));
    ISB_TRY(isb_request_check(&whole, engine->model, engine->stats.cache_tokens, err));
    if (whole.cache_salt.n_bytes && !whole.cache_salt.text)
        return isb_fail(err, ISB_INVALID, "cache_salt is NULL but counted");
    isb_sequence *sequence = NULL;
    ISB_TRY(isb_sequence_create(&whole, engine->model, &engine->jobs.pool, &sequence, err));

    sequence->result.id = sequence->job.id = engine->last_id + 1;
    if (sequence->job.first_logit >= sequence->job.n_tokens) {
        sequence->leaves_as = ISB_LENGTH;
        TAILQ_INSERT_TAIL(&engine->leaving, &sequence->job, link);
    } else if (!isb_jobs_add(&engine->jobs, &sequence->job, whole.group, whole.cache_salt)) {
        isb_sequence_destroy(sequence);
        return isb_fail_memory(err);
    }
    engine->last_id++;
    if (id)
        *id = engine->last_id;
    return ISB_OK;
}

bool isb_engine_cancel(isb_engine *engine, uint64_t id)
{
    isb_job *job = isb_jobs_find(&engine->jobs, id);
    if (!job)
        return false;
    make_leave(engine, job, ISB_CANCELLED);
    return true;
}

bool isb_engine_busy(const isb_engine *engine)
{
    return engine->jobs.n_jobs > 0 || !TAILQ_EMPTY(&engine->leaving);
}

static void report(isb_engine *engine, isb_sequence *sequence)
{
    sequence->result.n_cached_tokens = (size_t)sequence->job.n_cached;
    sequence->next_news = NULL;
    *engine->news_end = sequence;
    engine->news_end = &sequence->next_news;
}

static isb_step pack_step(isb_engine *engine, int32_t n_pieces)
{
    int32_t n_tokens = 0;
    int32_t n_decoding = 0;
    for (int32_t i = 0; i < n_pieces; i++) {
        const isb_piece *piece = &engine->pieces[i];
        memcpy(engine->tokens + n_tokens, piece->job->tokens + piece->start,
               (size_t)piece->n_tokens * sizeof *engine->tokens);
        n_tokens += piece->n_tokens;
        engine->cu_seqlens[i + 1] = n_tokens;
        engine->start_positions[i] = piece->start;
        engine->page_tables[i] = piece->job->pages;
        engine->slots[i] = piece->job->slot;
        n_decoding += (size_t)piece->start >= ((isb_sequence *)piece->job)->result.n_prompt_tokens;
    }
    int32_t n_rows = ISB_ROUND_UP(n_tokens, engine->options.pad_to);
    engine->stats.n_steps++;
    engine->stats.n_padding_tokens += (uint64_t)(n_rows - n_tokens);
    engine->stats.n_mixed_steps += n_decoding > 0 && n_decoding < n_pieces;
    return (isb_step){
        .n_rows = n_rows,
        .n_seqs = n_pieces,
        .tokens = engine->tokens,
        .cu_seqlens = engine->cu_seqlens,
        .start_positions = engine->start_positions,
        .page_tables = engine->page_tables,
        .slots = engine->stats.state_slots > 0 ? engine->slots : NULL,
    };
}

static isb_status run_pieces(isb_engine *engine, int32_t n_pieces, isb_error *err)
{
    isb_step step = pack_step(engine, n_pieces);
    const isb_piece *end = engine->pieces + n_pieces;
    for (const isb_piece *piece = engine->pieces; piece < end; piece++)
        if (piece->restore_from != ISB_NO_SLOT)
            isb_forward_copy_slot(&engine->forward, piece->job->slot, piece->restore_from);
    if (engine->options.poison)
        isb_forward_poison(&engine->forward, &step);
    ISB_TRY(isb_forward_step(&engine->forward, &step, err));
    for (const isb_piece *piece = engine->pieces; piece < end; piece++)
        if (piece->save_to != ISB_NO_SLOT)
            isb_forward_copy_slot(&engine->forward, piece->save_to, piece->job->slot);
    ISB_TRY(isb_readout_step(&engine->readout, engine->pieces, n_pieces, err));

    for (const isb_piece *piece = engine->pieces; piece < end; piece++) {
        isb_sequence *sequence = (isb_sequence *)piece->job;
        bool sampled = sequence->has_new_token;
        bool finished = sequence->result.finish != ISB_UNFINISHED;
        engine->stats.n_generated_tokens += sampled;
        sequence->has_new_token = false;
        if (finished)
            isb_jobs_remove(&engine->jobs, piece->job);
        if (finished || (sampled && !sequence->final_only))
            report(engine, sequence);
    }
    return ISB_OK;
}

static void fail_first(isb_engine *engine, const isb_error *cause)
{
    isb_sequence *sequence = (isb_sequence *)isb_jobs_first(&engine->jobs);
    isb_jobs_remove(&engine->jobs, &sequence->job);
    if (sequence->result.finish == ISB_UNFINISHED)
        isb_sequence_fail(sequence, cause);
    report(engine, sequence);
}

isb_status isb_engine_step(isb_engine *engine, isb_error *err)
{
    drop_news(engine);
    follow_model(engine);
    for (isb_job *job = TAILQ_FIRST(&engine->leaving); job; job = TAILQ_NEXT(job, link)) {
        isb_sequence *sequence = (isb_sequence *)job;
        isb_sequence_finish(sequence, sequence->leaves_as);
        report(engine, sequence);
    }
    TAILQ_INIT(&engine->leaving);

    isb_error cause;
    isb_footprint_limit(&engine->footprint);
    int32_t n_pieces = isb_plan_step(&engine->jobs, !engine->options.no_prefix_cache,
                                     &engine->stats, engine->pieces);
    if (n_pieces == 0 && engine->jobs.n_jobs > 0) {
        isb_error_set(&cause, ISB_NO_MEMORY, "too little memory is free to cache %d tokens",
                      isb_jobs_first(&engine->jobs)->n_tokens);
        fail_first(engine, &cause);
    }
    isb_status status = n_pieces > 0 ? run_pieces(engine, n_pieces, &cause) : ISB_OK;
    if (status != ISB_OK) {
        while (engine->jobs.n_jobs > 0)
            fail_first(engine, &cause);
        /* The step's pages were remembered before they were written. Snapshots are found only
         * through pages. */
        isb_pages_forget_all(&engine->jobs.pool);
        isb_error_set(err, status, "%s", cause.message);
    }
    isb_footprint_trim(&engine->footprint);
    engine->unread = engine->news;
    return status;
}

const isb_result *isb_engine_next_result(isb_engine *engine)
{
    const isb_sequence *sequence = engine->unread;
    if (!sequence)
        return NULL;
    engine->unread = sequence->next_news;
    return &sequence->result;
}

const isb_engine_stats *isb_engine_describe(isb_engine *engine)
{
    const isb_page_pool *pool = &engine->jobs.pool;
    engine->stats.n_running = (uint64_t)ISB_MIN(engine->jobs.n_running, engine->stats.max_batch);
    engine->stats.n_waiting = engine->jobs.n_jobs - engine->stats.n_running;
    engine->stats.n_preemptions = engine->jobs.n_preemptions;
    engine->stats.cache_tokens_held =
        (uint64_t)(pool->n_held + pool->n_idle) * (uint64_t)pool->page_tokens;
    engine->stats.n_graph_replays = engine->forward.runner->n_graph_replays;
    return &engine->stats;
}
