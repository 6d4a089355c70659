/* Rotary frequencies from a config. */
#ifndef ISB_MODEL_ROTARY_H
#define ISB_MODEL_ROTARY_H

#include "model/config.h"

#define ISB_MAX_HEAD_WIDTH 1024
/* Up to here a float holds a position exactly. */
#define ISB_MAX_CONTEXT (1 << 24)

typedef struct isb_frequencies {
    int32_t n_pairs;
    float values[ISB_MAX_HEAD_WIDTH / 2];
    float scale;       /* of each cosine and sine */
    float latent_gain; /* what DeepSeek's YaRN multiplies attention's scale by */
} isb_frequencies;

/* Reads the default, linear, llama3 or YaRN scheme, in old or new spelling. YaRN may raise
 * `*context_tokens`. */
void isb_frequencies_read(const isb_config *config, int32_t head_width, int32_t *context_tokens,
                          isb_frequencies *out);

#endif
