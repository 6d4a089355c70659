#include "engine/jobs.h"

#include <search.h>
#include <stdlib.h>

static int compare_ids(uint64_t a, uint64_t b)
{
    return (a > b) - (a < b);
}

static int compare_jobs(const void *a, const void *b)
{
    return compare_ids(((const isb_job *)a)->id, ((const isb_job *)b)->id);
}

static int compare_groups(const void *a, const void *b)
{
    return compare_ids(((const isb_group_queue *)a)->id, ((const isb_group_queue *)b)->id);
}

static isb_group_queue *open_group(isb_jobs *jobs, uint64_t id)
{
    isb_group_queue wanted = {.id = id, .waiting_since = jobs->slots.step};
    isb_group_queue **known = tfind(&wanted, &jobs->groups_by_id, compare_groups);
    if (known)
        return *known;
    isb_group_queue *group = malloc(sizeof *group);
    if (!group)
        return NULL;
    *group = wanted;
    if (!tsearch(group, &jobs->groups_by_id, compare_groups)) {
        free(group);
        return NULL;
    }
    TAILQ_INIT(&group->running);
    TAILQ_INIT(&group->waiting);
    TAILQ_INSERT_TAIL(&jobs->groups, group, link);
    jobs->n_groups++;
    return group;
}

/* Undoes as much of isb_jobs_add as was done. The job is in no queue. */
static void forget(isb_jobs *jobs, isb_job *job)
{
    isb_group_queue *group = job->group;
    tdelete(job, &jobs->jobs_by_id, compare_jobs);
    isb_salts_drop(&jobs->pool.salts, job->salt);
    if (!group || !TAILQ_EMPTY(&group->running) || !TAILQ_EMPTY(&group->waiting))
        return;
    tdelete(group, &jobs->groups_by_id, compare_groups);
    TAILQ_REMOVE(&jobs->groups, group, link);
    jobs->n_groups--;
    free(group);
}

bool isb_jobs_add(isb_jobs *jobs, isb_job *job, uint64_t group_id, isb_string salt)
{
    job->salt = isb_salts_hold(&jobs->pool.salts, salt);
    job->group = open_group(jobs, group_id);
    if (!job->salt || !job->group || !tsearch(job, &jobs->jobs_by_id, compare_jobs)) {
        forget(jobs, job);
        return false;
    }
    TAILQ_INSERT_TAIL(&job->group->waiting, job, link);
    jobs->n_jobs++;
    return true;
}

static void stop(isb_jobs *jobs, isb_job *job)
{
    isb_group_queue *group = job->group;
    if (group->next_job == job)
        group->next_job = TAILQ_NEXT(job, link);
    TAILQ_REMOVE(&group->running, job, link);
    job->running = false;
    jobs->n_running--;
    group->n_running--;
    group->n_pages -= job->n_pages;
    group->waiting_since = jobs->slots.step;
    if (job->slot != ISB_NO_SLOT)
        isb_slots_drop(&jobs->slots, job->slot);
    isb_windows_stop(&jobs->windows, &job->window);
    /* Last page first, so that a prefix outlives what follows it. */
    while (job->n_pages > 0)
        isb_pages_drop(&jobs->pool, job->pages[--job->n_pages]);
}

void isb_jobs_remove(isb_jobs *jobs, isb_job *job)
{
    if (job->running)
        stop(jobs, job);
    else
        TAILQ_REMOVE(&job->group->waiting, job, link);
    jobs->n_jobs--;
    forget(jobs, job);
}

void isb_jobs_forget_prefixes(isb_jobs *jobs)
{
    isb_pages_forget_all(&jobs->pool);
    isb_pages_forget_all(&jobs->windows.pool);
}

isb_job *isb_jobs_find(const isb_jobs *jobs, uint64_t id)
{
    isb_job **found = tfind(&(isb_job){.id = id}, &jobs->jobs_by_id, compare_jobs);
    return found ? *found : NULL;
}

isb_job *isb_jobs_first(const isb_jobs *jobs)
{
    const isb_group_queue *group = TAILQ_FIRST(&jobs->groups);
    if (!group)
        return NULL;
    return TAILQ_FIRST(group->n_running > 0 ? &group->running : &group->waiting);
}

void isb_jobs_fit_pages(isb_jobs *jobs, isb_job *job, int32_t n_tokens)
{
    for (; job->n_pages < isb_pages_for(jobs, n_tokens); job->group->n_pages++)
        job->pages[job->n_pages++] = isb_pages_take(&jobs->pool);
    for (; job->n_pages > isb_pages_for(jobs, n_tokens); job->group->n_pages--)
        isb_pages_drop(&jobs->pool, job->pages[--job->n_pages]);
}

void isb_jobs_start(isb_jobs *jobs, isb_job *job, int32_t n_shared)
{
    isb_group_queue *group = job->group;
    TAILQ_REMOVE(&group->waiting, job, link);
    TAILQ_INSERT_TAIL(&group->running, job, link);
    job->running = job->started = true;
    job->start_step = jobs->slots.step;
    jobs->n_running++;
    group->n_running++;
    group->n_pages += n_shared;
    for (; job->n_pages < n_shared; job->n_pages++)
        isb_pages_hold(&jobs->pool, job->pages[job->n_pages]);
    isb_jobs_fit_pages(jobs, job, job->n_tokens);
    isb_windows_start(&jobs->windows, &job->window);
}

void isb_jobs_preempt(isb_jobs *jobs, isb_job *job)
{
    stop(jobs, job);
    TAILQ_INSERT_HEAD(&job->group->waiting, job, link);
    job->was_preempted = true;
    jobs->n_preemptions++;
}
