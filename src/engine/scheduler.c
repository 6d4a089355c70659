#include "engine/scheduler.h"

#include "base/memory.h"
#include "engine/preemption.h"
#include "engine/scores.h"

#include <string.h>

enum {
    /* A snapshot costs a copy and a cut in the prompt, so it must save at least this many tokens.
     */
    MIN_SNAPSHOT_GAIN = 64,
    /* Keeps planning cheap however many groups wait for room. */
    MAX_FAILED_STARTS = 64,
};

typedef struct plan {
    isb_jobs *jobs;
    bool prefix_cache;
    isb_engine_stats *stats;
    isb_piece *pieces;
    int32_t n_pieces;
    int32_t n_spare_tokens;
    int32_t n_failed_starts;
} plan;

static bool has_slots(const isb_jobs *jobs)
{
    return jobs->slots.n_slots > 0;
}

/* How much of a waiting job the prefix cache knows, in pages. */
typedef struct match {
    int32_t n_known;
    int32_t n_usable;
    isb_prefix prefix; /* of the usable ones */
    int32_t snapshot;
} match;

/* The cache holds no logits. So of the positions whose logits are wanted, it can spare a job only
 * those that it has scores of, and never the last. */
static int32_t cacheable_pages(const plan *step, const isb_job *job)
{
    int32_t end = ISB_MAX(job->first_logit, ISB_MIN(job->scoring.raw_end, job->n_tokens - 1));
    return step->prefix_cache ? end / step->jobs->pool.page_tokens : 0;
}

/* Lists the known pages in job->pages, without holding them. */
static match match_prefix(const plan *step, isb_job *job)
{
    const isb_page_pool *pool = &step->jobs->pool;
    match found = {.prefix = job->salt->root, .snapshot = ISB_NO_SLOT};
    isb_prefix prefix = found.prefix;
    int32_t first_window_page = 0; /* from which all are known */
    for (int32_t index = 0; index < cacheable_pages(step, job); index++) {
        int32_t end = (index + 1) * pool->page_tokens;
        const int32_t *tokens = job->tokens + end - pool->page_tokens;
        int32_t page = isb_pages_find(pool, &prefix, tokens);
        bool needs_scores = end > job->first_logit;
        if (page == ISB_NO_PAGE || (needs_scores && !isb_scores_suit(pool, page, job)))
            break;
        job->pages[index] = page;
        if (!isb_windows_find(&step->jobs->windows, &job->window, index, prefix, tokens))
            first_window_page = index + 1;
        /* The job cannot go on from here without the score of its next token. */
        if (needs_scores && isb_scores_next_token(pool, page) != job->tokens[end])
            continue;
        found.n_known = index + 1;
        if (isb_windows_first_page(&step->jobs->windows, end) < first_window_page)
            continue;
        int32_t snapshot = isb_slots_find(&step->jobs->slots, prefix);
        if (snapshot != ISB_NO_SLOT || !has_slots(step->jobs))
            found = (match){found.n_known, found.n_known, prefix, snapshot};
    }
    return found;
}

/* Marks the places that later jobs are likely to start from. */
static void plan_landmarks(const plan *step, isb_job *job, int32_t n_known_pages)
{
    const int32_t n_pages[] = {n_known_pages, cacheable_pages(step, job)};
    int32_t last = job->n_computed;
    for (size_t i = 0; i < ISB_COUNT(n_pages); i++) {
        int32_t position = n_pages[i] * step->jobs->pool.page_tokens;
        bool pays = step->jobs->slots.max_snapshots > 0 && position - last >= MIN_SNAPSHOT_GAIN;
        job->window.landmarks[i] = n_pages[i];
        job->snapshot_at[i] = pays ? position : 0;
        last = pays ? position : last;
    }
}

/* Whether another group is now computing a page that `job` needs and the cache lacks. Waiting for
 * it is quicker than computing it beside them. */
static bool follows_another(const plan *step, const isb_job *job, int32_t n_usable_pages)
{
    const isb_jobs *jobs = step->jobs;
    if (cacheable_pages(step, job) == n_usable_pages ||
        (has_slots(jobs) && jobs->slots.max_snapshots == 0))
        return false;
    for (const isb_group_queue *group = TAILQ_FIRST(&jobs->groups); group;
         group = TAILQ_NEXT(group, link)) {
        const isb_job *leader = TAILQ_LAST(&group->running, isb_job_queue);
        if (!leader || group == job->group || leader->salt != job->salt ||
            leader->last_step + 1 < jobs->slots.step)
            continue;
        int32_t n_pages = ISB_MAX(leader->n_prefix_pages, n_usable_pages) + 1;
        int32_t n_tokens = n_pages * jobs->pool.page_tokens;
        bool would_serve = n_tokens <= job->first_logit || n_tokens <= leader->scoring.raw_end;
        if (would_serve && n_pages <= cacheable_pages(step, job) && n_tokens <= leader->n_tokens &&
            memcmp(leader->tokens, job->tokens, (size_t)n_tokens * sizeof *job->tokens) == 0)
            return true;
    }
    return false;
}

