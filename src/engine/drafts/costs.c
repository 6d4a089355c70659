#include "engine/drafts/costs.h"

#include "base/memory.h"

#include <math.h>
#include <stdlib.h>

enum {
    FRESH_STEPS = 32,    /* contexts grow, and other programs come and go */
    MAX_UNCOMPARED = 64, /* steps with drafts, before two plain ones are timed */
    PLAIN_TIMINGS = 2,
    FADING_STEPS = 256, /* so that what once looked dear is tried again */
};

#define LEAST_FIXED_EXTRA 0.03F
/* The experts that one more row may read, in parts of all that one token reads. */
#define EXPERTS_A_ROW 0.4F
#define LEAST_EXTRA 0.01F
/* One timing moves an estimate only so far, since the process may have lost its cores meanwhile. */
#define MOST_SURPRISE 1.5F
#define TIMINGS_KEPT 0.9F

void isb_costs_init(isb_costs *costs, const isb_model_info *model, const isb_model_info *draft,
                    int32_t balanced_rows, int32_t unfused_bytes)
{
    float step_bytes = (float)model->step_weight_bytes;
    float idle_bytes = model->n_token_experts > 0 ? (float)model->weight_bytes - step_bytes : 0;
    /* A step with drafts cannot use the kernels for single tokens, which about doubles its layers'
     * fixed costs. In a small model those are much of the step. */
    float fixed_bytes = (float)model->n_layers * (float)unfused_bytes;
    *costs = (isb_costs){
        .idle_experts = ISB_MAX(idle_bytes, 0) / step_bytes,
        .state = (float)model->state_bytes_per_sequence / step_bytes,
        .draft_weights = draft ? (float)draft->step_weight_bytes / step_bytes : 0,
        .balanced_rows = (float)balanced_rows,
        .fixed_extra = ISB_MAX(fixed_bytes / (step_bytes + fixed_bytes), LEAST_FIXED_EXTRA),
        .n_uncompared = MAX_UNCOMPARED,
    };
}

static int32_t load_class(int32_t n_seqs)
{
    int32_t index = 0;
    while (index + 1 < ISB_LOAD_CLASSES && n_seqs > 1 << index)
        index++;
    return index;
}

/* Four to an octave. Classes end at the powers of two, as kernels' tiles do. */
static int32_t row_class(int32_t n_rows)
{
    int32_t index = 0;
    for (; n_rows > 8; index += 4)
        n_rows = ISB_CEIL_DIV(n_rows, 2);
    return ISB_MIN(index + n_rows, ISB_ROW_CLASSES - 1);
}

/* In units of the time to read one token's weights. */
static float roofline(const isb_costs *costs, isb_step_shape shape)
{
    float wanted = EXPERTS_A_ROW * (float)(shape.n_rows - 1);
    float experts = wanted > 0 ? costs->idle_experts * wanted / (costs->idle_experts + wanted) : 0;
    float reading = 1 + experts + costs->state * (float)shape.n_seqs;
    float computing = (float)shape.n_rows / costs->balanced_rows;
    return sqrtf(reading * reading + computing * computing) +
           2 * costs->state * (float)shape.n_state_copies;
}

static float plain_roofline(const isb_costs *costs, int32_t n_seqs)
{
    return roofline(costs, (isb_step_shape){n_seqs, n_seqs, 0});
}

static float expected_extra(const isb_costs *costs, isb_step_shape shape)
{
    return roofline(costs, shape) / plain_roofline(costs, shape.n_seqs) - 1 + costs->fixed_extra;
}

float isb_step_cost(const isb_costs *costs, isb_step_shape shape)
{
    if (shape.n_rows == shape.n_seqs)
        return 1;
    const isb_load_costs *load = &costs->loads[load_class(shape.n_seqs)];
    float extra = expected_extra(costs, shape);
    float factor = isb_average_of(load->of_any_rows, 1, extra);
    factor = isb_average_of(load->of_rows[row_class(shape.n_rows)], factor, extra);
    return 1 + ISB_MAX(extra * factor, LEAST_EXTRA);
}

