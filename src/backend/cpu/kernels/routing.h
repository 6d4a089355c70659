/* Chooses and weighs a row's experts.
 *
 * Order:   a softmax's total is a lane sum. The chosen scores are summed in index order.
 * Free:    threading over rows.
 * Padding: never read. A row of NaN still gets distinct experts.
 * Test:    tests/same/experts.c */
#ifndef ISB_BACKEND_CPU_KERNELS_ROUTING_H
#define ISB_BACKEND_CPU_KERNELS_ROUTING_H

#include "backend/cpu/kernels.h"
#include "backend/cpu/kernels/functions.h"

static void score_experts(const isb_router *router, const float *logits, float *scores)
{
    ptrdiff_t n = router->n_experts;
    if (router->sigmoid) {
        for (ptrdiff_t i = 0; i < n; i += ISB_LANES)
            vec_store(scores + i, vec_sigmoid(vec_load_first(logits + i, n - i, 0)));
        return;
    }
    float largest = logits[0];
    for (ptrdiff_t i = 1; i < n; i++)
        largest = logits[i] > largest ? logits[i] : largest;
    vec total = vec_set(0);
    for (ptrdiff_t i = 0; i < n; i += ISB_LANES) {
        vec score =
            vec_exp(vec_sub(vec_load_first(logits + i, n - i, -INFINITY), vec_set(largest)));
        vec_store(scores + i, score);
        total = vec_add(total, score);
    }
    total = vec_set(vec_sum(total));
    for (ptrdiff_t i = 0; i < n; i += ISB_LANES)
        vec_store(scores + i, vec_div(vec_load(scores + i), total));
}

typedef enum standing {
    OPEN,
    CLOSED,
    TAKEN,
} standing;

/* Takes the best `n_taken` of those that are open. */
static void take_best(const float *ranks, standing *standings, int32_t n, int32_t n_taken)
{
    for (; n_taken > 0; n_taken--) {
        int32_t best = 0;
        for (int32_t i = 1; i < n; i++)
            if (standings[i] == OPEN && (standings[best] != OPEN || ranks[i] > ranks[best]))
                best = i;
        standings[best] = TAKEN;
    }
}

static void close_groups(const isb_router *router, const float *ranks, standing *standings)
{
    int32_t group_size = router->n_experts / router->n_groups;
    float group_ranks[ISB_MAX_EXPERT_GROUPS] = {0};
    standing groups[ISB_MAX_EXPERT_GROUPS] = {OPEN};
    for (int32_t group = 0; group < router->n_groups; group++) {
        float best = -INFINITY;
        float second = -INFINITY;
        for (int32_t i = group * group_size; i < (group + 1) * group_size; i++) {
            second = ranks[i] > best ? best : ranks[i] > second ? ranks[i] : second;
            best = ranks[i] > best ? ranks[i] : best;
        }
        group_ranks[group] = best + second;
    }
    take_best(group_ranks, groups, router->n_groups, router->n_open_groups);
    for (int32_t i = 0; i < router->n_experts; i++)
        standings[i] = groups[i / group_size] == TAKEN ? OPEN : CLOSED;
}

static void route_task(const void *context, int32_t row, int32_t thread)
{
    (void)thread;
    const isb_routing *routing = context;
    const isb_router *router = &routing->router;
    float scores[ISB_MAX_EXPERTS] = {0};
    float ranks[ISB_MAX_EXPERTS] = {0};
    standing standings[ISB_MAX_EXPERTS] = {OPEN};
    const float *logits = routing->logits + (ptrdiff_t)row * isb_count_logits(router);
    score_experts(router, logits, scores);
    for (int32_t i = 0; i < router->n_experts; i++)
        ranks[i] = routing->bias ? scores[i] + routing->bias[i] : scores[i];
    if (router->n_open_groups < router->n_groups)
        close_groups(router, ranks, standings);
    take_best(ranks, standings, router->n_experts, router->n_chosen);

    ptrdiff_t n_places = isb_count_places(router);
    int32_t *experts = (int32_t *)routing->routes + row * n_places;
    float *weights = routing->weights + row * n_places;
    float total = 0;
    for (int32_t i = 0, place = 0; i < router->n_experts; i++) {
        if (standings[i] == TAKEN) {
            experts[place++] = i;
            total += scores[i];
        }
    }
    float divisor = router->normalizes ? total + 1e-20F : 1;
    for (int32_t place = 0; place < router->n_chosen; place++)
        weights[place] = scores[experts[place]] / divisor * router->scale;
    for (int32_t place = 0; routing->expert_scales && place < router->n_chosen; place++)
        weights[place] *= routing->expert_scales[experts[place]];
    float shared_weight =
        router->gates_shared ? vec_first(vec_sigmoid(vec_set(logits[router->n_experts]))) : 1;
    for (int32_t i = 0; i < router->n_shared; i++) {
        experts[router->n_chosen + i] = router->n_experts + i;
        weights[router->n_chosen + i] = shared_weight;
    }
    if (routing->experts)
        memcpy(routing->experts + row * n_places, experts, (size_t)n_places * sizeof *experts);
}

#endif
