/* Who gives way when pages or slots run out. Within a group it is always the youngest, so the
 * oldest gets on. */
#ifndef ISB_ENGINE_PREEMPTION_H
#define ISB_ENGINE_PREEMPTION_H

#include "engine/jobs.h"

enum {
    /* The shortest turn in a cache that cannot hold every group: in steps for the group that waits,
     * and in new tokens for the job that runs. */
    ISB_TURN = 128
};

/* Gives every running job pages for its tokens, or preempts it. Call it before a step has pieces.
 */
void isb_grow_jobs(isb_jobs *jobs);

/* Says whether a waiting job, which lists `n_shared` remembered pages, now has room to start. To
 * make room it preempts jobs of other groups, if that is fair and enough. */
bool isb_make_room(isb_jobs *jobs, isb_job *job, int32_t n_shared);

#endif
