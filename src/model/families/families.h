/* A family turns a config into a network. To add one, write its file and list it in network.c. */
#ifndef ISB_MODEL_FAMILIES_FAMILIES_H
#define ISB_MODEL_FAMILIES_FAMILIES_H

#include "model/families/blocks.h"

typedef struct isb_family {
    const char *model_type;
    const char *architecture;
    void (*describe)(isb_builder *build);
} isb_family;

extern const isb_family isb_llama, isb_qwen2, isb_qwen3, isb_mamba2_family, isb_nemotron_h,
    isb_qwen3_moe, isb_deepseek_v3, isb_ouro;

/* Which layers a config's sliding_window is for. */
typedef enum isb_window_rule {
    ISB_LATER_LAYERS_IF_SWITCHED_ON, /* by use_sliding_window, from max_window_layers on */
    ISB_ALL_LAYERS_IF_SWITCHED_ON,
    ISB_ALL_LAYERS,
} isb_window_rule;

/* How a family differs from a plain stack of attention and gated MLPs under Llama's names. */
typedef struct isb_decoder_traits {
    isb_window_rule window;
    isb_attention_traits attention;
    bool mlp_bias;
    /* NULL, or which layers have the network's experts in place of an MLP. */
    bool (*has_experts)(const isb_config *config, int32_t layer);
    /* For keys that are absent; 0 derives the value from the other keys. */
    int32_t default_head_width;
    int32_t default_context;
} isb_decoder_traits;

/* A network whose heads already have a latent gets attention over that. */
void isb_decoder_describe(isb_builder *build, const isb_decoder_traits *traits);

#endif
