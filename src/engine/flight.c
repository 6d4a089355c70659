#include "engine/flight.h"

#include "base/memory.h"
#include "model/cache.h"

#include <stdlib.h>
#include <xxhash.h>

/* Remembers a failure, so that many allocations need one check. */
static void *allocate(bool *failed, size_t n_items, size_t item_bytes)
{
    void *items = calloc(n_items, item_bytes);
    *failed |= !items;
    return items;
}

isb_status isb_flight_init(isb_flight *flight, isb_forward *forward, const isb_cache *cache,
                           const isb_page_pool *pool, const isb_engine_options *options,
                           int32_t vocab_size, isb_error *err)
{
    isb_forward_info limits = isb_forward_describe(forward);
    size_t n_seqs = (size_t)options->max_batch;
    size_t n_rows = (size_t)limits.max_logit_rows;
    bool failed = false;
    *flight = (isb_flight){forward, cache, pool, options, vocab_size, .n_pieces = 0};
    flight->pieces = allocate(&failed, n_seqs, sizeof(isb_piece));
    flight->tokens = allocate(&failed, (size_t)options->max_step_tokens, sizeof(int32_t));
    flight->cu_seqlens = allocate(&failed, n_seqs + 1, sizeof(int32_t));
    flight->start_positions = allocate(&failed, n_seqs, sizeof(int32_t));
    flight->slots = allocate(&failed, n_seqs, sizeof(int32_t));
    flight->kept = allocate(&failed, n_seqs, sizeof(isb_kept_rows));
    flight->page_tables = allocate(&failed, n_seqs, sizeof(int32_t *));
    flight->window_tables = allocate(&failed, n_seqs, sizeof(int32_t *));
    flight->sample_rows = allocate(&failed, n_rows, sizeof(isb_sample_row));
    flight->adjustments = allocate(&failed, (size_t)limits.max_adjustments, sizeof(isb_adjustment));
    flight->masks =
        allocate(&failed, n_rows * (size_t)isb_mask_words(vocab_size), sizeof(uint32_t));
    flight->maskers = isb_maskers_create(options->max_batch);
    flight->owners = allocate(&failed, n_rows, sizeof(isb_row_owner));
    flight->step_rows = allocate(&failed, n_rows, sizeof(int32_t));
    flight->host_logits = allocate(&failed, (size_t)vocab_size, sizeof(float));
    flight->step = (isb_step){
        .tokens = flight->tokens,
        .cu_seqlens = flight->cu_seqlens,
        .start_positions = flight->start_positions,
        .page_tables = flight->page_tables,
        .window_tables = cache->pools[ISB_WINDOW_PAGES].n_pages > 0 ? flight->window_tables : NULL,
        .slots = cache->n_slots > 0 ? flight->slots : NULL,
        .kept = flight->kept,
    };
    flight->sampling =
        (isb_sampling){.rows = flight->sample_rows, .adjustments = flight->adjustments};
    flight->sampling.chosen = allocate(&failed, n_rows, sizeof(isb_token_value));
    flight->sampling.top =
        allocate(&failed, n_rows * ISB_MAX_TOP_LOGPROBS, sizeof(isb_token_value));
    return failed || !flight->maskers ? isb_fail_memory(err) : ISB_OK;
}

void isb_flight_release(isb_flight *flight)
{
    void *owned[] = {flight->pieces,
                     flight->tokens,
                     flight->cu_seqlens,
                     flight->start_positions,
                     flight->slots,
                     (void *)flight->page_tables,
                     flight->sample_rows,
                     flight->adjustments,
                     flight->owners,
                     flight->step_rows,
                     flight->host_logits,
                     flight->sampling.chosen,
                     flight->sampling.top,
                     flight->kept,
                     (void *)flight->window_tables,
                     flight->masks};
    isb_maskers_destroy(flight->maskers);
    for (size_t i = 0; i < ISB_COUNT(owned); i++)
        free(owned[i]);
}

