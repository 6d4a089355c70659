#include "model/forward.h"

#include "base/memory.h"

#include <math.h>

enum {
    ALIGNMENT_BYTES = 1024,
    MIN_ADJUSTMENTS = 1 << 16
};

/* ---- Memory ---------------------------------------------------------------------------------- */

static isb_status allocate(const isb_device *device, size_t n_bytes, const char *purpose,
                           void **out, isb_error *err)
{
    if (n_bytes == 0)
        return ISB_OK;
    uint64_t available = device->ops->free_bytes(device);
    if (n_bytes > available)
        return isb_fail(err, ISB_NO_MEMORY, "%s needs %.2f GB of memory, and %s has %.2f GB free",
                        purpose, (double)n_bytes / 1e9, device->id, (double)available / 1e9);
    return device->ops->allocate(device, n_bytes, out, err);
}

static int32_t widest_input(const isb_network *network)
{
    int32_t widest = 0;
    for (const isb_weight *weight = network->weights.first; weight; weight = weight->next)
        widest = ISB_MAX(widest, weight->matrix.shape.n_inputs);
    return widest;
}

/* Before the workspace exists, this only measures it. */
static void *take_buffer(isb_forward *forward, size_t n_rows, size_t row_bytes)
{
    size_t offset = forward->workspace_bytes;
    forward->workspace_bytes += ISB_ROUND_UP(n_rows * row_bytes, ALIGNMENT_BYTES);
    return forward->workspace ? (char *)forward->workspace + offset : NULL;
}

static void lay_out_workspace(isb_forward *forward)
{
    const isb_network *network = &forward->model->network;
    const isb_heads *heads = &network->heads;
    size_t activation = (size_t)forward->model->device->activation_bytes;
    size_t n_rows = (size_t)forward->limits.max_rows;
    size_t n_pairs = (size_t)network->frequencies.n_pairs;
    size_t qkv_width = (size_t)(heads->n_query + 2 * heads->n_kv) * (size_t)heads->width;
    const isb_mamba2_shape *mamba2 = &network->mamba2;
    size_t mixer_width = ISB_MAX(qkv_width, (size_t)isb_mamba2_projected(mamba2));
    size_t inner_width = (size_t)ISB_MAX(forward->limits.max_inputs, isb_mamba2_channels(mamba2));

    forward->workspace_bytes = 0;
    forward->frequencies = take_buffer(forward, 1, n_pairs * sizeof(float));
    forward->rotary_table = take_buffer(forward, n_rows, 2 * n_pairs * sizeof(float));
    forward->residual = take_buffer(forward, n_rows, (size_t)network->hidden_size * sizeof(float));
    forward->mixer_input = take_buffer(forward, n_rows, mixer_width * activation);
    forward->inner = take_buffer(forward, n_rows, inner_width * activation);
    forward->scanned = take_buffer(forward, n_rows, (size_t)isb_mamba2_inner(mamba2) * activation);
    forward->logits = take_buffer(forward, (size_t)forward->limits.max_logit_rows,
                                  (size_t)network->vocab_size * sizeof(float));
}

isb_status isb_forward_init(isb_forward *forward, const isb_model *model, isb_runner_limits limits,
                            isb_error *err)
{
    const isb_network *network = &model->network;
    const isb_device *device = model->device;
    limits.max_context = network->context_tokens;
    limits.max_inputs = widest_input(network);
    limits.max_logit_rows = ISB_MIN(device->max_logit_rows, limits.max_rows);
    limits.max_adjustments = ISB_MAX(network->vocab_size, MIN_ADJUSTMENTS);
    limits.vocab_size = network->vocab_size;
    limits.heads = network->heads;
    limits.max_state_width = network->mamba2.state_width;
    *forward = (isb_forward){.model = model, .ops = device->ops, .limits = limits};

    lay_out_workspace(forward);
    ISB_TRY(allocate(device, forward->workspace_bytes, "a step of max_step_tokens",
                     &forward->workspace, err));
    lay_out_workspace(forward);
    if (network->frequencies.n_pairs > 0)
        ISB_TRY(device->ops->upload(device, forward->frequencies, network->frequencies.values,
                                    (size_t)network->frequencies.n_pairs * sizeof(float), err));
    return device->ops->runner_create(device, &forward->limits, &forward->runner, err);
}

isb_status isb_forward_allocate_cache(isb_forward *forward, int32_t n_pages, isb_error *err)
{
    const isb_model *model = forward->model;
    forward->layer_bytes = (size_t)n_pages * model->page_bytes;
    forward->cache_bytes =
        forward->layer_bytes * (size_t)isb_network_count_mixers(&model->network, ISB_ATTENTION);
    void *cache = NULL;
    ISB_TRY(allocate(model->device, forward->cache_bytes, "a cache of cache_tokens", &cache, err));
    forward->cache = cache;
    return ISB_OK;
}

static size_t slot_bytes(const isb_forward *forward)
{
    return forward->model->info.state_bytes_per_sequence;
}

static char *slot_memory(const isb_forward *forward, int32_t slot)
{
    return forward->states + (size_t)slot * slot_bytes(forward);
}

isb_status isb_forward_allocate_slots(isb_forward *forward, int32_t n_slots, isb_error *err)
{
    void *states = NULL;
    ISB_TRY(allocate(forward->model->device, (size_t)n_slots * slot_bytes(forward),
                     "a sequence's state", &states, err));
    forward->states = states;
    forward->n_slots = n_slots;
    return ISB_OK;
}

void isb_forward_copy_slot(isb_forward *forward, int32_t to, int32_t from)
{
    if (to != from)
        forward->ops->copy(forward->runner, slot_memory(forward, to), slot_memory(forward, from),
                           slot_bytes(forward));
}

