#include "support/experts_case.h"

#include "base/random.h"

#include <math.h>
#include <stdlib.h>

experts_case experts_make(experts_spec spec)
{
    size_t n_rows = (size_t)spec.n_rows;
    size_t n_experts = (size_t)spec.router.n_experts;
    uint64_t state = n_experts << 32 | n_rows;
    experts_case c = {.spec = spec};
    c.residual = random_floats(&state, n_rows * (size_t)spec.hidden, 0, 1);
    c.logits = random_floats(&state, n_rows * n_experts, 0, 2);
    c.gains = random_floats(&state, (size_t)spec.hidden, 1, 0.5F);
    if (spec.router.sigmoid)
        c.bias = random_floats(&state, n_experts, 0, 0.3F);
    return c;
}

void experts_free(experts_case *c)
{
    free(c->residual);
    free(c->logits);
    free(c->bias);
    free(c->gains);
}

bool experts_fit(const test_rig *rig, experts_spec spec)
{
    return spec.hidden % rig_input_multiple(rig) == 0 && spec.width % rig_input_multiple(rig) == 0;
}

static uint64_t seed_of(const isb_matrix *stack, int32_t expert)
{
    return 2 * (uint64_t)expert + stack->shape.gated;
}

static float bound_of(const isb_matrix *stack)
{
    return sqrtf(3.0F / (float)stack->shape.n_inputs);
}

float experts_weight(const isb_matrix *stack, int32_t expert, int32_t row, int32_t input)
{
    return isb_random_weight(seed_of(stack, expert),
                             (uint64_t)row * (uint64_t)stack->shape.n_inputs + (uint64_t)input,
                             bound_of(stack));
}

static isb_matrix load_stack(test_rig *rig, const isb_router *router, isb_matrix_shape shape)
{
    int32_t n_matrices = isb_count_experts(router);
    size_t n_bytes = rig->ops->matrix_bytes(rig->device, &shape);
    isb_matrix stack = {.shape = shape, .data = rig_allocate(rig, (size_t)n_matrices * n_bytes)};
    for (int32_t i = 0; i < n_matrices; i++) {
        isb_matrix one = {.shape = shape, .data = (char *)stack.data + (size_t)i * n_bytes};
        RIG_OK(rig->ops->matrix_randomize(rig->device, &one, seed_of(&stack, i), bound_of(&stack),
                                          &err));
    }
    return stack;
}

expert_stacks experts_load(test_rig *rig, const experts_case *c)
{
    const experts_spec *spec = &c->spec;
    expert_stacks stacks;
    stacks.in = load_stack(
        rig, &spec->router,
        (isb_matrix_shape){2 * spec->width, spec->hidden, ISB_ENCODING_BF16, .gated = true});
    stacks.out =
        load_stack(rig, &spec->router,
                   (isb_matrix_shape){spec->hidden, spec->width, .encoding = ISB_ENCODING_BF16});
    return stacks;
}

typedef struct experts_call {
    isb_runner *runner;
    isb_routing routing;
    isb_grouped_projection in, out;
    isb_join join;
} experts_call;

static void run_layer(void *context)
{
    const experts_call *call = context;
    const isb_backend *ops = call->runner->device->ops;
    isb_join norm = call->join;
    norm.n_terms = 0;
    norm.weights = NULL;
    ops->join(call->runner, &norm);
    ops->route(call->runner, &call->routing);
    ops->project_groups(call->runner, &call->in);
    ops->project_groups(call->runner, &call->out);
    ops->join(call->runner, &call->join);
}

static experts_call prepare_call(test_rig *rig, const experts_case *c, const expert_stacks *stacks,
                                 size_t max_rows)
{
    const isb_router *router = &c->spec.router;
    int32_t n_places = isb_count_places(router);
    int32_t n_matrices = isb_count_experts(router);
    int64_t hidden = c->spec.hidden;
    int64_t width = c->spec.width;
    size_t column_bytes = max_rows * (size_t)rig->device->activation_bytes;
    isb_places normed = {rig_allocate(rig, hidden * column_bytes), hidden, 0};
    isb_places inner = {rig_allocate(rig, n_places * width * column_bytes), n_places * width,
                        width};
    isb_places terms = {rig_allocate(rig, n_places * hidden * column_bytes), n_places * hidden,
                        hidden};
    float *weights = rig_allocate(rig, max_rows * n_places * sizeof(float));
    void *routes =
        rig_allocate(rig, rig->ops->routes_bytes(rig->device, router, (int32_t)max_rows));
    isb_runner_limits limits = {
        .max_rows = (int32_t)max_rows,
        .max_places = n_places,
        .max_matrices = n_matrices,
        .max_place_inputs = n_places * ISB_MAX(hidden, width),
    };
    experts_call call = {
        .runner = rig_runner(rig, limits),
        .routing = {.router = *router, .weights = weights, .routes = routes},
        .in = {normed, inner, n_places, routes, &stacks->in, n_matrices, ISB_SILU},
        .out = {inner, terms, n_places, routes, &stacks->out, n_matrices, ISB_IDENTITY},
        .join = {.width = c->spec.hidden,
                 .terms = terms.data,
                 .n_terms = n_places,
                 .weights = weights,
                 .output = normed.data},
    };
    call.routing.logits = rig_allocate(rig, max_rows * router->n_experts * sizeof(float));
    call.routing.bias = rig_copy(rig, c->bias, (size_t)router->n_experts);
    call.join.residual = rig_allocate(rig, max_rows * hidden * sizeof(float));
    call.join.norm = (isb_norm){rig_copy(rig, c->gains, (size_t)hidden), EXPERTS_EPSILON};
    return call;
}

float *experts_run(test_rig *rig, const experts_case *c, const expert_stacks *stacks,
                   int32_t step_rows, int32_t n_padding)
{
    size_t n_blocks = rig->n_blocks;
    size_t hidden = (size_t)c->spec.hidden;
    size_t n_experts = (size_t)c->spec.router.n_experts;
    size_t value_bytes = (size_t)rig->device->activation_bytes;
    size_t max_rows = (size_t)step_rows + (size_t)n_padding;
    experts_call call = prepare_call(rig, c, stacks, max_rows);
    float *outputs = host_array((size_t)c->spec.n_rows * 2 * hidden, sizeof *outputs);
    for (int32_t first = 0; first < c->spec.n_rows; first += step_rows) {
        int32_t n_rows = ISB_MIN(step_rows, c->spec.n_rows - first);
        for (size_t i = n_blocks; i < n_blocks + 5; i++) /* what passes between the operations */
            rig->ops->poison(call.runner, rig->blocks[i].memory, rig->blocks[i].n_bytes);
        rig->ops->poison(call.runner, call.join.residual, max_rows * hidden * sizeof(float));
        RIG_OK(rig->ops->collect(call.runner, NULL, &err));
        rig_write(rig, call.join.residual, c->residual + first * hidden, n_rows * hidden,
                  sizeof(float));
        rig_write(rig, (float *)call.routing.logits, c->logits + first * n_experts,
                  n_rows * n_experts, sizeof(float));
        rig_step(call.runner, NULL, n_rows, n_padding, run_layer, &call);
        for (size_t row = 0; row < (size_t)n_rows; row++) {
            float *output = outputs + (first + row) * 2 * hidden;
            rig_read(call.runner, output, call.join.residual + row * hidden, hidden, sizeof(float));
            rig_read(call.runner, output + hidden,
                     (char *)call.join.output + row * hidden * value_bytes, hidden, value_bytes);
        }
    }
    rig->ops->runner_destroy(call.runner);
    rig_rewind(rig, n_blocks);
    return outputs;
}
