/* A mixture of experts: a router picks each token's experts, and two grouped GEMMs run them all.
 * Shared experts are more of the same, which every token takes. */
#include "model/layers/layers.h"

#include "base/memory.h"

#include <math.h>
#include <stdio.h>

typedef struct experts_layer {
    isb_layer base;
    isb_experts_spec spec;
    int32_t hidden_size;
    isb_linear router;
    isb_norm_weights router_norm;
    const isb_weight *score_bias, *expert_scales;
    const isb_weight *up_biases, *down_biases;
    const isb_weight *first_up, *first_down; /* of stacks, by expert */
} experts_layer;

typedef struct buffers {
    float *logits;
    int32_t *experts;
    void *routes, *inner;
    void *router_input; /* with norms_router */
    void *pairs;        /* of clamped experts */
} buffers;

static buffers take_buffers(isb_arena *scratch, const isb_device *device,
                            const experts_layer *layer)
{
    const isb_experts_spec *spec = &layer->spec;
    size_t n_inner = (size_t)isb_count_places(&spec->router) * (size_t)spec->width;
    buffers taken;
    taken.logits = isb_take_floats(scratch, (size_t)isb_count_logits(&spec->router));
    taken.experts = isb_take_bytes(
        scratch, scratch->n_rows * (size_t)isb_count_places(&spec->router) * sizeof(int32_t));
    taken.routes = isb_take_bytes(
        scratch, device->ops->routes_bytes(device, &spec->router, (int32_t)scratch->n_rows));
    taken.inner = isb_take_activations(scratch, n_inner);
    taken.router_input =
        isb_take_activations(scratch, spec->norms_router ? (size_t)layer->hidden_size : 0);
    taken.pairs =
        isb_take_activations(scratch, spec->form == ISB_CLAMPED_EXPERTS ? 2 * n_inner : 0);
    return taken;
}

static isb_status measure(const isb_layer *base, const isb_device *device, isb_needs *needs,
                          isb_error *err)
{
    (void)err;
    const experts_layer *layer = (const experts_layer *)base;
    const isb_router *router = &layer->spec.router;
    take_buffers(&needs->scratch, device, layer);
    needs->n_terms = needs->n_token_experts = isb_count_places(router);
    isb_needs_groups(needs, isb_count_places(router), isb_count_experts(router),
                     ISB_MAX(layer->hidden_size, layer->spec.width));
    needs->unread_weight_bytes =
        (uint64_t)(router->n_experts - router->n_chosen) *
        (isb_weight_bytes(layer->first_up, device) + isb_weight_bytes(layer->first_down, device));
    return ISB_OK;
}

static void route(const isb_pass *pass, const experts_layer *layer, const buffers *own,
                  const void *normed)
{
    if (layer->spec.norms_router) {
        isb_pass_norm(pass, layer->router_norm, 1 / sqrtf((float)layer->hidden_size),
                      own->router_input);
        normed = own->router_input;
    }
    isb_pass_project(pass, normed, ISB_NO_NORM, layer->router, ISB_TO_F32, own->logits);
    isb_routing routing = {
        .router = layer->spec.router,
        .logits = own->logits,
        .bias = isb_weight_vector(layer->score_bias),
        .weights = pass->term_weights,
        .routes = own->routes,
        .experts = pass->step->n_kept || layer->up_biases ? own->experts : NULL,
        .expert_scales = isb_weight_vector(layer->expert_scales),
    };
    pass->ops->route(pass->runner, &routing);
}

static void add_biases(const isb_pass *pass, const isb_grouped_projection *projection,
                       const isb_weight *biases, const int32_t *experts, void *gated)
{
    isb_expert_biases job = {
        .sums = projection->output.data,
        .n_places = projection->n_places,
        .width = biases->matrix.shape.n_inputs,
        .experts = experts,
        .biases = isb_weight_vector(biases),
        .gated = gated,
    };
    pass->ops->bias_experts(pass->runner, &job);
}

static void run(isb_pass *pass, const isb_layer *base)
{
    static const isb_activation activations[] = {[ISB_SWIGLU_EXPERTS] = ISB_SILU,
                                                 [ISB_GEGLU_EXPERTS] = ISB_GELU_TANH,
                                                 [ISB_RELU2_EXPERTS] = ISB_RELU2,
                                                 [ISB_CLAMPED_EXPERTS] = ISB_IDENTITY};
    const experts_layer *layer = (const experts_layer *)base;
    const isb_router *router = &layer->spec.router;
    buffers own = take_buffers(&pass->scratch, pass->runner->device, layer);
    void *normed = isb_pass_read_normed(pass, base);
    route(pass, layer, &own, normed);

    int32_t n_places = isb_count_places(router);
    isb_places inner = isb_dense_places(own.inner, n_places, layer->spec.width);
    isb_places pairs = isb_dense_places(own.pairs, n_places, 2 * (int64_t)layer->spec.width);
    isb_grouped_projection projection = {
        .input = {normed, layer->hidden_size, 0},
        .output = layer->up_biases ? pairs : inner,
        .n_places = n_places,
        .routes = own.routes,
        .first_matrix = &layer->first_up->matrix,
        .n_matrices = isb_count_experts(router),
        .activation = activations[layer->spec.form],
    };
    pass->ops->project_groups(pass->runner, &projection);
    if (layer->up_biases)
        add_biases(pass, &projection, layer->up_biases, own.experts, own.inner);
    projection.input = inner;
    projection.output = isb_dense_places(pass->terms, n_places, layer->hidden_size);
    projection.first_matrix = &layer->first_down->matrix;
    projection.activation = ISB_IDENTITY;
    pass->ops->project_groups(pass->runner, &projection);
    if (layer->down_biases)
        add_biases(pass, &projection, layer->down_biases, own.experts, NULL);
    isb_pass_keep_experts(pass, own.experts, n_places);
    isb_pass_add_terms(pass, base, n_places);
}

