/* The CPU's plan of attention.
 *
 * For one key head, a sequence's query heads are numbered token after token. A tile is a run of
 * them, and a task is one tile for one key head. */
#ifndef ISB_BACKEND_CPU_ATTENTION_PLAN_H
#define ISB_BACKEND_CPU_ATTENTION_PLAN_H

#include "backend/cpu/attention.h"
#include "backend/public_ops.h"

enum {
    ISB_PACKED_BLOCKS = 8, /* of keys or values, packed at once: wider heads take several turns */
};

typedef struct isb_planned_sequence {
    int64_t first_tile;
    int64_t first_mask_byte;
    int32_t first_query, n_queries;
    int32_t first_key; /* or, with pages, where its list of them starts */
    int32_t n_keys;
} isb_planned_sequence;

typedef struct isb_cpu_plan {
    isb_attention_options options;   /* its only pointers are `pages` and `mask`, the plan's own */
    isb_planned_sequence *sequences; /* [n_seqs + 1]; the last only marks the ends */
    int32_t tile_queries;
    isb_attention_offsets offsets;
} isb_cpu_plan;

typedef struct isb_plan_job {
    const isb_cpu_plan *plan;
    const isb_attention_buffers *buffers;
    int64_t last_tile; /* tasks count down from it, which starts a prompt's longest first */
    isb_scratch scratch;
} isb_plan_job;

isb_status isb_cpu_plan_create(const isb_device *device, const isb_attention_options *options,
                               void **out, isb_error *err);
void isb_cpu_plan_destroy(const isb_device *device, void *plan);
void isb_cpu_attend_by_plan(isb_runner *base, const void *plan,
                            const isb_attention_buffers *buffers);

#endif
