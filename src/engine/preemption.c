#include "engine/preemption.h"

#include "base/memory.h"

/* The youngest job of all; but a group that would still be the larger gives way first. */
static isb_job *choose_for_growth(const isb_jobs *jobs)
{
    isb_job *youngest = NULL;
    isb_job *of_largest = NULL;
    int64_t most_left = 0;
    for (isb_group_queue *group = TAILQ_FIRST(&jobs->groups); group;
         group = TAILQ_NEXT(group, link)) {
        isb_job *last = TAILQ_LAST(&group->running, isb_job_queue);
        if (last && (!youngest || last->id > youngest->id))
            youngest = last;
        if (last && group->n_pages - last->n_pages > most_left) {
            most_left = group->n_pages - last->n_pages;
            of_largest = last;
        }
    }
    return of_largest && most_left >= youngest->group->n_pages ? of_largest : youngest;
}

static void grow(isb_jobs *jobs, isb_job *job)
{
    int32_t n_needed = isb_pages_for(jobs, job->n_tokens);
    while (job->running && n_needed - job->n_pages > isb_pages_available(&jobs->pool))
        if (jobs->n_running > 1 || !isb_pages_stretch(&jobs->pool, n_needed))
            isb_jobs_preempt(jobs, choose_for_growth(jobs));
    /* A window takes its other pages as the step is planned, and its piece is cut if they lack. */
    int32_t n_next = ISB_MIN(job->n_computed + 1, job->n_tokens);
    isb_page_pool *windows = &jobs->windows.pool;
    while (job->running && isb_windows_reach(&jobs->windows, &job->window, n_next) < n_next)
        if (jobs->n_running > 1 || !isb_pages_stretch(windows, windows->n_held + 1))
            isb_jobs_preempt(jobs, choose_for_growth(jobs));
    if (job->running)
        isb_jobs_fit_pages(jobs, job, job->n_tokens);
}

static void slide_windows(isb_jobs *jobs)
{
    for (isb_group_queue *group = TAILQ_FIRST(&jobs->groups); group;
         group = TAILQ_NEXT(group, link))
        for (isb_job *job = TAILQ_FIRST(&group->running); job; job = TAILQ_NEXT(job, link))
            isb_windows_slide(&jobs->windows, &job->window, job->n_computed);
}

void isb_grow_jobs(isb_jobs *jobs)
{
    if (jobs->windows.window > 0)
        slide_windows(jobs);
    for (isb_group_queue *group = TAILQ_FIRST(&jobs->groups); group;
         group = TAILQ_NEXT(group, link))
        for (isb_job *job = TAILQ_FIRST(&group->running); job && job->running;
             job = TAILQ_NEXT(job, link))
            grow(jobs, job);
}

/* Why a running job must give way to another group's waiting one, the best reason first. None of
 * them holds the other way round straight afterwards, so two groups cannot thrash. */
typedef enum reason {
    EVENS_OUT,
    DWARFS,
    HAD_ITS_TURN,
    N_REASONS,
} reason;

enum {
    DWARFING_FACTOR = 4,
    LARGE_SHARE = 16, /* a group that holds this part of the cache is large */
};

/* A waiting job's search for room. Nothing is preempted until the victims are known to suffice. */
typedef struct claim {
    isb_jobs *jobs;
    const isb_job *job;
    int32_t n_lacking_pages, n_lacking_window_pages;
    bool lacks_slot;
    isb_job *victims;
    isb_job **victims_end;
} claim;

static bool is_met(const claim *wanted)
{
    return wanted->n_lacking_pages <= 0 && wanted->n_lacking_window_pages <= 0 &&
           !wanted->lacks_slot;
}

