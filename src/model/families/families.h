/* A family turns a config into a network. To add one, write its file and list it in network.c. */
#ifndef ISB_MODEL_FAMILIES_FAMILIES_H
#define ISB_MODEL_FAMILIES_FAMILIES_H

#include "model/network.h"

typedef struct isb_family {
    const char *model_type;
    const char *architecture; /* as JSON */
    void (*describe)(isb_network *network, const isb_config *config,
                     const isb_checkpoint *checkpoint);
} isb_family;

extern const isb_family isb_llama, isb_qwen2, isb_qwen3;

/* How a family differs from a plain stack of attention and gated MLPs under Llama's names. */
typedef struct isb_dense_traits {
    bool qkv_bias;
    bool output_bias;
    bool mlp_bias;
    bool qk_norm;
    /* For keys that are absent; 0 derives the value from the other keys. */
    int32_t default_head_width;
    int32_t default_context;
} isb_dense_traits;

void isb_dense_describe(isb_network *network, const isb_config *config,
                        const isb_checkpoint *checkpoint, const isb_dense_traits *traits);

#endif
