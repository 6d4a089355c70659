#include "engine/drafts/drafter.h"

#include "base/memory.h"
#include "engine/sequence.h"
#include "model/cache.h"
#include "model/forward.h"
#include "model/model.h"

#include <stdlib.h>

enum {
    MAX_SHADOWS = 32, /* with more sequences, a draft model seldom pays */
    /* A sequence that is no further behind catches up in the step that makes its first draft. */
    NEAR_TOKENS = ISB_MAX_DRAFTS + 1,
    MAX_ROWS = MAX_SHADOWS * NEAR_TOKENS,
    MEMORY_SHARE = 8,
    MAX_CACHE_TOKENS = 1 << 22,
    COMPARED_TOKENS = 256,
};

/* Only the sequence's own tokens count as computed, so nothing ever steps back. Drafts lie after
 * them in the same pages, and run on a copy of the recurrent state. Windows keep all their pages.
 */
struct isb_shadow {
    isb_drafter *drafter;
    int32_t *pages; /* NULL while it is unused */
    int32_t n_pages, n_computed;
};

typedef struct order {
    isb_sequence *sequence;
    int32_t *n_drafts;
} order;

struct isb_drafter {
    const isb_model *model;
    uint64_t n_changes, n_sleeps; /* the model's, as in the engine */
    int32_t n_valid_ids;          /* in the model that it drafts for */
    bool poison;
    isb_forward *forward;
    const isb_cache *cache;
    isb_page_pool pool;
    isb_shadow shadows[MAX_SHADOWS];
    int32_t n_shadows, n_used;

    order orders[MAX_SHADOWS];
    int32_t n_orders;

    /* The step that is being packed. */
    int32_t n_seqs;
    int32_t tokens[MAX_ROWS], cu_seqlens[MAX_SHADOWS + 1];
    int32_t start_positions[MAX_SHADOWS], slots[MAX_SHADOWS];
    const int32_t *page_tables[MAX_SHADOWS];
    isb_step step;
};

/* A model and its fine-tunes may differ in a few added tokens. */
static isb_status check_tokens(const isb_model *model, const isb_model *draft, isb_error *err)
{
    if (!model->tokenizer || !draft->tokenizer)
        return ISB_OK;
    int64_t n_ids = ISB_MIN(model->info.n_sampled_ids, draft->info.n_sampled_ids);
    int32_t n_unlike = 0;
    for (int64_t i = 0; i < COMPARED_TOKENS; i++) {
        char rooms[2][ISB_SPECIAL_BYTES];
        int32_t token = (int32_t)(i * n_ids / COMPARED_TOKENS);
        isb_string a = isb_token_spelling(model->tokenizer, token, rooms[0]);
        isb_string b = isb_token_spelling(draft->tokenizer, token, rooms[1]);
        n_unlike +=
            a.n_bytes != b.n_bytes || (a.n_bytes > 0 && memcmp(a.text, b.text, a.n_bytes) != 0);
    }
    if (n_unlike > COMPARED_TOKENS / 16)
        return isb_fail(err, ISB_INVALID,
                        "the draft model has another tokenizer than the model, so its drafts "
                        "would be of no use");
    return ISB_OK;
}

static isb_status create_cache(isb_drafter *drafter, isb_engine_options *options, isb_error *err)
{
    const isb_model_info *info = &drafter->model->info;
    int32_t page_tokens = isb_forward_describe(drafter->forward).page_tokens;
    uint64_t budget = isb_forward_free_bytes(drafter->forward) / MEMORY_SHARE;
    if (options->max_cache_bytes > 0) {
        budget = ISB_MIN(budget, (uint64_t)options->max_cache_bytes / MEMORY_SHARE);
        options->max_cache_bytes -= (int64_t)budget;
    }
    uint64_t shadow_bytes = 2 * info->state_bytes_per_sequence;
    uint64_t n_affordable = shadow_bytes ? budget / 2 / shadow_bytes : MAX_SHADOWS;
    drafter->n_shadows = (int32_t)ISB_MIN((uint64_t)drafter->n_shadows, n_affordable);
    budget -= (uint64_t)drafter->n_shadows * shadow_bytes;

    int64_t n_tokens = options->cache_tokens > 0
                           ? options->cache_tokens
                           : (int64_t)drafter->n_shadows * info->context_tokens;
    n_tokens = ISB_MIN(n_tokens, (int64_t)(budget / ISB_MAX(info->cache_bytes_per_token, 1)));
    int32_t n_pages = (int32_t)(ISB_MIN(n_tokens, MAX_CACHE_TOKENS) / page_tokens) + 1;
    ISB_TRY(isb_pages_init(&drafter->pool, n_pages, page_tokens, INT32_MAX, err));
    return isb_forward_create_cache(drafter->forward, n_pages, info->window_tokens ? n_pages : 0,
                                    shadow_bytes ? 2 * drafter->n_shadows : 0, &drafter->cache,
                                    err);
}

