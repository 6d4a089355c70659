/* The forward pass of any network, and the memory that it runs in. */
#include "model/forward.h"

#include "base/memory.h"
#include "model/cache.h"
#include "model/model.h"

#include <stdlib.h>

enum {
    MIN_ADJUSTMENTS = 1 << 16
};

struct isb_forward {
    const isb_network *network;
    const isb_device *device;
    isb_network_needs needs;
    isb_runner *runner;
    isb_cache cache;
    uint64_t n_launches;

    /* One allocation on the device holds all that follows, in this order. */
    void *workspace;
    size_t workspace_bytes;
    float *frequencies[ISB_MAX_ROTARIES];
    isb_pass pass; /* as each step starts it */
    float *rotary_tables[ISB_MAX_ROTARIES];
    float *exits, *chances; /* with an exit gate; see isb_pass_end */
    float *logits;
};

static bool has_exit_gate(const isb_network *network)
{
    return network->exit_threshold < 1;
}

/* Before the workspace exists, this only measures it. */
static void lay_out_workspace(isb_forward *forward)
{
    const isb_network *network = forward->network;
    const isb_runner_limits *limits = &forward->needs.limits;
    size_t hidden = (size_t)network->hidden_size;
    size_t n_terms = (size_t)forward->needs.n_terms;
    isb_arena area = {forward->workspace, 1, (size_t)forward->device->activation_bytes, 0};
    for (int32_t i = 0; i < network->n_rotaries; i++)
        forward->frequencies[i] = isb_take_floats(&area, (size_t)network->rotaries[i].n_pairs);

    area.n_rows = (size_t)limits->max_rows;
    isb_pass *pass = &forward->pass;
    pass->residual = isb_take_floats(&area, hidden);
    pass->normed = isb_take_activations(&area, hidden);
    pass->terms = isb_take_activations(&area, n_terms * hidden);
    pass->term_weights = isb_take_floats(&area, n_terms);
    for (size_t i = 0; i < ISB_COUNT(pass->branches); i++)
        pass->branches[i] = isb_take_floats(&area, forward->needs.has_parallel_layers ? hidden : 0);
    pass->token_inputs = isb_take_floats(&area, forward->needs.n_token_inputs);
    pass->scratch = area;
    pass->scratch.memory = isb_take_activations(&area, 0);
    area.n_bytes += forward->needs.scratch_bytes;
    for (int32_t i = 0; i < network->n_rotaries; i++)
        forward->rotary_tables[i] =
            isb_take_floats(&area, 2 * (size_t)network->rotaries[i].n_pairs);
    forward->exits = isb_take_floats(&area, has_exit_gate(network) ? hidden : 0);
    forward->chances = isb_take_floats(&area, has_exit_gate(network));

    area.n_rows = (size_t)limits->max_logit_rows;
    forward->logits = isb_take_floats(&area, (size_t)network->vocab_size);
    forward->workspace_bytes = area.n_bytes;
}

static isb_status fill_forward(isb_forward *forward, int32_t threads, int32_t max_rows,
                               int32_t max_seqs, isb_error *err)
{
    const isb_network *network = forward->network;
    const isb_device *device = forward->device;
    ISB_TRY(isb_network_measure(network, device, max_rows, &forward->needs, err));
    isb_runner_limits *limits = &forward->needs.limits;
    limits->threads = threads;
    limits->max_seqs = max_seqs;
    limits->max_logit_rows = ISB_MIN(device->max_logit_rows, max_rows);
    limits->max_adjustments = ISB_MAX(network->vocab_size, MIN_ADJUSTMENTS);

    lay_out_workspace(forward);
    ISB_TRY(isb_device_allocate(device, forward->workspace_bytes, "a step of max_step_tokens",
                                &forward->workspace, err));
    lay_out_workspace(forward);
    for (int32_t i = 0; i < network->n_rotaries; i++)
        ISB_TRY(device->ops->upload(device, forward->frequencies[i], network->rotaries[i].values,
                                    (size_t)network->rotaries[i].n_pairs * sizeof(float), err));
    ISB_TRY(device->ops->runner_create(device, limits, &forward->runner, err));
    forward->pass.ops = device->ops;
    forward->pass.runner = forward->runner;
    forward->pass.rotary_tables = forward->rotary_tables;
    forward->pass.hidden_size = network->hidden_size;
    return ISB_OK;
}

