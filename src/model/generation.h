/* What a model's folder says about generating: its sampling defaults and end tokens. */
#ifndef ISB_MODEL_GENERATION_H
#define ISB_MODEL_GENERATION_H

#include "model/placement.h"

#define ISB_MAX_END_TOKENS 64

typedef struct isb_generation {
    isb_request defaults;
    int32_t max_new_tokens;                     /* 0 if the file does not say */
    int32_t end_tokens[ISB_MAX_END_TOKENS + 1]; /* the configs', and the tokenizer's */
    size_t n_end_tokens;
} isb_generation;

/* Reads generation_config.json beside the model's config, or that config if there is none. Faults
 * go to the config. Settings that are not applied are named in `notice`. Without `takes_defaults`,
 * only the end tokens are read. */
void isb_generation_read(const isb_config *model_config, const isb_network *network,
                         bool takes_defaults, isb_generation *out, isb_notice *notice);

/* Adds the tokenizer's end token, unless it is -1. */
void isb_generation_add_end(isb_generation *generation, int32_t token);

#endif
