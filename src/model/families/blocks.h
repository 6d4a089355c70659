/* The parts that families are put together from: each reads its config keys and declares its
 * weights, under the builder's prefix. */
#ifndef ISB_MODEL_FAMILIES_BLOCKS_H
#define ISB_MODEL_FAMILIES_BLOCKS_H

#include "model/network.h"

#define ISB_PARTS(...) ((const isb_part[]){__VA_ARGS__, {NULL, 0}})

typedef struct isb_builder {
    isb_network *network;
    const isb_config *config;
    const isb_checkpoint *checkpoint; /* or NULL */
    char prefix[64];
} isb_builder;

ISB_PRINTF(2) void isb_build_under(isb_builder *build, const char *format, ...);
bool isb_build_finds(const isb_builder *build, const char *tensor);

/* If memory runs out, the network has none. */
void isb_build_blocks(isb_builder *build, int32_t n_blocks);

/* NULL once the config has failed. */
isb_weight *isb_build_weight(isb_builder *build, isb_weight_kind kind, const isb_part *parts,
                             int32_t n_inputs);

/* An RMSNorm of the hidden size. */
const isb_weight *isb_build_norm(isb_builder *build, const char *name);

/* The embeddings, under their whole name, and lm_head. */
void isb_build_vocabulary(isb_builder *build, const char *embeddings, bool tied);

/* `default_width` is for an absent head_dim; 0 derives it. */
isb_heads isb_read_heads(const isb_config *config, int32_t hidden_size, int32_t default_width);

typedef struct isb_attention_traits {
    bool qkv_bias;
    bool output_bias;
    bool qk_norm;
} isb_attention_traits;

/* These leave the block's norm to the caller. */
void isb_build_attention(isb_builder *build, isb_attention_traits traits, isb_block *block);
void isb_build_mlp(isb_builder *build, isb_feed_forward_kind kind, bool bias, isb_block *block);
void isb_build_mamba2(isb_builder *build, bool bias, bool conv_bias, isb_block *block);
void isb_build_latent_attention(isb_builder *build, isb_block *block);
void isb_build_experts(isb_builder *build, isb_block *block);

/* Reads the experts' width and how many a token takes, and checks the network's router. */
void isb_finish_router(isb_network *network, const isb_config *config);

/* Checks the network's Mamba2 sizes, and reads the two limits of its time step from `limit_key`. */
void isb_finish_mamba2_shape(isb_network *network, const isb_config *config, const char *limit_key);

#endif
