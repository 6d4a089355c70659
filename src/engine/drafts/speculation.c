#include "engine/drafts/speculation.h"

#include "base/memory.h"
#include "model/model.h"

#include <math.h>
#include <stdlib.h>
#include <time.h>

enum {
    CHECKED_DRAFTS = 4, /* under ISB_SPECULATE_ALWAYS */
    MAX_MODELLED_DRAFTS = 7,
    LEAST_HORIZON = 32, /* tokens that a sequence is expected to go on for */
};

#define LEAST_CHANCE 0.08F
/* Drafts need the last token, so the device waits for the host before them. */
#define LEAST_SPEED_TO_WAIT_FOR 1.15F
#define USUAL_DRAFTER_ODDS 0.7F
#define DRAFTER_ODDS_WEIGHT 8
/* A draft model that failed is tried again after some thousands of steps. */
#define DRAFTER_ODDS_KEPT_A_STEP 0.9995F
#define DRAFTER_ODDS_KEPT 0.98F
/* A batch ends with its slowest sequence. So unless others wait for a place, drafts may hold up a
 * sequence by only this part of its steps, and by a little at its start. */
#define PATIENCE_A_STEP 0.01F
#define FIRST_PATIENCE 0.3F
/* If it has been held up for longer, further drafts must promise to win back this part of that. */
#define DEBT_DUE_A_STEP 0.125F

isb_status isb_speculation_init(isb_speculation *own, const isb_model *model,
                                isb_engine_options *options, const isb_forward *forward,
                                isb_jobs *jobs, isb_engine_stats *stats, isb_error *err)
{
    ISB_TRY(isb_check_count("speculate", options->speculate, 0, ISB_SPECULATE_ALWAYS, err));
    *own = (isb_speculation){(isb_speculate)options->speculate, jobs, stats, .max_offers = 0};
    if (own->mode == ISB_SPECULATE_OFF)
        return ISB_OK;
    isb_forward_info limits = isb_forward_describe(forward);
    const isb_model *draft = options->draft_model;
    isb_costs_init(&own->costs, &model->info, draft ? &draft->info : NULL, limits.balanced_rows,
                   limits.unfused_bytes);
    own->max_offers = ISB_MIN(options->max_batch, limits.max_logit_rows);
    own->looked_up = calloc(2 * (size_t)own->max_offers, sizeof(isb_offer));
    if (!own->looked_up)
        return isb_fail_memory(err);
    own->modelled = own->looked_up + own->max_offers;
    return draft ? isb_drafter_create(model, options, &own->drafter, err) : ISB_OK;
}

void isb_speculation_release(isb_speculation *own)
{
    isb_drafter_destroy(own->drafter);
    free(own->looked_up);
}

/* A request's samples come with rising indices, so its first never joins an earlier request's. */
static bool is_next_sample(const isb_sequence *later, const isb_sequence *earlier)
{
    size_t n_tokens = later->result.n_prompt_tokens;
    return later->job.salt == earlier->job.salt && later->result.seed == earlier->result.seed &&
           later->sample_index > earlier->sample_index &&
           earlier->result.n_prompt_tokens == n_tokens &&
           memcmp(later->tokens, earlier->tokens, n_tokens * sizeof *later->tokens) == 0;
}

void isb_speculation_admit(const isb_speculation *own, isb_sequence *sequence)
{
    if (own->mode == ISB_SPECULATE_OFF ||
        (size_t)sequence->max_length <= sequence->result.n_prompt_tokens + 2)
        return;
    const isb_job *before = TAILQ_PREV(&sequence->job, isb_job_queue, link);
    if (!before)
        before = TAILQ_LAST(&sequence->job.group->running, isb_job_queue);
    const isb_sequence *other = (const isb_sequence *)before;
    bool shares = other && other->lookup.corpus && is_next_sample(sequence, other);
    isb_lookup_init(&sequence->lookup, shares ? &other->lookup : NULL);
    sequence->patience = FIRST_PATIENCE;
}

static double seconds_now(void)
{
    struct timespec now = {0};
    (void)clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec / 1e9;
}

