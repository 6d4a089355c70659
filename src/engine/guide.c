#include "engine/guide.h"

void isb_guide_init(isb_guide *guide, const isb_request *request, isb_token_list end_tokens)
{
    if (!request->rule)
        return;
    *guide = (isb_guide){isb_rule_hold(request->rule), end_tokens,
                         .shows_end_token = request->include_stop_str_in_output};
    for (size_t i = 0; i < request->n_stop; i++)
        guide->longest_stop_bytes = ISB_MAX(guide->longest_stop_bytes, request->stop[i].n_bytes);
}

void isb_guide_release(isb_guide *guide)
{
    isb_matcher_destroy(guide->matcher);
    isb_rule_destroy(guide->rule);
}

isb_status isb_guide_status(const isb_guide *guide, isb_error *err)
{
    if (guide->lacks_memory)
        return isb_fail_memory(err);
    return guide->matcher ? isb_matcher_status(guide->matcher, err) : ISB_OK;
}

void isb_guide_follow(isb_guide *guide, isb_token_list completion)
{
    if (guide->rule && !guide->matcher && !guide->lacks_memory)
        guide->lacks_memory = isb_matcher_create(guide->rule, &guide->matcher, NULL) != ISB_OK;
    while (guide->matcher && guide->n_taken < completion.n_ids) {
        isb_matcher_take(guide->matcher, completion.ids[guide->n_taken++]);
        guide->mask = NULL;
    }
}

/* What counts is the text that the caller will get. A rule may also name a special end token. */
static bool may_end_with(const isb_guide *guide, int32_t token)
{
    char room[ISB_SPECIAL_BYTES];
    isb_string spelling = isb_token_spelling(guide->rule->index->tokenizer, token, room);
    bool is_special = spelling.text == room;
    if (!is_special && guide->shows_end_token && spelling.n_bytes > 0)
        return isb_matcher_is_satisfied_after(guide->matcher, token);
    return isb_matcher_is_satisfied(guide->matcher) ||
           (is_special && isb_matcher_is_satisfied_after(guide->matcher, token));
}

const uint32_t *isb_guide_mask(isb_guide *guide, isb_token_list completion)
{
    isb_guide_follow(guide, completion);
    if (guide->mask || !guide->matcher)
        return guide->mask;
    uint32_t *mask = isb_matcher_mask(guide->matcher);
    for (size_t i = 0; i < guide->end_tokens.n_ids; i++) {
        uint32_t token = (uint32_t)guide->end_tokens.ids[i];
        if (token / 32 >= guide->rule->index->n_words)
            continue;
        mask[token / 32] &= ~(1U << token % 32);
        if (may_end_with(guide, (int32_t)token))
            isb_set_bit(mask, token);
    }
    return guide->mask = mask;
}

bool isb_guide_is_satisfied(const isb_guide *guide)
{
    return guide->matcher && isb_matcher_is_satisfied(guide->matcher);
}

bool isb_guide_is_complete(const isb_guide *guide)
{
    return guide->matcher && isb_matcher_is_complete(guide->matcher);
}

bool isb_guide_allows_stops(const isb_guide *guide, int32_t last_token)
{
    if (!guide->matcher || guide->longest_stop_bytes == 0)
        return !guide->rule;
    char room[ISB_SPECIAL_BYTES];
    size_t n_bytes = isb_token_spelling(guide->rule->index->tokenizer, last_token, room).n_bytes;
    return isb_matcher_spare_bytes(guide->matcher) >= n_bytes + guide->longest_stop_bytes - 1;
}
