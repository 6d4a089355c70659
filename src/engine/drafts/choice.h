/* Chooses, of the drafts on offer, those that give the most tokens for the time. */
#ifndef ISB_ENGINE_DRAFTS_CHOICE_H
#define ISB_ENGINE_DRAFTS_CHOICE_H

#include "engine/drafts/costs.h"
#include "engine/drafts/lookup.h"

/* Of one sequence in a step. */
typedef struct isb_offer {
    isb_drafts drafts;
    float entry_cost; /* of taking any */
    float patience;   /* by how many steps the others' drafts may hold it up; may be negative */

    int32_t n_chosen;
    int32_t n_tried; /* this and the next are scratch */
    float gain;
} isb_offer;

typedef struct isb_bidding {
    isb_offer *offers;    /* [shape.n_seqs] */
    isb_step_shape shape; /* without drafts */
    int32_t n_spare_rows;
    float depth_cost; /* for each draft of the sequence with the most */
} isb_bidding;

typedef struct isb_choice {
    int32_t n_drafts;
    float cost;  /* of the step, with the drafting */
    float speed; /* against the step without drafts */
} isb_choice;

/* Sets each offer's n_chosen. */
isb_choice isb_choose_drafts(const isb_costs *costs, isb_bidding bidding);

#endif
