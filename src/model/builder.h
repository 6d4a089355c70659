/* What families and layers put a network together with. The config keeps the first error, so
 * callers need not check each call. */
#ifndef ISB_MODEL_BUILDER_H
#define ISB_MODEL_BUILDER_H

#include "model/network.h"

#define ISB_PARTS(...) ((const isb_part[]){__VA_ARGS__, {NULL, 0}})

typedef enum isb_norm_style {
    ISB_PLAIN_NORMS,
    ISB_OFFSET_NORMS, /* RMSNorms whose gains are 1 + w */
    ISB_LAYER_NORMS,  /* with biases */
} isb_norm_style;

typedef struct isb_builder {
    isb_network *network;
    const isb_config *config;
    const isb_checkpoint *checkpoint; /* or NULL */
    float epsilon;                    /* of the norms */
    isb_norm_style norm_style;
    char prefix[64]; /* of the tensors' names */
} isb_builder;

ISB_PRINTF(2) void isb_build_under(isb_builder *build, const char *format, ...);
bool isb_build_finds(const isb_builder *build, const char *tensor);

/* Appends a zeroed layer of `n_bytes` to the network. NULL if memory runs out. */
void *isb_build_layer(isb_builder *build, const isb_layer_kind *kind, size_t n_bytes,
                      isb_norm_weights norm);

/* Adds the config's RoPE, over `width` values of a head, to the network. Returns its index. */
int32_t isb_build_rotary(isb_builder *build, isb_rotary_keys keys, int32_t width);

/* Weights lie in memory, and enter the fingerprint, in the order in which these declare them. They
 * are NULL once the config has failed. */
isb_weight *isb_build_weight(isb_builder *build, isb_weight_kind kind, const isb_part *parts,
                             int32_t n_inputs);
const isb_weight *isb_build_vector(isb_builder *build, isb_weight_kind kind, const char *name,
                                   int32_t n_values);
isb_linear isb_build_linear(isb_builder *build, isb_weight_kind kind, const isb_part *parts,
                            int32_t n_inputs, bool bias);

/* A norm of `width` values, in the builder's style. A NULL name is no norm. */
isb_norm_weights isb_build_norm(isb_builder *build, const char *name, int32_t width);

/* These three complete the layer that was built last; see isb_layer. A NULL name is no norm. */
void isb_build_output_norm(isb_builder *build, const char *name);
void isb_build_in_parallel(isb_builder *build, const char *sum_norm);
void isb_build_stream_scale(isb_builder *build, const char *name);

/* Puts `weight` on the stack of equal matrices that begins at `*first`, or begins one. */
void isb_build_stack(const isb_weight **first, isb_weight *weight, isb_cut cut);

/* The embeddings, under their whole name, and lm_head. */
void isb_build_vocabulary(isb_builder *build, const char *embeddings, bool tied);

static inline const char *isb_name_or(const char *name, const char *usual)
{
    return name ? name : usual;
}

#endif
