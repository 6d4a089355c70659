/* What the engine sees of an open model. */
#ifndef ISB_MODEL_MODEL_H
#define ISB_MODEL_MODEL_H

#include "grammar/rulebook.h"
#include "model/generation.h"
#include "model/placement.h"

struct isb_model {
    isb_device *device;
    isb_network network;
    isb_generation generation;
    isb_tokenizer *tokenizer; /* or NULL */
    isb_rulebook *rulebook;
    struct json_t *config; /* with its overrides */
    uint64_t config_hash[2];

    /* By these an engine sees that its cache is stale, or that the weights have moved. */
    uint64_t n_changes; /* updates and sleeps */
    uint64_t n_sleeps;
    bool asleep;

    isb_model_info info; /* points at the texts below */
    char fingerprint[33];
    isb_notice notice;
};

/* Fails if the folder's config shows that the model would not open: its weights need not be there.
 * With `options` NULL, neither the device nor the tokenizer is tried. */
isb_status isb_model_check_config(const char *folder, const isb_model_options *options,
                                  isb_error *err);

/* Both follow from the loaded weights. */
isb_status isb_model_fill_info(isb_model *model, isb_error *err);
void isb_model_take_fingerprint(isb_model *model);

/* Refuses NULL too. */
isb_status isb_model_check_awake(const isb_model *model, isb_error *err);
isb_status isb_model_check_updatable(const isb_model *model, isb_error *err);

/* Fails while any weight that was discarded has not been given again. */
isb_status isb_model_check_whole(const isb_model *model, isb_error *err);

#endif
