#include "engine/sequence.h"

#include "base/file.h"
#include "base/memory.h"
#include "base/random.h"
#include "model/model.h"

#include <float.h>
#include <stdlib.h>
#include <sys/random.h>

/* JSON readers hold integers up to here exactly. */
#define FRESH_SEED_MASK ((INT64_C(1) << 53) - 1)

static uint64_t extend_history(uint64_t history, int32_t token)
{
    return isb_mix(history + 0x9E3779B97F4A7C15U * ((uint64_t)token + 1));
}

static isb_status choose_seed(int64_t requested, int64_t *seed, isb_error *err)
{
    *seed = requested;
    if (requested >= 0)
        return ISB_OK;
    if (getrandom(seed, sizeof *seed, 0) != (ssize_t)sizeof *seed)
        return isb_fail_errno(err, "drawing a seed");
    *seed &= FRESH_SEED_MASK;
    return ISB_OK;
}

static isb_status allocate_arrays(isb_sequence *sequence, const isb_request *request,
                                  size_t capacity, int32_t page_tokens, isb_error *err)
{
    /* One spare entry each, so that none is empty. */
    size_t n_reports = capacity - sequence->result.first_reported + 1;
    size_t n_top = (size_t)request->top_logprobs;
    sequence->tokens = calloc(capacity, sizeof *sequence->tokens);
    size_t n_pages = capacity / (size_t)page_tokens + 1;
    sequence->job.pages = calloc(2 * n_pages, sizeof *sequence->job.pages);
    sequence->job.window.pages = sequence->job.pages ? sequence->job.pages + n_pages : NULL;
    sequence->logprobs = calloc(n_reports, sizeof *sequence->logprobs);
    sequence->digests = request->digests ? calloc(n_reports, sizeof *sequence->digests) : NULL;
    sequence->top = n_top ? calloc(n_reports * n_top, sizeof *sequence->top) : NULL;
    if (!sequence->tokens || !sequence->job.pages || !sequence->logprobs ||
        (request->digests && !sequence->digests) || (n_top && !sequence->top))
        return isb_fail_memory(err);
    sequence->job.tokens = sequence->result.token_ids = sequence->tokens;
    sequence->result.logprobs = sequence->logprobs;
    sequence->result.digests = sequence->digests;
    sequence->result.top_logprobs = sequence->top;
    return ISB_OK;
}

static int32_t usual_end_token(const isb_model *model)
{
    int32_t named =
        model->tokenizer ? isb_tokenizer_named_token(model->tokenizer, "eos_token") : -1;
    return named < 0 && model->generation.n_end_tokens > 0 ? model->generation.end_tokens[0]
                                                           : named;
}

static isb_status take_stop_rules(isb_sequence *sequence, const isb_request *request,
                                  const isb_model *model, isb_error *err)
{
    size_t n_own = request->ignore_eos ? 0 : model->generation.n_end_tokens;
    sequence->end_tokens = calloc(n_own + request->n_stop_token_ids + 1, sizeof(int32_t));
    if (!sequence->end_tokens)
        return isb_fail_memory(err);
    for (size_t i = 0; i < n_own; i++)
        sequence->end_tokens[sequence->n_end_tokens++] = model->generation.end_tokens[i];
    for (size_t i = 0; i < request->n_stop_token_ids; i++)
        sequence->end_tokens[sequence->n_end_tokens++] = request->stop_token_ids[i];
    sequence->usual_end_token = request->ignore_eos ? -1 : usual_end_token(model);
    sequence->min_tokens = request->min_tokens;
    sequence->shows_end_token = request->include_stop_str_in_output;
    if (!model->tokenizer)
        return ISB_OK;
    ISB_TRY(isb_text_stream_create(model->tokenizer, request->stop, request->n_stop,
                                   &sequence->text, err));
    return isb_text_stream_show(sequence->text, request, err);
}

static isb_status take_drafts(isb_sequence *sequence, isb_token_list drafts, isb_error *err)
{
    if (drafts.n_ids == 0)
        return ISB_OK;
    size_t n_drafts = ISB_MIN(drafts.n_ids, (size_t)sequence->max_length);
    sequence->n_given_drafts = (int32_t)n_drafts;
    sequence->given_drafts = isb_duplicate(drafts.ids, n_drafts * sizeof *drafts.ids);
    return sequence->given_drafts ? ISB_OK : isb_fail_memory(err);
}

