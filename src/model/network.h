/* A model's architecture: a list of blocks between the embeddings and the head. A family fills it
 * in from a config; forward.c runs it. */
#ifndef ISB_MODEL_NETWORK_H
#define ISB_MODEL_NETWORK_H

#include "model/rotary.h"
#include "model/weights.h"

#define ISB_MAX_BLOCKS 4096

typedef struct isb_linear {
    const isb_weight *matrix;
    const isb_weight *bias; /* or NULL */
} isb_linear;

typedef enum isb_mixer_kind {
    ISB_NO_MIXER,
    ISB_ATTENTION,
} isb_mixer_kind;

typedef enum isb_feed_forward_kind {
    ISB_NO_FEED_FORWARD,
    ISB_GATED_MLP,
} isb_feed_forward_kind;

/* Each half adds out(f(in(norm(residual)))) to the residual. */
typedef struct isb_block {
    struct {
        isb_mixer_kind kind;
        const isb_weight *norm;
        isb_linear in, out;
        const isb_weight *query_norm, *key_norm; /* or NULL */
    } mixer;
    struct {
        isb_feed_forward_kind kind;
        const isb_weight *norm;
        isb_linear in, out;
    } feed_forward;
} isb_block;

typedef struct isb_network {
    int32_t vocab_size;
    int32_t hidden_size;
    int32_t context_tokens;
    float norm_epsilon;
    isb_heads heads;
    isb_frequencies frequencies;

    isb_weights weights; /* owns all that the pointers below name */
    const isb_weight *embeddings;
    int32_t n_blocks;
    isb_block *blocks;
    const isb_weight *final_norm;
    const isb_weight *head; /* may be the embeddings */
} isb_network;

/* Fills a zeroed network from the config, by its model_type. `checkpoint` may be NULL. */
void isb_network_describe(isb_network *network, const isb_config *config,
                          const isb_checkpoint *checkpoint);
void isb_network_release(isb_network *network);

/* How many pools of pages a sequence's keys and values take. */
int32_t isb_network_cache_layers(const isb_network *network);

/* Refuses shapes that the device has no kernels for, and weights that do not fit in it. */
isb_status isb_network_check(const isb_network *network, const isb_device *device, isb_error *err);

#endif