isb_step_defaults isb_forward_defaults(const isb_model *model)
{
    return (isb_step_defaults){model->device->max_batch, model->device->max_step_tokens};
}

isb_status isb_forward_create(const isb_model *model, int32_t threads, int32_t max_rows,
                              int32_t max_seqs, isb_forward **out, isb_error *err)
{
    *out = NULL;
    isb_forward *forward = calloc(1, sizeof *forward);
    if (!forward)
        return isb_fail_memory(err);
    forward->network = &model->network;
    forward->device = model->device;
    isb_status status = fill_forward(forward, threads, max_rows, max_seqs, err);
    if (status == ISB_OK)
        *out = forward;
    else
        isb_forward_destroy(forward);
    return status;
}

void isb_forward_destroy(isb_forward *forward)
{
    if (!forward)
        return;
    const isb_backend *ops = forward->device->ops;
    if (forward->runner)
        (void)ops->collect(forward->runner, NULL, NULL);
    isb_cache_release(&forward->cache);
    ops->release(forward->device, forward->workspace, forward->workspace_bytes);
    if (forward->runner)
        ops->runner_destroy(forward->runner);
    free(forward);
}

isb_forward_info isb_forward_describe(const isb_forward *forward)
{
    return (isb_forward_info){
        .threads = forward->runner->threads,
        .page_tokens = forward->device->page_tokens,
        .max_logit_rows = forward->needs.limits.max_logit_rows,
        .max_adjustments = forward->needs.limits.max_adjustments,
        .balanced_rows = forward->device->balanced_rows,
        .unfused_bytes = forward->device->unfused_bytes,
        .commits_lazily = forward->device->commits_lazily,
        .runs_ahead = forward->device->runs_ahead,
        .n_launches = forward->n_launches,
        .n_graph_replays = forward->runner->n_graph_replays,
        .n_shared_keys = forward->runner->n_shared_keys,
    };
}

uint64_t isb_forward_free_bytes(const isb_forward *forward)
{
    return forward->device->ops->free_bytes(forward->device);
}

uint64_t isb_forward_writable_bytes(const isb_forward *forward)
{
    return forward->device->ops->writable_bytes(forward->device);
}

isb_status isb_forward_create_cache(isb_forward *forward, int32_t n_pages, int32_t n_window_pages,
                                    int32_t n_slots, const isb_cache **out, isb_error *err)
{
    *out = &forward->cache;
    return isb_cache_init(&forward->cache, forward->network, forward->runner, n_pages,
                          n_window_pages, n_slots, err);
}

/* The head norms its own rows, so without a gate the last pass needs no end. */
static void end_pass(const isb_forward *forward, int32_t index)
{
    const isb_network *network = forward->network;
    isb_pass_end end = {
        .residual = forward->pass.residual,
        .width = network->hidden_size,
        .norm = isb_norm_of(network->final_norm),
        .gate = has_exit_gate(network) ? isb_weight_vector(network->exit_gate.matrix) : NULL,
        .gate_bias = isb_weight_vector(network->exit_gate.bias),
        .is_first = index == 0,
        .is_last = index == network->n_passes - 1,
        .least_chance = 1 - network->exit_threshold,
        .chances = forward->chances,
        .exits = forward->exits,
    };
    if (end.gate || !end.is_last)
        forward->device->ops->end_pass(forward->runner, &end);
}