/* The position up to which its outcomes depend on the tokens alone, and are all that it wants. */
static int32_t shared_scores_end(const isb_sequence *sequence)
{
    if (sequence->prompt_logits || sequence->records || sequence->result.n_top > ISB_MAX_SHARED_TOP)
        return 0;
    int32_t n_prompt = (int32_t)sequence->result.n_prompt_tokens;
    int32_t end = (sequence->sampler.processed ? sequence->completion_from : n_prompt) - 1;
    return end > sequence->job.first_logit ? end : 0;
}

static isb_status fill_sequence(isb_sequence *sequence, const isb_request *request,
                                const isb_model *model, const isb_page_pool *pool, isb_error *err)
{
    int32_t n_prompt = (int32_t)request->n_prompt_tokens;
    int32_t room = ISB_MAX(model->info.context_tokens - n_prompt, 0);
    sequence->max_length = n_prompt + ISB_MIN(request->max_tokens, room);
    sequence->cache_tokens = pool->n_pages * pool->page_tokens;
    sequence->sample_index = request->sample_index;
    sequence->sampler = (isb_sample_row){
        .forced_token = -1,
        /* The kernels flush smaller values to zero, and would then divide by it. */
        .temperature = request->temperature < FLT_MIN ? 0 : request->temperature,
        .top_k = request->top_k < model->info.vocab_size ? request->top_k : 0,
        .top_p = request->top_p,
        .min_p = request->min_p,
        .n_top = request->top_logprobs,
        .processed = request->processed_logprobs,
        .bans_unlisted = request->n_allowed_token_ids > 0,
    };
    sequence->result = (isb_result){
        .user = request->user,
        .n_prompt_tokens = request->n_prompt_tokens,
        .n_tokens = request->n_prompt_tokens,
        .first_reported = request->score_from ? request->score_from : request->n_prompt_tokens,
        .n_top = request->top_logprobs,
        .text = "",
        .stop_index = -1,
        .stop_token = -1,
    };

    int32_t capacity = ISB_MIN(sequence->max_length, sequence->cache_tokens + 1);
    ISB_TRY(allocate_arrays(sequence, request, (size_t)capacity, pool->page_tokens, err));
    ISB_TRY(choose_seed(request->seed, &sequence->result.seed, err));
    sequence->completion_from = sequence->n_counted =
        request->completion_from ? (int32_t)request->completion_from : n_prompt;
    ISB_TRY(isb_penalties_init(&sequence->penalties, request, sequence->completion_from, capacity,
                               model->info.n_sampled_ids, model->info.vocab_size, err));
    ISB_TRY(isb_bans_init(&sequence->bans, request, model->generation.end_tokens,
                          model->generation.n_end_tokens, model->info.vocab_size, err));
    ISB_TRY(take_stop_rules(sequence, request, model, err));
    ISB_TRY(take_drafts(sequence, request->drafts, err));
    isb_guide_init(&sequence->guide, request,
                   (isb_token_list){sequence->end_tokens, sequence->n_end_tokens});
    for (int32_t i = 0; i < n_prompt; i++) {
        sequence->tokens[i] = request->prompt[i];
        sequence->history = extend_history(sequence->history, request->prompt[i]);
    }
    sequence->final_only = request->final_only;
    sequence->scores_prompt = request->score_from > 0 || request->prompt_logits;
    sequence->prompt_logits = request->prompt_logits;
    sequence->records = request->records;
    sequence->first_record_row = request->first_record_row;
    bool runs_all = request->prompt_logits != NULL;
    sequence->job.n_tokens = runs_all ? n_prompt : ISB_MIN(n_prompt, sequence->max_length - 1);
    sequence->job.first_logit = runs_all ? 0 : (int32_t)sequence->result.first_reported - 1;
    sequence->job.scoring = (isb_job_scoring){shared_scores_end(sequence), request->top_logprobs,
                                              request->digests, .next_inherited = 0};
    return ISB_OK;
}

isb_status isb_sequence_create(const isb_request *request, const isb_model *model,
                               const isb_page_pool *pool, isb_sequence **out, isb_error *err)
{
    *out = NULL;
    isb_sequence *sequence = calloc(1, sizeof *sequence);
    if (!sequence)
        return isb_fail_memory(err);
    isb_status status = fill_sequence(sequence, request, model, pool, err);
    if (status == ISB_OK)
        *out = sequence;
    else
        isb_sequence_destroy(sequence);
    return status;
}

