#include "engine/drafts/choice.h"

#include "base/memory.h"

/* Estimates are rough, so less is not worth the risk. */
#define LEAST_SPEED 1.03F

static isb_offer *find_likeliest(isb_offer *offers, int32_t n_offers)
{
    isb_offer *best = NULL;
    float best_chance = 0;
    for (isb_offer *offer = offers; offer < offers + n_offers; offer++) {
        if (offer->n_tried < offer->drafts.n_tokens &&
            offer->drafts.chances[offer->n_tried] > best_chance) {
            best = offer;
            best_chance = offer->drafts.chances[offer->n_tried];
        }
    }
    return best;
}

static bool all_can_bear(const isb_offer *offers, int32_t n_offers, float delay)
{
    for (const isb_offer *offer = offers; offer < offers + n_offers; offer++)
        if (offer->gain + offer->patience < delay)
            return false;
    return true;
}

/* After a wrong draft, a recurrent state runs its piece again. That costs about half as much. */
static float price(const isb_costs *costs, isb_step_shape shape)
{
    if (shape.n_state_copies > 0)
        shape.n_rows += (shape.n_rows - shape.n_seqs) / 2;
    return isb_step_cost(costs, shape);
}

isb_choice isb_choose_drafts(const isb_costs *costs, isb_bidding bidding)
{
    isb_offer *offers = bidding.offers;
    isb_step_shape shape = bidding.shape;
    for (isb_offer *offer = offers; offer < offers + shape.n_seqs; offer++) {
        offer->n_chosen = offer->n_tried = 0;
        offer->gain = 0;
    }
    float without = isb_step_cost(costs, shape);
    isb_choice best = {0, without, LEAST_SPEED};
    float gain = 0;
    float drafting = 0;
    int32_t depth = 0;
    for (int32_t n_drafts = 1; n_drafts <= bidding.n_spare_rows; n_drafts++) {
        isb_offer *next = find_likeliest(offers, shape.n_seqs);
        if (!next)
            break;
        drafting += next->n_tried == 0 ? next->entry_cost : 0;
        drafting += next->n_tried == depth ? bidding.depth_cost : 0;
        shape.n_state_copies += next->n_tried == 0 && costs->state > 0;
        shape.n_rows++;
        gain += next->drafts.chances[next->n_tried];
        next->gain += next->drafts.chances[next->n_tried++];
        depth = ISB_MAX(depth, next->n_tried);

        float cost = price(costs, shape) + drafting;
        float speed = (1 + gain / (float)shape.n_seqs) * without / cost;
        if (speed <= best.speed || !all_can_bear(offers, shape.n_seqs, cost - without))
            continue;
        best = (isb_choice){n_drafts, cost, speed};
        for (isb_offer *offer = offers; offer < offers + shape.n_seqs; offer++)
            offer->n_chosen = offer->n_tried;
    }
    return best;
}
