/* The public engine: takes requests, runs steps and hands out results. */
#include "base/memory.h"
#include "engine/drafts/speculation.h"
#include "engine/flight.h"
#include "engine/footprint.h"
#include "engine/request.h"
#include "engine/sizing.h"
#include "model/model.h"

#include <stdlib.h>

struct isb_engine {
    const isb_model *model;
    isb_engine_options options;
    isb_engine_stats stats;
    isb_forward *forward;
    isb_jobs jobs;
    isb_footprint footprint;
    /* The step that is run next, and the one after it. Between steps, the first has pieces only if
     * it has been launched, and the second has none. */
    isb_flight flights[2], *flight, *next;
    size_t n_scoring; /* sequences with scores_prompt that have not been reported as finished */
    isb_speculation speculation;
    uint64_t last_id;
    uint64_t n_changes, n_sleeps; /* the model's, as last seen and when the engine was created */

    /* Sequences that left the scheduler since the last step, for the next one to report. */
    struct isb_job_queue leaving;
    /* What the last step reports. It owns the finished sequences in it. */
    isb_sequence *news;
    isb_sequence **news_end;
    const isb_sequence *unread;
};

static isb_status fill_engine(isb_engine *engine, isb_error *err)
{
    const isb_model *model = engine->model;
    isb_engine_options *options = &engine->options;
    ISB_TRY(isb_size_steps(options, isb_forward_defaults(model), err));
    ISB_TRY(isb_forward_create(model, options->threads,
                               ISB_ROUND_UP(options->max_step_tokens, options->pad_to),
                               options->max_batch, &engine->forward, err));
    isb_forward_info limits = isb_forward_describe(engine->forward);
    ISB_TRY(isb_speculation_init(&engine->speculation, model, options, engine->forward,
                                 &engine->jobs, &engine->stats, err));

    const struct isb_cache *cache = NULL;
    isb_cache_size size = isb_size_cache(options, &model->info, engine->forward);
    ISB_TRY(isb_forward_create_cache(engine->forward, size.n_pages, size.n_window_pages,
                                     size.n_slots, &cache, err));
    ISB_TRY(isb_slots_init(&engine->jobs.slots, size.n_slots, size.max_snapshots, err));
    ISB_TRY(isb_pages_init(&engine->jobs.pool, size.n_pages, limits.page_tokens,
                           size.max_idle_pages, err));
    ISB_TRY(isb_windows_init(&engine->jobs.windows, model->info.window_tokens, size.n_window_pages,
                             limits.page_tokens, size.max_idle_window_pages, err));
    if (limits.commits_lazily && options->cache_tokens == 0)
        isb_footprint_init(&engine->footprint, engine->forward, cache, &engine->jobs,
                           model->info.context_tokens);
    engine->stats = (isb_engine_stats){
        .threads = limits.threads,
        .max_batch = options->max_batch,
        .max_step_tokens = options->max_step_tokens,
        .page_tokens = limits.page_tokens,
        .cache_tokens = (int64_t)size.n_pages * limits.page_tokens,
        .state_slots = size.n_slots,
    };
    for (size_t i = 0; i < (limits.runs_ahead ? 2 : 1); i++)
        ISB_TRY(isb_flight_init(&engine->flights[i], engine->forward, cache, &engine->jobs.pool,
                                options, model->info.vocab_size, err));
    return ISB_OK;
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
    engine->flight = &engine->flights[0];
    engine->next = &engine->flights[1];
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
    isb_flight_drop(engine->flight, job);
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
    isb_speculation_release(&engine->speculation);
    isb_pages_release(&engine->jobs.pool);
    isb_windows_release(&engine->jobs.windows);
    isb_slots_release(&engine->jobs.slots);
    for (size_t i = 0; i < ISB_COUNT(engine->flights); i++)
        isb_flight_release(&engine->flights[i]);
    isb_forward_destroy(engine->forward);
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
    isb_jobs_forget_prefixes(&engine->jobs);
}

