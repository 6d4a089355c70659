/* What a model's folder says about generating: its sampling defaults and end tokens. */
#ifndef ISB_MODEL_GENERATION_H
#define ISB_MODEL_GENERATION_H

#include "model/config.h"

#define ISB_MAX_END_TOKENS 64

typedef struct isb_generation {
    isb_request defaults;
    int32_t max_new_tokens; /* 0 if the file does not say */
    int32_t end_tokens[ISB_MAX_END_TOKENS];
    size_t n_end_tokens;
} isb_generation;

/* Reads generation_config.json, if there is one, beside the model's config. Faults go to that. */
void isb_generation_read(const isb_config *model_config, int32_t default_end_token,
                         isb_generation *out);

#endif
