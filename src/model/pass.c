/* The forward pass of any network. */
#include "model/forward.h"

#include <math.h>

typedef struct pass {
    isb_forward *forward;
    const isb_network *network;
    /* What has yet to join the residual. It waits for the next norm, to share its kernel. */
    isb_join pending;
    size_t cache_layer, state_layer;
} pass;

static isb_norm norm_of(const isb_network *network, const isb_weight *gains)
{
    return (isb_norm){isb_weight_vector(gains), network->norm_epsilon};
}

static void project(const pass *run, const void *input, isb_norm norm, const isb_linear *linear,
                    isb_epilogue epilogue, void *output)
{
    isb_projection projection = {
        .input = input,
        .norm = norm,
        .matrix = &linear->matrix->matrix,
        .bias = isb_weight_vector(linear->bias),
        .epilogue = epilogue,
        .output = output,
    };
    run->forward->ops->project(run->forward->runner, &projection);
}

/* Brings the residual up to date and, given gains, leaves its norm in `normed`. */
static void settle_residual(pass *run, const isb_weight *gains)
{
    isb_forward *forward = run->forward;
    isb_join join = run->pending;
    join.residual = forward->residual;
    join.width = run->network->hidden_size;
    join.terms = forward->terms;
    join.norm = norm_of(run->network, gains);
    join.output = forward->normed;
    if (join.n_terms > 0 || gains)
        forward->ops->join(forward->runner, &join);
    run->pending = (isb_join){0};
}

static void read_normed(const pass *run, const isb_linear *linear, isb_epilogue epilogue,
                        void *output)
{
    project(run, run->forward->normed, (isb_norm){0}, linear, epilogue, output);
}

static void read_residual(pass *run, const isb_weight *gains, const isb_linear *linear,
                          isb_epilogue epilogue, void *output)
{
    if (run->pending.n_terms == 0) {
        project(run, run->forward->residual, norm_of(run->network, gains), linear, epilogue,
                output);
        return;
    }
    settle_residual(run, gains);
    read_normed(run, linear, epilogue, output);
}

static void add_to_residual(pass *run, const isb_linear *linear, const isb_weight *output_norm)
{
    isb_forward *forward = run->forward;
    if (!output_norm) {
        project(run, forward->inner, (isb_norm){0}, linear, ISB_ADD_F32, forward->residual);
        return;
    }
    project(run, forward->inner, (isb_norm){0}, linear, ISB_STORE, forward->terms);
    run->pending = (isb_join){.n_terms = 1, .term_norm = norm_of(run->network, output_norm)};
}

static isb_places dense_places(void *data, int64_t n_places, int64_t width)
{
    return (isb_places){data, n_places * width, width};
}

/* ---- Mixers ---------------------------------------------------------------------------------- */

static char *take_pages(pass *run)
{
    return run->forward->cache + run->cache_layer++ * run->forward->layer_bytes;
}

static void run_attention(pass *run, const isb_block *block)
{
    isb_forward *forward = run->forward;
    const isb_network *network = run->network;
    read_residual(run, block->mixer.norm, &block->mixer.in, ISB_STORE, forward->mixer_input);
    isb_attention attention = {
        .heads = network->heads,
        .qkv = forward->mixer_input,
        .query_norm = norm_of(network, block->mixer.query_norm),
        .key_norm = norm_of(network, block->mixer.key_norm),
        .rotary_table = network->frequencies.n_pairs ? forward->rotary_table : NULL,
        .scale = 1.0F / sqrtf((float)network->heads.width),
        .pages = take_pages(run),
        .output = forward->inner,
    };
    forward->ops->attend(forward->runner, &attention);
}

static void *skip_values(const pass *run, void *activations, int64_t n_values)
{
    return (char *)activations + n_values * run->forward->model->device->activation_bytes;
}

