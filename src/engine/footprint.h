/* Keeps a default cache in main memory as small as its work: it grows only while the system has
 * memory to spare, and gives back what is idle. */
#ifndef ISB_ENGINE_FOOTPRINT_H
#define ISB_ENGINE_FOOTPRINT_H

#include "engine/jobs.h"
#include "model/forward.h"

typedef struct isb_footprint {
    isb_forward *forward; /* NULL: the cache has a fixed size, and the calls below do nothing */
    const struct isb_cache *cache;
    isb_jobs *jobs;
    int32_t context_tokens;
    uint64_t reserve_bytes; /* left to everything else, unless one sequence alone needs them */
    int32_t n_kept_pages[ISB_PAGE_KINDS]; /* idle ones that are not given back */
    int64_t next_look_ms;
} isb_footprint;

void isb_footprint_init(isb_footprint *footprint, isb_forward *forward,
                        const struct isb_cache *cache, isb_jobs *jobs, int32_t context_tokens);

/* Before a step is planned: sets how far the pools may grow. */
void isb_footprint_limit(isb_footprint *footprint);
/* Between steps. */
void isb_footprint_trim(isb_footprint *footprint);

#endif