/* Starts a waiting job if there is a slot, and pages for all the tokens it has now. */
static bool admit(plan *step, isb_job *job, int32_t *snapshot)
{
    isb_jobs *jobs = step->jobs;
    match found = match_prefix(step, job);
    /* A snapshot that this step takes is worth waiting for. */
    if ((found.snapshot != ISB_NO_SLOT && isb_slots_is_pending(&jobs->slots, found.snapshot)) ||
        follows_another(step, job, found.n_usable) || !isb_make_room(jobs, job, found.n_usable))
        return false;
    job->slot = isb_slots_take(&jobs->slots);
    if (job->slot == ISB_NO_SLOT && has_slots(jobs))
        return false;

    job->prefix = found.prefix;
    job->n_prefix_pages = found.n_usable;
    job->n_computed = found.n_usable * jobs->pool.page_tokens;
    job->turn_end = (int64_t)job->n_tokens + ISB_MAX(job->n_tokens - job->n_computed, ISB_TURN);
    if (!job->started)
        job->n_cached = job->n_computed;
    isb_jobs_start(jobs, job, found.n_usable);
    if (step->prefix_cache)
        isb_scores_start(&jobs->pool, job);
    step->stats->n_prefix_hit_tokens += (uint64_t)job->n_computed;
    plan_landmarks(step, job, found.n_known);
    *snapshot = found.snapshot;
    return true;
}

/* The next position at which the job's state is to be kept, or 0. */
static int32_t next_snapshot(const isb_job *job)
{
    for (size_t i = 0; i < ISB_COUNT(job->snapshot_at); i++)
        if (job->snapshot_at[i] > job->n_computed)
            return job->snapshot_at[i];
    return 0;
}

void isb_remember_pages(isb_jobs *jobs, isb_job *job)
{
    int32_t page_tokens = jobs->pool.page_tokens;
    int32_t n_known = ISB_MIN(job->n_computed, job->n_tokens - (job->awaited_token != 0));
    while (job->n_prefix_pages < n_known / page_tokens) {
        int32_t index = job->n_prefix_pages++;
        const int32_t *tokens = job->tokens + (ptrdiff_t)index * page_tokens;
        int32_t known =
            isb_pages_remember(&jobs->pool, job->pages[index], job->salt, &job->prefix, tokens);
        isb_windows_remember(&jobs->windows, &job->window, index, job->prefix, tokens);
        isb_scores_pass_on(&jobs->pool, job, index, known);
    }
}

/* Adds as many tokens to a piece as its job has, and its group, the step and the window's pool can
 * spare. */
static void extend(plan *step, isb_piece *piece)
{
    isb_jobs *jobs = step->jobs;
    isb_job *job = piece->job;
    int32_t snapshot_at = next_snapshot(job);
    int32_t n_left = (snapshot_at ? snapshot_at : job->n_tokens) - job->n_computed;
    int32_t n_spare = ISB_MIN(job->group->n_spare_tokens, step->n_spare_tokens);
    int32_t wanted_end = job->n_computed + ISB_MIN(n_left, n_spare);
    int32_t end = isb_windows_reach(&jobs->windows, &job->window, wanted_end);
    int32_t n_tokens = end - job->n_computed;
    piece->n_tokens += n_tokens;
    job->n_computed += n_tokens;
    job->last_step = jobs->slots.step;
    job->group->n_spare_tokens -= n_tokens;
    job->group->cut = n_tokens < n_left && end == wanted_end ? piece : NULL;
    step->n_spare_tokens -= n_tokens;

    /* Remembered at once, so that requests of one step share their common start. */
    if (step->prefix_cache)
        isb_remember_pages(jobs, job);

    if (job->n_computed == snapshot_at && isb_slots_find(&jobs->slots, job->prefix) == ISB_NO_SLOT)
        piece->save_to = isb_slots_reserve_snapshot(&jobs->slots, job->prefix);
}

/* The piece that the group's next tokens go into, or NULL if it can have no more. */
static isb_piece *next_piece(plan *step, isb_group_queue *group)
{
    if (group->cut)
        return group->cut;
    if (step->n_pieces == step->stats->max_batch)
        return NULL;
    int32_t snapshot = ISB_NO_SLOT;
    /* When planning ahead, a job may have nothing left but to get its last token. */
    while (group->next_job && group->next_job->n_computed == group->next_job->n_tokens)
        group->next_job = TAILQ_NEXT(group->next_job, link);
    isb_job *job = group->next_job;
    if (job) {
        group->next_job = TAILQ_NEXT(job, link);
    } else {
        job = TAILQ_FIRST(&group->waiting);
        if (!job || step->n_failed_starts == MAX_FAILED_STARTS)
            return NULL;
        if (!admit(step, job, &snapshot)) {
            step->n_failed_starts++;
            return NULL;
        }
    }
    step->pieces[step->n_pieces] =
        (isb_piece){job, job->n_computed, 0, snapshot, ISB_NO_SLOT, .backup = ISB_NO_SLOT};
    return &step->pieces[step->n_pieces++];
}