isb_status isb_engine_submit(isb_engine *engine, const isb_request *request, uint64_t *id,
                             isb_error *err)
{
    if (id)
        *id = 0;
    if (engine->n_sleeps != engine->model->n_sleeps)
        return isb_fail(err, ISB_INVALID, "the model has slept since this engine was created");
    ISB_TRY(isb_model_check_whole(engine->model, err));
    follow_model(engine);
    isb_request whole = engine->model->generation.defaults;
    ISB_TRY(isb_read_sized(&whole, sizeof whole, request, "isb_request", err));
    ISB_TRY(isb_request_check(&whole, engine->model, engine->stats.cache_tokens, err));
    isb_sequence *sequence = NULL;
    ISB_TRY(isb_sequence_create(&whole, engine->model, &engine->jobs.pool, &sequence, err));

    sequence->result.id = sequence->job.id = engine->last_id + 1;
    if (sequence->job.first_logit >= sequence->job.n_tokens) {
        sequence->leaves_as = ISB_LENGTH;
        TAILQ_INSERT_TAIL(&engine->leaving, &sequence->job, link);
    } else if (isb_jobs_add(&engine->jobs, &sequence->job, whole.group, whole.cache_salt)) {
        isb_speculation_admit(&engine->speculation, sequence);
    } else {
        isb_sequence_destroy(sequence);
        return isb_fail_memory(err);
    }
    engine->n_scoring += sequence->scores_prompt;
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

bool isb_engine_reset_prefix_cache(isb_engine *engine)
{
    if (engine->jobs.n_jobs > 0)
        return false;
    isb_jobs_forget_prefixes(&engine->jobs);
    return true;
}

bool isb_engine_busy(const isb_engine *engine)
{
    return engine->jobs.n_jobs > 0 || !TAILQ_EMPTY(&engine->leaving);
}

static void report(isb_engine *engine, isb_sequence *sequence)
{
    sequence->result.n_cached_tokens = (size_t)sequence->job.n_cached;
    engine->n_scoring -= sequence->scores_prompt && sequence->result.finish != ISB_UNFINISHED;
    sequence->next_news = NULL;
    *engine->news_end = sequence;
    engine->news_end = &sequence->next_news;
}

static void fail_first(isb_engine *engine, const isb_error *cause)
{
    isb_sequence *sequence = (isb_sequence *)isb_jobs_first(&engine->jobs);
    isb_jobs_remove(&engine->jobs, &sequence->job);
    if (sequence->result.finish == ISB_UNFINISHED)
        isb_sequence_fail(sequence, cause);
    report(engine, sequence);
}

static void report_leavers(isb_engine *engine)
{
    for (isb_job *job = TAILQ_FIRST(&engine->leaving); job; job = TAILQ_NEXT(job, link)) {
        isb_sequence *sequence = (isb_sequence *)job;
        isb_sequence_finish(sequence, sequence->leaves_as);
        report(engine, sequence);
    }
    TAILQ_INIT(&engine->leaving);
}

/* Gives whether there is anything to run. */
static bool plan(isb_engine *engine, isb_flight *flight, bool is_ahead)
{
    isb_footprint_limit(&engine->footprint);
    flight->is_ahead = is_ahead;
    flight->n_pieces = isb_plan_step(&engine->jobs, !engine->options.no_prefix_cache,
                                     &engine->stats, flight->pieces);
    if (flight->n_pieces == 0 && engine->jobs.n_jobs > 0 && !is_ahead) {
        isb_error cause;
        isb_error_set(&cause, ISB_NO_MEMORY, "too little memory is free to cache %d tokens",
                      isb_jobs_first(&engine->jobs)->n_tokens);
        fail_first(engine, &cause);
    }
    return flight->n_pieces > 0;
}

/* Launches the next step while the last one's tokens are still being drawn, on the guess that none
 * of them is a stop. Its own sampling is described only once they are known, so penalties and rules
 * need nothing special.
 *
 * A job may leave a step that runs ahead. One that scores may not: others may count on its scores,
 * and the device may be writing to its caller's memory. */
static isb_status run_ahead(isb_engine *engine, isb_error *err)
{
    if (!isb_forward_describe(engine->forward).runs_ahead || engine->n_scoring > 0 ||
        engine->speculation.wants_next || !isb_flight_is_sampled_at_once(engine->flight))
        return ISB_OK;
    isb_flight_await_tokens(engine->flight);
    isb_status status =
        plan(engine, engine->next, true) ? isb_flight_launch(engine->next, err) : ISB_OK;
    isb_flight_stop_awaiting(engine->flight);
    return status;
}

static void commit(isb_engine *engine, isb_flight *flight)
{
    isb_flight_commit(flight);
    isb_speculation_settle(&engine->speculation, flight);
    int32_t n_decoding = 0;
    for (const isb_piece *piece = flight->pieces; piece < flight->pieces + flight->n_pieces;
         piece++) {
        isb_sequence *sequence = (isb_sequence *)piece->job;
        bool sampled = sequence->n_new_tokens > 0;
        bool finished = sequence->result.finish != ISB_UNFINISHED;
        n_decoding += (size_t)piece->start >= sequence->result.n_prompt_tokens;
        engine->stats.n_generated_tokens += (uint64_t)sequence->n_new_tokens;
        sequence->n_new_tokens = 0;
        if (finished) {
            isb_flight_drop(engine->next, piece->job);
            isb_jobs_remove(&engine->jobs, piece->job);
        }
        if (finished || (sampled && !sequence->final_only))
            report(engine, sequence);
    }
    const isb_step *step = &flight->step;
    engine->stats.n_steps++;
    engine->stats.n_overlapped_steps += flight->is_ahead;
    engine->stats.n_padding_tokens += (uint64_t)(step->n_rows - step->cu_seqlens[step->n_seqs]);
    engine->stats.n_mixed_steps += n_decoding > 0 && n_decoding < flight->n_pieces;
}

static isb_status run_step(isb_engine *engine, isb_error *err)
{
    isb_flight *flight = engine->flight;
    if (flight->n_pieces > 0) {
        isb_speculation_review(&engine->speculation, flight);
    } else if (plan(engine, flight, false)) {
        ISB_TRY(isb_speculation_draft(&engine->speculation, flight, err));
        ISB_TRY(isb_flight_launch(flight, err));
    } else {
        return ISB_OK;
    }
    ISB_TRY(isb_flight_sample(flight, err));
    ISB_TRY(run_ahead(engine, err));
    ISB_TRY(isb_flight_collect(flight, err));
    commit(engine, flight);
    flight->n_pieces = 0;
    if (engine->next->n_pieces == 0)
        return ISB_OK;
    engine->flight = engine->next;
    engine->next = flight;
    for (int32_t i = 0; !engine->options.no_prefix_cache && i < engine->flight->n_pieces; i++)
        isb_remember_pages(&engine->jobs, engine->flight->pieces[i].job);
    return ISB_OK;
}

isb_status isb_engine_step(isb_engine *engine, isb_error *err)
{
    drop_news(engine);
    follow_model(engine);
    report_leavers(engine);
    isb_error cause;
    isb_status status = run_step(engine, &cause);
    if (status != ISB_OK) {
        isb_speculation_abandon(&engine->speculation, engine->flight);
        engine->flight->n_pieces = engine->next->n_pieces = 0;
        while (engine->jobs.n_jobs > 0)
            fail_first(engine, &cause);
        /* The step's pages were remembered before they were written. Snapshots are found only
         * through pages. */
        isb_jobs_forget_prefixes(&engine->jobs);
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
    pool = &engine->jobs.windows.pool;
    engine->stats.window_tokens_held =
        (uint64_t)(pool->n_held + pool->n_idle) * (uint64_t)pool->page_tokens;
    engine->stats.n_graph_replays = isb_forward_describe(engine->forward).n_graph_replays;
    engine->stats.n_shared_keys = isb_forward_describe(engine->forward).n_shared_keys;
    return &engine->stats;
}
