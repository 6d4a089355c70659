/* The public convolution, scan, delta rule and gated norm, and the transfer of their states. */
#include "backend/measure.h"
#include "ops/context.h"

enum {
    MAX_COLUMNS = 1 << 16
};

/* A checked call, as the back end takes it. */
typedef struct call {
    isb_runner *runner;
    isb_conv conv;
    isb_scan scan;
    isb_delta delta;
    isb_gated_norm norm;
    isb_dense_state dense;
    isb_direction direction;
} call;

static void convolve(void *context)
{
    call *c = context;
    c->runner->device->ops->convolve(c->runner, &c->conv);
}

static void scan_heads(void *context)
{
    call *c = context;
    c->runner->device->ops->scan(c->runner, &c->scan);
}

static void revise_heads(void *context)
{
    call *c = context;
    c->runner->device->ops->delta(c->runner, &c->delta);
}

static void norm_groups(void *context)
{
    call *c = context;
    c->runner->device->ops->gated_norm(c->runner, &c->norm);
}

static void transfer_conv(void *context)
{
    call *c = context;
    c->runner->device->ops->transfer_conv(c->runner, &c->conv, &c->dense, c->direction);
}

static void transfer_scan(void *context)
{
    call *c = context;
    c->runner->device->ops->transfer_scan(c->runner, &c->scan, &c->dense, c->direction);
}

static isb_status read_conv(const isb_ops *ops, const isb_conv *given, isb_conv *conv,
                            size_t *slot_bytes, isb_error *err)
{
    *slot_bytes = 0;
    ISB_TRY(isb_read_arguments(conv, sizeof *conv, given, "isb_conv", err));
    return isb_measure_conv(ops->device, conv, slot_bytes, err);
}

static isb_status read_scan(const isb_ops *ops, const isb_scan *given, isb_scan *scan,
                            size_t *slot_bytes, isb_error *err)
{
    *slot_bytes = 0;
    ISB_TRY(isb_read_arguments(scan, sizeof *scan, given, "isb_scan", err));
    return isb_measure_scan(ops->device, scan, slot_bytes, err);
}

isb_status isb_conv_slot_bytes(const isb_ops *ops, const isb_conv *conv, size_t *n_bytes,
                               isb_error *err)
{
    isb_conv copy;
    return read_conv(ops, conv, &copy, n_bytes, err);
}

isb_status isb_scan_slot_bytes(const isb_ops *ops, const isb_scan *scan, size_t *n_bytes,
                               isb_error *err)
{
    isb_scan copy;
    return read_scan(ops, scan, &copy, n_bytes, err);
}

isb_status isb_conv_run(isb_ops *ops, const isb_batch *batch, const isb_conv *conv, isb_error *err)
{
    call c = {.runner = ops->runner};
    size_t slot_bytes = 0;
    isb_batch tokens;
    ISB_TRY(read_conv(ops, conv, &c.conv, &slot_bytes, err));
    ISB_TRY(isb_check_state(&c.conv.state, slot_bytes, err));
    ISB_TRY(isb_read_batch(ops, batch, true, &c.conv.state, &tokens, err));
    ISB_TRY(isb_check_vector(ops, "weight", c.conv.weight, 0, err));
    ISB_TRY(isb_check_vector(ops, "bias", c.conv.bias, ISB_OPTIONAL, err));
    ISB_TRY(isb_check_rows(ops, "x", &c.conv.x, c.conv.n_channels, isb_rows_flags(&tokens), err));
    ISB_TRY(isb_check_rows(ops, "y", &c.conv.y, c.conv.n_channels, isb_rows_flags(&tokens), err));
    return isb_ops_run(ops, &tokens, true, convolve, &c, err);
}