isb_status isb_drafter_create(const isb_model *model, isb_engine_options *options,
                              isb_drafter **out, isb_error *err)
{
    *out = NULL;
    const isb_model *draft = options->draft_model;
    if (draft->asleep)
        return isb_fail(err, ISB_INVALID, "the draft model is asleep");
    ISB_TRY(check_tokens(model, draft, err));
    isb_drafter *drafter = calloc(1, sizeof *drafter);
    if (!drafter)
        return isb_fail_memory(err);
    drafter->model = draft;
    drafter->n_changes = draft->n_changes;
    drafter->n_sleeps = draft->n_sleeps;
    drafter->n_valid_ids = model->info.n_sampled_ids;
    drafter->poison = options->poison;
    drafter->n_shadows = ISB_MIN(options->max_batch, MAX_SHADOWS);
    isb_status status = isb_forward_create(draft, options->threads, MAX_ROWS, drafter->n_shadows,
                                           &drafter->forward, err);
    if (status == ISB_OK)
        status = create_cache(drafter, options, err);
    if (status == ISB_OK)
        *out = drafter;
    else
        isb_drafter_destroy(drafter);
    return status;
}

void isb_drafter_destroy(isb_drafter *drafter)
{
    if (!drafter)
        return;
    isb_pages_release(&drafter->pool);
    isb_forward_destroy(drafter->forward);
    free(drafter);
}

void isb_shadow_release(isb_shadow *shadow)
{
    if (!shadow)
        return;
    while (shadow->n_pages > 0)
        isb_pages_drop(&shadow->drafter->pool, shadow->pages[--shadow->n_pages]);
    shadow->drafter->n_used--;
    free(shadow->pages);
    *shadow = (isb_shadow){0};
}

int32_t isb_drafter_reach(const isb_drafter *drafter, const isb_sequence *sequence,
                          int32_t n_wanted)
{
    const isb_model *draft = drafter->model;
    const isb_shadow *shadow = sequence->shadow;
    if (draft->n_sleeps != drafter->n_sleeps || isb_model_check_whole(draft, NULL) != ISB_OK ||
        (!shadow && drafter->n_used == drafter->n_shadows))
        return 0;
    int32_t n_pages = (shadow ? shadow->n_pages : 0) + isb_pages_available(&drafter->pool);
    int32_t room = ISB_MIN(n_pages * drafter->pool.page_tokens, draft->info.context_tokens);
    return ISB_MAX(ISB_MIN(n_wanted, room - sequence->job.n_tokens), 0);
}

int32_t isb_drafter_lag(const isb_sequence *sequence)
{
    int32_t n_computed = sequence->shadow ? sequence->shadow->n_computed : 0;
    return ISB_MAX(sequence->job.n_tokens - n_computed - NEAR_TOKENS, 0);
}

/* Adds a sequence's tokens from `start` to `end` to the step. */
static void pack(isb_drafter *drafter, const isb_sequence *sequence, int32_t start, int32_t end)
{
    int32_t seq = drafter->n_seqs++;
    int32_t row = drafter->cu_seqlens[seq];
    for (const int32_t *token = sequence->tokens + start; token < sequence->tokens + end; token++)
        drafter->tokens[row++] = *token < drafter->model->info.vocab_size ? *token : 0;
    drafter->cu_seqlens[seq + 1] = row;
    drafter->start_positions[seq] = start;
    drafter->page_tables[seq] = sequence->shadow->pages;
    int32_t own_slot = 2 * (int32_t)(sequence->shadow - drafter->shadows);
    bool is_draft = start >= sequence->job.n_tokens;
    drafter->slots[seq] = own_slot + is_draft;
    if (!is_draft)
        sequence->shadow->n_computed = end;
    if (start == sequence->job.n_tokens && drafter->cache->n_slots > 0)
        isb_cache_copy_slot(drafter->cache, own_slot + 1, own_slot);
}

static isb_status launch(isb_drafter *drafter, isb_error *err)
{
    drafter->step = (isb_step){
        .n_rows = drafter->cu_seqlens[drafter->n_seqs],
        .n_seqs = drafter->n_seqs,
        .tokens = drafter->tokens,
        .cu_seqlens = drafter->cu_seqlens,
        .start_positions = drafter->start_positions,
        .page_tables = drafter->page_tables,
        .slots = drafter->cache->n_slots > 0 ? drafter->slots : NULL,
    };
    drafter->n_seqs = 0;
    return isb_forward_launch(drafter->forward, &drafter->step, drafter->poison, err);
}