static void embed(const isb_network *network, const isb_pass *pass)
{
    pass->ops->embed(pass->runner, &network->embeddings->matrix, pass->residual);
    float scale = network->embedding_scale != 0
                      ? network->embedding_scale
                      : isb_round_to_dtype(pass->runner->device, network->rounded_embedding_scale);
    if (scale != 0)
        isb_pass_norm(pass, ISB_NO_NORM, scale, pass->residual);
    if (network->positions)
        pass->ops->add_positions(pass->runner, &network->positions->matrix, pass->residual);
}

static void run_network(void *context)
{
    const isb_forward *forward = context;
    const isb_network *network = forward->network;
    isb_pass pass = forward->pass;
    for (int32_t i = 0; i < network->n_rotaries; i++) {
        const isb_frequencies *rotary = &network->rotaries[i];
        pass.ops->rotary(pass.runner, &(isb_rotary){forward->frequencies[i], rotary->n_pairs,
                                                    rotary->scale, forward->rotary_tables[i]});
    }
    embed(network, &pass);

    for (int32_t index = 0; index < network->n_passes; index++) {
        for (const isb_layer *layer = network->first_layer; layer; layer = layer->next) {
            pass.scratch.n_bytes = 0;
            isb_cache_lend(&forward->cache, pass.index, &pass);
            layer->kind->run(&pass, layer);
            pass.index++;
        }
        isb_pass_settle(&pass);
        if (index == network->n_passes - 1)
            isb_pass_keep_inputs(&pass);
        end_pass(forward, index);
    }
    /* The head applies only an RMSNorm. */
    if (network->final_norm.bias)
        isb_pass_norm(&pass, network->final_norm, 0, pass.residual);
}

isb_status isb_forward_launch(isb_forward *forward, const isb_step *step, bool poison,
                              isb_error *err)
{
    const isb_backend *ops = forward->device->ops;
    forward->pass.step = step;
    forward->n_launches++;
    if (poison) {
        char *buffers = (char *)forward->pass.residual;
        ops->poison(forward->runner, buffers, (size_t)((char *)forward->logits - buffers));
        isb_cache_poison(&forward->cache, step);
    }
    return ops->run_step(forward->runner, step, run_network, forward, err);
}

void isb_forward_logits(isb_forward *forward, const int32_t *rows, int32_t n_rows)
{
    const isb_network *network = forward->network;
    isb_projection projection = {
        .input = has_exit_gate(network) ? forward->exits : forward->pass.residual,
        .norm = isb_norm_of(network->final_norm.bias ? ISB_NO_NORM : network->final_norm),
        .picked_rows = rows,
        .n_picked = n_rows,
        .matrix = &network->head->matrix,
        .epilogue = ISB_TO_F32,
        .output = forward->logits,
    };
    forward->device->ops->project(forward->runner, &projection);
    isb_mapping mapping =
        isb_map_rows(forward->logits, true, forward->logits, true, network->vocab_size);
    mapping.scale = network->logit_scale;
    mapping.soft_cap = network->logit_cap;
    mapping.n_rows = n_rows;
    if (n_rows > 0 && (mapping.scale != 0 || mapping.soft_cap != 0))
        forward->device->ops->map(forward->runner, &mapping);
}

isb_status isb_forward_read_logits(isb_forward *forward, int32_t row, float *out, isb_error *err)
{
    size_t n_logits = (size_t)forward->network->vocab_size;
    return forward->device->ops->download(forward->runner, out,
                                          forward->logits + (size_t)row * n_logits,
                                          n_logits * sizeof *out, err);
}

void isb_forward_sample(isb_forward *forward, int32_t first_row, isb_sampling *sampling)
{
    sampling->logits = forward->logits + (size_t)first_row * (size_t)forward->network->vocab_size;
    forward->device->ops->sample(forward->runner, sampling);
}

isb_status isb_forward_collect(isb_forward *forward, const isb_sampling *sampling, isb_error *err)
{
    return forward->device->ops->collect(forward->runner, sampling, err);
}