static isb_status check_scan_buffers(const isb_ops *ops, isb_scan *scan, int flags, isb_error *err)
{
    int64_t inner = (int64_t)scan->n_heads * scan->head_width;
    int64_t grouped = (int64_t)scan->n_groups * scan->state_width;
    ISB_TRY(isb_check_vector(ops, "a", scan->a, ISB_ANY_LAYOUT, err));
    ISB_TRY(isb_check_vector(ops, "d", scan->d, ISB_ANY_LAYOUT | ISB_OPTIONAL, err));
    ISB_TRY(isb_check_vector(ops, "dt_bias", scan->dt_bias, ISB_ANY_LAYOUT | ISB_OPTIONAL, err));
    ISB_TRY(isb_check_rows(ops, "x", &scan->x, inner, flags, err));
    ISB_TRY(isb_check_rows(ops, "dt", &scan->dt, scan->n_heads, flags | ISB_ANY_LAYOUT, err));
    ISB_TRY(isb_check_rows(ops, "b", &scan->b, grouped, flags, err));
    ISB_TRY(isb_check_rows(ops, "c", &scan->c, grouped, flags, err));
    ISB_TRY(isb_check_rows(ops, "z", &scan->z, inner, ISB_OPTIONAL, err));
    return isb_check_rows(ops, "y", &scan->y, inner, flags, err);
}

isb_status isb_scan_run(isb_ops *ops, const isb_batch *batch, const isb_scan *scan, isb_error *err)
{
    call c = {.runner = ops->runner};
    size_t slot_bytes = 0;
    isb_batch tokens;
    ISB_TRY(read_scan(ops, scan, &c.scan, &slot_bytes, err));
    ISB_TRY(isb_check_state(&c.scan.state, slot_bytes, err));
    ISB_TRY(isb_read_batch(ops, batch, true, &c.scan.state, &tokens, err));
    ISB_TRY(check_scan_buffers(ops, &c.scan, isb_rows_flags(&tokens), err));
    return isb_ops_run(ops, &tokens, true, scan_heads, &c, err);
}

static isb_status read_delta(const isb_ops *ops, const isb_delta *given, isb_delta *delta,
                             size_t *slot_bytes, isb_error *err)
{
    *slot_bytes = 0;
    ISB_TRY(isb_read_arguments(delta, sizeof *delta, given, "isb_delta", err));
    return isb_measure_delta(ops->device, delta, slot_bytes, err);
}

isb_status isb_delta_slot_bytes(const isb_ops *ops, const isb_delta *delta, size_t *n_bytes,
                                isb_error *err)
{
    isb_delta copy;
    return read_delta(ops, delta, &copy, n_bytes, err);
}

static isb_status check_delta_buffers(const isb_ops *ops, isb_delta *delta, int flags,
                                      isb_error *err)
{
    int32_t n_heads = delta->n_value_heads;
    int64_t keys = (int64_t)delta->n_key_heads * delta->key_width;
    int64_t values = (int64_t)n_heads * delta->value_width;
    if (delta->dt_bias && !delta->a)
        return isb_fail(err, ISB_INVALID, "dt_bias is given without a");
    ISB_TRY(isb_check_vector(ops, "a", delta->a, ISB_ANY_LAYOUT | ISB_OPTIONAL, err));
    ISB_TRY(isb_check_vector(ops, "dt_bias", delta->dt_bias, ISB_ANY_LAYOUT | ISB_OPTIONAL, err));
    ISB_TRY(isb_check_rows(ops, "q", &delta->q, keys, flags, err));
    ISB_TRY(isb_check_rows(ops, "k", &delta->k, keys, flags, err));
    ISB_TRY(isb_check_rows(ops, "v", &delta->v, values, flags, err));
    ISB_TRY(isb_check_rows(ops, "g", &delta->g, n_heads, flags | ISB_ANY_LAYOUT, err));
    ISB_TRY(isb_check_rows(ops, "beta", &delta->beta, n_heads, flags | ISB_ANY_LAYOUT, err));
    return isb_check_rows(ops, "y", &delta->y, values, flags, err);
}

isb_status isb_delta_run(isb_ops *ops, const isb_batch *batch, const isb_delta *delta,
                         isb_error *err)
{
    call c = {.runner = ops->runner};
    size_t slot_bytes = 0;
    isb_batch tokens;
    ISB_TRY(read_delta(ops, delta, &c.delta, &slot_bytes, err));
    ISB_TRY(isb_check_state(&c.delta.state, slot_bytes, err));
    ISB_TRY(isb_read_batch(ops, batch, true, &c.delta.state, &tokens, err));
    ISB_TRY(check_delta_buffers(ops, &c.delta, isb_rows_flags(&tokens), err));
    return isb_ops_run(ops, &tokens, true, revise_heads, &c, err);
}