/* Pieces that follow each other in their records too become one run, and so one copy. */
static void keep_piece(isb_flight *flight, const isb_piece *piece, int32_t first_row)
{
    const isb_sequence *sequence = (const isb_sequence *)piece->job;
    if (!sequence->records)
        return;
    isb_kept_rows kept = {sequence->records, sequence->first_record_row + (size_t)piece->start,
                          first_row, piece->n_tokens};
    isb_kept_rows *last = flight->step.n_kept ? &flight->kept[flight->step.n_kept - 1] : NULL;
    if (last && last->records == kept.records && last->first_row + last->n_rows == first_row &&
        last->first_record_row + (size_t)last->n_rows == kept.first_record_row)
        last->n_rows += kept.n_rows;
    else
        flight->kept[flight->step.n_kept++] = kept;
}

static void pack_step(isb_flight *flight)
{
    int32_t n_tokens = 0;
    flight->step.n_kept = 0;
    flight->step.has_sampled_tokens = false;
    for (int32_t i = 0; i < flight->n_pieces; i++) {
        isb_piece *piece = &flight->pieces[i];
        piece->first_row = n_tokens;
        int32_t n_rows = piece->n_tokens + piece->n_drafts;
        memcpy(flight->tokens + n_tokens, piece->job->tokens + piece->start,
               (size_t)n_rows * sizeof *flight->tokens);
        keep_piece(flight, piece, n_tokens);
        n_tokens += n_rows;
        if (piece->job->awaited_token && piece->start + n_rows == piece->job->n_tokens) {
            flight->tokens[n_tokens - 1] = piece->job->awaited_token;
            flight->step.has_sampled_tokens = true;
        }
        flight->cu_seqlens[i + 1] = n_tokens;
        flight->start_positions[i] = piece->start;
        flight->page_tables[i] = piece->job->pages;
        flight->window_tables[i] = piece->job->window.pages;
        flight->slots[i] = piece->job->slot;
    }
    flight->step.n_seqs = flight->n_pieces;
    flight->step.n_rows = ISB_ROUND_UP(n_tokens, flight->options->pad_to);
}

static isb_sequence *sequence_of(const isb_row_owner *owner)
{
    return (isb_sequence *)owner->piece->job;
}

/* How many drafts the row counts on. */
static int32_t depth_of(const isb_row_owner *owner)
{
    return owner->position + 1 - owner->piece->start - owner->piece->n_tokens;
}

static bool is_void(const isb_row_owner *owner)
{
    return depth_of(owner) > owner->piece->n_standing;
}

static isb_status read_logits(isb_flight *flight, int32_t row, isb_error *err)
{
    isb_row_owner *owner = &flight->owners[row];
    const isb_sequence *sequence = sequence_of(owner);
    size_t vocab_size = (size_t)flight->vocab_size;
    float *kept = sequence->prompt_logits;
    if (is_void(owner) || (!sequence->digests && !kept))
        return ISB_OK;
    float *logits = kept ? kept + (size_t)owner->position * vocab_size : flight->host_logits;
    ISB_TRY(isb_forward_read_logits(flight->forward, row, logits, err));
    if (sequence->digests)
        owner->digest = XXH3_64bits(logits, vocab_size * sizeof(float));
    return ISB_OK;
}

/* False if the row must wait for the next run. */
static bool add_to_run(isb_flight *flight, const isb_row_owner *owner)
{
    isb_sampling *sampling = &flight->sampling;
    isb_sequence *sequence = sequence_of(owner);
    if (is_void(owner)) {
        flight->sample_rows[sampling->n_rows++] = (isb_sample_row){.forced_token = 0, .top_p = 1};
        return true;
    }
    if (!isb_sequence_can_sample(sequence, owner->position))
        return false;
    isb_sample_row row = isb_sequence_sample_row(sequence, owner->position);
    if (sampling->n_adjustments + row.n_adjustments >
        isb_forward_describe(flight->forward).max_adjustments)
        return false;
    size_t n_words = (size_t)isb_mask_words(flight->vocab_size);
    if (row.mask)
        row.mask = memcpy(flight->masks + (size_t)sampling->n_rows * n_words, row.mask,
                          n_words * sizeof *row.mask);
    row.first_adjustment = sampling->n_adjustments;
    if (row.n_adjustments > 0)
        row.n_adjustments = isb_sequence_adjust(sequence, owner->position,
                                                flight->adjustments + row.first_adjustment);
    sampling->n_adjustments += row.n_adjustments;
    flight->sample_rows[sampling->n_rows++] = row;
    return true;
}

