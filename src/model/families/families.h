/* A family turns a config into a network. To add one, write its file and list it in network.c. */
#ifndef ISB_MODEL_FAMILIES_FAMILIES_H
#define ISB_MODEL_FAMILIES_FAMILIES_H

#include "model/families/blocks.h"

typedef struct isb_family {
    const char *model_type;
    const char *architecture; /* as JSON */
    void (*describe)(isb_builder *build);
} isb_family;

extern const isb_family isb_llama, isb_qwen2, isb_qwen3, isb_mamba2_family, isb_nemotron_h;

/* How a family differs from a plain stack of attention and gated MLPs under Llama's names. */
typedef struct isb_dense_traits {
    isb_attention_traits attention;
    bool mlp_bias;
    /* For keys that are absent; 0 derives the value from the other keys. */
    int32_t default_head_width;
    int32_t default_context;
} isb_dense_traits;

void isb_dense_describe(isb_builder *build, const isb_dense_traits *traits);

#endif