static isb_sequence *sequence_of(const isb_piece *piece)
{
    return (isb_sequence *)piece->job;
}

static int32_t count_generated(const isb_sequence *sequence)
{
    return (int32_t)(sequence->result.n_tokens - sequence->result.n_prompt_tokens);
}

/* Its piece is one token, or a few if a recurrent state has stepped back. */
static bool decodes(const isb_speculation *own, const isb_piece *piece)
{
    return count_generated(sequence_of(piece)) > 0 &&
           piece->start + piece->n_tokens == piece->job->n_tokens &&
           piece->n_tokens <= own->jobs->pool.page_tokens;
}

static int32_t count_possible(const isb_speculation *own, const isb_piece *piece, int32_t n_most)
{
    const isb_sequence *sequence = sequence_of(piece);
    if (!decodes(own, piece) || !isb_may_add_drafts(own->jobs, piece))
        return 0;
    int32_t end = ISB_MIN(sequence->max_length - 1, sequence->cache_tokens);
    return ISB_MIN(end - sequence->job.n_tokens, n_most);
}

static void follow(isb_sequence *sequence)
{
    const isb_result *result = &sequence->result;
    isb_lookup_follow(&sequence->lookup, (isb_token_list){result->token_ids, result->n_tokens},
                      (int32_t)result->n_prompt_tokens);
}

static void write_drafts(isb_piece *piece, const int32_t *tokens, int32_t n_tokens)
{
    memcpy(sequence_of(piece)->tokens + piece->job->n_tokens, tokens,
           (size_t)n_tokens * sizeof *tokens);
    piece->n_drafts = n_tokens;
}

static isb_status draft_always(isb_speculation *own, isb_flight *flight, isb_error *err)
{
    for (isb_piece *piece = flight->pieces; piece < flight->pieces + flight->n_pieces; piece++) {
        isb_sequence *sequence = sequence_of(piece);
        int32_t n_most = count_possible(own, piece, CHECKED_DRAFTS);
        if (n_most == 0)
            continue;
        if (sequence->given_drafts) {
            int32_t first = ISB_MIN(count_generated(sequence), sequence->n_given_drafts);
            write_drafts(piece, sequence->given_drafts + first,
                         ISB_MIN(n_most, sequence->n_given_drafts - first));
        } else if (own->drafter) {
            piece->n_drafts = n_most;
            ISB_TRY(isb_drafter_add(own->drafter, sequence, &piece->n_drafts, err));
        } else {
            isb_drafts found;
            follow(sequence);
            isb_lookup_draft(&sequence->lookup, n_most, 0, &found);
            write_drafts(piece, found.tokens, found.n_tokens);
        }
    }
    return own->drafter ? isb_drafter_run(own->drafter, err) : ISB_OK;
}

static float patience_of(const isb_speculation *own, const isb_flight *flight,
                         const isb_piece *piece)
{
    float left = sequence_of(piece)->patience;
    if (own->jobs->n_jobs > (size_t)flight->n_pieces)
        return INFINITY;
    return left < 0 ? left * DEBT_DUE_A_STEP : left;
}

static isb_choice choose_looked_up(isb_speculation *own, const isb_flight *flight,
                                   isb_bidding bidding)
{
    bidding.offers = own->looked_up;
    for (int32_t i = 0; i < flight->n_pieces; i++) {
        const isb_piece *piece = &flight->pieces[i];
        follow(sequence_of(piece));
        isb_lookup_draft(&sequence_of(piece)->lookup, count_possible(own, piece, ISB_MAX_DRAFTS),
                         LEAST_CHANCE, &bidding.offers[i].drafts);
        bidding.offers[i].patience = patience_of(own, flight, piece);
    }
    return isb_choose_drafts(&own->costs, bidding);
}

/* Catching up is paid for once, and is spread over the steps that the sequence may have left. */
static float entry_cost(const isb_speculation *own, const isb_sequence *sequence, int32_t n_seqs)
{
    int32_t n_left = sequence->max_length - sequence->job.n_tokens;
    int32_t horizon = ISB_MIN(ISB_MAX(count_generated(sequence), LEAST_HORIZON), n_left);
    return isb_catching_up_cost(&own->costs, n_seqs, isb_drafter_lag(sequence)) / (float)horizon;
}

