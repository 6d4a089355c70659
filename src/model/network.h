/* A model's architecture: a list of blocks between the embeddings and the head. A family fills it
 * in from a config; forward.c runs it. */
#ifndef ISB_MODEL_NETWORK_H
#define ISB_MODEL_NETWORK_H

#include "model/rotary.h"
#include "model/weights.h"
#include "ops/mamba2.h"

#define ISB_MAX_BLOCKS 4096
#define ISB_MAX_MAMBA2_HEADS 1024

typedef struct isb_linear {
    const isb_weight *matrix;
    const isb_weight *bias; /* or NULL */
} isb_linear;

typedef enum isb_mixer_kind {
    ISB_NO_MIXER,
    ISB_ATTENTION,
    ISB_MAMBA2,
} isb_mixer_kind;

typedef enum isb_feed_forward_kind {
    ISB_NO_FEED_FORWARD,
    ISB_GATED_MLP,
    ISB_RELU2_MLP,
} isb_feed_forward_kind;

/* Each half adds out(f(in(norm(residual)))) to the residual. */
typedef struct isb_block {
    struct {
        isb_mixer_kind kind;
        const isb_weight *norm;
        isb_linear in, out;
        const isb_weight *query_norm, *key_norm; /* attention's, or NULL */
        isb_linear conv;                         /* these are Mamba2's */
        const isb_weight *a, *d, *dt_bias, *gated_norm;
    } mixer;
    struct {
        isb_feed_forward_kind kind;
        const isb_weight *norm;
        isb_linear in, out;
    } feed_forward;
} isb_block;

typedef struct isb_network {
    const char *family;
    int32_t vocab_size;
    /* Ids from here on only pad the vocabulary, and are never sampled. 0: none does. */
    int32_t first_padding_id;
    bool padded_to_tokenizer; /* the tokenizer, if there is one, says which id that is */
    int32_t hidden_size;
    int32_t context_tokens;
    float norm_epsilon;
    isb_heads heads;             /* all 0 without attention */
    isb_frequencies frequencies; /* no pairs: no rotation */
    isb_mamba2_shape mamba2;     /* all 0 without such blocks */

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

int32_t isb_network_count_mixers(const isb_network *network, isb_mixer_kind kind);

/* Refuses shapes that the device has no kernels for, and weights that do not fit in it. */
isb_status isb_network_check(const isb_network *network, const isb_device *device, isb_error *err);

#endif
