/* The kinds of layer. Each function declares a layer's weights under the builder's prefix and
 * appends the layer to the network. `norm` is the one that the layer reads the residual through. */
#ifndef ISB_MODEL_LAYERS_LAYERS_H
#define ISB_MODEL_LAYERS_LAYERS_H

#include "backend/mamba2.h"
#include "model/builder.h"

/* ---- Attention, with any grouping of heads (MHA, GQA, MQA) ----------------------------------- */

#define ISB_NO_ROTARY (-1)

typedef struct isb_attention_spec {
    isb_heads heads;
    int32_t window; /* how many tokens a token sees, itself included; 0: all */
    float soft_cap; /* of the scores; 0: none */
    int32_t rotary; /* an index into the network's rotaries, or ISB_NO_ROTARY */
    bool qkv_bias, output_bias, qk_norm;
} isb_attention_spec;

/* `default_width` is for an absent head_dim; 0 derives it. */
isb_heads isb_read_heads(const isb_builder *build, int32_t default_width);
void isb_build_attention(isb_builder *build, const isb_attention_spec *spec, isb_norm_weights norm);

/* ---- Attention over a latent (MLA) ----------------------------------------------------------- */

typedef struct isb_latent_spec {
    int32_t n_heads;
    int32_t latent_width;
    int32_t query_rank; /* 0: the queries come from one GEMM */
    /* A query head has a plain part and then a rotated one. */
    int32_t plain_width, rotated_width;
    int32_t value_width;
    int32_t rotary;
    bool adjacent_pairs;
    float epsilon; /* of the latent's norm and the query's */
} isb_latent_spec;

void isb_build_latent(isb_builder *build, const isb_latent_spec *spec, isb_norm_weights norm);

/* ---- Mamba2 ---------------------------------------------------------------------------------- */

#define ISB_MAX_MAMBA2_HEADS 1024

typedef struct isb_mamba2_spec {
    isb_mamba2_shape shape;
    bool bias, conv_bias;
} isb_mamba2_spec;

/* Checks the sizes, and reads the two limits of the time step from `limit_key`. */
void isb_finish_mamba2_shape(isb_mamba2_shape *shape, const isb_config *config,
                             const char *limit_key);
void isb_build_mamba2(isb_builder *build, const isb_mamba2_spec *spec, isb_norm_weights norm);

/* ---- A feed-forward layer -------------------------------------------------------------------- */

typedef struct isb_mlp_spec {
    int32_t width;
    bool gated; /* SwiGLU; otherwise squared ReLU */
    bool bias;
} isb_mlp_spec;

void isb_build_mlp(isb_builder *build, const isb_mlp_spec *spec, isb_norm_weights norm);

/* ---- A mixture of experts (MoE) -------------------------------------------------------------- */

typedef struct isb_experts_spec {
    isb_router router;
    int32_t width; /* of each expert */
} isb_experts_spec;

/* Reads the width and how many experts a token takes, and checks the router. */
void isb_finish_experts_spec(isb_experts_spec *spec, const isb_config *config);
void isb_build_experts(isb_builder *build, const isb_experts_spec *spec, isb_norm_weights norm);

#endif