static isb_choice choose_modelled(isb_speculation *own, const isb_flight *flight,
                                  isb_bidding bidding)
{
    bidding.offers = own->modelled;
    bidding.depth_cost = isb_draft_step_cost(&own->costs, flight->n_pieces);
    float usual = isb_average_of(own->drafter_odds, USUAL_DRAFTER_ODDS, DRAFTER_ODDS_WEIGHT);
    for (int32_t i = 0; i < flight->n_pieces; i++) {
        const isb_piece *piece = &flight->pieces[i];
        const isb_sequence *sequence = sequence_of(piece);
        isb_offer *offer = &bidding.offers[i];
        float odds = isb_average_of(sequence->drafter_odds, usual, DRAFTER_ODDS_WEIGHT);
        offer->drafts.n_tokens = isb_drafter_reach(own->drafter, sequence,
                                                   count_possible(own, piece, MAX_MODELLED_DRAFTS));
        for (int32_t n = 0; n < offer->drafts.n_tokens; n++)
            offer->drafts.chances[n] = n > 0 ? offer->drafts.chances[n - 1] * odds : odds;
        offer->entry_cost = entry_cost(own, sequence, flight->n_pieces);
        offer->patience = patience_of(own, flight, piece);
    }
    return isb_choose_drafts(&own->costs, bidding);
}

static isb_status run_drafter(isb_speculation *own, isb_flight *flight, isb_error *err)
{
    double before_catching_up = seconds_now();
    int32_t depth = 0;
    for (int32_t i = 0; i < flight->n_pieces; i++) {
        isb_piece *piece = &flight->pieces[i];
        piece->n_drafts = own->modelled[i].n_chosen;
        ISB_TRY(isb_drafter_add(own->drafter, sequence_of(piece), &piece->n_drafts, err));
        depth = ISB_MAX(depth, piece->n_drafts);
    }
    double start = seconds_now();
    ISB_TRY(isb_drafter_run(own->drafter, err));
    if (depth > 0)
        isb_costs_time_draft_step(&own->costs, flight->n_pieces, (seconds_now() - start) / depth);
    own->start_seconds += seconds_now() - before_catching_up;
    return ISB_OK;
}

static int32_t count_rows(const isb_flight *flight)
{
    int32_t n_rows = 0;
    for (int32_t i = 0; i < flight->n_pieces; i++)
        n_rows += flight->pieces[i].n_tokens;
    return n_rows;
}

/* Only in steps without a prompt, and whose logits are all made at once. Others have rows enough.
 */
static isb_choice choose(isb_speculation *own, const isb_flight *flight)
{
    int32_t n_rows = count_rows(flight);
    int32_t n_spare = ISB_MIN(own->stats->max_step_tokens - n_rows,
                              isb_forward_describe(flight->forward).max_logit_rows - n_rows);
    own->is_timed = n_spare > 0;
    for (int32_t i = 0; own->is_timed && i < flight->n_pieces; i++)
        own->is_timed = decodes(own, &flight->pieces[i]);
    if (!own->is_timed)
        return (isb_choice){.cost = 1, .speed = 1};

    isb_bidding bidding = {.shape = {flight->n_pieces, n_rows, 0},
                           .n_spare_rows = isb_costs_need_plain_step(&own->costs) ? 0 : n_spare};
    isb_choice looked_up = choose_looked_up(own, flight, bidding);
    isb_choice modelled = own->drafter ? choose_modelled(own, flight, bidding) : looked_up;
    own->is_modelled = modelled.speed > looked_up.speed;
    return own->is_modelled ? modelled : looked_up;
}

static isb_status draft_if_it_pays(isb_speculation *own, isb_flight *flight, isb_error *err)
{
    isb_choice chosen = choose(own, flight);
    own->cost = chosen.cost;
    if (chosen.n_drafts > 0 && own->is_modelled)
        return run_drafter(own, flight, err);
    for (int32_t i = 0; chosen.n_drafts > 0 && i < flight->n_pieces; i++)
        write_drafts(&flight->pieces[i], own->looked_up[i].drafts.tokens,
                     own->looked_up[i].n_chosen);
    return ISB_OK;
}