void isb_forward_release(isb_forward *forward)
{
    if (!forward->model)
        return;
    if (forward->runner)
        forward->ops->runner_destroy(forward->runner);
    forward->ops->release(forward->model->device, forward->workspace, forward->workspace_bytes);
    forward->ops->release(forward->model->device, forward->cache, forward->cache_bytes);
    forward->ops->release(forward->model->device, forward->states,
                          (size_t)forward->n_slots * slot_bytes(forward));
}

void isb_forward_poison(isb_forward *forward, const isb_step *step)
{
    char *buffers = (char *)forward->rotary_table;
    forward->ops->poison(forward->runner, buffers, (size_t)((char *)forward->logits - buffers));

    size_t page_bytes = forward->model->page_bytes;
    int32_t page_tokens = forward->model->device->page_tokens;
    for (int32_t seq = 0; seq < step->n_seqs; seq++) {
        int32_t start = step->start_positions[seq];
        int32_t end = start + step->cu_seqlens[seq + 1] - step->cu_seqlens[seq];
        if (step->slots && start == 0)
            forward->ops->poison(forward->runner, slot_memory(forward, step->slots[seq]),
                                 slot_bytes(forward));
        for (int32_t i = ISB_CEIL_DIV(start, page_tokens); i * page_tokens < end; i++)
            for (size_t at = (size_t)step->page_tables[seq][i] * page_bytes;
                 at < forward->cache_bytes; at += forward->layer_bytes)
                forward->ops->poison(forward->runner, forward->cache + at, page_bytes);
    }
}

/* ---- The pass -------------------------------------------------------------------------------- */

static isb_norm norm_of(const isb_forward *forward, const isb_weight *gains)
{
    return (isb_norm){isb_weight_vector(gains), forward->model->network.norm_epsilon};
}

static void read_residual(isb_forward *forward, const isb_weight *norm, const isb_linear *linear,
                          isb_epilogue epilogue, void *output)
{
    isb_projection projection = {
        .input = forward->residual,
        .norm = norm_of(forward, norm),
        .matrix = &linear->matrix->matrix,
        .bias = isb_weight_vector(linear->bias),
        .epilogue = epilogue,
        .output = output,
    };
    forward->ops->project(forward->runner, &projection);
}

static void add_to_residual(isb_forward *forward, const isb_linear *linear)
{
    isb_projection projection = {
        .input = forward->inner,
        .matrix = &linear->matrix->matrix,
        .bias = isb_weight_vector(linear->bias),
        .epilogue = ISB_ADD_F32,
        .output = forward->residual,
    };
    forward->ops->project(forward->runner, &projection);
}

static void run_attention(isb_forward *forward, const isb_block *block, size_t cache_layer)
{
    const isb_heads *heads = &forward->model->network.heads;
    read_residual(forward, block->mixer.norm, &block->mixer.in, ISB_STORE, forward->mixer_input);
    isb_attention attention = {
        .heads = *heads,
        .qkv = forward->mixer_input,
        .query_norm = norm_of(forward, block->mixer.query_norm),
        .key_norm = norm_of(forward, block->mixer.key_norm),
        .rotary_table = forward->model->network.frequencies.n_pairs ? forward->rotary_table : NULL,
        .scale = 1.0F / sqrtf((float)heads->width),
        .pages = forward->cache + cache_layer * forward->layer_bytes,
        .output = forward->inner,
    };
    forward->ops->attend(forward->runner, &attention);
    add_to_residual(forward, &block->mixer.out);
}

static void run_mamba2(isb_forward *forward, const isb_block *block, size_t state_layer)
{
    read_residual(forward, block->mixer.norm, &block->mixer.in, ISB_STORE, forward->mixer_input);
    isb_mamba2_layer layer = {
        .conv_weight = isb_weight_vector(block->mixer.conv.matrix),
        .conv_bias = isb_weight_vector(block->mixer.conv.bias),
        .a = isb_weight_vector(block->mixer.a),
        .d = isb_weight_vector(block->mixer.d),
        .dt_bias = isb_weight_vector(block->mixer.dt_bias),
        .norm_weight = isb_weight_vector(block->mixer.gated_norm),
        .state = {forward->states + state_layer * forward->model->state_bytes, forward->n_slots,
                  slot_bytes(forward)},
        .projected = forward->mixer_input,
        .scanned = forward->scanned,
        .output = forward->inner,
    };
    isb_mamba2_mix(forward->runner, &forward->model->network.mamba2, &layer);
    add_to_residual(forward, &block->mixer.out);
}

static void run_mlp(isb_forward *forward, const isb_block *block)
{
    isb_epilogue activation = block->feed_forward.kind == ISB_GATED_MLP ? ISB_SWIGLU : ISB_RELU2;
    read_residual(forward, block->feed_forward.norm, &block->feed_forward.in, activation,
                  forward->inner);
    add_to_residual(forward, &block->feed_forward.out);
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

    size_t cache_layer = 0;
    size_t state_layer = 0;
    for (int32_t i = 0; i < network->n_blocks; i++) {
        const isb_block *block = &network->blocks[i];
        if (block->mixer.kind == ISB_ATTENTION)
            run_attention(forward, block, cache_layer++);
        if (block->mixer.kind == ISB_MAMBA2)
            run_mamba2(forward, block, state_layer++);
        if (block->feed_forward.kind != ISB_NO_FEED_FORWARD)
            run_mlp(forward, block);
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
        .input = forward->residual,
        .norm = norm_of(forward, network->final_norm),
        .picked_rows = rows,
        .n_picked = n_rows,
        .matrix = &network->head->matrix,
        .epilogue = ISB_STORE_F32,
        .output = forward->logits,
    };
    forward->ops->project(forward->runner, &projection);
}
