/* A mixture of experts: a router picks each token's experts, and two grouped GEMMs run them all.
 * Shared experts are more of the same, which every token takes at weight 1. */
#include "model/layers/layers.h"

#include "base/memory.h"

#include <stdio.h>

typedef struct experts_layer {
    isb_layer base;
    isb_experts_spec spec;
    int32_t hidden_size;
    isb_linear router;
    const isb_weight *score_bias;
    const isb_weight *first_up, *first_down; /* of stacks, by expert */
} experts_layer;

typedef struct buffers {
    float *logits;
    int32_t *experts;
    void *routes, *inner;
} buffers;

static buffers take_buffers(isb_arena *scratch, const isb_device *device,
                            const isb_experts_spec *spec)
{
    buffers taken;
    taken.logits = isb_take_floats(scratch, (size_t)spec->router.n_experts);
    taken.experts = isb_take_bytes(
        scratch, scratch->n_rows * (size_t)isb_count_places(&spec->router) * sizeof(int32_t));
    taken.routes = isb_take_bytes(
        scratch, device->ops->routes_bytes(device, &spec->router, (int32_t)scratch->n_rows));
    taken.inner = isb_take_activations(scratch, (size_t)isb_count_places(&spec->router) *
                                                    (size_t)spec->width);
    return taken;
}

static isb_status measure(const isb_layer *base, const isb_device *device, isb_needs *needs,
                          isb_error *err)
{
    (void)err;
    const experts_layer *layer = (const experts_layer *)base;
    const isb_router *router = &layer->spec.router;
    take_buffers(&needs->scratch, device, &layer->spec);
    needs->n_terms = needs->n_token_experts = isb_count_places(router);
    isb_needs_groups(needs, isb_count_places(router), isb_count_experts(router),
                     ISB_MAX(layer->hidden_size, layer->spec.width));
    needs->unread_weight_bytes =
        (uint64_t)(router->n_experts - router->n_chosen) *
        (isb_weight_bytes(layer->first_up, device) + isb_weight_bytes(layer->first_down, device));
    return ISB_OK;
}

static void run(isb_pass *pass, const isb_layer *base)
{
    const experts_layer *layer = (const experts_layer *)base;
    const isb_router *router = &layer->spec.router;
    buffers own = take_buffers(&pass->scratch, pass->runner->device, &layer->spec);
    void *normed = isb_pass_read_normed(pass, base);
    isb_pass_project(pass, normed, ISB_NO_NORM, layer->router, ISB_TO_F32, own.logits);
    isb_routing routing = {*router,
                           own.logits,
                           isb_weight_vector(layer->score_bias),
                           pass->term_weights,
                           own.routes,
                           pass->step->n_kept ? own.experts : NULL};
    pass->ops->route(pass->runner, &routing);

    int32_t n_places = isb_count_places(router);
    isb_grouped_projection projection = {
        .input = {normed, layer->hidden_size, 0},
        .output = isb_dense_places(own.inner, n_places, layer->spec.width),
        .n_places = n_places,
        .routes = own.routes,
        .first_matrix = &layer->first_up->matrix,
        .n_matrices = isb_count_experts(router),
        .activation = ISB_SILU,
    };
    pass->ops->project_groups(pass->runner, &projection);
    projection.input = projection.output;
    projection.output = isb_dense_places(pass->terms, n_places, layer->hidden_size);
    projection.first_matrix = &layer->first_down->matrix;
    projection.activation = ISB_IDENTITY;
    pass->ops->project_groups(pass->runner, &projection);
    isb_pass_keep_experts(pass, own.experts, n_places);
    isb_pass_add_terms(pass, n_places);
}

void isb_finish_experts_spec(isb_experts_spec *spec, const isb_config *config)
{
    isb_router *router = &spec->router;
    spec->width = isb_config_count(config, "moe_intermediate_size", ISB_REQUIRED,
                                   ISB_MAX_SIZE / (router->n_shared + 1));
    int32_t group_size = router->n_experts / router->n_groups;
    if (router->n_experts % router->n_groups != 0 || (router->n_groups > 1 && group_size < 2))
        isb_config_fail(config, ISB_DAMAGED,
                        "%d experts do not make %d equal groups of two or more", router->n_experts,
                        router->n_groups);
    router->n_chosen = isb_config_count(config, "num_experts_per_tok", ISB_REQUIRED,
                                        group_size * router->n_open_groups);
}

typedef struct tensor_name {
    char text[48];
} tensor_name;

static tensor_name name_in_expert(const isb_router *router, int32_t expert, const char *matrix)
{
    tensor_name name;
    if (expert < router->n_experts)
        (void)snprintf(name.text, sizeof name.text, "experts.%d.%s", expert, matrix);
    else
        (void)snprintf(name.text, sizeof name.text, "shared_experts.%s", matrix);
    return name;
}

/* Files hold the shared experts as one wide MLP, which is cut here into experts of equal width. */
void isb_build_experts(isb_builder *build, const isb_experts_spec *spec, isb_norm_weights norm)
{
    static const isb_layer_kind kind = {measure, run};
    experts_layer *layer = isb_build_layer(build, &kind, sizeof *layer, norm);
    if (!layer)
        return;
    const isb_router *router = &spec->router;
    int32_t hidden = layer->hidden_size = build->network->hidden_size;
    int32_t width = spec->width;
    int32_t shared_width = router->n_shared * width;
    layer->spec = *spec;
    layer->router =
        isb_build_linear(build, ISB_MATRIX, ISB_PARTS({"gate", router->n_experts}), hidden, false);
    if (router->sigmoid)
        layer->score_bias = isb_build_vector(build, ISB_SCORE_BIASES,
                                             "gate.e_score_correction_bias", router->n_experts);

    for (int32_t i = 0; i < isb_count_experts(router); i++) {
        tensor_name gate = name_in_expert(router, i, "gate_proj");
        tensor_name up = name_in_expert(router, i, "up_proj");
        int32_t shared = i - router->n_experts;
        isb_build_stack(&layer->first_up,
                        isb_build_weight(build, ISB_GATED_MATRIX,
                                         ISB_PARTS({gate.text, width}, {up.text, width}), hidden),
                        shared < 0 ? (isb_cut){0}
                                   : (isb_cut){shared_width, hidden, shared * width, 0, false});
    }
    for (int32_t i = 0; i < isb_count_experts(router); i++) {
        tensor_name down = name_in_expert(router, i, "down_proj");
        int32_t shared = i - router->n_experts;
        isb_build_stack(&layer->first_down,
                        isb_build_weight(build, ISB_MATRIX, ISB_PARTS({down.text, hidden}), width),
                        shared < 0 ? (isb_cut){0}
                                   : (isb_cut){hidden, shared_width, 0, shared * width, false});
    }
}
