/* What drafts add to the time of a step. It starts from a roofline of the model and the device, and
 * is corrected by the clock. Costs are in plain steps: those of as many sequences, without drafts.
 */
#ifndef ISB_ENGINE_DRAFTS_COSTS_H
#define ISB_ENGINE_DRAFTS_COSTS_H

#include "engine/drafts/average.h"

#include <isobatch/isobatch.h>

/* A step in which every sequence decodes. */
typedef struct isb_step_shape {
    int32_t n_seqs;
    int32_t n_rows;
    int32_t n_state_copies;
} isb_step_shape;

enum {
    ISB_LOAD_CLASSES = 9,
    ISB_ROW_CLASSES = 29,
};

/* How the clock compares with the roofline, for about one number of sequences. */
typedef struct isb_load_costs {
    isb_average of_any_rows, of_rows[ISB_ROW_CLASSES];
    isb_average of_draft_step;
} isb_load_costs;

typedef struct isb_costs {
    /* Bytes, in parts of the weights that one token reads. */
    float idle_experts, state, draft_weights;
    float balanced_rows;
    float fixed_extra; /* what any drafts at all add to a step */
    isb_load_costs loads[ISB_LOAD_CLASSES];

    /* The plain step that others are compared with. */
    int32_t n_plain_seqs, n_plain_timings;
    double plain_seconds;
    uint64_t plain_step;

    uint64_t n_steps;
    int32_t n_uncompared; /* steps with drafts since the last that could be compared */
} isb_costs;

/* `draft` is NULL without a draft model. The last two are as in isb_device. */
void isb_costs_init(isb_costs *costs, const isb_model_info *model, const isb_model_info *draft,
                    int32_t balanced_rows, int32_t unfused_bytes);

/* At least 1. */
float isb_step_cost(const isb_costs *costs, isb_step_shape shape);
/* Of one step of the draft model, and of feeding it tokens that it has missed. */
float isb_draft_step_cost(const isb_costs *costs, int32_t n_seqs);
float isb_catching_up_cost(const isb_costs *costs, int32_t n_seqs, int32_t n_tokens);

/* Whether the next step should have no drafts, so that there is one to compare with. */
bool isb_costs_need_plain_step(const isb_costs *costs);

void isb_costs_time_step(isb_costs *costs, isb_step_shape shape, double seconds);
void isb_costs_time_draft_step(isb_costs *costs, int32_t n_seqs, double seconds);

#endif