static isb_status launch_run(isb_flight *flight, isb_error *err)
{
    while (flight->first_row < flight->n_rows && is_void(&flight->owners[flight->first_row]))
        flight->first_row++;
    for (int32_t row = flight->first_row;
         row < flight->n_rows && add_to_run(flight, &flight->owners[row]); row++)
        ISB_TRY(read_logits(flight, row, err));
    if (flight->sampling.n_rows > 0)
        isb_forward_sample(flight->forward, flight->first_row, &flight->sampling);
    return ISB_OK;
}

static isb_status launch_batch(isb_flight *flight, isb_error *err)
{
    isb_forward_logits(flight->forward, flight->step_rows, flight->n_rows);
    return launch_run(flight, err);
}

static isb_status add_row(isb_flight *flight, int32_t seq, int32_t index, isb_error *err)
{
    if (flight->n_rows == isb_forward_describe(flight->forward).max_logit_rows) {
        ISB_TRY(launch_batch(flight, err));
        ISB_TRY(isb_flight_collect(flight, err));
        isb_flight_commit(flight);
        flight->n_rows = flight->first_row = 0;
        flight->is_first_batch = false;
    }
    isb_piece *piece = &flight->pieces[seq];
    flight->owners[flight->n_rows] = (isb_row_owner){piece, piece->start + index, 0};
    flight->step_rows[flight->n_rows++] = piece->first_row + index;
    return ISB_OK;
}

/* Drafts come last, by their depth, so that those that must wait take as few runs as they can. */
static isb_status add_rows(isb_flight *flight, isb_error *err)
{
    int32_t most_drafts = 0;
    for (int32_t seq = 0; seq < flight->n_pieces; seq++) {
        const isb_piece *piece = &flight->pieces[seq];
        for (int32_t i = ISB_MAX(piece->job->first_logit - piece->start, 0); i < piece->n_tokens;
             i++)
            ISB_TRY(add_row(flight, seq, i, err));
        most_drafts = ISB_MAX(most_drafts, piece->n_drafts);
    }
    for (int32_t i = 0; i < most_drafts; i++)
        for (int32_t seq = 0; seq < flight->n_pieces; seq++)
            if (i < flight->pieces[seq].n_standing)
                ISB_TRY(add_row(flight, seq, flight->pieces[seq].n_tokens + i, err));
    return ISB_OK;
}

/* Starts the masks of the sequences that will only draw a token. A completion that is scored needs
 * one for each row, and gets them as its rows are added. */
static void start_masks(isb_flight *flight)
{
    for (const isb_piece *piece = flight->pieces; piece < flight->pieces + flight->n_pieces;
         piece++) {
        isb_sequence *sequence = (isb_sequence *)piece->job;
        int32_t last = piece->start + piece->n_tokens - 1;
        if (sequence->guide.rule && piece->job->first_logit == last &&
            (size_t)last + 1 == sequence->result.n_tokens)
            isb_maskers_add(flight->maskers, &sequence->guide,
                            isb_sequence_completion(sequence, last));
    }
    isb_maskers_start(flight->maskers);
}

isb_status isb_flight_launch(isb_flight *flight, isb_error *err)
{
    const isb_piece *end = flight->pieces + flight->n_pieces;
    if (!flight->is_ahead)
        start_masks(flight);
    pack_step(flight);
    for (const isb_piece *piece = flight->pieces; piece < end; piece++)
        if (piece->restore_from != ISB_NO_SLOT)
            isb_cache_copy_slot(flight->cache, piece->job->slot, piece->restore_from);
    for (const isb_piece *piece = flight->pieces; piece < end; piece++)
        if (piece->backup != ISB_NO_SLOT)
            isb_cache_copy_slot(flight->cache, piece->backup, piece->job->slot);
    isb_status launched =
        isb_forward_launch(flight->forward, &flight->step, flight->options->poison, err);
    isb_maskers_finish(flight->maskers);
    ISB_TRY(launched);
    for (const isb_piece *piece = flight->pieces; piece < end; piece++)
        if (piece->save_to != ISB_NO_SLOT)
            isb_cache_copy_slot(flight->cache, piece->save_to, piece->job->slot);
    return ISB_OK;
}