/* Serves the groups in turn, a piece at a time, with up to `share` tokens for each. */
static void deal(plan *step, int32_t share)
{
    struct isb_group_list *groups = &step->jobs->groups;
    STAILQ_HEAD(, isb_group_queue) round = STAILQ_HEAD_INITIALIZER(round);
    for (isb_group_queue *group = TAILQ_FIRST(groups); group; group = TAILQ_NEXT(group, link)) {
        group->n_spare_tokens = share;
        STAILQ_INSERT_TAIL(&round, group, round_link);
    }
    for (isb_group_queue *group; step->n_spare_tokens > 0 && (group = STAILQ_FIRST(&round));) {
        STAILQ_REMOVE_HEAD(&round, round_link);
        isb_piece *piece = next_piece(step, group);
        if (!piece)
            continue;
        extend(step, piece);
        TAILQ_REMOVE(groups, group, link);
        TAILQ_INSERT_TAIL(groups, group, link);
        if (group->n_spare_tokens > 0)
            STAILQ_INSERT_TAIL(&round, group, round_link);
    }
}

static void count_piece(isb_engine_stats *stats, const isb_piece *piece)
{
    int32_t end = piece->start + piece->n_tokens;
    stats->n_snapshots_taken += piece->save_to != ISB_NO_SLOT;
    stats->n_computed_tokens += (uint64_t)piece->n_tokens;
    stats->n_prompt_cuts += end < piece->job->n_tokens;
    stats->n_page_crossings += (uint64_t)((end - 1) / stats->page_tokens -
                                          ISB_MAX(piece->start - 1, 0) / stats->page_tokens);
}

int32_t isb_plan_step(isb_jobs *jobs, bool prefix_cache, isb_engine_stats *stats, isb_piece *pieces)
{
    if (jobs->n_groups == 0)
        return 0;
    plan step = {jobs, prefix_cache, stats, pieces, .n_spare_tokens = stats->max_step_tokens};
    jobs->slots.step++;
    isb_grow_jobs(jobs);
    for (isb_group_queue *group = TAILQ_FIRST(&jobs->groups); group;
         group = TAILQ_NEXT(group, link)) {
        group->next_job = TAILQ_FIRST(&group->running);
        group->cut = NULL;
    }
    int32_t n_shares = (int32_t)ISB_MIN(jobs->n_groups, (size_t)stats->max_batch);
    deal(&step, stats->max_step_tokens / n_shares);
    if (n_shares > 1)
        deal(&step, stats->max_step_tokens);
    for (int32_t i = 0; i < step.n_pieces; i++)
        count_piece(stats, &pieces[i]);
    return step.n_pieces;
}

bool isb_may_add_drafts(const isb_jobs *jobs, const isb_piece *piece)
{
    int32_t page_tokens = jobs->pool.page_tokens;
    return !has_slots(jobs) ||
           piece->start / page_tokens == (piece->start + piece->n_tokens) / page_tokens;
}

void isb_add_drafts(isb_jobs *jobs, isb_piece *piece, int32_t n_drafts)
{
    isb_job *job = piece->job;
    piece->n_drafts = piece->n_standing = 0;
    if (n_drafts == 0)
        return;
    piece->backup = isb_slots_borrow(&jobs->slots);
    if (has_slots(jobs) && piece->backup == ISB_NO_SLOT)
        return;
    int32_t room = (job->n_pages + isb_pages_available(&jobs->pool)) * jobs->pool.page_tokens;
    int32_t end =
        isb_windows_reach(&jobs->windows, &job->window, ISB_MIN(job->n_tokens + n_drafts, room));
    isb_jobs_fit_pages(jobs, job, end);
    piece->n_drafts = piece->n_standing = end - job->n_tokens;
    if (piece->n_drafts == 0 && piece->backup != ISB_NO_SLOT) {
        isb_slots_drop(&jobs->slots, piece->backup);
        piece->backup = ISB_NO_SLOT;
    }
}

void isb_settle_drafts(isb_jobs *jobs, bool prefix_cache, isb_engine_stats *stats,
                       const isb_piece *piece)
{
    isb_job *job = piece->job;
    stats->n_drafted_tokens += (uint64_t)piece->n_drafts;
    stats->n_accepted_tokens += (uint64_t)piece->n_standing;
    if (has_slots(jobs) && piece->n_standing < piece->n_drafts) {
        /* The state has taken in a wrong token. The right ones run again, in the next step. */
        isb_slots_drop(&jobs->slots, job->slot);
        job->slot = piece->backup;
        job->n_computed = piece->start;
        stats->n_computed_tokens -= (uint64_t)piece->n_tokens;
    } else {
        if (has_slots(jobs))
            isb_slots_drop(&jobs->slots, piece->backup);
        job->n_computed += piece->n_standing;
        stats->n_computed_tokens += (uint64_t)piece->n_standing;
    }
    /* The job's newest token may need a page that is not to be had yet. */
    isb_jobs_fit_pages(jobs, job, ISB_MIN(job->n_tokens, job->n_pages * jobs->pool.page_tokens));
    isb_windows_trim(&jobs->windows, &job->window, job->n_tokens);
    if (prefix_cache)
        isb_remember_pages(jobs, job);
}