static isb_shadow *open_shadow(isb_drafter *drafter, const isb_sequence *sequence)
{
    isb_shadow *shadow = drafter->shadows;
    while (shadow->pages)
        shadow++;
    int32_t n_pages = ISB_CEIL_DIV(sequence->max_length, drafter->pool.page_tokens);
    *shadow = (isb_shadow){drafter, .pages = calloc((size_t)ISB_MIN(n_pages, drafter->pool.n_pages),
                                                    sizeof *shadow->pages)};
    drafter->n_used += shadow->pages != NULL;
    return shadow->pages ? shadow : NULL;
}

static isb_status catch_up(isb_drafter *drafter, const isb_sequence *sequence, isb_error *err)
{
    while (isb_drafter_lag(sequence) > 0) {
        int32_t start = sequence->shadow->n_computed;
        pack(drafter, sequence, start, ISB_MIN(start + MAX_ROWS, sequence->job.n_tokens - 1));
        ISB_TRY(launch(drafter, err));
        ISB_TRY(isb_forward_collect(drafter->forward, NULL, err));
    }
    return ISB_OK;
}

isb_status isb_drafter_add(isb_drafter *drafter, isb_sequence *sequence, int32_t *n_drafts,
                           isb_error *err)
{
    for (int32_t i = 0; drafter->n_changes != drafter->model->n_changes && i < MAX_SHADOWS; i++)
        drafter->shadows[i].n_computed = 0;
    drafter->n_changes = drafter->model->n_changes;

    *n_drafts = isb_drafter_reach(drafter, sequence, *n_drafts);
    if (*n_drafts > 0 && !sequence->shadow)
        sequence->shadow = open_shadow(drafter, sequence);
    isb_shadow *shadow = sequence->shadow;
    if (!shadow || *n_drafts == 0) {
        *n_drafts = 0;
        return ISB_OK;
    }
    while (shadow->n_pages * drafter->pool.page_tokens < sequence->job.n_tokens + *n_drafts)
        shadow->pages[shadow->n_pages++] = isb_pages_take(&drafter->pool);
    drafter->orders[drafter->n_orders++] = (order){sequence, n_drafts};
    isb_status status = catch_up(drafter, sequence, err);
    if (status != ISB_OK)
        drafter->n_orders = 0;
    return status;
}

/* Makes each order's draft at this index. */
static isb_status draft_next(isb_drafter *drafter, int32_t index, isb_error *err)
{
    int32_t last_rows[MAX_SHADOWS];
    isb_sample_row rows[MAX_SHADOWS];
    isb_token_value chosen[MAX_SHADOWS];
    for (int32_t i = 0; i < drafter->n_orders; i++) {
        const isb_sequence *sequence = drafter->orders[i].sequence;
        const isb_sample_row *own = &sequence->sampler;
        int32_t end = sequence->job.n_tokens + index;
        pack(drafter, sequence, index == 0 ? sequence->shadow->n_computed : end - 1, end);
        last_rows[i] = drafter->cu_seqlens[i + 1] - 1;
        rows[i] = (isb_sample_row){
            .forced_token = -1,
            .temperature = own->temperature,
            .top_k = own->top_k < drafter->model->info.vocab_size ? own->top_k : 0,
            .top_p = own->top_p,
            .min_p = own->min_p,
            .random = isb_sequence_random(sequence, end - 1),
        };
    }
    isb_sampling sampling = {.n_rows = drafter->n_orders, .rows = rows, .chosen = chosen};
    ISB_TRY(launch(drafter, err));
    isb_forward_logits(drafter->forward, last_rows, sampling.n_rows);
    isb_forward_sample(drafter->forward, 0, &sampling);
    ISB_TRY(isb_forward_collect(drafter->forward, &sampling, err));

    drafter->n_orders = 0;
    for (int32_t i = 0; i < sampling.n_rows; i++) {
        order own = drafter->orders[i];
        if (chosen[i].token >= 0 && chosen[i].token < drafter->n_valid_ids)
            own.sequence->tokens[own.sequence->job.n_tokens + index] = chosen[i].token;
        else
            *own.n_drafts = index;
        if (*own.n_drafts > index + 1)
            drafter->orders[drafter->n_orders++] = own;
    }
    return ISB_OK;
}

isb_status isb_drafter_run(isb_drafter *drafter, isb_error *err)
{
    isb_status status = ISB_OK;
    for (int32_t index = 0; status == ISB_OK && drafter->n_orders > 0; index++)
        status = draft_next(drafter, index, err);
    drafter->n_orders = 0;
    return status;
}
