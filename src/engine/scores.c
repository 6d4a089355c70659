#include "engine/scores.h"

#include "base/memory.h"

#include <stdlib.h>
#include <string.h>

typedef struct token_score {
    isb_token_value chosen;
    uint64_t digest;
} token_score;

typedef struct page_scores {
    isb_page_notes base;
    int32_t n_top;
    bool has_digests;
    int32_t next_token;
    isb_token_value *top;  /* [page_tokens + 1][n_top], after `entries` */
    token_score entries[]; /* [page_tokens + 1] */
} page_scores;

static page_scores *scores_of(const isb_page_pool *pool, int32_t page)
{
    return (page_scores *)isb_pages_notes(pool, page);
}

bool isb_scores_suit(const isb_page_pool *pool, int32_t page, const isb_job *job)
{
    const page_scores *scores = scores_of(pool, page);
    return scores && scores->n_top >= job->scoring.n_top &&
           (scores->has_digests || !job->scoring.wants_digests);
}

int32_t isb_scores_next_token(const isb_page_pool *pool, int32_t page)
{
    return scores_of(pool, page)->next_token;
}

void isb_scores_start(isb_page_pool *pool, isb_job *job)
{
    isb_job_scoring *scoring = &job->scoring;
    int32_t page_tokens = pool->page_tokens;
    scoring->next_inherited = job->first_logit;
    scoring->inherited_end = job->n_computed;

    /* The first token of all has no score. Any other page needs the position before it. */
    int32_t first = job->first_logit == 0 ? 0 : job->first_logit / page_tokens + 1;
    scoring->first_kept_page = scoring->kept_pages_end = ISB_MAX(first, job->n_prefix_pages);
    size_t n_entries = (size_t)page_tokens + 1;
    size_t entry_bytes = sizeof(token_score) + (size_t)scoring->n_top * sizeof(isb_token_value);
    while (scoring->kept_pages_end < scoring->raw_end / page_tokens) {
        page_scores *scores = malloc(sizeof *scores + n_entries * entry_bytes);
        if (!scores)
            return;
        int32_t index = scoring->kept_pages_end++;
        *scores = (page_scores){.n_top = scoring->n_top,
                                .has_digests = scoring->wants_digests,
                                .next_token = job->tokens[(ptrdiff_t)(index + 1) * page_tokens],
                                .top = (isb_token_value *)(scores->entries + n_entries)};
        isb_pages_set_notes(pool, job->pages[index], &scores->base);
    }
}

static page_scores *own_scores(const isb_page_pool *pool, const isb_job *job, int32_t index)
{
    bool is_own = index >= job->scoring.first_kept_page && index < job->scoring.kept_pages_end;
    return is_own ? scores_of(pool, job->pages[index]) : NULL;
}

void isb_scores_pass_on(isb_page_pool *pool, const isb_job *job, int32_t index, int32_t known)
{
    page_scores *own = own_scores(pool, job, index);
    /* A holder of that page may count on the scores that it has. */
    bool may_change = !scores_of(pool, known) || !isb_pages_is_held(pool, known);
    if (own && may_change && !isb_scores_suit(pool, known, job))
        isb_pages_set_notes(pool, known, &own->base);
}

bool isb_scores_inherit(const isb_page_pool *pool, isb_job *job, isb_outcome *out)
{
    isb_job_scoring *scoring = &job->scoring;
    if (scoring->next_inherited >= scoring->inherited_end)
        return false;
    int32_t token_index = ++scoring->next_inherited;
    int32_t index = ISB_MIN(token_index, scoring->inherited_end - 1) / pool->page_tokens;
    const page_scores *scores = scores_of(pool, job->pages[index]);
    ptrdiff_t entry = token_index - index * pool->page_tokens;
    *out = (isb_outcome){scores->entries[entry].chosen, scores->top + entry * scores->n_top,
                         scores->entries[entry].digest};
    return true;
}

static void write_entry(page_scores *scores, ptrdiff_t entry, isb_outcome outcome)
{
    if (!scores)
        return;
    scores->entries[entry] = (token_score){outcome.chosen, outcome.digest};
    memcpy(scores->top + entry * scores->n_top, outcome.top,
           (size_t)scores->n_top * sizeof *outcome.top);
}

void isb_scores_keep(const isb_page_pool *pool, const isb_job *job, int32_t position,
                     isb_outcome outcome)
{
    int32_t index = (position + 1) / pool->page_tokens;
    int32_t entry = (position + 1) % pool->page_tokens;
    write_entry(own_scores(pool, job, index), entry, outcome);
    if (entry == 0)
        write_entry(own_scores(pool, job, index - 1), pool->page_tokens, outcome);
}