static void project_queries_and_key(pass *run, const isb_block *block, isb_places *queries,
                                    isb_places *key)
{
    isb_forward *forward = run->forward;
    const isb_heads *heads = &run->network->heads;
    *queries =
        dense_places(forward->mixer_input, heads->n_query, isb_latent_query_width(run->network));
    if (!block->mixer.query_down.matrix) {
        read_residual(run, block->mixer.norm, &block->mixer.in, ISB_STORE, queries->data);
        key->data = skip_values(run, queries->data, queries->row_stride);
        key->row_stride = queries->row_stride += heads->width;
        return;
    }
    key->data = skip_values(run, queries->data, forward->limits.max_rows * queries->row_stride);
    key->row_stride = heads->width;
    settle_residual(run, block->mixer.norm);
    read_normed(run, &block->mixer.query_down, ISB_STORE_F32, forward->low_rank);
    read_normed(run, &block->mixer.in, ISB_STORE, key->data);
    isb_norm norm = {isb_weight_vector(block->mixer.query_norm), run->network->latent.epsilon};
    project(run, forward->low_rank, norm, &block->mixer.query_up, ISB_STORE, queries->data);
}

static void project_heads(const pass *run, isb_places input, const isb_weight *stack,
                          isb_places output)
{
    int32_t n_heads = run->network->heads.n_query;
    isb_grouped_projection projection = {input,          output,  n_heads,  false,
                                         &stack->matrix, n_heads, ISB_STORE};
    run->forward->ops->project_groups(run->forward->runner, &projection);
}

/* In the absorbed form, for prompts too: expanding their keys would give other bits. */
static void run_latent_attention(pass *run, const isb_block *block)
{
    isb_forward *forward = run->forward;
    const isb_network *network = run->network;
    const isb_heads *heads = &network->heads;
    isb_latent_attention latent = {.adjacent_pairs = network->latent.adjacent_pairs};
    latent.attention = (isb_attention){
        .heads = *heads,
        .qkv = forward->absorbed,
        .key_norm = {isb_weight_vector(block->mixer.key_norm), network->latent.epsilon},
        .rotary_table = forward->rotary_table,
        .scale = network->frequencies.latent_gain / sqrtf((float)isb_latent_query_width(network)),
        .pages = take_pages(run),
        .output = forward->attended,
    };
    isb_places queries;
    project_queries_and_key(run, block, &queries, &latent.key);
    project_heads(run, queries, block->mixer.absorb,
                  dense_places(forward->absorbed, heads->n_query, heads->width));
    latent.unrotated = queries;
    latent.unrotated.data = skip_values(run, queries.data, network->latent.plain_width);
    forward->ops->attend_latent(forward->runner, &latent);
    project_heads(run, dense_places(forward->attended, heads->n_query, heads->latent_width),
                  block->mixer.expand,
                  dense_places(forward->inner, heads->n_query, network->latent.value_width));
}

static void run_mamba2(pass *run, const isb_block *block)
{
    isb_forward *forward = run->forward;
    read_residual(run, block->mixer.norm, &block->mixer.in, ISB_STORE, forward->mixer_input);
    isb_mamba2_layer layer = {
        .conv_weight = isb_weight_vector(block->mixer.conv.matrix),
        .conv_bias = isb_weight_vector(block->mixer.conv.bias),
        .a = isb_weight_vector(block->mixer.a),
        .d = isb_weight_vector(block->mixer.d),
        .dt_bias = isb_weight_vector(block->mixer.dt_bias),
        .norm_weight = isb_weight_vector(block->mixer.gated_norm),
        .state = {forward->states + run->state_layer++ * forward->model->state_bytes,
                  forward->n_slots, forward->model->info.state_bytes_per_sequence},
        .projected = forward->mixer_input,
        .scanned = forward->scanned,
        .output = forward->inner,
    };
    isb_mamba2_mix(forward->runner, &run->network->mamba2, &layer);
}

/* ---- Feed-forward parts ---------------------------------------------------------------------- */

static void run_mlp(pass *run, const isb_block *block)
{
    isb_epilogue activation = block->feed_forward.kind == ISB_GATED_MLP ? ISB_SWIGLU : ISB_RELU2;
    read_residual(run, block->feed_forward.norm, &block->feed_forward.in, activation,
                  run->forward->inner);
    add_to_residual(run, &block->feed_forward.out, block->feed_forward.output_norm);
}

