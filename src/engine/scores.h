/* Scores in the prefix cache, so that a context that many texts share is scored once.
 *
 * A remembered page may keep the raw scores of its tokens, and that of the token which came after
 * them. A job that would score the same tokens inherits those, and does not compute the page.
 *
 * Like a page, its scores are offered as soon as they are planned. Rows are committed in the order
 * of their pieces, so they are there by the time an heir reads them. */
#ifndef ISB_ENGINE_SCORES_H
#define ISB_ENGINE_SCORES_H

#include "engine/jobs.h"

/* A job that lists more of the likeliest tokens shares no scores. This bounds their memory. */
#define ISB_MAX_SHARED_TOP 20

/* What the sampler gave for one position. */
typedef struct isb_outcome {
    isb_token_value chosen;
    const isb_token_value *top;
    uint64_t digest;
} isb_outcome;

/* Whether a page has scores with all that the job reports. */
bool isb_scores_suit(const isb_page_pool *pool, int32_t page, const isb_job *job);
/* The token after the page that they hold a score of. */
int32_t isb_scores_next_token(const isb_page_pool *pool, int32_t page);

/* For a job that has just started: notes what it inherits, and gives its own pages room for their
 * scores. If memory runs out, it keeps fewer. */
void isb_scores_start(isb_page_pool *pool, isb_job *job);

/* Passes the scores of the job's page `index` to `known`, an equal page that was there first. */
void isb_scores_pass_on(isb_page_pool *pool, const isb_job *job, int32_t index, int32_t known);

/* Gives the outcome of the next position that the job inherits, until none is left. */
bool isb_scores_inherit(const isb_page_pool *pool, isb_job *job, isb_outcome *out);

/* Takes each outcome of a job, inherited or computed, even once the job has failed. */
void isb_scores_keep(const isb_page_pool *pool, const isb_job *job, int32_t position,
                     isb_outcome outcome);

#endif
