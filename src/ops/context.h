/* What the public kernels share: a device, a runner, and the checks on their arguments. */
#ifndef ISB_OPS_CONTEXT_H
#define ISB_OPS_CONTEXT_H

#include "backend/measure.h"

#define ISB_GPU_ALIGNMENT 16 /* in bytes */

struct isb_ops {
    isb_device *device;
    isb_runner *runner;
};

/* `limits` need name only what products use. On failure, release `ops` all the same. */
isb_status isb_ops_init(isb_ops *ops, const char *device, const char *isa, isb_element dtype,
                        isb_runner_limits limits, isb_error *err);
void isb_ops_release(isb_ops *ops);

/* Copies and checks a caller's batch. Without `has_tokens` it keeps only the sequences and their
 * slots. `state` may be NULL. */
isb_status isb_read_batch(const isb_ops *ops, const isb_batch *given, bool has_tokens,
                          const isb_state *state, isb_batch *out, isb_error *err);

/* Copies a caller's struct that must be there. */
isb_status isb_read_arguments(void *ours, size_t our_size, const void *theirs,
                              const char *type_name, isb_error *err);

isb_status isb_check_element(const char *name, isb_element element, isb_error *err);

/* Flags of isb_check_rows. */
enum {
    ISB_OPTIONAL = 1,
    ISB_ANY_LAYOUT = 2, /* a GPU too takes any element type and alignment */
};

static inline float isb_epsilon_or_default(float epsilon)
{
    return epsilon == 0 ? 1e-5F : epsilon;
}

/* An empty buffer may have no address. */
static inline int isb_rows_flags(const isb_batch *batch)
{
    return batch->n_tokens == 0 ? ISB_OPTIONAL : 0;
}

/* These two fill in the stride. */
isb_status isb_check_rows(const isb_ops *ops, const char *name, isb_rows *rows, int64_t width,
                          int flags, isb_error *err);
isb_status isb_check_state(isb_state *state, size_t slot_bytes, isb_error *err);

/* With ISB_ANY_LAYOUT a GPU reads these one value at a time. */
isb_status isb_check_address(const isb_ops *ops, const char *name, const void *data,
                             size_t value_bytes, int flags, isb_error *err);
isb_status isb_check_vector(const isb_ops *ops, const char *name, const float *values, int flags,
                            isb_error *err);

/* Runs `forward`, unless the batch leaves it nothing to do. */
isb_status isb_ops_run(isb_ops *ops, const isb_batch *batch, bool has_tokens,
                       isb_forward_fn forward, void *context, isb_error *err);

#endif
