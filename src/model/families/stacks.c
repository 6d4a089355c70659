/* The blocks that hold stacks of matrices: one for each expert, or for each head of a latent. */
#include "model/families/blocks.h"

#include <stdio.h>

/* Adds a matrix to the stack that begins at `*first`, or begins one. */
static void stack(const isb_weight **first, isb_weight *weight, isb_cut cut)
{
    if (!weight)
        return;
    weight->cut = cut;
    weight->joins_stack = *first != NULL;
    *first = *first ? *first : weight;
}

void isb_finish_router(isb_network *network, const isb_config *config)
{
    isb_router *router = &network->router;
    network->expert_width = isb_config_count(config, "moe_intermediate_size", ISB_REQUIRED,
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

/* The shared experts are stored as one wide MLP. Cut up, they join the others' products. */
void isb_build_experts(isb_builder *build, isb_block *block)
{
    const isb_router *router = &build->network->router;
    int32_t hidden = build->network->hidden_size;
    int32_t width = build->network->expert_width;
    int32_t shared_width = router->n_shared * width;
    block->feed_forward.kind = ISB_EXPERTS;
    block->feed_forward.router.matrix =
        isb_build_weight(build, ISB_MATRIX, ISB_PARTS({"gate", router->n_experts}), hidden);
    if (router->sigmoid)
        block->feed_forward.router.bias =
            isb_build_weight(build, ISB_SCORE_BIASES,
                             ISB_PARTS({"gate.e_score_correction_bias", router->n_experts}), 1);

    for (int32_t i = 0; i < router->n_experts + router->n_shared; i++) {
        tensor_name gate = name_in_expert(router, i, "gate_proj");
        tensor_name up = name_in_expert(router, i, "up_proj");
        int32_t shared = i - router->n_experts;
        stack(&block->feed_forward.in.matrix,
              isb_build_weight(build, ISB_GATED_MATRIX,
                               ISB_PARTS({gate.text, width}, {up.text, width}), hidden),
              shared < 0 ? (isb_cut){0}
                         : (isb_cut){shared_width, hidden, shared * width, 0, false});
    }
    for (int32_t i = 0; i < router->n_experts + router->n_shared; i++) {
        tensor_name down = name_in_expert(router, i, "down_proj");
        int32_t shared = i - router->n_experts;
        stack(&block->feed_forward.out.matrix,
              isb_build_weight(build, ISB_MATRIX, ISB_PARTS({down.text, hidden}), width),
              shared < 0 ? (isb_cut){0}
                         : (isb_cut){hidden, shared_width, 0, shared * width, false});
    }
}

/* For each head, kv_b_proj has the rows that make its key from the latent, then its value's. */
static void build_heads(isb_builder *build, isb_block *block)
{
    const isb_heads *heads = &build->network->heads;
    const isb_latent_shape *shape = &build->network->latent;
    int32_t head_rows = shape->plain_width + shape->value_width;
    int32_t n_rows = heads->n_query * head_rows;
    int32_t rank = heads->latent_width;
    for (int32_t head = 0; head < heads->n_query; head++)
        stack(
            &block->mixer.absorb,
            isb_build_weight(build, ISB_MATRIX, ISB_PARTS({"kv_b_proj", rank}), shape->plain_width),
            (isb_cut){n_rows, rank, head * head_rows, 0, true});
    for (int32_t head = 0; head < heads->n_query; head++)
        stack(
            &block->mixer.expand,
            isb_build_weight(build, ISB_MATRIX, ISB_PARTS({"kv_b_proj", shape->value_width}), rank),
            (isb_cut){n_rows, rank, head * head_rows + shape->plain_width, 0, false});
}

void isb_build_latent_attention(isb_builder *build, isb_block *block)
{
    const isb_heads *heads = &build->network->heads;
    const isb_latent_shape *shape = &build->network->latent;
    int32_t hidden = build->network->hidden_size;
    int32_t queries = heads->n_query * isb_latent_query_width(build->network);
    int32_t rank = shape->query_rank;
    isb_part key = {"kv_a_proj_with_mqa", heads->width};
    block->mixer.kind = ISB_ATTENTION;
    block->mixer.in.matrix = isb_build_weight(
        build, ISB_MATRIX, rank > 0 ? ISB_PARTS(key) : ISB_PARTS({"q_proj", queries}, key), hidden);
    if (rank > 0) {
        block->mixer.query_down.matrix =
            isb_build_weight(build, ISB_MATRIX, ISB_PARTS({"q_a_proj", rank}), hidden);
        block->mixer.query_norm =
            isb_build_weight(build, ISB_GAINS, ISB_PARTS({"q_a_layernorm", rank}), 1);
        block->mixer.query_up.matrix =
            isb_build_weight(build, ISB_MATRIX, ISB_PARTS({"q_b_proj", queries}), rank);
    }
    block->mixer.key_norm =
        isb_build_weight(build, ISB_GAINS, ISB_PARTS({"kv_a_layernorm", heads->latent_width}), 1);
    build_heads(build, block);
    block->mixer.out.matrix = isb_build_weight(build, ISB_MATRIX, ISB_PARTS({"o_proj", hidden}),
                                               heads->n_query * shape->value_width);
}
