/* The limits of an engine: checking the caller's, and choosing the rest. */
#ifndef ISB_ENGINE_SIZING_H
#define ISB_ENGINE_SIZING_H

#include "model/forward.h"

/* Checks every limit, and fills in max_batch, max_step_tokens and pad_to where they are 0. */
isb_status isb_size_steps(isb_engine_options *options, isb_step_defaults defaults, isb_error *err);

typedef struct isb_cache_size {
    int32_t n_pages;
    int32_t max_idle_pages;
    int32_t n_window_pages;
    int32_t max_idle_window_pages;
    int32_t n_slots;
    int32_t max_snapshots;
} isb_cache_size;

/* Call it once all else is allocated: the default is a share of the memory that is left. */
isb_cache_size isb_size_cache(const isb_engine_options *options, const isb_model_info *info,
                              const isb_forward *forward);

#endif