typedef struct tensor_name {
    char text[64];
} tensor_name;

static tensor_name join_names(const char *module, const char *member)
{
    tensor_name name;
    (void)snprintf(name.text, sizeof name.text, "%s.%s", module, member);
    return name;
}

static tensor_name name_in_expert(const isb_experts_spec *spec, int32_t expert, const char *matrix)
{
    if (expert >= spec->router.n_experts)
        return join_names(isb_name_or(spec->names.shared, "shared_experts"), matrix);
    tensor_name name;
    (void)snprintf(name.text, sizeof name.text, "%s.%d.%s",
                   isb_name_or(spec->names.experts, "experts"), expert, matrix);
    return name;
}

static void build_router(isb_builder *build, experts_layer *layer)
{
    const isb_experts_spec *spec = &layer->spec;
    const isb_router *router = &spec->router;
    isb_part logits = {isb_name_or(spec->names.router, "gate"), router->n_experts};
    isb_part shared_gate = {isb_name_or(spec->names.shared_gate, "shared_expert_gate"), 1};
    layer->router =
        isb_build_linear(build, ISB_ROUTER,
                         router->gates_shared ? ISB_PARTS(logits, shared_gate) : ISB_PARTS(logits),
                         layer->hidden_size, spec->form == ISB_CLAMPED_EXPERTS);
    if (router->sigmoid)
        layer->score_bias = isb_build_vector(
            build, ISB_SCORE_BIASES,
            isb_name_or(spec->names.score_bias, "gate.e_score_correction_bias"), router->n_experts);
    if (spec->norms_router) {
        layer->router_norm.gains =
            isb_build_vector(build, ISB_FACTORS, "router.scale", layer->hidden_size);
        layer->router_norm.epsilon = build->epsilon;
        layer->expert_scales =
            isb_build_vector(build, ISB_FACTORS, "router.per_expert_scale", router->n_experts);
    }
}

/* Files hold the shared experts as one wide MLP, which is cut here into experts of equal width. */
static void build_up(isb_builder *build, experts_layer *layer, int32_t expert)
{
    const isb_experts_spec *spec = &layer->spec;
    int32_t width = spec->width;
    int32_t shared = expert - spec->router.n_experts;
    const char *fused = shared >= 0 ? spec->names.shared_gate_up : NULL;
    bool is_clamped = spec->form == ISB_CLAMPED_EXPERTS;
    bool is_gated = !is_clamped && spec->form != ISB_RELU2_EXPERTS;
    tensor_name gate = name_in_expert(spec, expert, isb_name_or(fused, "gate_proj"));
    tensor_name up =
        name_in_expert(spec, expert, isb_name_or(fused, is_clamped ? "gate_up_proj" : "up_proj"));
    const isb_part *parts = is_gated ? ISB_PARTS({gate.text, width}, {up.text, width})
                                     : ISB_PARTS({up.text, is_clamped ? 2 * width : width});
    int32_t shared_width = spec->router.n_shared * width;
    isb_cut cut = {.n_rows = fused ? 2 * shared_width : shared_width,
                   .n_columns = layer->hidden_size,
                   .first_row = shared * width,
                   .part_rows = fused ? shared_width : 0};
    isb_build_stack(&layer->first_up,
                    isb_build_weight(build, is_gated ? ISB_GATED_MATRIX : ISB_MATRIX, parts,
                                     layer->hidden_size),
                    shared < 0 ? (isb_cut){0} : cut);
}

static void build_down(isb_builder *build, experts_layer *layer, int32_t expert)
{
    const isb_experts_spec *spec = &layer->spec;
    int32_t shared = expert - spec->router.n_experts;
    tensor_name down = name_in_expert(
        spec, expert, isb_name_or(shared >= 0 ? spec->names.shared_down : NULL, "down_proj"));
    isb_cut cut = {.n_rows = layer->hidden_size,
                   .n_columns = spec->router.n_shared * spec->width,
                   .first_column = shared * spec->width};
    isb_build_stack(&layer->first_down,
                    isb_build_weight(build, ISB_MATRIX, ISB_PARTS({down.text, layer->hidden_size}),
                                     spec->width),
                    shared < 0 ? (isb_cut){0} : cut);
}

void isb_build_experts(isb_builder *build, const isb_experts_spec *spec, isb_norm_weights norm)
{
    static const isb_layer_kind kind = {measure, run};
    experts_layer *layer = isb_build_layer(build, &kind, sizeof *layer, norm);
    if (!layer)
        return;
    layer->hidden_size = build->network->hidden_size;
    layer->spec = *spec;
    build_router(build, layer);
    int32_t n_experts = isb_count_experts(&spec->router);
    for (int32_t i = 0; i < n_experts; i++)
        build_up(build, layer, i);
    for (int32_t i = 0; i < n_experts; i++)
        build_down(build, layer, i);
    if (spec->form != ISB_CLAMPED_EXPERTS)
        return;
    layer->up_biases = isb_build_weight(
        build, ISB_BIAS_ROWS, ISB_PARTS({"experts.gate_up_proj_bias", n_experts}), 2 * spec->width);
    layer->down_biases = isb_build_weight(
        build, ISB_BIAS_ROWS, ISB_PARTS({"experts.down_proj_bias", n_experts}), layer->hidden_size);
}
