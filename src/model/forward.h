/* Running a model for one engine. This is all that an engine sees of the device. */
#ifndef ISB_MODEL_FORWARD_H
#define ISB_MODEL_FORWARD_H

#include "backend/sampling.h"
#include "backend/step.h"

struct isb_cache;

/* The default limits of a step on the model's device. */
typedef struct isb_step_defaults {
    int32_t max_batch;
    int32_t max_step_tokens;
} isb_step_defaults;

isb_step_defaults isb_forward_defaults(const isb_model *model);

/* The buffers of a step, the cache, and the threads or stream that work on them. */
typedef struct isb_forward isb_forward;

/* `threads` may be 0, for the default. */
isb_status isb_forward_create(const isb_model *model, int32_t threads, int32_t max_rows,
                              int32_t max_seqs, isb_forward **out, isb_error *err);
void isb_forward_destroy(isb_forward *forward);

typedef struct isb_forward_info {
    int32_t threads;
    int32_t page_tokens;
    int32_t max_logit_rows;  /* in one call of isb_forward_logits */
    int32_t max_adjustments; /* in one call of isb_forward_sample */
    int32_t balanced_rows;   /* as in isb_device */
    int32_t unfused_bytes;   /* likewise */
    bool commits_lazily;     /* the cache costs no memory until it is written */
    bool runs_ahead;         /* as in isb_device */
    uint64_t n_launches, n_graph_replays;
    uint64_t n_shared_keys;
} isb_forward_info;

isb_forward_info isb_forward_describe(const isb_forward *forward);

/* How much more could be allocated; and, where that is lazy, how much more could be written. */
uint64_t isb_forward_free_bytes(const isb_forward *forward);
uint64_t isb_forward_writable_bytes(const isb_forward *forward);

/* Once, before the first step. It lasts as long as `forward`. */
isb_status isb_forward_create_cache(isb_forward *forward, int32_t n_pages, int32_t n_window_pages,
                                    int32_t n_slots, const struct isb_cache **out, isb_error *err);

/* The calls below take effect in order, and may return before their work is done. */

/* Runs every layer over the step. `poison` first fills with NaN what must not be read. */
isb_status isb_forward_launch(isb_forward *forward, const isb_step *step, bool poison,
                              isb_error *err);

/* Computes the logits of these rows of the last step. */
void isb_forward_logits(isb_forward *forward, const int32_t *rows, int32_t n_rows);

/* Waits, and copies one row of those logits to the host. */
isb_status isb_forward_read_logits(isb_forward *forward, int32_t row, float *out, isb_error *err);

/* Samples from those logits, from `first_row` on, and sets sampling->logits. Keep `sampling` until
 * it is collected. */
void isb_forward_sample(isb_forward *forward, int32_t first_row, isb_sampling *sampling);

/* Waits for `sampling` and fills in its outcomes. With NULL, waits for all work. */
isb_status isb_forward_collect(isb_forward *forward, const isb_sampling *sampling, isb_error *err);

#endif