void isb_flight_drop(isb_flight *flight, const isb_job *job)
{
    int32_t n_kept = 0;
    for (int32_t i = 0; i < flight->n_pieces; i++)
        if (flight->pieces[i].job != job)
            flight->pieces[n_kept++] = flight->pieces[i];
    flight->n_pieces = n_kept;
}

isb_status isb_flight_sample(isb_flight *flight, isb_error *err)
{
    if (flight->is_ahead) {
        start_masks(flight);
        isb_maskers_finish(flight->maskers);
    }
    flight->n_rows = flight->first_row = 0;
    flight->sampling.n_rows = flight->sampling.n_adjustments = 0;
    flight->is_first_batch = true;
    ISB_TRY(add_rows(flight, err));
    return flight->n_rows > 0 ? launch_batch(flight, err) : ISB_OK;
}

bool isb_flight_is_sampled_at_once(const isb_flight *flight)
{
    return flight->is_first_batch && flight->n_rows > 0 &&
           flight->sampling.n_rows == flight->n_rows;
}

void isb_flight_await_tokens(const isb_flight *flight)
{
    for (int32_t row = 0; row < flight->n_rows; row++) {
        isb_sequence *sequence = sequence_of(&flight->owners[row]);
        if (isb_sequence_may_go_on(sequence)) {
            sequence->job.awaited_token = ISB_SAMPLED_TOKENS + row;
            sequence->job.n_tokens++;
        }
    }
}

void isb_flight_stop_awaiting(const isb_flight *flight)
{
    for (int32_t row = 0; row < flight->n_rows; row++) {
        isb_job *job = flight->owners[row].piece->job;
        job->n_tokens -= job->awaited_token != 0;
        job->awaited_token = 0;
    }
}

isb_status isb_flight_collect(isb_flight *flight, isb_error *err)
{
    const isb_sampling *sampling = &flight->sampling;
    for (;;) {
        ISB_TRY(isb_forward_collect(flight->forward, sampling->n_rows ? sampling : NULL, err));
        if (flight->first_row + sampling->n_rows == flight->n_rows)
            return ISB_OK;
        isb_flight_commit(flight);
        ISB_TRY(launch_run(flight, err));
    }
}

static void deliver(const isb_flight *flight, isb_sequence *sequence, int32_t position,
                    isb_outcome outcome)
{
    isb_scores_keep(flight->pool, &sequence->job, position, outcome);
    if (sequence->result.finish == ISB_UNFINISHED)
        isb_sequence_accept(sequence, outcome);
}

/* Compares the token that a row has just given with the draft in the next row of the step. */
static void check_draft(const isb_flight *flight, int32_t row)
{
    const isb_row_owner *owner = &flight->owners[row];
    const isb_sequence *sequence = sequence_of(owner);
    int32_t depth = depth_of(owner);
    if (depth >= 0 && depth < owner->piece->n_standing &&
        (sequence->result.finish != ISB_UNFINISHED ||
         sequence->tokens[owner->position + 1] != flight->tokens[flight->step_rows[row] + 1]))
        owner->piece->n_standing = depth;
}

void isb_flight_commit(isb_flight *flight)
{
    isb_sampling *sampling = &flight->sampling;
    for (int32_t i = 0; i < sampling->n_rows; i++) {
        const isb_row_owner *owner = &flight->owners[flight->first_row + i];
        isb_sequence *sequence = sequence_of(owner);
        isb_job *job = &sequence->job;
        if (is_void(owner))
            continue;
        for (isb_outcome inherited; isb_scores_inherit(flight->pool, job, &inherited);)
            deliver(flight, sequence, job->scoring.next_inherited - 1, inherited);
        const isb_token_value *top = sampling->top + (size_t)i * ISB_MAX_TOP_LOGPROBS;
        deliver(flight, sequence, owner->position,
                (isb_outcome){sampling->chosen[i], top, owner->digest});
        check_draft(flight, flight->first_row + i);
    }
    flight->first_row += sampling->n_rows;
    sampling->n_rows = sampling->n_adjustments = 0;
}
