/* The memory that a model runs in. */
#include "model/forward.h"

#include "base/memory.h"

enum {
    ALIGNMENT_BYTES = 1024,
    MIN_ADJUSTMENTS = 1 << 16
};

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

static int32_t count_places(const isb_router *router)
{
    return router->n_chosen + router->n_shared;
}

/* The buffers that most networks have no use for. */
static void lay_out_extras(isb_forward *forward)
{
    const isb_network *network = &forward->model->network;
    const isb_heads *heads = &network->heads;
    size_t activation = (size_t)forward->model->device->activation_bytes;
    size_t n_rows = (size_t)forward->limits.max_rows;
    size_t hidden = (size_t)network->hidden_size;
    size_t n_places = (size_t)count_places(&network->router);
    size_t n_terms = ISB_MAX(n_places, (size_t)(network->blocks[0].mixer.output_norm != NULL));
    size_t latent_heads = heads->latent_width ? (size_t)heads->n_query : 0;
    size_t gated_rows = network->exit_threshold < 1 ? n_rows : 0;

    forward->normed =
        take_buffer(forward, n_terms || latent_heads ? n_rows : 0, hidden * activation);
    forward->terms = take_buffer(forward, n_rows, n_terms * hidden * activation);
    forward->term_weights = take_buffer(forward, n_rows, n_places * sizeof(float));
    forward->router_logits =
        take_buffer(forward, n_rows, (size_t)network->router.n_experts * sizeof(float));
    forward->low_rank =
        take_buffer(forward, n_rows, (size_t)network->latent.query_rank * sizeof(float));
    forward->absorbed =
        take_buffer(forward, n_rows * latent_heads, (size_t)heads->width * activation);
    forward->attended =
        take_buffer(forward, n_rows * latent_heads, (size_t)heads->latent_width * activation);
    forward->exits = take_buffer(forward, gated_rows, hidden * sizeof(float));
    forward->chances = take_buffer(forward, gated_rows, sizeof(float));
}

static size_t attention_input_width(const isb_network *network)
{
    const isb_heads *heads = &network->heads;
    if (heads->latent_width)
        return (size_t)heads->n_query * (size_t)isb_latent_query_width(network) +
               (size_t)heads->width;
    return (size_t)(heads->n_query + 2 * heads->n_kv) * (size_t)heads->width;
}

static void lay_out_workspace(isb_forward *forward)
{
    const isb_network *network = &forward->model->network;
    size_t activation = (size_t)forward->model->device->activation_bytes;
    size_t n_rows = (size_t)forward->limits.max_rows;
    size_t n_pairs = (size_t)network->frequencies.n_pairs;
    size_t qkv_width = attention_input_width(network);
    const isb_mamba2_shape *mamba2 = &network->mamba2;
    size_t mixer_width = ISB_MAX(qkv_width, (size_t)isb_mamba2_projected(mamba2));
    size_t inner_width = (size_t)ISB_MAX(forward->limits.max_inputs, isb_mamba2_channels(mamba2));
    size_t experts_width = (size_t)count_places(&network->router) * (size_t)network->expert_width;

    forward->workspace_bytes = 0;
    forward->frequencies = take_buffer(forward, 1, n_pairs * sizeof(float));
    forward->rotary_table = take_buffer(forward, n_rows, 2 * n_pairs * sizeof(float));
    forward->residual = take_buffer(forward, n_rows, (size_t)network->hidden_size * sizeof(float));
    forward->mixer_input = take_buffer(forward, n_rows, mixer_width * activation);
    forward->inner = take_buffer(forward, n_rows, ISB_MAX(inner_width, experts_width) * activation);
    forward->scanned = take_buffer(forward, n_rows, (size_t)isb_mamba2_inner(mamba2) * activation);
    lay_out_extras(forward);
    forward->logits = take_buffer(forward, (size_t)forward->limits.max_logit_rows,
                                  (size_t)network->vocab_size * sizeof(float));
}

static void limit_stack(isb_runner_limits *limits, int32_t n_places, int32_t n_matrices,
                        int32_t n_inputs)
{
    limits->max_places = ISB_MAX(limits->max_places, n_places);
    limits->max_matrices = ISB_MAX(limits->max_matrices, n_matrices);
    limits->max_place_inputs = ISB_MAX(limits->max_place_inputs, (int64_t)n_places * n_inputs);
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
    const isb_router *router = &network->router;
    limit_stack(&limits, count_places(router), router->n_experts + router->n_shared,
                ISB_MAX(network->hidden_size, network->expert_width));
    if (network->heads.latent_width)
        limit_stack(&limits, network->heads.n_query, network->heads.n_query,
                    ISB_MAX(network->heads.latent_width, network->latent.plain_width));
    *forward = (isb_forward){.model = model, .ops = device->ops, .limits = limits};

    lay_out_workspace(forward);
    ISB_TRY(isb_device_allocate(device, forward->workspace_bytes, "a step of max_step_tokens",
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
    ISB_TRY(isb_device_allocate(model->device, forward->cache_bytes, "a cache of cache_tokens",
                                &cache, err));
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
    ISB_TRY(isb_device_allocate(forward->model->device, (size_t)n_slots * slot_bytes(forward),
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

void isb_forward_copy_page(isb_forward *forward, int32_t to, int32_t from)
{
    size_t page_bytes = forward->model->page_bytes;
    for (size_t at = 0; at < forward->cache_bytes; at += forward->layer_bytes)
        forward->ops->copy(forward->runner, forward->cache + at + (size_t)to * page_bytes,
                           forward->cache + at + (size_t)from * page_bytes, page_bytes);
}

void isb_forward_discard_pages(isb_forward *forward, int32_t first_page)
{
    size_t kept_bytes = (size_t)first_page * forward->model->page_bytes;
    for (size_t at = 0; at < forward->cache_bytes; at += forward->layer_bytes)
        forward->ops->discard(forward->cache + at + kept_bytes, forward->layer_bytes - kept_bytes);
}

void isb_forward_discard_slot(isb_forward *forward, int32_t slot)
{
    forward->ops->discard(slot_memory(forward, slot), slot_bytes(forward));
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