/* `n_pages` and `n_running` are what the victim's group still holds, the victim included. */
static bool must_give_way(const claim *wanted, reason why, const isb_job *victim, int64_t n_pages,
                          int32_t n_running)
{
    const isb_jobs *jobs = wanted->jobs;
    const isb_group_queue *own = wanted->job->group;
    int64_t n_needed = isb_pages_for(jobs, wanted->job->n_tokens);
    bool has_paid_off = victim->n_computed >= victim->turn_end;
    if (wanted->n_lacking_pages > 0 ? n_pages - victim->n_pages >= own->n_pages + n_needed
                                    : n_running - 1 > own->n_running)
        return true;
    if (why == EVENS_OUT || own->n_running > 0)
        return false;
    if (n_pages >= DWARFING_FACTOR * n_needed && n_pages * LARGE_SHARE >= jobs->pool.n_allowed &&
        (has_paid_off || !victim->was_preempted))
        return true;
    bool has_overtaken = victim->start_step > own->waiting_since && !victim->was_preempted;
    return why == HAD_ITS_TURN && jobs->slots.step - own->waiting_since > ISB_TURN &&
           (has_paid_off || has_overtaken || n_running > 1);
}

static void add_victims(claim *wanted, reason why, const isb_group_queue *group)
{
    int64_t n_pages = group->n_pages;
    int32_t n_running = group->n_running;
    for (isb_job *victim = TAILQ_LAST(&group->running, isb_job_queue); victim && !is_met(wanted);
         victim = TAILQ_PREV(victim, isb_job_queue, link)) {
        bool is_listed = victim->next_victim || wanted->victims_end == &victim->next_victim;
        if (!is_listed) {
            /* The pages of a planned piece are remembered, and so must be written. */
            if (victim->last_step == wanted->jobs->slots.step ||
                !must_give_way(wanted, why, victim, n_pages, n_running))
                return;
            *wanted->victims_end = victim;
            wanted->victims_end = &victim->next_victim;
            wanted->n_lacking_pages -=
                isb_pages_suppose(&wanted->jobs->pool, victim->pages, victim->n_pages, -1);
            wanted->n_lacking_window_pages -=
                isb_windows_suppose(&wanted->jobs->windows, &victim->window, -1);
            wanted->lacks_slot = false;
        }
        n_pages -= victim->n_pages;
        n_running--;
    }
}

bool isb_make_room(isb_jobs *jobs, isb_job *job, int32_t n_shared)
{
    isb_page_pool *pool = &jobs->pool;
    int32_t n_needed = isb_pages_for(jobs, job->n_tokens);
    isb_windows *windows = &jobs->windows;
    int32_t n_window_pages =
        isb_windows_choose(windows, &job->window, n_shared * pool->page_tokens, job->n_tokens);
    if (jobs->n_running == 0)
        return isb_pages_stretch(pool, n_needed) &&
               isb_pages_stretch(&windows->pool, n_window_pages);

    int32_t n_idle_shared = isb_pages_suppose(pool, job->pages, n_shared, 1);
    n_window_pages +=
        isb_windows_suppose(windows, &job->window, 1) - (job->window.end - job->window.first);
    claim wanted = {
        .jobs = jobs,
        .job = job,
        .n_lacking_pages = n_needed - n_shared + n_idle_shared - isb_pages_available(pool),
        .n_lacking_window_pages = n_window_pages - isb_pages_available(&windows->pool),
        .lacks_slot = jobs->slots.n_slots > 0 && jobs->n_running >= jobs->slots.n_allowed,
        .victims_end = &wanted.victims,
    };
    for (reason why = 0; why < N_REASONS; why++)
        for (const isb_group_queue *group = TAILQ_FIRST(&jobs->groups); group && !is_met(&wanted);
             group = TAILQ_NEXT(group, link))
            if (group != job->group)
                add_victims(&wanted, why, group);

    isb_pages_suppose(pool, job->pages, n_shared, -1);
    isb_windows_suppose(windows, &job->window, -1);
    for (isb_job *victim = wanted.victims; victim; victim = victim->next_victim) {
        isb_pages_suppose(pool, victim->pages, victim->n_pages, 1);
        isb_windows_suppose(windows, &victim->window, 1);
    }
    for (isb_job *victim = wanted.victims, *next = NULL; victim; victim = next) {
        next = victim->next_victim;
        victim->next_victim = NULL;
        if (is_met(&wanted))
            isb_jobs_preempt(jobs, victim);
    }
    return is_met(&wanted);
}
