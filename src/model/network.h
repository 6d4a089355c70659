/* A model's architecture: a list of layers between the embeddings and the head. A family fills it
 * in from a config; forward.c runs it. */
#ifndef ISB_MODEL_NETWORK_H
#define ISB_MODEL_NETWORK_H

#include "model/layers/layer.h"
#include "model/rotary.h"

#define ISB_MAX_PASSES 64
#define ISB_MAX_ROTARIES 4

typedef struct isb_network {
    const char *family;
    int32_t vocab_size;
    /* Ids from here on only pad the vocabulary, and are never sampled. 0: none does. */
    int32_t first_padding_id;
    bool padded_to_tokenizer; /* the tokenizer, if there is one, says which id that is */
    int32_t hidden_size;
    int32_t context_tokens;
    isb_frequencies rotaries[ISB_MAX_ROTARIES];
    int32_t n_rotaries;

    /* The layers run this many times, each with its own cache, and final_norm ends every pass. */
    int32_t n_passes;
    float exit_threshold; /* below 1, exit_gate picks the pass that each token's logits come from */
    int32_t default_end_token; /* where the configs name none; or -1 */

    isb_weights weights; /* owns all the weights that are named below */
    const isb_weight *embeddings;
    /* Factors of the embeddings, or 0. The second is rounded to the dtype. */
    float embedding_scale, rounded_embedding_scale;
    const isb_weight *positions; /* NULL, or embeddings of the positions */
    isb_layer *first_layer, *last_layer;
    int32_t n_layers;
    isb_norm_weights final_norm;
    isb_linear exit_gate;
    const isb_weight *head;       /* may be the embeddings */
    float logit_scale, logit_cap; /* as in isb_mapping */
} isb_network;

void isb_network_release(isb_network *network);

/* What all the layers need, in all passes. */
typedef struct isb_network_needs {
    isb_runner_limits limits; /* as far as the network and max_rows decide them */
    size_t scratch_bytes;     /* of the neediest layer */
    int32_t n_terms, n_token_experts;
    size_t n_token_inputs;
    bool has_parallel_layers;
    uint64_t page_bytes, slot_bytes;
    uint64_t window_page_bytes; /* the part of page_bytes that layers with a window take */
    int32_t window;             /* the widest */
    uint64_t step_weight_bytes; /* what a step of one token must read */
} isb_network_needs;

/* Refuses what the device has no kernels for. */
isb_status isb_network_measure(const isb_network *network, const isb_device *device,
                               int32_t max_rows, isb_network_needs *out, isb_error *err);

#endif
