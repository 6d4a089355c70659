/* A model's architecture: a list of blocks between the embeddings and the head. A family fills it
 * in from a config; pass.c runs it. */
#ifndef ISB_MODEL_NETWORK_H
#define ISB_MODEL_NETWORK_H

#include "model/rotary.h"
#include "model/weights/weights.h"
#include "ops/mamba2.h"

#define ISB_MAX_BLOCKS 4096
#define ISB_MAX_MAMBA2_HEADS 1024
#define ISB_MAX_PASSES 64

typedef struct isb_linear {
    const isb_weight *matrix;
    const isb_weight *bias; /* or NULL */
} isb_linear;

typedef enum isb_mixer_kind {
    ISB_NO_MIXER,
    ISB_ATTENTION, /* over a latent, if the network's heads have one */
    ISB_MAMBA2,
} isb_mixer_kind;

typedef enum isb_feed_forward_kind {
    ISB_NO_FEED_FORWARD,
    ISB_GATED_MLP,
    ISB_RELU2_MLP,
    ISB_EXPERTS, /* `in` and `out` are each the first of a stack */
} isb_feed_forward_kind;

/* Of attention over a latent, whose own width and whose rotated part's are in isb_heads. */
typedef struct isb_latent_shape {
    int32_t query_rank;  /* 0: the queries come from one product */
    int32_t plain_width; /* of the part of a query head that is not rotated */
    int32_t value_width;
    bool adjacent_pairs;
    float epsilon; /* of the latent's norm and the query's */
} isb_latent_shape;

/* Each half adds out(f(in(norm(residual)))) to the residual, after its output_norm if it has one.
 */
typedef struct isb_block {
    struct {
        isb_mixer_kind kind;
        const isb_weight *norm, *output_norm;
        isb_linear in, out;
        const isb_weight *query_norm, *key_norm; /* attention's, or NULL */
        /* With a query rank, `in` gives only the latent key, and query_norm stands between these.
         */
        isb_linear query_down, query_up;
        const isb_weight *absorb, *expand; /* stacks, by head: into the latent and out of it */
        isb_linear conv;                   /* these are Mamba2's */
        const isb_weight *a, *d, *dt_bias, *gated_norm;
    } mixer;
    struct {
        isb_feed_forward_kind kind;
        const isb_weight *norm, *output_norm;
        isb_linear in, out;
        isb_linear router; /* its bias is for choosing only */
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
    /* Each of these is all 0 without such blocks. */
    isb_mamba2_shape mamba2;
    isb_latent_shape latent;
    isb_router router;
    int32_t expert_width;

    /* The blocks run this many times, each with its own cache, and final_norm ends every pass. */
    int32_t n_passes;
    float exit_threshold; /* below 1, exit_gate picks the pass that each token's logits come from */
    int32_t default_end_token; /* where the configs name none; or -1 */

    isb_weights weights; /* owns all that the pointers below name */
    const isb_weight *embeddings;
    int32_t n_blocks;
    isb_block *blocks;
    const isb_weight *final_norm;
    isb_linear exit_gate;
    const isb_weight *head; /* may be the embeddings */
} isb_network;

/* Fails the config unless it is of a family that we run. */
void isb_network_check_family(const isb_config *config);

/* Fills a zeroed network from the config, by its model_type. `checkpoint` may be NULL. */
void isb_network_describe(isb_network *network, const isb_config *config,
                          const isb_checkpoint *checkpoint);
void isb_network_release(isb_network *network);

/* Of a query head as its product gives it: the plain part, then the part to rotate. */
static inline int32_t isb_latent_query_width(const isb_network *network)
{
    return network->latent.plain_width + network->heads.width - network->heads.latent_width;
}

/* Over all passes. */
int32_t isb_network_count_mixers(const isb_network *network, isb_mixer_kind kind);

/* Of the loaded weights, what a step of one token must read. */
uint64_t isb_network_step_bytes(const isb_network *network);

/* Refuses shapes that the device has no kernels for, and weights that do not fit in it. */
isb_status isb_network_check(const isb_network *network, const isb_device *device, isb_error *err);

#endif
