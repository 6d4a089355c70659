/* Writing weights' parts, for loading and updating. */
#ifndef ISB_MODEL_WEIGHTS_LOAD_H
#define ISB_MODEL_WEIGHTS_LOAD_H

#include "model/weights/weights.h"

/* A tensor in its file, or in a caller's memory. */
typedef struct isb_source {
    const isb_tensor *tensor;
    const char *memory; /* NULL: its file */
    bool on_device;
} isb_source;

typedef struct isb_loader {
    const isb_device *device;
    isb_host_buffer piece; /* its user releases it */
} isb_loader;

/* Hashes the tensor's encoding and values. */
isb_status isb_loader_hash(isb_loader *loader, isb_source from, uint64_t hash[2], isb_error *err);

/* The tensor has the part's shape. */
isb_status isb_loader_write(isb_loader *loader, isb_weight *weight, int32_t part, isb_source from,
                            isb_error *err);

bool isb_weight_is_rounded_by_host(const isb_weight *weight, const isb_device *device);

/* Gives a matrix that the host rounds the seeded values of matrix_randomize. */
isb_status isb_loader_make(isb_loader *loader, const isb_weight *weight, isb_error *err);

typedef struct isb_sources {
    /* Any thread may call it. With no tensor, the part stays as it is. If it is NULL, the matrices
     * that the host rounds get seeded values. */
    isb_source (*find)(const void *context, const isb_weight *weight, int32_t part);
    const void *context;
    uint64_t n_bytes; /* of them all, roughly */
} isb_sources;

/* Writes the parts that have a source. */
isb_status isb_weights_write(isb_weights *weights, isb_sources sources, isb_progress progress,
                             isb_error *err);

/* Gives the weights zeroed memory. */
isb_status isb_weights_allocate(isb_weights *weights, isb_error *err);

/* Fails if the caller wants to stop. */
isb_status isb_weights_report(const isb_weights *weights, isb_progress progress, uint64_t n_done,
                              isb_error *err);

/* Makes the weights' hash from those of their parts, and counts the parts that are missing. */
void isb_weights_take_stock(isb_weights *weights);

#endif