isb_status isb_gated_norm_run(isb_ops *ops, const isb_batch *batch, const isb_gated_norm *norm,
                              isb_error *err)
{
    call c = {.runner = ops->runner};
    isb_batch tokens;
    ISB_TRY(isb_read_arguments(&c.norm, sizeof c.norm, norm, "isb_gated_norm", err));
    c.norm.epsilon = isb_epsilon_or_default(c.norm.epsilon);
    ISB_TRY(isb_measure_gated_norm(ops->device, &c.norm, err));
    ISB_TRY(isb_read_batch(ops, batch, true, NULL, &tokens, err));
    ISB_TRY(isb_check_vector(ops, "weight", c.norm.weight, 0, err));
    ISB_TRY(isb_check_rows(ops, "x", &c.norm.x, c.norm.width, isb_rows_flags(&tokens), err));
    ISB_TRY(isb_check_rows(ops, "z", &c.norm.z, c.norm.width, ISB_OPTIONAL, err));
    ISB_TRY(isb_check_rows(ops, "y", &c.norm.y, c.norm.width, isb_rows_flags(&tokens), err));
    return isb_ops_run(ops, &tokens, true, norm_groups, &c, err);
}

static isb_status read_transfer(const isb_ops *ops, const isb_batch *batch,
                                const isb_dense_state *dense, isb_state *state, size_t slot_bytes,
                                call *c, isb_batch *sequences, isb_error *err)
{
    ISB_TRY(isb_read_arguments(&c->dense, sizeof c->dense, dense, "isb_dense_state", err));
    ISB_TRY(isb_check_element("the dense state", c->dense.element, err));
    ISB_TRY(isb_check_state(state, slot_bytes, err));
    ISB_TRY(isb_read_batch(ops, batch, false, state, sequences, err));
    if (sequences->n_seqs > 0 && (!state->data || !c->dense.data))
        return isb_fail(err, ISB_INVALID, "the %sstate is NULL", state->data ? "dense " : "");
    return ISB_OK;
}

static isb_status move_conv_state(isb_ops *ops, const isb_batch *batch, const isb_conv *conv,
                                  const isb_dense_state *dense, isb_direction direction,
                                  isb_error *err)
{
    call c = {.runner = ops->runner, .direction = direction};
    size_t slot_bytes = 0;
    isb_batch sequences;
    ISB_TRY(read_conv(ops, conv, &c.conv, &slot_bytes, err));
    ISB_TRY(read_transfer(ops, batch, dense, &c.conv.state, slot_bytes, &c, &sequences, err));
    c.dense.n_columns = c.dense.n_columns ? c.dense.n_columns : c.conv.width;
    ISB_TRY(isb_check_count("n_columns", c.dense.n_columns, c.conv.width - 1, MAX_COLUMNS, err));
    return isb_ops_run(ops, &sequences, false, transfer_conv, &c, err);
}

static isb_status move_scan_state(isb_ops *ops, const isb_batch *batch, const isb_scan *scan,
                                  const isb_dense_state *dense, isb_direction direction,
                                  isb_error *err)
{
    call c = {.runner = ops->runner, .direction = direction};
    size_t slot_bytes = 0;
    isb_batch sequences;
    ISB_TRY(read_scan(ops, scan, &c.scan, &slot_bytes, err));
    ISB_TRY(read_transfer(ops, batch, dense, &c.scan.state, slot_bytes, &c, &sequences, err));
    return isb_ops_run(ops, &sequences, false, transfer_scan, &c, err);
}

isb_status isb_conv_export(isb_ops *ops, const isb_batch *batch, const isb_conv *conv,
                           const isb_dense_state *dense, isb_error *err)
{
    return move_conv_state(ops, batch, conv, dense, ISB_EXPORT, err);
}

isb_status isb_conv_import(isb_ops *ops, const isb_batch *batch, const isb_conv *conv,
                           const isb_dense_state *dense, isb_error *err)
{
    return move_conv_state(ops, batch, conv, dense, ISB_IMPORT, err);
}

isb_status isb_scan_export(isb_ops *ops, const isb_batch *batch, const isb_scan *scan,
                           const isb_dense_state *dense, isb_error *err)
{
    return move_scan_state(ops, batch, scan, dense, ISB_EXPORT, err);
}

isb_status isb_scan_import(isb_ops *ops, const isb_batch *batch, const isb_scan *scan,
                           const isb_dense_state *dense, isb_error *err)
{
    return move_scan_state(ops, batch, scan, dense, ISB_IMPORT, err);
}
