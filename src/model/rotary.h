/* Rotary frequencies from a config. */
#ifndef ISB_MODEL_ROTARY_H
#define ISB_MODEL_ROTARY_H

#include "model/config.h"

#define ISB_MAX_HEAD_WIDTH 1024
/* Up to here a float holds a position exactly. */
#define ISB_MAX_CONTEXT (1 << 24)
/* Not transformers' key: the caller's limit on a sequence's length. */
#define ISB_CONTEXT_KEY "max_model_len"

typedef struct isb_frequencies {
    int32_t n_pairs;
    float values[ISB_MAX_HEAD_WIDTH / 2];
    float scale;        /* of each cosine and sine */
    float latent_gain;  /* what DeepSeek's YaRN multiplies attention's scale by */
    float query_growth; /* these two as in isb_arrangement */
    int32_t growth_tokens;
} isb_frequencies;

/* Where a family's config differs from Llama's. */
typedef struct isb_rotary_keys {
    const char *layer_type; /* NULL, or rope_parameters has a scheme under this key */
    bool is_unscaled;       /* rope_scaling is for another layer type */
    const char *theta;      /* the key outside the scheme; NULL: rope_theta */
    const char *share;      /* likewise, the share of a head that turns; NULL: it must be all */
    bool ignores_mrope;     /* the sections for images, which for text are all alike */
    bool grows_queries;     /* by llama_4_scaling_beta */
} isb_rotary_keys;

/* Reads any scheme, in old or new spelling. It may change `*context_tokens`. */
void isb_frequencies_read(const isb_config *config, const isb_rotary_keys *keys, int32_t head_width,
                          int32_t *context_tokens, isb_frequencies *out);

#endif
