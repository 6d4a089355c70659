/* Writing weights' parts, for loading and updating. */
#ifndef ISB_MODEL_WEIGHTS_LOAD_H
#define ISB_MODEL_WEIGHTS_LOAD_H

#include "model/weights/weights.h"

/* A piece stays in the processor's cache from being read to being packed. */
#define ISB_PIECE_BYTES (1 << 20)

/* A tensor in its file, or in a caller's memory. */
typedef struct isb_source {
    const isb_tensor *tensor;
    const char *memory; /* NULL: its file */
    bool on_device;
} isb_source;

typedef struct isb_loader {
    const isb_device *device;
    char *piece; /* its user frees it */
    size_t piece_capacity;
} isb_loader;

/* Hashes the tensor's encoding and values. */
isb_status isb_loader_hash(isb_loader *loader, isb_source from, uint64_t hash[2], isb_error *err);

/* The tensor has the part's shape. */
isb_status isb_loader_write(isb_loader *loader, isb_weight *weight, int32_t part, isb_source from,
                            isb_error *err);

/* Writes every part of every weight, which have their memory. */
isb_status isb_weights_read(isb_weights *weights, const isb_checkpoint *checkpoint,
                            isb_progress progress, isb_error *err);

/* Fails if the caller wants to stop. */
isb_status isb_weights_report(const isb_weights *weights, isb_progress progress, uint64_t n_done,
                              isb_error *err);

/* Makes the weights' hash from those of their parts. */
void isb_weights_rehash(isb_weights *weights);

#endif
