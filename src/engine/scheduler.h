/* Decides which tokens run in each step. It deals in counts and page numbers, and needs no model.
 *
 * A group's jobs are served in the order they came. Groups take the places of a step in turn, and
 * each may use an equal share of its tokens before any uses more. A running job that gets no place
 * keeps its pages, so taking turns costs no work until they run out: see preemption.h.
 *
 * With recurrent layers a running job also holds a slot, and a remembered prefix is of use only up
 * to a snapshot of its state. One is taken where a prompt's last whole page ends, and where a
 * prompt parts from a remembered one. Pages are counted even if no layer fills them. Layers with a
 * sliding window have other pages: see windows.h. */
#ifndef ISB_ENGINE_SCHEDULER_H
#define ISB_ENGINE_SCHEDULER_H

#include "engine/jobs.h"

/* Tokens `start` to `start + n_tokens` of a job. */
typedef struct isb_piece {
    isb_job *job;
    int32_t start;
    int32_t n_tokens;
    /* Slots to copy the job's state from before the step, in the pieces' order, and to after it. */
    int32_t restore_from, save_to;
    int32_t first_row; /* in the step, once that is packed */

    int32_t n_drafts;   /* run after those tokens */
    int32_t n_standing; /* of them, those that have not been found wrong */
    int32_t backup;     /* with drafts, a slot to copy the job's state to before the step */
} isb_piece;

/* Plans a step into `pieces`, which has room for max_batch, and returns how many there are. If
 * there are jobs and no piece, memory is too short for isb_jobs_first. The step counts as done, and
 * its full pages as remembered. `stats` gives max_batch and max_step_tokens, and takes the counts.
 */
int32_t isb_plan_step(isb_jobs *jobs, bool prefix_cache, isb_engine_stats *stats,
                      isb_piece *pieces);

/* Offers the job's full pages to the prefix cache, as far as they are planned and their tokens are
 * known. */
void isb_remember_pages(isb_jobs *jobs, isb_job *job);

/* For a piece that ends its job's tokens. A recurrent state can only go back to the piece's start,
 * so there a piece that fills a page gets no drafts: others may come to share that page. */
bool isb_may_add_drafts(const isb_jobs *jobs, const isb_piece *piece);

/* Gives the piece up to `n_drafts`, as far as pages and a slot are free. It preempts nothing, and
 * no page that holds a draft is remembered until they are settled. */
void isb_add_drafts(isb_jobs *jobs, isb_piece *piece, int32_t n_drafts);

/* After the step. The drafts that stand have become the job's tokens. */
void isb_settle_drafts(isb_jobs *jobs, bool prefix_cache, isb_engine_stats *stats,
                       const isb_piece *piece);

#endif
