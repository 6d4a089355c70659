/* A family turns a config into a network. To add one, write its file and list it in families.c. */
#ifndef ISB_MODEL_FAMILIES_FAMILIES_H
#define ISB_MODEL_FAMILIES_FAMILIES_H

#include "model/layers/layers.h"

/* Of a config's num_hidden_layers. */
#define ISB_MAX_BLOCKS 4096

typedef struct isb_family {
    const char *model_type;
    const char *architecture;
    void (*describe)(isb_builder *build);
} isb_family;

extern const isb_family isb_llama, isb_qwen2, isb_qwen3, isb_mamba2_family, isb_nemotron_h,
    isb_qwen3_moe, isb_deepseek_v3, isb_ouro;

/* Fails the config unless it is of a family that we run. */
void isb_family_check(const isb_config *config);

/* Fills a zeroed network from the config, by its model_type. `checkpoint` may be NULL. */
void isb_family_describe(isb_network *network, const isb_config *config,
                         const isb_checkpoint *checkpoint);

/* Which layers a config's sliding_window is for. */
typedef enum isb_window_rule {
    ISB_LATER_LAYERS_IF_SWITCHED_ON, /* by use_sliding_window, from max_window_layers on */
    ISB_ALL_LAYERS_IF_SWITCHED_ON,
    ISB_ALL_LAYERS,
} isb_window_rule;

/* How a family differs from a plain stack of attention and gated MLPs under Llama's names. */
typedef struct isb_decoder_traits {
    isb_window_rule window;
    isb_attention_spec attention;  /* its heads and rotary come from the config */
    const isb_latent_spec *latent; /* NULL, or this in place of `attention` */
    bool mlp_bias;
    /* NULL, or which blocks have `experts` in place of an MLP. */
    bool (*has_experts)(const isb_config *config, int32_t block);
    isb_experts_spec experts;
    /* For keys that are absent; 0 derives the value from the other keys. */
    int32_t default_head_width;
    int32_t default_context;
} isb_decoder_traits;

/* Each block becomes two layers. */
void isb_decoder_describe(isb_builder *build, const isb_decoder_traits *traits);

#endif