static void run_experts(pass *run, const isb_block *block)
{
    isb_forward *forward = run->forward;
    const isb_network *network = run->network;
    settle_residual(run, block->feed_forward.norm);
    read_normed(run, &(isb_linear){block->feed_forward.router.matrix, NULL}, ISB_STORE_F32,
                forward->router_logits);
    isb_routing routing = {network->router, forward->router_logits,
                           isb_weight_vector(block->feed_forward.router.bias),
                           forward->term_weights};
    forward->ops->route(forward->runner, &routing);

    int32_t n_places = network->router.n_chosen + network->router.n_shared;
    isb_grouped_projection projection = {
        .input = {forward->normed, network->hidden_size, 0},
        .output = dense_places(forward->inner, n_places, network->expert_width),
        .n_places = n_places,
        .routed = true,
        .first_matrix = &block->feed_forward.in.matrix->matrix,
        .n_matrices = network->router.n_experts + network->router.n_shared,
        .epilogue = ISB_SWIGLU,
    };
    forward->ops->project_groups(forward->runner, &projection);
    projection.input = projection.output;
    projection.output = dense_places(forward->terms, n_places, network->hidden_size);
    projection.first_matrix = &block->feed_forward.out.matrix->matrix;
    projection.epilogue = ISB_STORE;
    forward->ops->project_groups(forward->runner, &projection);
    run->pending = (isb_join){.n_terms = n_places, .weights = forward->term_weights};
}

/* ---- The whole ------------------------------------------------------------------------------- */

static void run_block(pass *run, const isb_block *block)
{
    if (block->mixer.kind == ISB_MAMBA2)
        run_mamba2(run, block);
    else if (block->mixer.kind == ISB_ATTENTION && run->network->heads.latent_width)
        run_latent_attention(run, block);
    else if (block->mixer.kind == ISB_ATTENTION)
        run_attention(run, block);
    if (block->mixer.kind != ISB_NO_MIXER)
        add_to_residual(run, &block->mixer.out, block->mixer.output_norm);

    if (block->feed_forward.kind == ISB_EXPERTS)
        run_experts(run, block);
    else if (block->feed_forward.kind != ISB_NO_FEED_FORWARD)
        run_mlp(run, block);
}

/* The head norms its own rows, so without a gate the last pass needs no end. */
static void end_pass(pass *run, int32_t index)
{
    isb_forward *forward = run->forward;
    const isb_network *network = run->network;
    isb_pass_end end = {
        .residual = forward->residual,
        .width = network->hidden_size,
        .norm = norm_of(network, network->final_norm),
        .gate = network->exit_threshold < 1 ? isb_weight_vector(network->exit_gate.matrix) : NULL,
        .gate_bias = isb_weight_vector(network->exit_gate.bias),
        .is_first = index == 0,
        .is_last = index == network->n_passes - 1,
        .least_chance = 1 - network->exit_threshold,
        .chances = forward->chances,
        .exits = forward->exits,
    };
    settle_residual(run, NULL);
    if (end.gate || !end.is_last)
        forward->ops->end_pass(forward->runner, &end);
}

static void run_network(void *context)
{
    isb_forward *forward = context;
    const isb_network *network = &forward->model->network;
    isb_rotary rotary = {forward->frequencies, network->frequencies.n_pairs,
                         network->frequencies.scale, forward->rotary_table};
    if (rotary.n_pairs > 0)
        forward->ops->rotary(forward->runner, &rotary);
    forward->ops->embed(forward->runner, &network->embeddings->matrix, forward->residual);

    pass run = {.forward = forward, .network = network};
    for (int32_t index = 0; index < network->n_passes; index++) {
        for (int32_t i = 0; i < network->n_blocks; i++)
            run_block(&run, &network->blocks[i]);
        end_pass(&run, index);
    }
}

isb_status isb_forward_step(isb_forward *forward, const isb_step *step, isb_error *err)
{
    return forward->ops->run_step(forward->runner, step, run_network, forward, err);
}

void isb_forward_logits(isb_forward *forward, const int32_t *rows, int32_t n_rows)
{
    const isb_network *network = &forward->model->network;
    isb_projection projection = {
        .input = network->exit_threshold < 1 ? forward->exits : forward->residual,
        .norm = norm_of(network, network->final_norm),
        .picked_rows = rows,
        .n_picked = n_rows,
        .matrix = &network->head->matrix,
        .epilogue = ISB_STORE_F32,
        .output = forward->logits,
    };
    forward->ops->project(forward->runner, &projection);
}
