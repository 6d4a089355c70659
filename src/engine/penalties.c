#include "engine/penalties.h"

#include "base/memory.h"

#include <math.h>
#include <stdlib.h>

struct isb_tally {
    int32_t token;
    int32_t n_generated;
    float bias;
    bool in_prompt;
};

bool isb_penalties_are_on(const isb_penalties *penalties)
{
    return penalties->repetition != 1 || penalties->presence != 0 || penalties->frequency != 0;
}

static isb_tally *tally_of(isb_penalties *penalties, int32_t token)
{
    int32_t low = 0;
    for (int32_t high = penalties->n_tallies; low < high;) {
        int32_t middle = (low + high) / 2;
        if (penalties->tallies[middle].token < token)
            low = middle + 1;
        else
            high = middle;
    }
    isb_tally *tally = &penalties->tallies[low];
    if (low == penalties->n_tallies || tally->token != token) {
        memmove(tally + 1, tally, (size_t)(penalties->n_tallies++ - low) * sizeof *tally);
        *tally = (isb_tally){.token = token};
    }
    return tally;
}

/* While they are sorted, n_generated holds each entry's place: biases must add up in that order. */
static int compare_entries(const void *left, const void *right)
{
    const isb_tally *a = left;
    const isb_tally *b = right;
    return a->token != b->token ? a->token - b->token : a->n_generated - b->n_generated;
}

static void add_entry(isb_penalties *penalties, int32_t token, float bias, bool in_prompt)
{
    penalties->tallies[penalties->n_tallies] =
        (isb_tally){token, penalties->n_tallies, bias, in_prompt};
    penalties->n_tallies++;
}

/* Leaves one tally for each token. */
static void merge_entries(isb_penalties *penalties)
{
    int32_t n_entries = penalties->n_tallies;
    isb_tally *tallies = penalties->tallies;
    qsort(tallies, (size_t)n_entries, sizeof *tallies, compare_entries);
    int32_t n_merged = 0;
    for (int32_t i = 0; i < n_entries; i++) {
        isb_tally entry = tallies[i];
        if (n_merged == 0 || tallies[n_merged - 1].token != entry.token)
            tallies[n_merged++] = (isb_tally){.token = entry.token};
        tallies[n_merged - 1].bias += entry.bias;
        tallies[n_merged - 1].in_prompt |= entry.in_prompt;
    }
    penalties->n_tallies = n_merged;
}

isb_status isb_penalties_init(isb_penalties *penalties, const isb_request *request, int32_t n_given,
                              int32_t max_tokens, int32_t first_banned, int32_t vocab_size,
                              isb_error *err)
{
    *penalties = (isb_penalties){request->repetition_penalty, request->presence_penalty,
                                 request->frequency_penalty, NULL, 0};
    size_t n_from_prompt = penalties->repetition != 1 ? (size_t)n_given : 0;
    size_t n_from_output =
        isb_penalties_are_on(penalties) ? (size_t)ISB_MIN(max_tokens - n_given, vocab_size) : 0;
    size_t n_banned = (size_t)ISB_MAX(vocab_size - first_banned, 0);
    size_t n_entries = n_banned + request->n_logit_bias + n_from_prompt + n_from_output + 1;
    penalties->tallies = n_entries <= INT32_MAX ? calloc(n_entries, sizeof(isb_tally)) : NULL;
    if (!penalties->tallies)
        return isb_fail_memory(err);
    for (int32_t token = first_banned; token < vocab_size; token++)
        add_entry(penalties, token, -INFINITY, false);
    for (size_t i = 0; i < request->n_logit_bias; i++)
        add_entry(penalties, request->logit_bias[i].token, request->logit_bias[i].value, false);
    for (size_t i = 0; i < n_from_prompt; i++)
        add_entry(penalties, request->prompt[i], 0, true);
    merge_entries(penalties);
    return ISB_OK;
}

void isb_penalties_release(isb_penalties *penalties)
{
    free(penalties->tallies);
}

void isb_penalties_count(isb_penalties *penalties, int32_t generated_token)
{
    if (isb_penalties_are_on(penalties))
        tally_of(penalties, generated_token)->n_generated++;
}

void isb_penalties_write(const isb_penalties *penalties, isb_adjustment *out)
{
    for (int32_t i = 0; i < penalties->n_tallies; i++) {
        const isb_tally *tally = &penalties->tallies[i];
        bool generated = tally->n_generated > 0;
        float subtracted =
            generated ? penalties->presence + penalties->frequency * (float)tally->n_generated : 0;
        out[i] = (isb_adjustment){
            .token = tally->token,
            .penalty = generated || tally->in_prompt ? penalties->repetition : 1,
            .offset = tally->bias - subtracted,
        };
    }
}
