#include "model/network.h"

#include "backend/measure.h"
#include "base/memory.h"

#include <stdlib.h>

void isb_network_release(isb_network *network)
{
    isb_weights_release(&network->weights);
    for (isb_layer *layer = network->first_layer, *next = NULL; layer; layer = next) {
        next = layer->next;
        free(layer);
    }
}

static isb_status measure_weights(const isb_network *network, const isb_device *device,
                                  isb_runner_limits *limits, isb_error *err)
{
    for (const isb_weight *weight = network->weights.first; weight; weight = weight->next) {
        if (isb_weight_is_matrix(weight))
            ISB_TRY(isb_measure_matrix(device, weight->parts[0].name, &weight->matrix.shape, err));
        limits->max_inputs = ISB_MAX(limits->max_inputs, weight->matrix.shape.n_inputs);
    }
    return ISB_OK;
}

isb_status isb_network_measure(const isb_network *network, const isb_device *device,
                               int32_t max_rows, isb_network_needs *out, isb_error *err)
{
    *out = (isb_network_needs){.limits = {.max_rows = max_rows,
                                          .max_context = network->context_tokens,
                                          .vocab_size = network->vocab_size}};
    ISB_TRY(measure_weights(network, device, &out->limits, err));
    uint64_t head_bytes = isb_weight_bytes(network->head, device);
    uint64_t layer_bytes = isb_weights_bytes(&network->weights, device) - head_bytes;
    if (network->embeddings != network->head)
        layer_bytes -= isb_weight_bytes(network->embeddings, device);
    if (network->positions)
        layer_bytes -= isb_weight_bytes(network->positions, device);

    uint64_t n_passes = (uint64_t)network->n_passes;
    for (const isb_layer *layer = network->first_layer; layer; layer = layer->next) {
        isb_needs needs = {
            .limits = &out->limits,
            .scratch = {NULL, (size_t)max_rows, (size_t)device->activation_bytes, 0},
            .n_terms = isb_layer_adds_a_term(layer),
        };
        ISB_TRY(layer->kind->measure(layer, device, &needs, err));
        out->scratch_bytes = ISB_MAX(out->scratch_bytes, needs.scratch.n_bytes);
        out->n_terms = ISB_MAX(out->n_terms, needs.n_terms);
        out->n_token_experts = ISB_MAX(out->n_token_experts, needs.n_token_experts);
        out->n_token_inputs = ISB_MAX(out->n_token_inputs, needs.n_token_inputs);
        out->has_parallel_layers |= layer->is_parallel;
        out->page_bytes += n_passes * needs.page_bytes;
        out->window_page_bytes += needs.window ? n_passes * needs.page_bytes : 0;
        out->window = ISB_MAX(out->window, needs.window);
        out->slot_bytes += n_passes * needs.slot_bytes;
        layer_bytes -= needs.unread_weight_bytes;
    }
    out->step_weight_bytes = n_passes * layer_bytes + head_bytes;
    return ISB_OK;
}