isb_status isb_speculation_draft(isb_speculation *own, isb_flight *flight, isb_error *err)
{
    if (own->mode == ISB_SPECULATE_OFF)
        return ISB_OK;
    if (!isb_forward_describe(flight->forward).runs_ahead)
        own->start_seconds = seconds_now();
    own->wants_next = own->mode == ISB_SPECULATE_ALWAYS;
    ISB_TRY(own->mode == ISB_SPECULATE_ALWAYS ? draft_always(own, flight, err)
                                              : draft_if_it_pays(own, flight, err));
    int32_t n_spare = own->stats->max_step_tokens - count_rows(flight);
    for (isb_piece *piece = flight->pieces; piece < flight->pieces + flight->n_pieces; piece++) {
        isb_add_drafts(own->jobs, piece, ISB_MIN(piece->n_drafts, n_spare));
        n_spare -= piece->n_drafts;
        own->wants_next |= piece->n_drafts > 0;
    }
    return ISB_OK;
}

void isb_speculation_review(isb_speculation *own, const isb_flight *flight)
{
    own->cost = 1;
    if (own->mode == ISB_SPECULATE_AUTO)
        own->wants_next = choose(own, flight).speed > LEAST_SPEED_TO_WAIT_FOR;
}

static void time_step(isb_speculation *own, const isb_flight *flight)
{
    const isb_step *step = &flight->step;
    isb_step_shape shape = {step->n_seqs, step->cu_seqlens[step->n_seqs], 0};
    for (int32_t i = 0; i < flight->n_pieces; i++)
        shape.n_state_copies += flight->pieces[i].backup != ISB_NO_SLOT;
    /* Capturing a graph takes longer than a step, but only once. */
    isb_forward_info counts = isb_forward_describe(flight->forward);
    uint64_t n_unreplayed = counts.n_launches - counts.n_graph_replays;
    double now = seconds_now();
    if (own->is_timed && (counts.n_graph_replays == 0 || n_unreplayed == own->n_unreplayed))
        isb_costs_time_step(&own->costs, shape, now - own->start_seconds);
    own->start_seconds = now;
    own->n_unreplayed = n_unreplayed;
    isb_average_add(&own->drafter_odds, DRAFTER_ODDS_KEPT_A_STEP, 0, 0);
}

static void learn(isb_speculation *own, const isb_piece *piece)
{
    isb_sequence *sequence = sequence_of(piece);
    float n_right = (float)piece->n_standing;
    sequence->patience += PATIENCE_A_STEP + n_right - (own->cost - 1);
    if (own->is_modelled && piece->n_drafts > 0) {
        float n_compared = (float)ISB_MIN(piece->n_standing + 1, piece->n_drafts);
        isb_average_add(&sequence->drafter_odds, DRAFTER_ODDS_KEPT, n_right, n_compared);
        isb_average_add(&own->drafter_odds, DRAFTER_ODDS_KEPT, n_right, n_compared);
    }
    /* Its siblings may outlive it. */
    if (sequence->result.finish != ISB_UNFINISHED)
        follow(sequence);
}

void isb_speculation_settle(isb_speculation *own, const isb_flight *flight)
{
    time_step(own, flight);
    for (const isb_piece *piece = flight->pieces; piece < flight->pieces + flight->n_pieces;
         piece++) {
        if (own->is_timed)
            learn(own, piece);
        if (piece->n_drafts > 0)
            isb_settle_drafts(own->jobs, !flight->options->no_prefix_cache, own->stats, piece);
    }
}

void isb_speculation_abandon(isb_speculation *own, const isb_flight *flight)
{
    for (int32_t i = 0; i < flight->n_pieces; i++)
        if (flight->pieces[i].backup != ISB_NO_SLOT)
            isb_slots_drop(&own->jobs->slots, flight->pieces[i].backup);
}