void isb_sequence_destroy(isb_sequence *sequence)
{
    if (!sequence)
        return;
    isb_text_stream_destroy(sequence->text);
    isb_penalties_release(&sequence->penalties);
    isb_bans_release(&sequence->bans);
    isb_guide_release(&sequence->guide);
    isb_lookup_release(&sequence->lookup);
    isb_shadow_release(sequence->shadow);
    free(sequence->given_drafts);
    free(sequence->end_tokens);
    free(sequence->top);
    free(sequence->digests);
    free(sequence->logprobs);
    free(sequence->job.pages);
    free(sequence->tokens);
    free(sequence);
}

isb_token_list isb_sequence_completion(const isb_sequence *sequence, int32_t position)
{
    return (isb_token_list){sequence->tokens + sequence->completion_from,
                            (size_t)(position + 1 - sequence->completion_from)};
}

bool isb_sequence_may_go_on(const isb_sequence *sequence)
{
    size_t n_tokens = sequence->result.n_tokens + 1;
    return n_tokens < (size_t)sequence->max_length && n_tokens <= (size_t)sequence->cache_tokens;
}

uint64_t isb_sequence_random(const isb_sequence *sequence, int32_t position)
{
    uint64_t history = sequence->history;
    for (size_t i = sequence->result.n_tokens; i <= (size_t)position; i++)
        history = extend_history(history, sequence->tokens[i]);
    uint32_t counter[4] = {(uint32_t)history, (uint32_t)(history >> 32),
                           (uint32_t)sequence->sample_index, 0};
    isb_philox((uint64_t)sequence->result.seed, counter);
    return (uint64_t)counter[1] << 32 | counter[0];
}

bool isb_sequence_can_sample(const isb_sequence *sequence, int32_t position)
{
    return (size_t)position < sequence->result.n_tokens ||
           (!sequence->guide.rule && !isb_penalties_are_on(&sequence->penalties));
}

isb_sample_row isb_sequence_sample_row(isb_sequence *sequence, int32_t position)
{
    isb_sample_row row = sequence->sampler;
    if (sequence->prompt_logits)
        return (isb_sample_row){.forced_token = 0, .top_p = 1};
    if ((size_t)position + 1 < sequence->result.n_tokens) {
        row.forced_token = sequence->tokens[position + 1];
        row.scores_as_sampled = row.processed && position + 1 >= sequence->completion_from;
        if (!row.scores_as_sampled)
            return (isb_sample_row){
                .forced_token = row.forced_token, .top_p = 1, .n_top = row.n_top};
    }
    while (sequence->n_counted <= position)
        isb_penalties_count(&sequence->penalties, sequence->tokens[sequence->n_counted++]);
    row.n_adjustments = isb_bans_room(&sequence->bans, sequence->penalties.n_tallies);
    row.mask = isb_guide_mask(&sequence->guide, isb_sequence_completion(sequence, position));
    row.random = isb_sequence_random(sequence, position);
    return row;
}

int32_t isb_sequence_adjust(const isb_sequence *sequence, int32_t position, isb_adjustment *out)
{
    isb_penalties_write(&sequence->penalties, out);
    return isb_bans_apply(&sequence->bans, sequence->tokens + sequence->completion_from,
                          position + 1 - sequence->completion_from, out,
                          sequence->penalties.n_tallies);
}

static void show_text(isb_sequence *sequence)
{
    if (!sequence->text)
        return;
    isb_string text = isb_text_stream_text(sequence->text);
    sequence->result.text = text.text;
    sequence->result.text_bytes = text.n_bytes;
}

void isb_sequence_finish(isb_sequence *sequence, isb_finish finish)
{
    if (finish != ISB_FAILED && sequence->text &&
        isb_text_stream_finish(sequence->text, &sequence->error) != ISB_OK)
        finish = ISB_FAILED;
    show_text(sequence);
    sequence->result.finish = finish;
    sequence->result.error = finish == ISB_FAILED ? &sequence->error : NULL;
}

void isb_sequence_fail(isb_sequence *sequence, const isb_error *cause)
{
    sequence->error = *cause;
    isb_sequence_finish(sequence, ISB_FAILED);
}

static bool is_end_token(const isb_sequence *sequence, int32_t token)
{
    for (size_t i = 0; i < sequence->n_end_tokens; i++)
        if (sequence->end_tokens[i] == token)
            return true;
    return false;
}

