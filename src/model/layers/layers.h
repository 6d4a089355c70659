/* The kinds of layer. Each function declares a layer's weights under the builder's prefix and
 * appends the layer to the network. `norm` is the one that the layer reads the residual through. */
#ifndef ISB_MODEL_LAYERS_LAYERS_H
#define ISB_MODEL_LAYERS_LAYERS_H

#include "backend/mamba2.h"
#include "model/builder.h"

/* ---- Attention, with any grouping of heads (MHA, GQA, MQA) ----------------------------------- */

#define ISB_NO_ROTARY (-1)

typedef enum isb_qkv_layout {
    ISB_QKV_IN_TURN, /* all the queries, then the keys, then the values */
    ISB_QKV_BY_HEAD, /* each head's query, key and value; only without GQA */
} isb_qkv_layout;

typedef struct isb_attention_spec {
    isb_heads heads;
    int32_t window; /* how many tokens a token sees, itself included; 0: all */
    float scale;    /* of the scores; 0: one over the root of the heads' width */
    float soft_cap; /* of the scores; 0: none */
    int32_t rotary; /* an index into the network's rotaries, or ISB_NO_ROTARY */
    bool qkv_bias, output_bias, qk_norm;
    bool norms_all_heads; /* qk_norm spans the heads together */
    bool value_norm;      /* without gains */
    bool keys_are_values; /* with value_norm: there is no v_proj */
    bool gated; /* each query head is followed by a gate, whose sigmoid scales its output */
    bool sinks;
    isb_qkv_layout layout;
    /* 0, or a number up to ISB_MAX_LENDERS. A layer that borrows has no keys and values, and reads
     * the cache of the last layer that lent under that number. */
    int32_t lends, borrows;
    /* NULL for Llama's. With `qkv`, one tensor holds all three. */
    struct {
        const char *qkv, *output, *query_norm, *key_norm;
    } names;
} isb_attention_spec;

void isb_check_config_heads(const isb_config *config, const isb_heads *heads);
/* `default_width` is for an absent head_dim; 0 derives it. */
isb_heads isb_read_heads(const isb_builder *build, int32_t default_width);
/* As many KV heads as query heads, which share the hidden size between them. */
isb_heads isb_read_equal_heads(const isb_builder *build, const char *count_key);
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

/* Refuses a number of taps that no convolution has. */
void isb_check_conv_width(const isb_config *config, int32_t n_taps);

/* ---- Gated DeltaNet, and a gated short convolution ------------------------------------------- */

typedef struct isb_delta_spec {
    int32_t n_key_heads, n_value_heads;
    int32_t key_width, value_width;
    int32_t conv_width;
    bool grouped; /* the first GEMM has Qwen3-Next's two tensors, whose rows go by key head */
    /* The last GEMM takes each key head's first value head, then each one's second, and so on. */
    bool tiles_output;
} isb_delta_spec;

void isb_build_delta(isb_builder *build, const isb_delta_spec *spec, isb_norm_weights norm);
void isb_build_short_conv(isb_builder *build, int32_t n_taps, bool bias, isb_norm_weights norm);

/* ---- A feed-forward layer -------------------------------------------------------------------- */

typedef struct isb_mlp_spec {
    int32_t width;
    bool gated;
    bool bias;
    isb_activation activation; /* 0: SiLU if it is gated, and otherwise squared ReLU */
    /* NULL for Llama's. With `gate_up`, one tensor holds the gates and then the values. */
    struct {
        const char *gate, *up, *gate_up, *down;
    } names;
} isb_mlp_spec;

/* Refuses an activation that is no GELU. */
isb_activation isb_read_gelu(const isb_config *config, const char *key, const char *fallback);
void isb_build_mlp(isb_builder *build, const isb_mlp_spec *spec, isb_norm_weights norm);

/* ---- A mixture of experts (MoE) -------------------------------------------------------------- */

typedef enum isb_expert_form {
    ISB_SWIGLU_EXPERTS,
    ISB_GEGLU_EXPERTS,
    ISB_RELU2_EXPERTS,   /* without gates */
    ISB_CLAMPED_EXPERTS, /* as in isb_expert_biases. The router has a bias too */
} isb_expert_form;

typedef struct isb_experts_spec {
    isb_router router;
    int32_t width; /* of each expert */
    isb_expert_form form;
    /* The router has its own norm of the residual, and a factor for each expert's weight. */
    bool norms_router;
    /* NULL for DeepSeek's. `shared` holds the shared experts; with `shared_gate_up`, one tensor
     * holds their gates and then their values. `shared_gate` is for the router's gates_shared. */
    struct {
        const char *router, *score_bias, *experts;
        const char *shared, *shared_gate_up, *shared_down, *shared_gate;
    } names;
} isb_experts_spec;

/* A softmax over `count_key` experts, in one group and without shared ones. */
isb_router isb_read_softmax_router(const isb_config *config, const char *count_key,
                                   bool normalizes);
/* DeepSeek-V3's, without the shared experts. */
isb_router isb_read_sigmoid_router(const isb_config *config);
/* Reads how many experts a token takes, and checks the router. Unless the width is set, it is read
 * too. */
void isb_finish_experts_spec(isb_experts_spec *spec, const isb_config *config);
/* After that: a shared expert as wide as `key` says, which must be a multiple of the others. */
void isb_read_shared_expert(isb_experts_spec *spec, const isb_config *config, const char *key);
void isb_build_experts(isb_builder *build, const isb_experts_spec *spec, isb_norm_weights norm);

/* ---- Embeddings for each block --------------------------------------------------------------- */

typedef struct isb_token_inputs_spec {
    int32_t n_tokens, n_blocks, width;
} isb_token_inputs_spec;

/* The network's first layer, which adds nothing to the residual. */
void isb_build_token_inputs(isb_builder *build, const isb_token_inputs_spec *spec);
/* The layer that uses one block's inputs. */
void isb_build_token_gate(isb_builder *build, const isb_token_inputs_spec *spec, int32_t block);

#endif
