/* What the engine sees of an open model. */
#ifndef ISB_MODEL_MODEL_H
#define ISB_MODEL_MODEL_H

#include "model/generation.h"
#include "model/placement.h"

struct isb_model {
    isb_device *device;
    isb_network network;
    isb_generation generation;
    isb_tokenizer *tokenizer; /* or NULL */
    size_t page_bytes;        /* for one attention block; 0 without any */
    size_t state_bytes;       /* for one Mamba2 block; 0 without any */

    isb_model_info info; /* points at the texts below */
    char fingerprint[33];
    isb_notice notice;
};

#endif