float isb_draft_step_cost(const isb_costs *costs, int32_t n_seqs)
{
    return isb_average_of(costs->loads[load_class(n_seqs)].of_draft_step,
                          costs->draft_weights + LEAST_FIXED_EXTRA, 1);
}

float isb_catching_up_cost(const isb_costs *costs, int32_t n_seqs, int32_t n_tokens)
{
    return costs->draft_weights * (float)n_tokens / costs->balanced_rows /
           plain_roofline(costs, n_seqs);
}

bool isb_costs_need_plain_step(const isb_costs *costs)
{
    return costs->n_uncompared >= MAX_UNCOMPARED;
}

static bool has_like_plain_step(const isb_costs *costs, int32_t n_seqs)
{
    return costs->n_steps - costs->plain_step <= FRESH_STEPS &&
           8 * abs(n_seqs - costs->n_plain_seqs) <= costs->n_plain_seqs;
}

static bool can_compare(const isb_costs *costs, int32_t n_seqs)
{
    return has_like_plain_step(costs, n_seqs) && costs->n_plain_timings >= PLAIN_TIMINGS;
}

/* The cost that the clock shows, within bounds around what was expected. */
static float compare(const isb_costs *costs, int32_t n_seqs, double seconds, float expected)
{
    float cost = (float)(seconds / costs->plain_seconds) *
                 plain_roofline(costs, costs->n_plain_seqs) / plain_roofline(costs, n_seqs);
    return ISB_MAX(ISB_MIN(cost, expected * MOST_SURPRISE), expected / MOST_SURPRISE);
}

/* Noise only ever adds time, so a quicker step counts for more. */
static void time_plain_step(isb_costs *costs, int32_t n_seqs, double seconds)
{
    double known = costs->plain_seconds;
    if (!has_like_plain_step(costs, n_seqs))
        costs->n_plain_timings = 0;
    else if (costs->n_plain_timings < PLAIN_TIMINGS)
        seconds = ISB_MIN(seconds, known);
    else if (seconds < known)
        seconds = (seconds + known) / 2;
    else
        seconds = (ISB_MIN(seconds, known * MOST_SURPRISE) + 3 * known) / 4;
    costs->plain_seconds = seconds;
    costs->plain_step = costs->n_steps;
    costs->n_plain_seqs = n_seqs;
    costs->n_plain_timings = ISB_MIN(costs->n_plain_timings + 1, PLAIN_TIMINGS);
    if (costs->n_plain_timings == PLAIN_TIMINGS)
        costs->n_uncompared = 0;
}

static void fade(isb_load_costs *load)
{
    isb_average_add(&load->of_any_rows, 0.5F, 0, 0);
    isb_average_add(&load->of_draft_step, 0.5F, 0, 0);
    for (int32_t i = 0; i < ISB_ROW_CLASSES; i++)
        isb_average_add(&load->of_rows[i], 0.5F, 0, 0);
}

void isb_costs_time_step(isb_costs *costs, isb_step_shape shape, double seconds)
{
    costs->n_steps++;
    for (int32_t i = 0; costs->n_steps % FADING_STEPS == 0 && i < ISB_LOAD_CLASSES; i++)
        fade(&costs->loads[i]);
    if (shape.n_rows == shape.n_seqs) {
        time_plain_step(costs, shape.n_seqs, seconds);
    } else if (!can_compare(costs, shape.n_seqs)) {
        costs->n_uncompared++;
    } else {
        isb_load_costs *load = &costs->loads[load_class(shape.n_seqs)];
        float extra = compare(costs, shape.n_seqs, seconds, isb_step_cost(costs, shape)) - 1;
        float expected = expected_extra(costs, shape);
        isb_average_add(&load->of_any_rows, TIMINGS_KEPT, extra, expected);
        isb_average_add(&load->of_rows[row_class(shape.n_rows)], TIMINGS_KEPT, extra, expected);
    }
}

void isb_costs_time_draft_step(isb_costs *costs, int32_t n_seqs, double seconds)
{
    if (can_compare(costs, n_seqs))
        isb_average_add(&costs->loads[load_class(n_seqs)].of_draft_step, TIMINGS_KEPT,
                        compare(costs, n_seqs, seconds, isb_draft_step_cost(costs, n_seqs)), 1);
}