/* Adds the last token to the text. `*stopped` says that this completed a stop string. */
static isb_status extend_text(isb_sequence *sequence, int32_t token, bool *stopped)
{
    int32_t n_generated = (int32_t)sequence->result.n_tokens - sequence->completion_from;
    isb_text_stream_allow_stops(sequence->text,
                                n_generated > sequence->min_tokens &&
                                    isb_guide_allows_stops(&sequence->guide, token));
    ISB_TRY(isb_text_stream_push(sequence->text, token, stopped, &sequence->error));
    if (*stopped)
        sequence->result.stop_index = (int32_t)isb_text_stream_stop_index(sequence->text);
    show_text(sequence);
    return ISB_OK;
}

/* Returns how the sequence ends with this token, if it does. */
static isb_finish append(isb_sequence *sequence, int32_t token)
{
    sequence->tokens[sequence->result.n_tokens++] = token;
    sequence->n_new_tokens++;
    bool is_end = is_end_token(sequence, token);
    bool stopped = false;
    isb_guide_follow(&sequence->guide,
                     isb_sequence_completion(sequence, (int32_t)sequence->result.n_tokens - 1));
    if (isb_guide_status(&sequence->guide, &sequence->error) != ISB_OK)
        return ISB_FAILED;
    if (sequence->text && (!is_end || sequence->shows_end_token) &&
        extend_text(sequence, token, &stopped) != ISB_OK)
        return ISB_FAILED;
    if (is_end && !stopped && token != sequence->usual_end_token)
        sequence->result.stop_token = token;
    if (is_end || stopped)
        return ISB_STOP;
    if (sequence->result.n_tokens == (size_t)sequence->max_length)
        return isb_guide_is_complete(&sequence->guide) ? ISB_STOP : ISB_LENGTH;
    if (sequence->result.n_tokens > (size_t)sequence->cache_tokens) {
        isb_error_set(&sequence->error, ISB_NO_MEMORY,
                      "the sequence grew to %zu tokens, and the cache holds %d: raise cache_tokens",
                      sequence->result.n_tokens, sequence->cache_tokens);
        return ISB_FAILED;
    }
    sequence->job.n_tokens++;
    sequence->history = extend_history(sequence->history, token);
    return ISB_UNFINISHED;
}

/* A rule that is satisfied needs no end token, which ignore_eos or a ban may have taken away. */
static isb_finish end_without_token(isb_sequence *sequence, int32_t position, int32_t reason)
{
    bool is_last = (size_t)position + 1 == sequence->result.n_tokens;
    if (reason == ISB_NO_TOKEN_LEFT && is_last && isb_guide_is_satisfied(&sequence->guide))
        return ISB_STOP;
    isb_error_set(
        &sequence->error, ISB_INVALID, "position %d: %s", position,
        reason == ISB_LOGITS_NOT_FINITE ? "the model's logits are not finite"
        : sequence->guide.rule
            ? "the structured output's rule allows no token that is not banned"
            : "logit_bias, the bans and the penalties leave no token with a finite logit");
    return ISB_FAILED;
}

void isb_sequence_accept(isb_sequence *sequence, isb_outcome outcome)
{
    isb_token_value chosen = outcome.chosen;
    isb_result *result = &sequence->result;
    int32_t position = sequence->job.first_logit++;
    if (isb_guide_status(&sequence->guide, &sequence->error) != ISB_OK) {
        isb_sequence_finish(sequence, ISB_FAILED);
        return;
    }
    if (chosen.token < 0) {
        isb_sequence_finish(sequence, end_without_token(sequence, position, chosen.token));
        return;
    }
    if (sequence->prompt_logits) {
        if (position + 1 == sequence->max_length)
            isb_sequence_finish(sequence, ISB_LENGTH);
        return;
    }

    size_t index = result->n_reported++;
    sequence->logprobs[index] = chosen.value;
    if (sequence->digests)
        sequence->digests[index] = outcome.digest;
    if (sequence->top)
        memcpy(sequence->top + index * (size_t)result->n_top, outcome.top,
               (size_t)result->n_top * sizeof *outcome.top);

    isb_finish finish = ISB_UNFINISHED;
    if ((size_t)position + 1 == result->n_tokens)
        finish = append(sequence, chosen.token);
    else if (position + 2 == sequence->max_length)
        finish = ISB_LENGTH;
    if (finish != ISB_UNFINISHED)
        isb_sequence_finish(sequence, finish);
}
