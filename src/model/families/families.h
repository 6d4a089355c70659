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
    const char *defaults; /* NULL, or a JSON object of the values that absent keys have */
    isb_tensor_spelling spelling;
} isb_family;

/* A multimodal model, of which only the text part runs. That has its own config and family. */
typedef struct isb_wrapper {
    const char *model_type;
    const char *architecture;
    const char *const *text_types; /* the first is the default */
    bool ties_head;                /* unless the config says */
} isb_wrapper;

extern const isb_family isb_llama, isb_qwen2, isb_qwen3, isb_mamba2_family, isb_nemotron_h,
    isb_qwen3_moe, isb_deepseek_v3, isb_kimi_k2, isb_ouro;
extern const isb_family isb_gemma2, isb_gemma3, isb_gemma4, isb_gemma4_unified, isb_mistral,
    isb_ministral3, isb_mixtral, isb_olmo2, isb_olmo3, isb_phi3, isb_smollm3, isb_granite,
    isb_granite_hybrid, isb_gpt_oss, isb_glm4_moe, isb_glm4_moe_lite, isb_qwen3_5, isb_qwen3_5_moe,
    isb_qwen3_next, isb_lfm2, isb_lfm2_moe, isb_gpt2, isb_gpt_neox;

/* Fails the config unless it is of a family that we run. Gives that family's spelling. */
isb_tensor_spelling isb_family_check(const isb_config *config);

/* Fills a zeroed network from the config, by its model_type. `checkpoint` may be NULL. */
void isb_family_describe(isb_network *network, const isb_config *config,
                         const isb_checkpoint *checkpoint);

/* Which layers a config's sliding_window is for. With the first three, one in use is refused. */
typedef enum isb_window_rule {
    ISB_LATER_LAYERS_IF_SWITCHED_ON, /* by use_sliding_window, from max_window_layers on */
    ISB_ALL_LAYERS_IF_SWITCHED_ON,
    ISB_ALL_LAYERS,
    ISB_ALL_LAYERS_SLIDE,
    ISB_SOME_LAYERS_SLIDE, /* see isb_block_slides */
} isb_window_rule;

/* The names of a block's norms. One that is NULL is left out. */
typedef struct isb_block_norms {
    const char *attention, *attention_output, *mlp, *mlp_output;
} isb_block_norms;

/* How a family differs from a plain stack of attention and gated MLPs under Llama's names. */
typedef struct isb_decoder_traits {
    isb_window_rule window;
    int32_t full_period;
    isb_rotary_keys rotary;
    isb_rotary_keys window_rotary; /* if it has a layer_type, for the layers that slide */
    bool has_no_rotary;
    const isb_block_norms *norms;  /* NULL for Llama's */
    const char *tying_alias;       /* of tie_word_embeddings, or NULL */
    const char *epsilon_key;       /* of the norms; NULL for Llama's */
    isb_attention_spec attention;  /* its heads, window and rotary come from the config */
    const isb_latent_spec *latent; /* NULL, or this in place of `attention` */
    isb_mlp_spec mlp;              /* always gated; without a width it has intermediate_size */
    /* NULL, or which blocks have `experts` in place of an MLP. */
    bool (*has_experts)(const isb_config *config, int32_t block);
    isb_experts_spec experts;
    const char *mlp_prefix; /* of the MLP or the experts, within a block; NULL for "mlp." */
    float output_scale;     /* of every layer */
    /* NULL, or it changes a copy of the traits for one block. */
    void (*adjust)(const isb_config *config, int32_t block, struct isb_decoder_traits *traits);
    /* NULL, or it may build a block's first layer in place of attention, and says whether it has.
     * layer_types is then its own to read. */
    bool (*build_mixer)(isb_builder *build, int32_t block, isb_norm_weights norm);
    /* For keys that are absent; 0 derives the value from the other keys. */
    int32_t default_head_width;
    int32_t default_context;
} isb_decoder_traits;

/* Each block becomes two layers. */
void isb_decoder_describe(isb_builder *build, const isb_decoder_traits *traits);

/* The vocabulary, the hidden size, the context and the norms' epsilon, under Llama's keys. */
void isb_decoder_read_sizes(isb_builder *build, int32_t default_context);

/* As layer_types says. Without that, all slide but every `full_period`th. */
bool isb_block_slides(const isb_config *config, int32_t block, int32_t full_period);

/* The layer after the last, which predicts several tokens at once, is not read. */
void isb_decoder_skip_next_layer(isb_builder *build);

/* The sizes of DeepSeek-V3's attention and experts, and the blocks that have those. */
isb_latent_spec isb_read_deepseek_latent(const isb_config *config);
isb_experts_spec isb_read_deepseek_experts(const isb_config *config);
bool isb_follows_dense_blocks(const isb_config *config, int32_t block);
bool isb_is_sparse_qwen_block(const isb_config *config, int32_t block);
bool isb_every_block(const isb_config *config, int32_t block);

#endif
