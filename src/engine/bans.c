#include "engine/bans.h"

#include "base/memory.h"

#include <math.h>
#include <stdlib.h>

/* Bans `token` while the completion ends in `before` and has fewer than `until` tokens. */
struct isb_ban {
    int32_t token;
    int32_t until;
    const int32_t *before;
    size_t n_before;
};

/* For ids, and for structs that begin with one. */
static int compare_tokens(const void *a, const void *b)
{
    return *(const int32_t *)a - *(const int32_t *)b;
}

static size_t sort_distinct(int32_t *tokens, size_t n_tokens)
{
    qsort(tokens, n_tokens, sizeof *tokens, compare_tokens);
    size_t n_distinct = 1;
    for (size_t i = 1; i < n_tokens; i++)
        if (tokens[i] != tokens[n_distinct - 1])
            tokens[n_distinct++] = tokens[i];
    return n_distinct;
}

static void ban_early_ends(isb_bans *bans, const int32_t *ends, size_t n_ends, int32_t min_tokens)
{
    for (size_t i = 0; min_tokens > 0 && i < n_ends; i++)
        if (ends[i] >= 0 && ends[i] < bans->vocab_size)
            bans->rules[bans->n_rules++] = (isb_ban){ends[i], min_tokens, bans->word_tokens, 0};
}

static void ban_words(isb_bans *bans, const isb_token_list *words, size_t n_words)
{
    int32_t *copy = bans->word_tokens;
    for (size_t i = 0; i < n_words; i++) {
        size_t n_before = words[i].n_ids - 1;
        memcpy(copy, words[i].ids, n_before * sizeof *copy);
        bans->rules[bans->n_rules++] = (isb_ban){words[i].ids[n_before], INT32_MAX, copy, n_before};
        copy += n_before;
    }
}

isb_status isb_bans_init(isb_bans *bans, const isb_request *request, const int32_t *end_tokens,
                         size_t n_end_tokens, int32_t vocab_size, isb_error *err)
{
    *bans = (isb_bans){.vocab_size = vocab_size, .n_allowed = request->n_allowed_token_ids};
    if (bans->n_allowed > 0) {
        bans->allowed =
            isb_duplicate(request->allowed_token_ids, bans->n_allowed * sizeof *bans->allowed);
        if (!bans->allowed)
            return isb_fail_memory(err);
        bans->n_allowed = sort_distinct(bans->allowed, bans->n_allowed);
    }
    if (request->n_bad_words == 0 && request->min_tokens == 0)
        return ISB_OK;

    size_t n_word_tokens = 0;
    for (size_t i = 0; i < request->n_bad_words; i++)
        n_word_tokens += request->bad_words[i].n_ids;
    bans->word_tokens = calloc(n_word_tokens + 1, sizeof *bans->word_tokens);
    bans->rules = calloc(request->n_bad_words + n_end_tokens + request->n_stop_token_ids + 1,
                         sizeof *bans->rules);
    if (!bans->word_tokens || !bans->rules)
        return isb_fail_memory(err);
    ban_words(bans, request->bad_words, request->n_bad_words);
    /* As in vLLM, the model's end tokens are banned even under ignore_eos. */
    ban_early_ends(bans, end_tokens, n_end_tokens, request->min_tokens);
    ban_early_ends(bans, request->stop_token_ids, request->n_stop_token_ids, request->min_tokens);
    qsort(bans->rules, bans->n_rules, sizeof *bans->rules, compare_tokens);
    return ISB_OK;
}

void isb_bans_release(isb_bans *bans)
{
    free(bans->allowed);
    free(bans->rules);
    free(bans->word_tokens);
}

int32_t isb_bans_room(const isb_bans *bans, int32_t n_listed)
{
    size_t most = ISB_MAX((size_t)n_listed, bans->n_allowed) + bans->n_rules;
    return (int32_t)ISB_MIN(most, (size_t)bans->vocab_size);
}

/* Makes the list that of the allowed tokens, each with the adjustment that it had. */
static void list_allowed(const isb_bans *bans, isb_adjustment *list, int32_t n_listed)
{
    int32_t n_kept = 0;
    for (int32_t i = 0; i < n_listed; i++)
        if (bsearch(&list[i], bans->allowed, bans->n_allowed, sizeof(int32_t), compare_tokens))
            list[n_kept++] = list[i];
    /* Going down, it never overwrites one that it has yet to read. */
    for (size_t i = bans->n_allowed; i-- > 0;) {
        bool is_listed = n_kept > 0 && list[n_kept - 1].token == bans->allowed[i];
        list[i] = is_listed ? list[--n_kept] : (isb_adjustment){bans->allowed[i], 1, 0};
    }
}

static bool holds(const isb_ban *rule, const int32_t *completion, int32_t n_generated)
{
    return n_generated < rule->until && rule->n_before <= (size_t)n_generated &&
           memcmp(completion + n_generated - rule->n_before, rule->before,
                  rule->n_before * sizeof *completion) == 0;
}

int32_t isb_bans_apply(const isb_bans *bans, const int32_t *completion, int32_t n_generated,
                       isb_adjustment *list, int32_t n_listed)
{
    if (bans->allowed) {
        list_allowed(bans, list, n_listed);
        n_listed = (int32_t)bans->n_allowed;
    }
    size_t n_sorted = (size_t)n_listed;
    int32_t last_banned = -1;
    for (size_t i = 0; i < bans->n_rules; i++) {
        const isb_ban *rule = &bans->rules[i];
        if (rule->token == last_banned || !holds(rule, completion, n_generated))
            continue;
        last_banned = rule->token;
        isb_adjustment *found = bsearch(&rule->token, list, n_sorted, sizeof *list, compare_tokens);
        *(found ? found : &list[n_listed++]) = (isb_adjustment){rule->token, 1, -INFINITY};
    }
    return n_listed;
}
