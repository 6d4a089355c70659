#include "app/cli/trial.h"

#include "app/base/terminal.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

void release_probe(probe *subject)
{
    release_request(&subject->parsed);
    free(subject->token_ids);
    free(subject->spoilt_ids);
    free(subject->logprobs);
    free(subject->digests);
}

static void *copy_of(const void *items, size_t n_items, size_t item_bytes)
{
    void *copy = calloc(n_items + 1, item_bytes);
    return copy && n_items ? memcpy(copy, items, n_items * item_bytes) : copy;
}

static bool record(probe *subject, const isb_result *result, isb_error *err)
{
    subject->n_tokens = result->n_tokens;
    subject->token_ids = copy_of(result->token_ids, result->n_tokens, sizeof(int32_t));
    subject->spoilt_ids = copy_of(result->token_ids, result->n_tokens, sizeof(int32_t));
    for (size_t i = 0; subject->spoilt_ids && i < result->n_tokens; i += 3)
        subject->spoilt_ids[i] = subject->spoilt_ids[i] == 0;
    subject->logprobs = copy_of(result->logprobs, result->n_reported, sizeof(float));
    subject->digests = copy_of(result->digests, result->n_reported, sizeof(uint64_t));
    return (subject->token_ids && subject->spoilt_ids && subject->logprobs && subject->digests) ||
           fail_memory(err);
}

static uint32_t bits_of(float value)
{
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

/* If `result` is not what the probe gave alone, says where they first differ. */
static bool matches_probe(const probe *subject, const isb_result *result, bool may_be_shorter,
                          isb_error *difference)
{
    for (size_t i = 0; i < result->n_reported; i++) {
        size_t position = result->first_reported + i;
        if (position >= subject->n_tokens)
            return fail(difference, "%s, position %zu: alone it ends here", subject->name,
                        position);
        uint64_t digest = subject->digests[position - 1];
        float logprob = subject->logprobs[position - 1];
        if (result->digests[i] != digest)
            return fail(difference,
                        "%s, position %zu: the logits hash to %016" PRIx64
                        ", but alone to %016" PRIx64,
                        subject->name, position, result->digests[i], digest);
        if (result->token_ids[position] != subject->token_ids[position])
            return fail(difference, "%s, position %zu: token %d, but alone %d", subject->name,
                        position, result->token_ids[position], subject->token_ids[position]);
        if (bits_of(result->logprobs[i]) != bits_of(logprob))
            return fail(difference, "%s, position %zu: log-probability %a, but alone %a",
                        subject->name, position, (double)result->logprobs[i], (double)logprob);
    }
    return may_be_shorter || result->n_tokens == subject->n_tokens ||
           fail(difference, "%s, position %zu: it ends here, but alone goes on", subject->name,
                result->n_tokens);
}

static bool judge(isb_engine *engine, const isb_result *result, trial_outcome *outcome,
                  isb_error *err)
{
    const entrant *entry = result->user;
    if (result->finish == ISB_UNFINISHED) {
        if (entry->role == CANCELLED && result->n_tokens > result->n_prompt_tokens)
            isb_engine_cancel(engine, result->id);
        return true;
    }
    outcome->n_cancelled += result->finish == ISB_CANCELLED;
    outcome->n_failed += result->finish == ISB_FAILED;
    outcome->n_cached_tokens += result->n_cached_tokens;
    if (entry->role == DOOMED)
        return true;
    if (entry->role == RECORDED)
        return result->finish == ISB_FAILED
                   ? fail(err, "%s: %s", entry->subject->name, result->error->message)
                   : record(entry->subject, result, err);

    isb_error difference;
    bool same = result->finish == ISB_FAILED
                    ? fail(&difference, "%s, position %zu: it fails, but not alone: %s",
                           entry->subject->name, result->n_tokens, result->error->message)
                    : matches_probe(entry->subject, result, entry->role != COMPARED, &difference);
    if (!same && outcome->n_mismatches++ == 0)
        outcome->first_mismatch = difference;
    outcome->n_sequences++;
    for (size_t position = result->n_prompt_tokens; position + 1 < result->n_tokens; position++)
        outcome->n_chunk_crossings += position % SCAN_CHUNK_TOKENS == 0;
    outcome->n_positions += result->n_reported;
    return true;
}

static bool submit(isb_engine *engine, entrant *entry, trial_outcome *outcome, isb_error *err)
{
    isb_error cause;
    entry->request.user = entry;
    outcome->n_late += isb_engine_describe(engine)->n_running > 0;
    if (isb_engine_submit(engine, &entry->request, NULL, &cause) == ISB_OK)
        return true;
    outcome->n_failed++;
    return entry->role == DOOMED || fail(err, "%s: %s", entry->subject->name, cause.message);
}

bool run_trial(isb_engine *engine, const char *title, entrant *entrants, size_t n_entrants,
               trial_outcome *outcome, isb_error *err)
{
    size_t n_arrived = 0;
    for (uint64_t step = 0; n_arrived < n_entrants || isb_engine_busy(engine); step++) {
        if (interruption())
            return fail(err, "interrupted");
        for (; n_arrived < n_entrants && entrants[n_arrived].arrival_step <= step; n_arrived++)
            if (!submit(engine, &entrants[n_arrived], outcome, err))
                return false;
        if (!isb_engine_busy(engine))
            continue;
        if (isb_engine_step(engine, err) != ISB_OK)
            return false;
        for (const isb_result *result; (result = isb_engine_next_result(engine));) {
            entrant *entry = result->user;
            outcome->n_overtakings +=
                !entry->has_result && entry > entrants && !entry[-1].has_result;
            entry->has_result = true;
            if (!judge(engine, result, outcome, err))
                return false;
        }
        show_progress("%s: step %" PRIu64, title, step + 1);
    }
    return true;
}
